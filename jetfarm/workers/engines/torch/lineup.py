"""A step's spans in the order of their rows, kept from one step to the next.

Most spans of a busy engine decode one token after another. Such a span keeps its seat, where all that the batch and
the sampler need of it lies packed, so a step joins the seats and works on columns. A span is looked at only on an
event: it is new, has a draft, fills its page, meets an end token or its limit, or has stop strings or logprobs.
"""

import struct
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from operator import attrgetter, getitem

import numpy as np

from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.generation import Answer
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, pages_for
from jetfarm.workers.engines.torch.sampling import Draw, Draws
from jetfarm.workers.engines.torch.scheduler import Plan, Sequence, Span
from jetfarm.workers.engines.torch.scoring import Branch

# Of a span: its start less the lineup's step, which stays the same as both grow; its rows, those that need logits, and
# those that sample; its pages; the start from which its steps are events; and whether its job streams.
_SHAPE = struct.Struct("=7i")


class Seat:
    __slots__ = ("draws", "knobs", "pair", "sequence", "shape", "span", "table", "tokens")

    def __init__(self, span: Span[Sequence]) -> None:
        assert isinstance(span.sequence, Answer | Branch)
        self.span, self.sequence, self.tokens = span, span.sequence, span.sequence.tokens
        self.pair = span, span.sequence

    def pack(self, step: int) -> None:
        span, sequence = self.span, self.sequence
        pages, calm_until = pages_for(span.stop), 0
        self.table = array("i", sequence.table.pages[:pages]).tobytes()
        self.draws: list[Draw] = []
        self.knobs = b""
        if isinstance(sequence, Answer) and span.stop > sequence.logits_from:
            draft, settings = span.draft, sequence.job.settings
            self.draws = [Draw(settings, sequence.noise_key, self.tokens, draft[:at]) for at in range(len(draft) + 1)]
            self.knobs = sequence.knobs * len(self.draws)
            if span.stop - span.start == 1 and not sequence.watched:
                calm_until = min(pages * PAGE_TOKENS - 1, span.start + sequence.tokens_left - 1)
        rows = span.stop - span.start, span.logit_rows, len(self.draws)
        self.shape = _SHAPE.pack(span.start - step, *rows, pages, calm_until, sequence.job.stream)

    @property
    def can_stay(self) -> bool:
        """Whether, after an event, its next span is this one moved on by a token."""
        span, sequence = self.span, self.sequence
        if span.void or not isinstance(sequence, Answer) or sequence.finished:
            return False
        return len(self.tokens) == span.stop + 1 == span.start + 2 and span.stop % PAGE_TOKENS > 0


def _order(span: Span[Sequence]) -> tuple[bool, list[int]]:
    """Answers first, since they sample. Then by pages, which makes neighbours of those with a common prefix."""
    return isinstance(span.sequence, Branch), span.sequence.table.pages


_pair, _tokens, _shape = attrgetter("pair"), attrgetter("tokens"), attrgetter("shape")
_table, _knobs, _draws = attrgetter("table"), attrgetter("knobs"), attrgetter("draws")


class Lineup:
    """Each step calls `seat`, `lay_out`, `take` and `advance`, in that order."""

    def __init__(self) -> None:
        self.spans: list[Span[Sequence]] = []  # between steps: those that kept their seats
        self.newcomers: list[Seat] = []
        self._seats: list[Seat] = []
        self._step = 0

    def seat(self, plan: Plan[Sequence]) -> list[tuple[Span[Sequence], Answer]]:
        """Seat the plan's new spans, and put its spans in order. Returns those that sample."""
        if not plan.carried:
            self.spans, self._seats = [], []
        self.newcomers = [Seat(span) for span in sorted(plan.spans[plan.carried :], key=_order)]
        silent, at = [], 0
        for seat in self.newcomers:
            at = bisect_left(self.spans, _order(seat.span), at, key=_order)
            self.spans.insert(at, seat.span)
            self._seats.insert(at, seat)
            if isinstance(seat.sequence, Branch) or not seat.span.logit_rows:
                silent.append(at)
            at += 1
        plan.spans = self.spans.copy()
        ready = list(map(_pair, self._seats))
        for at in reversed(silent):
            del ready[at]
        return ready

    def lay_out(self, plan: Plan[Sequence]) -> tuple[Batch, Draws]:
        """The rows of the step, now that it has its drafts."""
        seats = self._seats
        drafted = [seats[bisect_left(self.spans, _order(span), key=_order)] for span in plan.drafted]
        for seat in {*self.newcomers, *drafted}:
            seat.pack(self._step)
        shapes = np.frombuffer(b"".join(map(_shape, seats)), np.int32).reshape(len(seats), -1).T.copy()
        starts, counts, logit_counts, self._samples, page_counts, calm_until, self._streams = shapes
        starts += self._step
        self._calm = starts < calm_until
        tokens = array("i", map(getitem, map(_tokens, seats), starts.tolist()))
        if len(longer := (counts > 1).nonzero()[0]):
            tokens = _spliced(tokens, ((at, self.spans[at]) for at in longer.tolist()))
        tables = np.frombuffer(bytearray().join(map(_table, seats)), np.int32)
        batch = Batch.joined(tokens, starts, counts, logit_counts, page_counts, tables, plan.copies)
        draws = list(chain.from_iterable(map(_draws, seats)))
        positions = batch.positions[batch.logit_rows[: len(draws)]] + 1
        return batch, Draws.packed(draws, b"".join(map(_knobs, seats)), positions)

    def take(self, tokens: list[int], voided: bool) -> list[tuple[Seat, int]]:
        """Append each sampled token that is no event. Returns the other seats, each with its first sample's row."""
        rows, calm = self._samples.cumsum() - self._samples, self._calm
        if voided:
            calm[:] = False
        elif tokens and np.count_nonzero(calm):
            sampled = np.array(tokens).take(rows, mode="clip")
            for token in {-1, *self._seats[calm.argmax()].draws[0].settings.end_tokens}.intersection(tokens):
                calm &= sampled != token
            histories = map(_tokens, compress(self._seats, calm.tolist()))
            deque(map(array.append, histories, sampled[calm].tolist()), maxlen=0)
        events = (~calm).nonzero()[0]
        self._events: list[int] = events.tolist()
        return [(self._seats[at], row) for at, row in zip(self._events, rows[events].tolist(), strict=True)]

    def streaming(self) -> Iterator[Seat]:
        return compress(self._seats, (self._streams * self._samples).tolist())

    def advance(self, row_s: float) -> None:
        """Charge each job for its rows, and move the spans that stay on to their next token."""
        for at in reversed(self._events):
            if not (seat := self._seats[at]).can_stay:
                seat.sequence.job.busy_s += (seat.span.stop - seat.span.start) * row_s
                del self._seats[at], self.spans[at]
        for span, sequence in map(_pair, self._seats):
            span.start = sequence.logits_from = span.stop
            span.stop += 1
            sequence.job.busy_s += row_s
        self._step += 1


def _spliced(firsts: "array[int]", longer: Iterable[tuple[int, Span[Sequence]]]) -> "array[int]":
    """Every row's token, from each span's first and the spans that have more."""
    tokens, taken = array("i"), 0
    for at, span in longer:
        tokens += firsts[taken:at]
        tokens += span.sequence.tokens[span.start : span.stop]
        tokens.extend(span.draft)
        taken = at + 1
    return tokens + firsts[taken:]
