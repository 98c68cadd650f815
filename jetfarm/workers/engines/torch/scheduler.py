"""Decides which tokens each step computes. Policy only: no tensors, I/O or clock."""

import itertools
from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, Copy, PagePool, PageTable, pages_for

URGENT, BULK = 0, 2  # the priorities of interactive and of bulk jobs
# How many steps of urgent prompts may go ahead of one ordinary step. The rest of a flood shares the ordinary steps,
# so it is batched, and the streams that have begun are not held up for ever.
_HEAD_START_STEPS = 8


class Sequence:
    """A run of tokens to put through the model: one choice of a generation, or one branch of a score."""

    def __init__(
        self, tenant: str, priority: int, tokens: Iterable[int], logits_from: int, max_tokens: int = 0
    ) -> None:
        self.tokens = array("i", tokens)
        self.logits_from = logits_from  # the first position whose logits are still wanted, so it cannot be shared
        self.table = PageTable(tenant)
        self.rank = (priority, 0)  # then arrival; the lowest is admitted first and preempted last
        self.computed = 0  # tokens whose keys and values are in the cache
        self.found_cached: int | None = None  # tokens shared at its first admission
        self.length_class = max_tokens.bit_length()  # of its answer; rough, so that like jobs keep their prefix order
        self.patience = 0  # how many more may overtake it


S = TypeVar("S", bound=Sequence)
_rank, _sequence, _length_class = attrgetter("rank"), attrgetter("sequence"), attrgetter("length_class")


@dataclass(slots=True)
class Span(Generic[S]):
    """Positions `start` to `stop` of one sequence. The last of them may be guesses, its `draft`."""

    sequence: S
    start: int
    stop: int
    draft: tuple[int, ...] = ()
    void: bool = False  # its sequence was preempted in the middle of the step, so its results mean nothing

    @property
    def written_pages(self) -> list[int]:
        return self.sequence.table.pages[self.start // PAGE_TOKENS : pages_for(self.stop)]

    @property
    def logit_rows(self) -> int:
        return max(0, self.stop - max(self.start, self.sequence.logits_from))


@dataclass(slots=True)
class Plan(Generic[S]):
    """One step. In each layer, every span's keys are stored and then the copies made, before any span attends.

    So a sequence can share what another computes in the very same step.
    """

    budget: int  # what is left for prefill and drafts; each sequence's first token is outside it
    rows_left: int  # for tokens of any kind but drafts
    spans: list[Span[S]] = field(default_factory=list)
    rows: int = 0  # of all of them, drafts included
    carried: int = 0  # how many of them are the `steady` ones that `schedule` was given; they come first
    drafted: list[Span[S]] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    orphans: list[int] = field(default_factory=list)  # the pages that void spans write, held until the step ends
    admitting: bool = True  # until one sequence is refused, so that none overtakes it
    prefilling: bool = False
    interruptible: bool = False  # it has work that is not urgent


@dataclass(frozen=True, slots=True)
class Steady(Generic[S]):
    """Spans for some running sequences, each of the one token that its sequence lacks."""

    spans: list[Span[S]]
    growing: list[S]  # those of the sequences that may have no page for it yet


class Scheduler(Generic[S]):
    """Every sequence must fit the pool with one page to spare, for the source of a copy.

    Urgent sequences get three things. Their prompts go in steps of their own, also in the middle of another step. They
    take pages from anyone less urgent, even from that step. And a step that they share with others is kept short.

    Hand-overs hold pages too. Each ranks as the newest of its priority, and gives way to anyone if nothing could run.
    """

    def __init__(self, pool: PagePool, slots: int, step_tokens: int, short_rows: int | None = None) -> None:
        """`short_rows` is what others may add to a step that has urgent sequences."""
        self.pool = pool
        self.running: list[S] = []  # both by rank; a running sequence holds pages, even while it has no slot
        self.waiting: list[S] = []
        self.preemptions = 0
        # Takes back the pages of one hand-over that is no more urgent than the priority, if there is one.
        self.reclaim: Callable[[int], bool] = lambda priority: False
        self._slots = slots
        self._step_tokens = step_tokens
        self._short_rows = short_rows or step_tokens
        self._arrivals = itertools.count()
        self._head_start = _HEAD_START_STEPS  # what is left of it
        self._open: Plan[S] | None = None  # scheduled and not yet committed
        self._suspended: dict[S, Span[S]] = {}  # its spans, once it has been interrupted
        self._written: set[int] = set()  # and the pages that they write

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def is_suspended(self, sequence: S) -> bool:
        return sequence in self._suspended

    def add(self, sequence: S) -> None:
        sequence.rank = (sequence.rank[0], next(self._arrivals))
        sequence.patience = self._slots if sequence.rank[0] == BULK else 0
        insort(self.waiting, sequence, key=_rank)

    def put_back(self, sequence: S) -> None:
        """Queue a removed sequence again, in its old place."""
        insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: S) -> None:
        """Forget a sequence that no step is computing. Its tokens stay cached."""
        for queue in (self.running, self.waiting):
            at = bisect_left(queue, sequence.rank, key=_rank)
            if at < len(queue) and queue[at] is sequence:
                del queue[at]
                self.pool.close(sequence.table, sequence.tokens, sequence.computed)

    def schedule(self, steady: Steady[S] | None = None) -> Plan[S]:
        """The next step. `commit` it before asking for another.

        `steady` saves work and changes no decision. The plan takes all of its spans or none.
        """
        plan = self._open = Plan(self._step_tokens, rows_left=self._step_tokens + self._slots)
        steady = steady if steady and steady.spans and self._serves_all_running(steady) else None
        if steady and self.running[-1].rank[0] == URGENT:
            self._carry(plan, steady)
        self._fill(plan, urgent=True)
        if plan.spans:
            if plan.prefilling and self._spend_head_start(plan):
                return plan
            plan.rows_left = self._short_rows
        self._head_start = _HEAD_START_STEPS
        urgent_spans = len(plan.spans)
        if steady and not plan.carried:
            self._carry(plan, steady)
        self._fill(plan, urgent=False)
        plan.interruptible = len(plan.spans) > urgent_spans
        return plan

    def suspend(self) -> None:
        """Note that the open step stands still, part computed. Its `commit` ends that."""
        assert self._open
        if not self._written:
            self._suspended = {span.sequence: span for span in self._open.spans}
            self._written = {page for span in self._open.spans for page in span.written_pages}
            self.pool.hidden = self._written

    def interject(self, due: bool) -> Plan[S] | None:
        """A step for the urgent sequences outside the suspended one: for a prompt at once, or else when it is `due`."""
        if not due and not (self._head_start > 0 and self._has_urgent_prompt()):
            return None
        plan: Plan[S] = Plan(self._step_tokens, rows_left=self._step_tokens + self._slots)
        self._fill(plan, urgent=True)
        if plan.spans and not due:
            self._spend_head_start(plan)
        return plan if plan.spans else None

    def extend(self, plan: Plan[S], span: Span[S], draft: tuple[int, ...]) -> None:
        """Add guessed tokens to a span that ends its sequence, if that takes nothing from anyone."""
        draft = draft[: plan.budget]
        if self.pool.grow(span.sequence.table, span.stop + len(draft)):
            plan.drafted.append(span)
            span.draft = draft
            span.stop += len(draft)
            plan.budget -= len(draft)
            plan.rows += len(draft)

    def commit(self, plan: Plan[S]) -> None:
        """Record that the step ran. Drafts do not count until their sequence accepts them."""
        for page in (*(copy.source for copy in plan.copies), *plan.orphans):
            self.pool.drop(page)
        for span in plan.spans:
            if not span.void:
                span.sequence.computed = span.stop - len(span.draft) if span.draft else span.stop
        if plan is self._open:
            self._open, self._suspended, self._written, self.pool.hidden = None, {}, set(), ()

    def _serves_all_running(self, steady: Steady[S]) -> bool:
        """Whether `_fill` would, in one pass, before it admits anyone and without preempting."""
        first, last = self.running[0].rank, self.running[-1].rank
        return (
            len(self.running) <= self._slots
            and len(self.running) - len(steady.spans) + len(steady.growing) <= self.pool.available
            and (first[0] == URGENT) == (last[0] == URGENT)
            and not (self.waiting and self.waiting[0].rank < last)
        )

    def _carry(self, plan: Plan[S], steady: Steady[S]) -> None:
        plan.spans += steady.spans
        plan.carried = plan.rows = len(steady.spans)
        plan.rows_left -= plan.carried
        for sequence in steady.growing:
            self._make_room(sequence)
        if plan.carried < len(self.running):
            for sequence in itertools.filterfalse(set(map(_sequence, steady.spans)).__contains__, self.running):
                self._make_room(sequence)
                self._serve(sequence, plan, admitted=False)

    def _fill(self, plan: Plan[S], urgent: bool) -> None:
        """Serve the running and the waiting together, by rank. Only those not served yet can be preempted."""
        running, waiting, at = self.running, self.waiting, len(plan.spans)
        while at < self._slots and plan.rows_left:
            admit = plan.admitting and waiting and (at == len(running) or waiting[0].rank < running[at].rank)
            if not admit and at == len(running):
                return
            sequence = waiting[0] if admit else running[at]
            if urgent and sequence.rank[0] != URGENT:
                return
            if sequence in self._suspended:
                at += 1
            elif (plan.budget > 0 and self._admit(plan, at)) if admit else self._make_room(sequence):
                self._serve(running[at], plan, admitted=bool(admit))
                at += 1
            else:
                plan.admitting = False

    def _has_urgent_prompt(self) -> bool:
        urgent = itertools.takewhile(lambda sequence: sequence.rank[0] == URGENT, self.running)
        return bool(self.waiting and self.waiting[0].rank[0] == URGENT) or any(
            sequence.computed < len(sequence.tokens) - 1 and sequence not in self._suspended for sequence in urgent
        )

    def _spend_head_start(self, plan: Plan[S]) -> bool:
        """Whether the plan may go ahead of everything else. A full one spends all of the head start."""
        allowed = self._head_start > 0
        self._head_start -= max(1, _HEAD_START_STEPS * (self._step_tokens - plan.budget) // self._step_tokens)
        return allowed

    def _serve(self, sequence: S, plan: Plan[S], admitted: bool) -> None:
        start = sequence.computed
        stop = min(len(sequence.tokens), start + min(1 + plan.budget, plan.rows_left))
        plan.spans.append(Span(sequence, start, stop))
        plan.budget -= stop - start - 1
        plan.rows_left -= stop - start
        plan.rows += stop - start
        if stop - start > 1 or admitted:  # generated tokens are seldom shared, so they wait for the sequence's end
            plan.prefilling = True
            self.pool.publish(sequence.table, sequence.tokens, stop)

    def _admit(self, plan: Plan[S], at: int) -> bool:
        if self.waiting[0].patience > 0:
            self._promote_longest()
        sequence, running = self.waiting[0], self.running
        # A little is kept back for those ahead to grow into, or the newcomer would be preempted at once.
        spare = min(at, self.pool.size // 16)
        while not (opened := self.pool.open(sequence.table, sequence.tokens, sequence.logits_from, spare)):
            if self.reclaim(sequence.rank[0] + 1 if running else URGENT):
                continue
            if at == len(running) or running[-1].rank[0] <= sequence.rank[0]:
                return False
            if self._written and not self._could_fit(sequence, at, spare):
                return False
            self._preempt_last()
        sequence.computed, copy = opened
        if copy:
            plan.copies.append(copy)
        if sequence.found_cached is None:
            sequence.found_cached = sequence.computed
        running.insert(at, self.waiting.pop(0))
        return True

    def _promote_longest(self) -> None:
        """Start long answers before short ones, so that a run does not end in many steps of few rows.

        Only sequences of one tenant change places, so each tenant keeps its turns.
        """
        waiting, tenant = self.waiting, self.waiting[0].table.tenant
        turns = [at for at, other in enumerate(waiting[: self._slots]) if other.table.tenant == tenant]
        peers = [waiting[at] for at in turns]
        longest = max(peers, key=_length_class)
        longest.patience, passed = 0, peers[: peers.index(longest)]
        for other in passed:
            other.patience -= 1
        ranks = [other.rank for other in (*passed, longest)]
        for at, rank, sequence in zip(turns, ranks, (longest, *passed), strict=False):
            waiting[at], sequence.rank = sequence, rank

    def _could_fit(self, sequence: S, at: int, spare: int) -> bool:
        """Preempting cannot free the pages that the suspended step writes. If they are too many, it ends first."""
        kept = self._written.union(*(ahead.table.pages for ahead in self.running[:at]))
        return len(kept) + pages_for(len(sequence.tokens)) + spare <= self.pool.size

    def _make_room(self, sequence: S) -> bool:
        """Find a page for the sequence's newest token. False if it had to give way itself."""
        tokens, table = len(sequence.tokens), sequence.table
        while tokens > len(table.pages) * PAGE_TOKENS and not self.pool.grow(table, tokens):
            if self.reclaim(self.running[-1].rank[0] if len(self.running) > 1 else URGENT):
                continue
            if self._preempt_last() is sequence:
                return False
        return True

    def _preempt_last(self) -> S:
        victim = self.running.pop()
        if span := self._suspended.pop(victim, None):
            self._void(span)
        else:
            self.pool.close(victim.table, victim.tokens, victim.computed)
        victim.computed = 0
        insort(self.waiting, victim, key=_rank)
        self.preemptions += 1
        return victim

    def _void(self, span: Span[S]) -> None:
        """Take the pages from under a span of the suspended step, which goes on to compute nonsense in its rows.

        No other span reads that: within a step, a sequence shares only from those of lower rank, which go later.
        """
        plan, written = self._open, span.written_pages
        assert plan
        span.void = True
        if plan.copies and plan.copies[-1].target == written[0]:
            self.pool.drop(plan.copies.pop().source)
        self.pool.withdraw(span.sequence.table, span.sequence.tokens, written)
        plan.orphans += written
