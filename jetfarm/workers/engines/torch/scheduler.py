"""Decides which tokens each step computes. Policy only: no tensors, I/O or clock."""

import itertools
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, Copy, PagePool, PageTable


class Sequence:
    """A run of tokens to put through the model: one choice of a generation, or one branch of a score."""

    def __init__(self, tenant: str, priority: int, tokens: Iterable[int], logits_from: int) -> None:
        self.tokens = array("i", tokens)
        self.logits_from = logits_from  # the first position whose logits are still wanted, so it cannot be shared
        self.table = PageTable(tenant)
        self.rank = (priority, 0)  # then arrival; the lowest is admitted first and preempted last
        self.computed = 0  # tokens whose keys and values are in the cache
        self.found_cached: int | None = None  # tokens shared at its first admission


S = TypeVar("S", bound=Sequence)
_rank = attrgetter("rank")


@dataclass(slots=True)
class Span(Generic[S]):
    """Positions `start` to `stop` of one sequence. The last of them may be guesses, its `draft`."""

    sequence: S
    start: int
    stop: int
    draft: tuple[int, ...] = ()

    @property
    def logit_rows(self) -> int:
        return max(0, self.stop - max(self.start, self.sequence.logits_from))


@dataclass(slots=True)
class Plan(Generic[S]):
    """One step. In each layer, every span's keys are stored and then the copies made, before any span attends.

    So a sequence can share what another computes in the very same step.
    """

    budget: int  # what is left for prefill and drafts; each sequence's first token is outside it
    spans: list[Span[S]] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)


class Scheduler(Generic[S]):
    """Every sequence must fit the pool with one page to spare, for the source of a copy."""

    def __init__(self, pool: PagePool, slots: int, step_tokens: int) -> None:
        self.pool = pool
        self.running: list[S] = []  # both by rank
        self.waiting: list[S] = []
        self.preemptions = 0
        self._slots = slots
        self._step_tokens = step_tokens
        self._arrivals = itertools.count()

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, sequence: S) -> None:
        sequence.rank = (sequence.rank[0], next(self._arrivals))
        insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: S) -> None:
        """Forget a sequence, between steps. Its tokens stay cached."""
        for queue in (self.running, self.waiting):
            at = bisect_left(queue, sequence.rank, key=_rank)
            if at < len(queue) and queue[at] is sequence:
                del queue[at]
                self.pool.close(sequence.table, sequence.tokens, sequence.computed)

    def schedule(self) -> Plan[S]:
        """Serve the running and the waiting together, by rank. Only those not served yet can be preempted."""
        plan: Plan[S] = Plan(self._step_tokens)
        running, waiting = self.running, self.waiting
        admitting = True
        while True:
            served = len(plan.spans)
            if admitting and waiting and (served == len(running) or waiting[0].rank < running[served].rank):
                admitting = plan.budget > 0 and self._admit(plan)
                if admitting:
                    self._serve(running[served], plan, admitted=True)
            elif served == len(running):
                return plan
            elif self._make_room(running[served]):
                self._serve(running[served], plan, admitted=False)
            else:
                admitting = False

    def extend(self, plan: Plan[S], span: Span[S], draft: tuple[int, ...]) -> None:
        """Add guessed tokens to a span that ends its sequence, if that takes nothing from anyone."""
        draft = draft[: plan.budget]
        if self.pool.grow(span.sequence.table, span.stop + len(draft)):
            span.draft = draft
            span.stop += len(draft)
            plan.budget -= len(draft)

    def commit(self, plan: Plan[S]) -> None:
        """Record that the step ran. Drafts do not count until their sequence accepts them."""
        for copy in plan.copies:
            self.pool.drop(copy.source)
        for span in plan.spans:
            span.sequence.computed = span.stop - len(span.draft)

    def _serve(self, sequence: S, plan: Plan[S], admitted: bool) -> None:
        start = sequence.computed
        stop = min(len(sequence.tokens), start + 1 + plan.budget)
        plan.spans.append(Span(sequence, start, stop))
        plan.budget -= stop - start - 1
        if stop - start > 1 or admitted:  # generated tokens are seldom shared, so they wait for the sequence's end
            self.pool.publish(sequence.table, sequence.tokens, stop)

    def _admit(self, plan: Plan[S]) -> bool:
        sequence, running, served = self.waiting[0], self.running, len(plan.spans)
        while True:
            # A little is kept back for the running to grow into, or the newcomer would be preempted at once.
            spare = min(len(running), self.pool.size // 16)
            if len(running) < self._slots and (
                opened := self.pool.open(sequence.table, sequence.tokens, sequence.logits_from, spare)
            ):
                break
            if served == len(running) or running[-1].rank[0] <= sequence.rank[0]:
                return False
            self._preempt_last()
        sequence.computed, copy = opened
        if copy:
            plan.copies.append(copy)
        if sequence.found_cached is None:
            sequence.found_cached = sequence.computed
        running.insert(served, self.waiting.pop(0))
        return True

    def _make_room(self, sequence: S) -> bool:
        """Find a page for the sequence's newest token. False if it had to give way itself."""
        tokens, table = len(sequence.tokens), sequence.table
        while tokens > len(table.pages) * PAGE_TOKENS and not self.pool.grow(table, tokens):
            if self._preempt_last() is sequence:
                return False
        return True

    def _preempt_last(self) -> S:
        victim = self.running.pop()
        self.pool.close(victim.table, victim.tokens, victim.computed)
        victim.computed = 0
        insort(self.waiting, victim, key=_rank)
        self.preemptions += 1
        return victim
