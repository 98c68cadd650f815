"""A step's spans in the order of their rows, kept from one step to the next.

Most spans of a busy engine decode one token after another. Such a span stays a member, with all that the batch and the
sampler need of it ready packed, so a step joins those bytes and works on columns. Nothing is worked out for one span
unless it is new, has a draft, needs a page, meets an end token or its limit, or is watched.
"""

import struct
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress
from operator import attrgetter, getitem

import numpy as np

from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.generation import Answer
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, Tokens, pages_for
from jetfarm.workers.engines.torch.recitals import Recital
from jetfarm.workers.engines.torch.sampling import Draw, Draws
from jetfarm.workers.engines.torch.scheduler import Plan, Sequence, Span, Steady
from jetfarm.workers.engines.torch.scoring import Branch

# Of a span: its start less the lineup's step, which stays the same as both grow; its rows, those that need logits, and
# those that sample; the start from which its steps are events; and whether its job streams.
_SHAPE = struct.Struct("=6i")
_KINDS: dict[type[Sequence], int] = {Answer: 0, Branch: 1, Recital: 2}


class Member:
    __slots__ = ("knobs", "pair", "samples", "sequence", "shape", "span", "table", "tokens")

    def __init__(self, span: Span[Sequence]) -> None:
        assert isinstance(span.sequence, Answer | Branch | Recital)
        self.span, self.sequence, self.tokens = span, span.sequence, span.sequence.tokens
        self.pair = span, span.sequence

    def pack(self, step: int) -> None:
        span, sequence = self.pair
        rows, logit_rows, calm_until = span.stop - span.start, span.logit_rows, 0
        self.table = array("i", sequence.table.pages[: pages_for(span.stop)])
        self.samples, self.knobs = 0, b""
        if isinstance(sequence, Answer) and logit_rows:
            self.samples, self.knobs = logit_rows, sequence.knobs * logit_rows
            if rows == 1 and not sequence.watched:
                calm_until = span.start + sequence.tokens_left - 1
        self.shape = _SHAPE.pack(span.start - step, rows, logit_rows, self.samples, calm_until, sequence.job.stream)

    @property
    def can_stay(self) -> bool:
        """Whether, after an event, its next span is this one moved on by a token."""
        span, sequence = self.pair
        if span.void or not self.samples or not isinstance(sequence, Answer) or sequence.finished:
            return False
        return len(self.tokens) == span.stop + 1 == span.start + 2


def _order(span: Span[Sequence]) -> tuple[int, list[int]]:
    """By kind, since each reads its logits in its own way. Then by pages, so that common prefixes are neighbours."""
    return _KINDS[type(span.sequence)], span.sequence.table.pages


_pair, _tokens, _shape = attrgetter("pair"), attrgetter("tokens"), attrgetter("shape")
_table, _knobs, _draft = attrgetter("table"), attrgetter("knobs"), attrgetter("draft")


class Lineup:
    """Each step calls `join`, `lay_out`, `take` and `advance`, in that order."""

    def __init__(self) -> None:
        self.newcomers: list[Member] = []
        self._members: list[Member] = []
        self._spans: list[Span[Sequence]] = []  # theirs
        self._growing: list[Member] = []  # those whose next token begins a page
        self._step = 0

    @property
    def steady(self) -> Steady[Sequence]:
        """Between steps: what the scheduler need not work out again."""
        return Steady(self._spans, [member.sequence for member in self._growing])

    def join(self, plan: Plan[Sequence]) -> list[tuple[Span[Sequence], Answer]]:
        """Take in the plan's new spans, and put its spans in order. Returns those that sample."""
        if not plan.carried:
            self._spans, self._members, self._growing = [], [], []
        for member in self._growing:
            member.table.append(member.sequence.table.pages[len(member.table)])
        self.newcomers = [Member(span) for span in sorted(plan.spans[plan.carried :], key=_order)]
        silent, at = [], 0
        for member in self.newcomers:
            at = bisect_left(self._spans, _order(member.span), at, key=_order)
            self._spans.insert(at, member.span)
            self._members.insert(at, member)
            if not isinstance(member.sequence, Answer) or not member.span.logit_rows:
                silent.append(at)
            at += 1
        plan.spans = self._spans.copy()
        ready = list(map(_pair, self._members))
        for at in reversed(silent):
            del ready[at]
        return ready

    def lay_out(self, plan: Plan[Sequence]) -> tuple[Batch, Draws]:
        """The rows of the step, now that it has its drafts."""
        members = self._members
        drafted = compress(members, map(_draft, self._spans)) if plan.drafted else ()
        for member in {*self.newcomers, *drafted}:
            member.pack(self._step)
        shapes = np.frombuffer(b"".join(map(_shape, members)), np.int32).reshape(len(members), -1).T.copy()
        starts, counts, logit_counts, self._samples, calm_until, self._streams = shapes
        starts += self._step
        self._calm, self._filling = starts < calm_until, starts % PAGE_TOKENS == PAGE_TOKENS - 1
        tokens = array("i", map(getitem, map(_tokens, members), starts.tolist()))
        if len(longer := (counts > 1).nonzero()[0]):
            tokens = _spliced(tokens, ((at, self._spans[at]) for at in longer.tolist()))
        tables = np.frombuffer(bytearray().join(map(_table, members)), np.int32)
        batch = Batch.joined(tokens, starts, counts, logit_counts, tables, plan.copies)
        owners = np.arange(len(members)).repeat(self._samples)
        positions = batch.positions[batch.logit_rows[: len(owners)]] + 1

        def draw(row: int) -> Draw:
            span, answer = members[owners[row]].pair
            assert isinstance(answer, Answer)
            guessed = span.draft and span.draft[: positions[row] - len(answer.tokens)]
            return Draw(answer.job.settings, answer.noise_key, answer.tokens, guessed, answer.guide)

        return batch, Draws.packed(draw, b"".join(map(_knobs, members)), positions)

    def take(self, tokens: list[int], voided: bool) -> list[tuple[Member, int]]:
        """Append each sampled token that is no event. Returns the other members, each with its first sample's row."""
        rows, calm = self._samples.cumsum() - self._samples, self._calm
        if voided:
            calm[:] = False
        elif np.count_nonzero(calm):
            sampled, answer = np.array(tokens).take(rows, mode="clip"), self._members[0].sequence
            assert isinstance(answer, Answer)
            for token in {-1, *answer.job.settings.end_tokens}.intersection(tokens):
                calm &= sampled != token
            histories = map(_tokens, compress(self._members, calm.tolist()))
            deque(map(array.append, histories, sampled[calm].tolist()), maxlen=0)
        events = (~calm).nonzero()[0]
        self._events: list[int] = events.tolist()
        return [(self._members[at], row) for at, row in zip(self._events, rows[events].tolist(), strict=True)]

    def streaming(self) -> Iterator[Member]:
        """Those that sampled for a stream."""
        return map(self._members.__getitem__, (self._streams * self._samples).nonzero()[0].tolist())

    def advance(self, row_s: float) -> None:
        """Charge each job for its rows, and move the spans that stay on to their next token."""
        members, leaving = self._members, [at for at in self._events if not self._members[at].can_stay]
        self._filling[leaving] = False
        self._growing = [members[at] for at in self._filling.nonzero()[0].tolist()]
        for at in reversed(leaving):
            span, sequence = members[at].pair
            sequence.job.busy_s += (span.stop - span.start) * row_s
            del members[at], self._spans[at]
        for span, sequence in map(_pair, members):
            span.start = sequence.logits_from = span.stop
            span.stop += 1
            sequence.job.busy_s += row_s
        self._step += 1


def _spliced(firsts: Tokens, longer: Iterable[tuple[int, Span[Sequence]]]) -> Tokens:
    """Every row's token, from each span's first and the spans that have more."""
    tokens, taken = array("i"), 0
    for at, span in longer:
        tokens += firsts[taken:at]
        tokens += span.sequence.tokens[span.start : span.stop]
        tokens.extend(span.draft)
        taken = at + 1
    return tokens + firsts[taken:]
