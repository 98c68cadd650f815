"""The shapes of a provider's answers, read leniently: unknown fields are skipped, and most may be null."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec

from jetfarm.protocol.bodies import Count
from jetfarm.workers.engines.upstream.faults import Blame, Fault, from_event

EVENT_BYTES = 4 * 1024 * 1024


class PromptDetails(msgspec.Struct):
    cached_tokens: Count | None = None


class Usage(msgspec.Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None


class Logprob(msgspec.Struct):
    logprob: float
    token: str = ""
    top_logprobs: "list[Logprob] | None" = None


class Logprobs(msgspec.Struct):
    content: list[Logprob] | None = None  # of a chat; the rest are a completion's
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class Function(msgspec.Struct, frozen=True):
    name: str | None = None
    arguments: str | None = None


class ToolCall(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: Function = Function()


class Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[ToolCall] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | float | None = None  # Together streams a number here, asked or not
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None


class Reply(msgspec.Struct):
    error: Any = None


class Groq(Reply):
    usage: Usage | None = None


class Event(Reply):
    """One event of a stream, or a whole answer."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    x_groq: Groq | None = None


class Vector(msgspec.Struct):
    embedding: list[float] | bytes
    index: int | None = None


class Vectors(Reply):
    data: list[Vector] = []
    usage: Usage | None = None


class Text(Reply, kw_only=True):
    prompt: str


class Tokens(Reply, kw_only=True):
    tokens: list[Count]


class Model(Reply, kw_only=True):
    id: str
    owned_by: str | None = None
    max_model_len: Count | None = None
    context_window: Count | None = None
    context_length: Count | None = None
    max_input_tokens: Count | None = None

    @property
    def context_tokens(self) -> int | None:
        return self.max_model_len or self.context_window or self.context_length or self.max_input_tokens


class Models(Reply, kw_only=True):
    data: Annotated[list[Model], msgspec.Meta(min_length=1)]


R = TypeVar("R", bound=Reply)


def decode(data: bytes, shape: type[R]) -> R:
    """Raises Fault, also for an error that is sent in place of an answer."""
    try:
        reply = msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Fault(Blame.UNKNOWN, f"an answer that is not OpenAI's format: {error}") from None
    if reply.error:
        raise from_event(reply.error)
    return reply


class EventSplitter:
    """Server-sent events, from bytes that arrive cut anywhere."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._is_error = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The data of each event that is now complete. Raises Fault."""
        self._rest += data
        if b"\n" in data:
            *lines, self._rest = self._rest.split(b"\n")
            for line in lines:
                if event := self._take(bytes(line.removesuffix(b"\r"))):
                    yield event
        self._check(len(self._rest))

    def _take(self, line: bytes) -> bytes:
        name, _, value = line.partition(b":")
        if name == b"data":
            self._data.append(value.strip())
            self._size += len(line)
            self._check(0)
        elif name == b"event":
            self._is_error = value.strip() == b"error"
        elif not line:
            event, is_error = b"\n".join(self._data), self._is_error
            self._data, self._size, self._is_error = [], 0, False
            if is_error:
                raise from_event(_leniently(event))
            return event
        return b""

    def _check(self, unfinished: int) -> None:
        if self._size + unfinished > EVENT_BYTES:
            raise Fault(Blame.UNKNOWN, f"an event of over {EVENT_BYTES:,} bytes")


def _leniently(data: bytes) -> object:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return data.decode(errors="replace")
