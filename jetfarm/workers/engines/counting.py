"""What a job would be charged, told without running it. Nothing here imports a tokenizer."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from jetfarm.errors import InvalidJob
from jetfarm.protocol.bodies import Body, EmbedBody, Generation, Message, RerankBody, ScoreBody, prompt_of
from jetfarm.workers.engines.upstream.payloads import BYTES_PER_TOKEN, MESSAGE_TOKENS, guess_tokens

TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True, slots=True)
class Count:
    prompt_tokens: int
    answer_tokens: int | None  # the most; None if nothing is known to end the answer
    context: Sequence[int] = ()  # what the next job may share


class Counter(Protocol):
    @property
    def context_tokens(self) -> int | None: ...

    def sort(self) -> str | None:
        """Whether the torch engine would generate, embed or rerank with the model, if that is known."""

    def count(self, body: Body) -> Count:
        """Raises InvalidJob where the engine would refuse the job."""

    def tokens_in(self, text: str) -> int: ...

    def added_tokens(self, chat: Sequence[Message]) -> int:
        """About how many tokens stand around these messages' texts, or around a plain text if there are none."""

    def render(self, chat: Sequence[Message]) -> str | None:
        """As the model will see them, if that is known."""


@dataclass(frozen=True, slots=True)
class Guesser:
    """Goes by the text's size, as the upstream engine does for a provider that reports no usage."""

    context_tokens: int | None

    def sort(self) -> None:
        return None

    def count(self, body: Body) -> Count:
        if isinstance(body, EmbedBody):
            return Count(sum(self._fit(guess_tokens(each), 0, body.truncate) for each in body.inputs), 0)
        if isinstance(body, RerankBody):
            query = guess_tokens(body.query)
            return Count(sum(self._fit(query + guess_tokens(each), 0, body.truncate) for each in body.documents), 0)
        if isinstance(given := prompt_of(body), tuple):
            given = "".join("\0" * MESSAGE_TOKENS * BYTES_PER_TOKEN + message.text for message in given)
        context = _pieces(given) if isinstance(given, str) else given
        if isinstance(body, ScoreBody):
            choices = [guess_tokens(choice) for choice in body.choices]
            if 0 in choices:
                raise InvalidJob(f"Choice {choices.index(0)} is empty, so it has no tokens to score.")
            tokens = self._fit(len(context), max(choices), body.truncate)
            return Count(tokens + sum(choices), 0, context[:tokens])
        tokens = self._fit(len(context), answer_room(body), body.truncate)
        most = body.token_limit
        if most is None:
            most = self.context_tokens and self.context_tokens - tokens
        return Count(tokens, most and most * body.n, context[:tokens])

    def tokens_in(self, text: str) -> int:
        return guess_tokens(text)

    def added_tokens(self, chat: Sequence[Message]) -> int:
        return MESSAGE_TOKENS * len(chat)

    def render(self, chat: Sequence[Message]) -> None:
        return None

    def _fit(self, tokens: int, rest: int, truncate: bool) -> int:
        limit = self.context_tokens
        if limit is None or tokens + rest <= limit:
            return tokens
        if truncate and rest < limit:
            return limit - rest
        more = f" and the answer up to {rest:,}" if rest else ""
        raise InvalidJob(f"The prompt is about {tokens:,} tokens{more}, but the model takes {limit:,}.", TOO_LONG)


def answer_room(body: Generation) -> int:
    """How much of the context a prompt must leave free."""
    return max(1, body.min_tokens) if body.token_limit is None else body.token_limit


def _pieces(text: str) -> Sequence[int]:
    """Stand-ins for its tokens."""
    data = text.encode(errors="replace") or b"\0"
    return array("I", data + bytes(-len(data) % BYTES_PER_TOKEN))
