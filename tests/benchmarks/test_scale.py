import random

from benchmarks.scale.compare import Case, Comparison, compare
from benchmarks.scale.farm import Farm, Outcome, work_of
from benchmarks.scale.load import Job, with_burst


def trace():
    chance = random.Random(0)
    return [Job(10.0 * n, chance.randint(100, 2000), chance.randint(20, 400)) for n in range(360)]


def test_a_burst_has_ten_times_the_jobs_for_five_minutes():
    jobs = with_burst(trace(), 0.5, 0)
    assert (len(jobs), sum(1645 <= job.at_s < 1945 for job in jobs)) == (360 + 9 * 30, 10 * 30)


def test_autoscaling_meets_the_deadlines_on_fewer_hours_than_the_smallest_fleet_that_does():
    found = compare(trace(), Case(workers=2), peak=False)
    assert (found.scaled.late, found.fixed.late) == (0, 0)
    assert found.work_hours < found.scaled.worker_hours < found.fixed.worker_hours
    speed = sum(map(work_of, trace())) / trace()[-1].at_s / 2
    assert Farm(with_burst(trace(), 0.5, 0), speed, found.fixed.most_workers - 1).run().late


def test_a_late_job_or_too_many_hours_is_a_miss():
    def misses(hours, late):
        found = Comparison(1, Outcome(hours, late, 0, 0, 0, 0), Outcome(100, 0, 0, 0, 0, 0), None)
        return len(list(found.misses(hours=True)))

    assert [misses(70, 0), misses(71, 0), misses(70, 1)] == [0, 1, 1]
