"""The scheduler and the page pool, with a dictionary for a cache."""

import random

import pytest

from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, PagePool
from jetfarm.workers.engines.torch.scheduler import Scheduler, Sequence


def add(scheduler, tokens, priority=1, tenant="t", max_tokens=0):
    sequence = Sequence(tenant, priority, tokens, len(tokens) - 1, max_tokens)
    scheduler.add(sequence)
    return sequence


def advance(scheduler):
    """One step, in which each sequence that reaches its end gains a token. Returns {sequence: (start, stop)}."""
    plan = scheduler.schedule()
    scheduler.commit(plan)
    for span in plan.spans:
        if span.logit_rows:
            span.sequence.logits_from += 1
            span.sequence.tokens.append(0)
    return {span.sequence: (span.start, span.stop) for span in plan.spans}


def test_a_long_prompt_goes_in_chunks_while_others_decode():
    scheduler = Scheduler(PagePool(100), slots=4, step_tokens=99)
    short = add(scheduler, [7])
    advance(scheduler)
    long = add(scheduler, range(250))
    assert [advance(scheduler) for _ in range(3)] == [
        {short: (1, 2), long: (0, 100)},
        {short: (2, 3), long: (100, 200)},
        {short: (3, 4), long: (200, 250)},
    ]


def test_prompts_that_arrive_together_share_within_one_step():
    scheduler = Scheduler(PagePool(100), slots=4, step_tokens=99)
    first, second = add(scheduler, range(40)), add(scheduler, [*range(21), 99, 98])
    assert advance(scheduler) == {first: (0, 40), second: (21, 23)}
    assert first.table.pages[0] == second.table.pages[0]


def test_the_more_urgent_is_admitted_first_and_takes_a_slot_from_the_less():
    scheduler = Scheduler(PagePool(100), slots=1, step_tokens=99)
    bulk, standard = add(scheduler, [1], priority=2), add(scheduler, [2], priority=1)
    assert list(advance(scheduler)) == [standard]
    equal, urgent = add(scheduler, [3], priority=1), add(scheduler, [4], priority=0)
    assert list(advance(scheduler)) == [urgent]
    assert (scheduler.running, scheduler.waiting) == ([urgent, standard], [equal, bulk])


def test_the_least_urgent_is_preempted_even_if_it_came_first():
    scheduler = Scheduler(PagePool(4), slots=4, step_tokens=99)
    bulk = add(scheduler, range(20), priority=2)
    advance(scheduler)
    urgent = add(scheduler, range(100, 132), priority=0)
    assert (list(advance(scheduler)), scheduler.preemptions) == ([urgent], 0)
    assert list(advance(scheduler)) == [urgent]
    assert (scheduler.waiting, scheduler.preemptions) == ([bulk], 1)


def test_a_draft_takes_only_spare_pages():
    scheduler = Scheduler(PagePool(1), slots=1, step_tokens=99)
    add(scheduler, range(14))
    plan = scheduler.schedule()
    scheduler.extend(plan, plan.spans[0], (1, 2, 3))
    assert plan.spans[0].draft == ()
    scheduler.extend(plan, plan.spans[0], (1, 2))
    assert (plan.spans[0].draft, plan.spans[0].stop) == ((1, 2), 16)


def test_the_prefix_unused_for_longest_is_evicted_first():
    scheduler = Scheduler(PagePool(4), slots=1, step_tokens=99)

    def cached(first):
        sequence = add(scheduler, range(first, first + 16))
        advance(scheduler)
        scheduler.remove(sequence)
        return sequence.found_cached

    assert [cached(first) for first in (100, 200, 300, 100, 400, 500, 100, 200)] == [0, 0, 0, 15, 0, 0, 15, 0]


def test_losing_a_slot_costs_no_work():
    scheduler = Scheduler(PagePool(3), slots=1, step_tokens=99)
    bulk = add(scheduler, range(20), priority=2)
    advance(scheduler)
    other = add(scheduler, [7], priority=1)
    assert list(advance(scheduler)) == [other]
    scheduler.remove(other)
    assert (advance(scheduler), scheduler.preemptions) == ({bulk: (20, 21)}, 0)


def test_an_urgent_prompt_goes_alone_and_its_stream_keeps_the_steps_short():
    scheduler = Scheduler(PagePool(100), slots=4, step_tokens=99, short_rows=10)
    decoding = add(scheduler, [7], priority=2)
    advance(scheduler)
    long, urgent = add(scheduler, range(100, 400), priority=2), add(scheduler, range(5), priority=0)
    assert advance(scheduler) == {urgent: (0, 5)}
    assert advance(scheduler) == {urgent: (5, 6), decoding: (1, 2), long: (0, 9)}
    scheduler.remove(urgent)
    assert advance(scheduler) == {decoding: (2, 3), long: (9, 109)}


def test_a_flood_of_urgent_jobs_is_batched_and_not_interrupted():
    scheduler = Scheduler(PagePool(100), slots=40, step_tokens=999, short_rows=10)
    for token in range(40):
        add(scheduler, [token] * 9, priority=0)
    assert [len(advance(scheduler)) for _ in range(3)] == [40] * 3
    assert not scheduler.schedule().interruptible


def test_urgent_prompts_hold_other_work_up_only_so_long():
    scheduler = Scheduler(PagePool(100), slots=40, step_tokens=99)
    bulk = add(scheduler, [99], priority=2)
    plan = scheduler.schedule()
    scheduler.suspend()
    interjected = []
    for token in range(12):
        add(scheduler, [token], priority=0)
        if urgent := scheduler.interject(due=False):
            scheduler.commit(urgent)
            scheduler.remove(urgent.spans[0].sequence)
        interjected.append(bool(urgent))
    assert interjected == [True] * 8 + [False] * 4
    scheduler.commit(plan)
    bulk.tokens.append(0)
    assert len(advance(scheduler)) == 4 + 1


def test_an_urgent_job_takes_pages_from_the_suspended_step_but_only_those_it_needs():
    scheduler = Scheduler(PagePool(12), slots=3, step_tokens=999)
    bulk = [add(scheduler, [token] * 55, priority=2) for token in range(3)]
    advance(scheduler)
    plan = scheduler.schedule()
    scheduler.suspend()
    urgent = add(scheduler, [9] * 20, priority=0)
    interjected = scheduler.interject(due=False)
    assert [span.sequence for span in interjected.spans] == [urgent]
    assert [span.void for span in plan.spans] == [False, False, True]
    scheduler.commit(interjected)
    scheduler.remove(urgent)
    scheduler.commit(plan)
    for sequence in bulk[:2]:
        scheduler.remove(sequence)
    assert advance(scheduler) == {bulk[2]: (16, 56)}  # the page that was not needed is still there


def test_an_urgent_job_preempts_nobody_in_vain():
    scheduler = Scheduler(PagePool(5), slots=3, step_tokens=999)
    add(scheduler, range(64), priority=2)
    plan = scheduler.schedule()
    scheduler.suspend()
    urgent = add(scheduler, [99] * 20, priority=0)
    assert (scheduler.interject(due=False), scheduler.preemptions) == (None, 0)
    scheduler.commit(plan)
    assert list(advance(scheduler)) == [urgent]


def test_nothing_stays_cached_behind_a_page_that_the_suspended_step_gave_up():
    scheduler = Scheduler(PagePool(20), slots=3, step_tokens=999)
    tail = [5] * 17
    bulk = add(scheduler, [1] * 16, priority=2)
    plan = scheduler.schedule()
    scheduler.suspend()
    urgent = add(scheduler, [1] * 16 + tail, priority=0)
    scheduler.commit(scheduler.interject(due=False))
    scheduler.remove(urgent)
    scheduler._preempt_last()
    scheduler.commit(plan)
    scheduler.remove(bulk)
    add(scheduler, [2] * 16)  # takes over the page
    advance(scheduler)
    later = add(scheduler, [2] * 16 + tail)
    advance(scheduler)
    assert later.found_cached == 16


def starting_order(jobs, priority=2, slots=8):
    """Of jobs that are each a tenant and a `max_tokens`, by their numbers."""
    scheduler, order = Scheduler(PagePool(100), slots, step_tokens=99), []
    sequences = [add(scheduler, [7], priority, *job) for job in jobs]
    while not scheduler.idle:
        for sequence in advance(scheduler):
            order.append(sequences.index(sequence))
            scheduler.remove(sequence)
    return order


def test_long_bulk_answers_start_first_within_the_turns_of_their_tenant():
    jobs = [("a", 8), ("b", 8), ("a", 9), ("b", 100), ("a", 500), ("b", 120)]
    assert starting_order(jobs) == [4, 3, 0, 5, 2, 1]
    assert starting_order(jobs, priority=1) == [0, 1, 2, 3, 4, 5]


def test_a_short_answer_is_overtaken_by_no_more_than_a_step_holds():
    assert starting_order([("a", 1), *[("a", 500)] * 20], slots=4).index(0) == 4


class Paper:
    """Does what attention does, a layer at a time. A slot holds all that its key depends on, so a wrong page shows."""

    def __init__(self, plan):
        self.copies = list(plan.copies)
        self.spans = [(span, list(self.cells(span))) for span in plan.spans]

    @staticmethod
    def cells(span):
        table, tokens = span.sequence.table, (*span.sequence.tokens, *span.draft)
        for at in range(span.stop):
            yield (table.pages[at // PAGE_TOKENS], at % PAGE_TOKENS), (table.tenant, tokens[: at + 1])

    def run(self, cache):
        for span, cells in self.spans:
            cache.update((slot, None if span.void else content) for slot, content in cells[span.start :])
        for copy in self.copies:
            cache.update({(copy.target, at): cache[copy.source, at] for at in range(copy.tokens)})
        for span, cells in self.spans:
            assert span.void or all(cache[slot] == content for slot, content in cells)


@pytest.mark.parametrize("seed", range(150))
def test_any_history_reads_the_right_tokens_and_leaks_no_page(seed):
    rng = random.Random(seed)
    pool = PagePool(rng.choice([7, 10, 16, 40]))
    scheduler = Scheduler(pool, rng.choice([2, 12]), rng.choice([5, 40, 300]), short_rows=rng.choice([3, 50]))
    layers, ends, stems = [{}, {}], {}, [[0] * 70]

    def come_and_go(turn, priorities):
        for _ in range(rng.choice([0, 0, 0, 1, 3]) if turn < 60 else 0):
            stem = rng.choice([*stems, *(list(sequence.tokens)[:80] for sequence in scheduler.running)])
            tokens = stem[: rng.choice([15, 31, rng.randrange(70)])] + rng.choices([0, 1], k=rng.choice([1, 9]))
            priority = rng.choice(priorities)
            end = rng.randint(len(tokens) + 1, 96 if priority else len(tokens) + 4)
            ends[add(scheduler, tokens, priority, rng.choice("aab"), end - len(tokens))] = end
        if ends and rng.random() < 0.05 and not scheduler.is_suspended(cancelled := rng.choice(list(ends))):
            scheduler.remove(cancelled)
            del ends[cancelled]

    def run(plan, turn):
        for span in plan.spans:
            if span.logit_rows and rng.random() < 0.3:
                scheduler.extend(plan, span, tuple(rng.choices([0, 1], k=min(4, ends[span.sequence] - span.stop - 1))))
        paper = Paper(plan)
        for cache in layers:
            while plan.interruptible and rng.random() < 0.5:
                scheduler.suspend()
                come_and_go(turn, [0])
                if urgent := scheduler.interject(due=rng.random() < 0.5):
                    run(urgent, turn)
            paper.run(cache)
        scheduler.commit(plan)
        for span in (span for span in plan.spans if not span.void and span.logit_rows):
            sequence, accepted = span.sequence, rng.randint(0, len(span.draft))
            sequence.tokens.extend([*span.draft[:accepted], int(rng.random() < 0.1)])
            sequence.computed += accepted
            sequence.logits_from = len(sequence.tokens) - 1
            if len(sequence.tokens) >= ends[sequence]:
                scheduler.remove(sequence)
                stems.append(list(sequence.tokens))
                del ends[sequence]

    for turn in range(9000):
        come_and_go(turn, [0, 1, 1, 2, 2])
        if turn >= 60 and scheduler.idle:
            break
        plan = scheduler.schedule()
        assert plan.spans or scheduler.idle
        run(plan, turn)
        assert pool.held == len({page for sequence in scheduler.running for page in sequence.table.pages})

    assert not ends
    everything = add(Scheduler(pool, 1, 1), [2] * pool.size * PAGE_TOKENS)
    assert pool.grow(everything.table, len(everything.tokens))
    assert sorted(everything.table.pages) == list(range(pool.size))
