"""What a job asks for: OpenAI-shaped bodies, with OpenAI's defaults.

A parameter that is not declared here is refused by name, never ignored. A null means the default.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, cast

import msgspec
from msgspec import Meta

from jetfarm.errors import InvalidJob
from jetfarm.protocol import limits
from jetfarm.protocol.tools import CallId, EarlierCall, Function, NamedTool, ResponseFormat, Tool, with_schemas_as_text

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
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: Note | None = None
    tool_calls: Annotated[list[EarlierCall], Meta(max_length=limits.TOOLS)] | None = None
    tool_call_id: CallId | None = None

    def __post_init__(self) -> None:
        if self.content is None and not self.tool_calls:
            raise ValueError("Object missing required field `content`")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("Only an assistant's message may have `tool_calls`")
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("Object missing required field `tool_call_id`")
        if self.role != "tool" and self.tool_call_id is not None:
            raise ValueError("Only a tool's message may have a `tool_call_id`")

    @property
    def said(self) -> str:
        """The content alone."""
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content or ())

    @property
    def text(self) -> str:
        """All that the model reads of it: the content, and any calls."""
        if not self.tool_calls:
            return self.said
        return self.said + "".join(f"\n{call.function.name}({call.function.arguments})" for call in self.tool_calls)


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
    response_format: ResponseFormat | None = None

    def __post_init__(self) -> None:
        if self.min_tokens and self.structured:
            raise ValueError("`min_tokens` cannot be kept with `response_format` or `tools`, which say where to end")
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
    def answer_schema(self) -> str | None:
        """The JSON schema that the answer's text must meet."""
        if self.response_format is None or self.response_format.type == "text":
            return None
        given = self.response_format.json_schema
        return (given and given.schema) or '{"type":"object"}'

    @property
    def callable_functions(self) -> list[Function]:
        """Those that the answer may call."""
        return []

    @property
    def structured(self) -> bool:
        """Whether the answer must keep to a grammar."""
        return self.answer_schema is not None or bool(self.callable_functions)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


class ChatBody(Generation, frozen=True, kw_only=True):
    messages: Messages
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Tool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        names = [tool.function.name for tool in self.tools or ()]
        if len(set(names)) < len(names):
            raise ValueError(f"`tools` has two functions named {max(names, key=names.count)!r}")
        if self.must_call and not self.callable_functions:
            raise ValueError("`tool_choice` asks for a function that `tools` does not have")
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

    @property
    def callable_functions(self) -> list[Function]:
        if not self.tools or self.tool_choice == "none":
            return []
        named = None if isinstance(self.tool_choice, str) else self.tool_choice.function.name
        return [tool.function for tool in self.tools if named in (None, tool.function.name)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        """A named function is called once."""
        return self.parallel_tool_calls and isinstance(self.tool_choice, str)


class CompletionBody(Generation, frozen=True, kw_only=True):
    prompt: str | Annotated[list[Count], Meta(min_length=1)]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    max_tokens: Count | None = None

    def __post_init__(self) -> None:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("`max_tokens` of 0 needs `echo` to be true")
        super().__post_init__()

    @property
    def token_limit(self) -> int:
        return COMPLETION_MAX_TOKENS if self.max_tokens is None else self.max_tokens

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


class RerankBody(_Body, frozen=True, kw_only=True):
    """A score for each document, in the documents' order: how well it answers the query."""

    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str], Meta(min_length=1, max_length=limits.RERANK_DOCUMENTS)]


Body = ChatBody | CompletionBody | ScoreBody | EmbedBody | RerankBody
KINDS: Mapping[str, type[Body]] = {
    "chat": ChatBody,
    "completion": CompletionBody,
    "score": ScoreBody,
    "embed": EmbedBody,
    "rerank": RerankBody,
}


def sort_of(kind: str) -> str:
    """What a model must do to serve this kind: generate, embed or rerank."""
    return kind if kind in ("embed", "rerank") else "generate"


def prompt_of(body: ChatBody | CompletionBody | ScoreBody) -> str | list[int] | tuple[Message, ...]:
    """What the model reads first: a text, token ids, or messages for its chat template.

    Tools stand as a first message of about their size.
    """
    if isinstance(body, ChatBody) and body.tools:
        return (Message("system", "\n".join(tool.text for tool in body.tools)), *body.messages)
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
        if isinstance(fields, dict) and ("response_format" in fields or "tools" in fields):
            fields = with_schemas_as_text(fields)
        body: Body = msgspec.convert(fields, KINDS[kind])
    except (msgspec.ValidationError, ValueError) as error:
        cause = str(error).replace("`$", "`body").replace("Object contains unknown field", "Unsupported parameter")
        raise InvalidJob(f"Invalid {kind} job: {cause[: limits.ERROR_CHARS]}") from None
    return body
