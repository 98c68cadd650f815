"""Which jobs could be refused, judged without tokenising them: a text has no more tokens than bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jetfarm.errors import InvalidJob
from jetfarm.protocol.bodies import Body, EmbedBody, Message, RerankBody, ScoreBody, prompt_of
from jetfarm.workers.engines.counting import Counter, answer_room

_SLACK_TOKENS = 8  # for each text: pieces may tokenise differently side by side
_SHORTEST_PREFIX = 128
_CALL_CHARS = 96  # a call to the tokenizer or the template takes about as long as this many characters
_MOST_SHAPES = 1024


class Glance(NamedTuple):
    work: int  # of counting it, in characters
    text: str
    doubt: int  # 0 if it surely fits; else by how many times it could exceed the context, rounded up


class Screen:
    """For one model's jobs."""

    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._limit = counter.context_tokens
        self._added: dict[tuple[str, ...], int | None] = {}  # by the roles of the messages; None if they are refused
        self._fitted = ""
        self._prefix, self._prefix_saves = "", 0

    def glance(self, body: Body) -> Glance:
        chat: Sequence[Message] = ()
        rest, odd = 0, False
        if isinstance(body, EmbedBody):
            inputs = body.inputs
            work = sum(map(len, inputs)) + _CALL_CHARS * len(inputs)
            texts = [each for each in inputs if isinstance(each, str)]
            text, odd = max(texts, key=_bytes, default=""), not texts
        elif isinstance(body, RerankBody):
            work = len(body.query) + sum(map(len, body.documents)) + _CALL_CHARS * (1 + len(body.documents))
            text = f"{body.query}\n{max(body.documents, key=_bytes)}"
        else:
            given = prompt_of(body)
            if isinstance(given, tuple):
                chat, text = given, "\n".join([message.text for message in given])
                odd = any(message.name for message in given)
            else:
                text, odd = (given, False) if isinstance(given, str) else ("", True)
            work = (len(text) or len(given)) + _CALL_CHARS * (1 + len(chat))
            if isinstance(body, ScoreBody):
                choices = "".join(body.choices)
                work += len(choices) + _CALL_CHARS * len(body.choices)
                rest = max(map(len if choices.isascii() else _bytes, body.choices))
                odd = odd or "" in body.choices
            else:
                rest = answer_room(body)
                odd = odd or bool(body.logit_bias)
        added = self._added_tokens(chat)
        most = _bytes(text) + rest + (added or 0)
        if self._limit is None or most <= self._limit:
            return Glance(work, text, odd or added is None)
        if text.startswith(self._prefix):
            most -= self._prefix_saves
        return Glance(work, text, -(-most // self._limit) if most > self._limit else odd or added is None)

    def note_fit(self, text: str) -> None:
        """Learn from a doubtful job that fitted: a long shared instruction should not make every row doubtful."""
        prefix, self._fitted = text[: common_length(text, self._fitted)], text
        if len(prefix) >= _SHORTEST_PREFIX and prefix != self._prefix:
            self._prefix = prefix
            self._prefix_saves = max(0, _bytes(prefix) - self._counter.tokens_in(prefix) - _SLACK_TOKENS)

    def _added_tokens(self, chat: Sequence[Message]) -> int | None:
        roles = tuple([message.role for message in chat])
        if roles not in self._added:
            if len(self._added) >= _MOST_SHAPES:
                self._added.clear()
            try:
                self._added[roles] = self._counter.added_tokens(chat) + _SLACK_TOKENS * (len(chat) or 1)
            except InvalidJob:
                self._added[roles] = None
        return self._added[roles]


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """By halving, since slices compare far faster than a loop runs."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
