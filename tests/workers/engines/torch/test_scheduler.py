"""The scheduler and the page pool, with a dictionary for a cache."""

import random

import pytest

from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, PagePool
from jetfarm.workers.engines.torch.scheduler import Scheduler, Sequence


def add(scheduler, tokens, priority=1, tenant="t"):
    sequence = Sequence(tenant, priority, tokens, len(tokens) - 1)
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
    assert scheduler.waiting == [standard, equal, bulk]


def test_the_least_urgent_is_preempted_even_if_it_came_first():
    scheduler = Scheduler(PagePool(4), slots=4, step_tokens=99)
    bulk = add(scheduler, range(20), priority=2)
    advance(scheduler)
    urgent = add(scheduler, range(100, 132), priority=0)
    assert set(advance(scheduler)) == {urgent, bulk}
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


def run_on_paper(plan, cache):
    """Do what attention does. A slot holds everything that its key depends on, so a wrong page shows."""

    def cells(span, start):
        sequence = span.sequence
        tokens = (*sequence.tokens, *span.draft)
        for at in range(start, span.stop):
            yield (sequence.table.pages[at // PAGE_TOKENS], at % PAGE_TOKENS), (sequence.table.tenant, tokens[: at + 1])

    for span in plan.spans:
        cache.update(cells(span, span.start))
    for copy in plan.copies:
        cache.update({(copy.target, at): cache[copy.source, at] for at in range(copy.tokens)})
    for span in plan.spans:
        assert all(cache[slot] == content for slot, content in cells(span, 0))


@pytest.mark.parametrize("seed", range(60))
def test_any_history_reads_the_right_tokens_and_leaks_no_page(seed):
    rng = random.Random(seed)
    pool = PagePool(rng.choice([7, 10, 40]))
    scheduler = Scheduler(pool, slots=rng.choice([2, 12]), step_tokens=rng.choice([5, 40, 300]))
    cache, ends, stems = {}, {}, [[0] * 70]
    for turn in range(5000):
        for _ in range(rng.choice([0, 0, 0, 1, 3]) if turn < 60 else 0):
            tokens = rng.choice(stems)[: rng.choice([15, 31, rng.randrange(70)])] + rng.choices(
                [0, 1], k=rng.choice([1, 9])
            )
            ends[add(scheduler, tokens, rng.randrange(3), rng.choice("aab"))] = rng.randint(len(tokens) + 1, 96)
        if ends and rng.random() < 0.05:
            scheduler.remove(cancelled := rng.choice(list(ends)))
            del ends[cancelled]
        if turn >= 60 and scheduler.idle:
            break
        plan = scheduler.schedule()
        assert plan.spans or scheduler.idle
        for span in plan.spans:
            if span.logit_rows and rng.random() < 0.3:
                scheduler.extend(plan, span, tuple(rng.choices([0, 1], k=min(4, ends[span.sequence] - span.stop - 1))))
        run_on_paper(plan, cache)
        scheduler.commit(plan)
        for span in (span for span in plan.spans if span.logit_rows):
            sequence, accepted = span.sequence, rng.randint(0, len(span.draft))
            sequence.tokens.extend([*span.draft[:accepted], int(rng.random() < 0.1)])
            sequence.computed += accepted
            sequence.logits_from = len(sequence.tokens) - 1
            if len(sequence.tokens) >= ends[sequence]:
                scheduler.remove(sequence)
                stems.append(list(sequence.tokens))
                del ends[sequence]
        assert pool.held == len({page for sequence in scheduler.running for page in sequence.table.pages})

    assert not ends
    everything = add(Scheduler(pool, 1, 1), [2] * pool.size * PAGE_TOKENS)
    assert pool.grow(everything.table, len(everything.tokens))
    assert sorted(everything.table.pages) == list(range(pool.size))
