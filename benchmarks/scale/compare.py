"""One load on an autoscaled fleet, on the smallest fixed one that meets every deadline, and on one for the peak."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.scale.farm import DEADLINE_S, Farm, Outcome, work_of
from benchmarks.scale.load import Job, with_burst

TARGET = 0.70
PEAK_S = 60.0


class Case(NamedTuple):
    burst: float = 0.5  # its place in the trace, from 0 to 1
    workers: float = 8.0  # that the trace keeps busy with no burst, which sets their speed
    seed: int = 0


@dataclass(frozen=True)
class Comparison:
    work_hours: float  # on full workers that start at once and never idle
    scaled: Outcome
    fixed: Outcome
    peak: Outcome | None

    @property
    def share(self) -> float:
        return self.scaled.worker_hours / self.fixed.worker_hours

    def misses(self, *, hours: bool) -> Iterator[str]:
        if self.scaled.late:
            yield f"{self.scaled.late:,} jobs ended after their deadlines"
        if hours and self.share > TARGET:
            yield f"{self.share:.1%} of the fixed fleet's worker-hours, against a target of {TARGET:.0%}"


def compare(trace: list[Job], case: Case, *, peak: bool) -> Comparison:
    speed = sum(map(work_of, trace)) / trace[-1].at_s / case.workers
    jobs = with_burst(trace, case.burst, case.seed)
    minutes: Counter[float] = Counter()
    for job in jobs:
        minutes[job.at_s // PEAK_S] += round(work_of(job))
    return Comparison(
        sum(map(work_of, jobs)) / speed / 3600,
        Farm(jobs, speed, None).run(),
        smallest_fixed(jobs, speed),
        Farm(jobs, speed, math.ceil(max(minutes.values()) / PEAK_S / speed)).run() if peak else None,
    )


def smallest_fixed(jobs: list[Job], speed: float) -> Outcome:
    """Counts up from the fewest that could do, if all their speed went to each job in turn."""

    def could_do(workers: int) -> bool:
        free_s = 0.0
        return all(
            (free_s := max(free_s, job.at_s) + work_of(job) / speed / workers) <= job.at_s + DEADLINE_S for job in jobs
        )

    workers = 1
    while not could_do(workers) or (outcome := Farm(jobs, speed, workers).run()).late:
        workers += 1
    return outcome
