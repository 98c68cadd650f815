"""One answer's way through its grammar: which tokens may come next, and which must.

What is allowed follows from the answer's tokens alone, however they were reached: sampled, forced, drafted or replayed.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jetfarm.protocol.results import Error
from jetfarm.workers.engines.grammars import explained

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True, slots=True)
class Alphabet:
    """What a guide needs to know of the model's tokens."""

    size: int  # of the logits
    end_tokens: Collection[int]
    end_token: int  # the one that closes a complete answer

    @property
    def mask_bytes(self) -> int:
        return -(-self.size // 32) * 4


@dataclass(slots=True)
class _Place:
    forced: Sequence[int]  # the tokens that must follow, if any
    mask: bytes | None = None


class Guide:
    """For one thread at a time. The matcher may stand ahead of the answer, on a draft, and is taken back when wrong."""

    def __init__(self, matcher: "LLMatcher", alphabet: Alphabet, grammar: str) -> None:
        self._matcher = matcher
        self._grammar = grammar
        self._alphabet = alphabet
        self._ahead: list[int] = []
        self._places = [self._new_place()]  # at the answer's end, and behind each token ahead

    @property
    def forced(self) -> Sequence[int]:
        return self._places[0].forced

    @property
    def error(self) -> Error | None:
        if not self._matcher.is_error():
            return None
        return Error("invalid_job", explained(self._matcher.get_error(), self._grammar))

    def take(self, token: int) -> bool:
        """The answer has gained the token. After False, there is an `error`."""
        if not self._ahead or self._ahead[0] != token:
            self._back_to(0)
            self._push(token)
        del self._ahead[0], self._places[0]
        return not self._matcher.is_error()

    def allowed(self, draft: Sequence[int]) -> int:
        """How many of the draft's tokens may follow the answer. An end token does not count: nothing follows it."""
        for depth, token in enumerate(draft):
            if depth < len(self._ahead) and self._ahead[depth] == token:
                continue
            self._back_to(depth)
            known = 0 <= token < self._alphabet.size and token not in self._alphabet.end_tokens
            if not known or not self._mask(depth)[token >> 3] >> (token & 7) & 1:
                return depth
            self._push(token)
        return len(draft)

    def mask(self, draft: Sequence[int] = ()) -> bytes:
        """A bit for each token that may follow the allowed part of the draft, the lowest first."""
        return self._mask(self.allowed(draft) if draft else 0)

    def _mask(self, depth: int) -> bytes:
        """Nothing goes ahead of a place that has no mask yet, so the matcher stands there."""
        place, size = self._places[depth], self._alphabet.mask_bytes
        if place.mask is None and place.forced:
            bits = bytearray(size)
            bits[place.forced[0] >> 3] = 1 << (place.forced[0] & 7)
            place.mask = bytes(bits)
        elif place.mask is None:
            place.mask = self._matcher.compute_bitmask()[:size]
        return place.mask

    def _push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._ahead.append(token)
        forced = self._places[-1].forced
        self._places.append(_Place(forced[1:]) if len(forced) > 1 and forced[0] == token else self._new_place())

    def _back_to(self, depth: int) -> None:
        if depth < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - depth)
            del self._ahead[depth:], self._places[depth + 1 :]

    def _new_place(self) -> _Place:
        if self._matcher.is_stopped():
            return _Place([self._alphabet.end_token])
        forced = self._matcher.compute_ff_tokens()
        return _Place(forced if forced and max(forced) < self._alphabet.size else ())
