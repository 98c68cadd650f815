import pytest

from jetfarm.workers.engines.torch.embedding.backlog import Backlog, Job, by_length


def backlog_of(*jobs, step_tokens=10, slots=8):
    """Each job is its priority, then the lengths of its inputs. Its id is its place."""
    backlog = Backlog(step_tokens, slots)
    for number, (priority, *lengths) in enumerate(jobs):
        backlog.add(Job(number, priority, [[0] * length for length in lengths]))
    return backlog


def taken(backlog, urgent=False):
    step = backlog.take(urgent, 0)
    return step and [job.id for job, _ in step.inputs]


def test_steps_go_by_priority_then_arrival_and_a_long_text_has_one_to_itself():
    backlog = backlog_of((2, 1, 1), (1, 4, 4), (1, 30), (1, 3))
    assert [taken(backlog) for _ in range(4)] == [[1, 1], [2], [3, 0, 0], None]


def test_a_flood_of_interactive_jobs_leaves_the_other_lanes_to_the_others():
    backlog = backlog_of((0, 9, 9, 9), (2, 9), (2, 9))
    assert [taken(backlog, urgent) for urgent in (True, False, True, False, False)] == [[0], [1], [0], [2], [0]]
    assert taken(backlog_of((1, 1)), urgent=True) is None


def test_steps_that_overlap_share_the_time_and_may_end_in_any_order():
    backlog = backlog_of((1, 10, 2), (1, 6))
    first, second = backlog.take(False, 100), backlog.take(False, 102)
    [short] = backlog.finish(second, [[2.0], [6.0]], 110)
    [long] = backlog.finish(first, [[10.0]], 111)
    assert (long.embeddings, short.embeddings) == ([[10.0], [2.0]], [[6.0]])
    assert (long.busy_s, short.busy_s, backlog.busy_s) == pytest.approx((2 + 4 + 1 + 1, 3, 11))


def test_only_a_step_with_no_other_beside_or_behind_it_is_alone():
    backlog = backlog_of((1, 10, 10))
    assert [backlog.take(False, 0).alone for _ in range(2)] == [False, False]
    assert backlog_of((1, 5, 5)).take(False, 0).alone


def test_an_aborted_job_is_charged_what_was_computed():
    backlog = backlog_of((1, 10, 9, 8))
    assert backlog.finish(backlog.take(False, 0), [[1.0]], 1) == []
    [output] = backlog.abort(0)
    assert (output.aborted, output.prompt_tokens, backlog.held_tokens, taken(backlog)) == (True, 10, 0, None)


def test_batches_by_length_bound_their_padding():
    assert list(by_length([5, 100, 6, 98, 5, 97, 1], 5)) == [[1, 3, 5], [2, 0, 4], [6]]
