"""What a job asks for: OpenAI-shaped bodies, with OpenAI's defaults.

A parameter that is not declared here is refused by name, never ignored. A null means the default.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, cast

import msgspec
from msgspec import Meta

from jetfarm.errors import InvalidJob
from jetfarm.protocol import limits

Count = Annotated[int, Meta(ge=0, le=limits.TOKEN_COUNT)]
Positive = Annotated[int, Meta(ge=1, le=limits.TOKEN_COUNT)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(min_length=1, max_length=limits.STOP_CHARS)]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Note = Annotated[str, Meta(max_length=limits.METADATA_CHARS)]
TokenKey = Annotated[str, Meta(pattern=r"^[0-9]{1,10}\Z")]

COMPLETION_MAX_TOKENS = 16


class TextPart(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: Note | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


Messages = Annotated[list[Message], Meta(min_length=1, max_length=limits.MESSAGES)]


class _Body(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    truncate: bool = False  # cut tokens from the middle of a prompt that is too long, rather than fail
    user: Note | None = None
    metadata: Annotated[dict[Note, Note], Meta(max_length=limits.METADATA_KEYS)] | None = None


class Generation(_Body, frozen=True, kw_only=True):
    """The parameters that chat and completion jobs share."""

    max_tokens: Positive | None = None
    min_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=limits.TOKEN_COUNT)] = 0  # 0 and -1 mean no limit
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=10)] = 1.0
    logit_bias: (
        Annotated[dict[TokenKey, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=limits.LOGIT_BIASES)] | None
    ) = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.STOP_STRINGS)] | None = None

    def __post_init__(self) -> None:
        if self.token_limit is not None and self.min_tokens > self.token_limit:
            raise ValueError(f"`min_tokens` is {self.min_tokens}, above the `max_tokens` of {self.token_limit}")

    @property
    def token_limit(self) -> int | None:
        """The most tokens that a choice may have; None runs to the end of the context."""
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many likeliest tokens to report beside each chosen one; None wants no logprobs at all."""
        return None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


class ChatBody(Generation, frozen=True, kw_only=True):
    messages: Messages
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        if self.max_tokens is not None and self.max_completion_tokens not in (None, self.max_tokens):
            raise ValueError("`max_tokens` and `max_completion_tokens` differ; give one of them")
        super().__post_init__()

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionBody(Generation, frozen=True, kw_only=True):
    prompt: str | Annotated[list[Count], Meta(min_length=1)]
    logprobs: TopLogprobs | None = None
    echo: bool = False

    @property
    def token_limit(self) -> int:
        return self.max_tokens or COMPLETION_MAX_TOKENS

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class ScoreBody(_Body, frozen=True, kw_only=True):
    """The summed logprob of each choice: as raw text after `prompt`, or as the start of the answer to `messages`."""

    prompt: str | None = None
    messages: Messages | None = None
    choices: Annotated[list[str], Meta(min_length=1, max_length=limits.SCORE_CHOICES)]

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("it needs either `prompt` or `messages`, and not both")


class EmbedBody(_Body, frozen=True, kw_only=True):
    """A vector for each input. `input` is a text, its token ids, or a list of either."""

    input: str | Annotated[list[Count | str | list[Count]], Meta(min_length=1)]
    dimensions: Positive | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.input, str) and len({type(each) for each in self.input}) > 1:
            raise ValueError("`input` mixes texts and token ids")
        if len(self.inputs) > limits.EMBED_INPUTS:
            raise ValueError(f"`input` has {len(self.inputs):,} entries, and the limit is {limits.EMBED_INPUTS:,}")
        if not all(self.inputs):
            raise ValueError("`input` holds an empty entry")

    @property
    def inputs(self) -> list[str | list[int]]:
        one = isinstance(self.input, str) or isinstance(self.input[0], int)
        return cast(list[str | list[int]], [self.input] if one else self.input)


Body = ChatBody | CompletionBody | ScoreBody | EmbedBody
KINDS: Mapping[str, type[Body]] = {
    "chat": ChatBody,
    "completion": CompletionBody,
    "score": ScoreBody,
    "embed": EmbedBody,
}


def prompt_of(body: ChatBody | CompletionBody | ScoreBody) -> str | list[int] | tuple[Message, ...]:
    """What the model reads first: a text, token ids, or messages for its chat template."""
    if not isinstance(body, CompletionBody) and body.messages:
        return tuple(body.messages)
    return "" if isinstance(body, ChatBody) else body.prompt or ""


def parse_body(kind: str, fields: object) -> Body:
    """Check a decoded map against its kind. Raises InvalidJob with the field and the cause."""
    if kind not in KINDS:
        raise InvalidJob(f"The kind {kind[:40]!r} is not one of: {', '.join(KINDS)}.", "unsupported_kind")
    if isinstance(fields, dict):
        fields = {name: value for name, value in fields.items() if value is not None}
        if isinstance(bias := fields.get("logit_bias"), dict):  # JSON has only text keys; Python and msgpack allow ints
            fields["logit_bias"] = {str(token): value for token, value in bias.items()}
    try:
        body: Body = msgspec.convert(fields, KINDS[kind])
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = str(error).replace("`$", "`body").replace("Object contains unknown field", "Unsupported parameter")
        raise InvalidJob(f"Invalid {kind} job: {cause[: limits.ERROR_CHARS]}") from None
    return body
