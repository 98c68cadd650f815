"""A tenant's requests and tokens of the last minute, by the second. Policy only: no I/O and no clock."""

import math
from typing import NamedTuple

import msgspec

from jetfarm.protocol.bodies import Body, EmbedBody, RerankBody, ScoreBody, prompt_of

# A second counts until its very end is a minute old, so no stretch of 60 s holds more than the limit.
COUNTS_S = 61
CHARS_PER_TOKEN = 4
OPEN_ENDED_TOKENS = 512  # assumed of an answer with no `max_tokens`, until it has ended


class Gauge(NamedTuple):
    """One limit, as a request found it."""

    what: str
    limit: int
    used: int
    reset_s: float  # until nothing counts any more
    wait_s: float = 0.0  # until the request would fit

    def headers(self) -> dict[str, str]:
        seconds = math.ceil(self.reset_s)
        return {
            f"x-ratelimit-limit-{self.what}": str(self.limit),
            f"x-ratelimit-remaining-{self.what}": str(max(self.limit - self.used, 0)),
            f"x-ratelimit-reset-{self.what}": f"{seconds // 60}m{seconds % 60}s".removeprefix("0m"),
        }


class Ask(NamedTuple):
    what: str  # requests or tokens
    limit: int
    amount: int  # at most the limit


class Minute(msgspec.Struct):
    """Stored, so a field may be added, but never changed."""

    counts: dict[str, dict[int, int]] = {}  # of requests and of tokens, by Unix second
    writer: str = ""  # or a gateway would take a rival's equal write for its own

    def take(self, asks: list[Ask], now_s: float, writer: str) -> list[Gauge]:
        """Counts all of the asks, unless a gauge says to wait."""
        gauges = [self._gauge(ask, now_s) for ask in asks]
        if any(gauge.wait_s for gauge in gauges):
            return gauges
        second = int(now_s)
        for ask in asks:
            self._add(ask.what, second, ask.amount, writer)
        reset_s = second + COUNTS_S - now_s
        return [Gauge(*ask[:2], gauge.used + ask.amount, reset_s) for ask, gauge in zip(asks, gauges, strict=True)]

    def correct(self, second: int, tokens: int, now_s: float, writer: str) -> None:
        """What was taken in that second proved too few by so many tokens, or too many."""
        if tokens > 0:
            self._add("tokens", int(now_s), tokens, writer)
        elif counted := self.counts.get("tokens", {}).get(second):
            self._add("tokens", second, max(tokens, -counted), writer)

    def _add(self, what: str, second: int, amount: int, writer: str) -> None:
        counts = self.counts.setdefault(what, {})
        if second not in counts:
            counts = self.counts[what] = {at: count for at, count in counts.items() if at + COUNTS_S > second}
        counts[second] = counts.get(second, 0) + amount
        self.writer = writer

    def _gauge(self, ask: Ask, now_s: float) -> Gauge:
        oldest = int(now_s) - COUNTS_S
        counts = {second: count for second, count in self.counts.get(ask.what, {}).items() if second > oldest and count}
        used, wait_s = sum(counts.values()), 0.0
        excess = used + ask.amount - ask.limit
        for second in sorted(counts) if excess > 0 else ():
            if (excess := excess - counts[second]) <= 0:
                wait_s = second + COUNTS_S - now_s
                break
        return Gauge(ask.what, ask.limit, used, max(counts) + COUNTS_S - now_s if counts else 0.0, wait_s)


def estimate(body: Body) -> tuple[int, int]:
    """The tokens that a job asks for, and those that are only assumed besides."""
    if isinstance(body, EmbedBody):
        return sum(map(_tokens, body.inputs)), 0
    if isinstance(body, RerankBody):
        return _tokens(body.query) * len(body.documents) + sum(map(_tokens, body.documents)), 0
    prompt = prompt_of(body)
    tokens = sum(_tokens(message.text) for message in prompt) if isinstance(prompt, tuple) else _tokens(prompt)
    if isinstance(body, ScoreBody):
        return tokens + sum(map(_tokens, body.choices)), 0
    if body.token_limit is None:
        return tokens, OPEN_ENDED_TOKENS * body.n
    return tokens + body.token_limit * body.n, 0


def _tokens(text: str | list[int]) -> int:
    return len(text) // CHARS_PER_TOKEN + 1 if isinstance(text, str) else len(text)
