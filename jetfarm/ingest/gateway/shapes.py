"""What the routes take and give, as types from which `/openapi.json` is made. Nothing is decoded by them.

A request is a job's body with the gateway's parameters added. The fuzzing test holds real responses against the rest.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from jetfarm.ingest.openai_requests import MOST_PROMPTS
from jetfarm.protocol import limits
from jetfarm.protocol.bodies import ChatBody, CompletionBody, Count, EmbedBody, Note, Positive, RerankBody
from jetfarm.protocol.tools import EarlierCall

ModelName = Annotated[str, Meta(min_length=1, max_length=limits.MODEL_BYTES)]
Tier = Literal["priority", "default", "flex"]
AskedTier = Literal["auto", "fast", Tier]
Finish = Literal["stop", "length", "tool_calls"] | None
TokenIds = Annotated[list[Count], Meta(min_length=1)]
Money = Annotated[str, Meta(pattern=r"^[0-9]+(\.[0-9]+)?$")]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class ChatRequest(ChatBody, frozen=True, kw_only=True):
    model: ModelName
    stream: bool = False
    stream_options: StreamOptions | None = None
    service_tier: AskedTier = "auto"
    background: bool = False
    prompt_cache_key: str | None = None
    safety_identifier: Note | None = None
    store: Literal[False] = False
    modalities: Annotated[list[Literal["text"]], Meta(min_length=1, max_length=1)] | None = None
    reasoning_effort: Literal["none"] = "none"
    verbosity: Literal["medium"] = "medium"
    prompt_cache_retention: Literal["in_memory"] = "in_memory"


class CompletionRequest(CompletionBody, frozen=True, kw_only=True):
    model: ModelName
    prompt: Annotated[  # type: ignore[assignment]
        str | Annotated[list[Count | str | TokenIds], Meta(min_length=1)],
        Meta(description=f"A text, its token ids, or a list of up to {MOST_PROMPTS:,} of either."),
    ]
    stream: bool = False
    stream_options: StreamOptions | None = None
    service_tier: AskedTier = "auto"
    background: bool = False
    prompt_cache_key: str | None = None
    safety_identifier: Note | None = None
    suffix: Literal[""] = ""
    best_of: Annotated[Positive | None, Meta(description="It must equal `n`.")] = None


class EmbeddingRequest(EmbedBody, frozen=True, kw_only=True):
    model: ModelName
    encoding_format: Literal["float", "base64"] = "float"
    service_tier: AskedTier = "auto"
    background: bool = False
    prompt_cache_key: str | None = None
    safety_identifier: Note | None = None


class Document(Struct, forbid_unknown_fields=True):
    text: str


class RerankRequest(RerankBody, frozen=True, kw_only=True):
    model: ModelName
    documents: Annotated[  # type: ignore[assignment]
        list[str | Document], Meta(min_length=1, max_length=limits.RERANK_DOCUMENTS)
    ]
    top_n: Annotated[int, Meta(ge=0, description="Only so many of the best are listed; 0 lists all.")] = 0
    return_documents: Annotated[bool, Meta(description="Not with `background`.")] = False
    service_tier: AskedTier = "auto"
    background: bool = False
    prompt_cache_key: str | None = None
    safety_identifier: Note | None = None


class Error(Struct):
    message: str
    type: str
    param: Annotated[str | None, Meta(description="The path of the field at fault.")]
    code: str


class ErrorResponse(Struct):
    error: Error


class PromptDetails(Struct):
    cached_tokens: int


class EmbeddingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class CompletionUsage(EmbeddingUsage):
    completion_tokens: int
    prompt_tokens_details: PromptDetails


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int] | None


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[ChatLogprob]
    refusal: None


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[EarlierCall] = []


class FunctionDelta(Struct):
    arguments: str
    name: str | None = None


class ToolCallDelta(Struct):
    index: int
    function: FunctionDelta
    id: str | None = None
    type: Literal["function"] = "function"


class Delta(Struct):
    role: Literal["assistant"] = "assistant"
    content: str = ""
    tool_calls: list[ToolCallDelta] = []


class _Choice(Struct):
    index: int
    finish_reason: Finish


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(_Choice):
    delta: Delta
    logprobs: ChatLogprobs | None


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class _Answer(Struct):
    id: str
    created: int
    model: str
    service_tier: Tier


class ChatCompletion(_Answer):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


class ChatCompletionChunk(_Answer):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: CompletionUsage | None = None


class CompletionChunk(_Answer):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage | None = None


class Completion(_Answer):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage


class Embedding(Struct):
    object: Literal["embedding"]
    index: int
    embedding: Annotated[list[float] | str, Meta(description="As text, it is little-endian float32 in base64.")]


class EmbeddingList(Struct):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: EmbeddingUsage


class Ranked(Struct):
    index: Annotated[int, Meta(description="Its place among the request's documents.")]
    relevance_score: float
    document: Annotated[Document | None, Meta(description="Only with `return_documents`.")] = None


class Ranking(Struct):
    id: str
    model: str
    results: Annotated[list[Ranked], Meta(description="The best first.")]
    usage: EmbeddingUsage


class Job(Struct):
    id: str
    object: Literal["job"]
    created_at: int
    model: str
    service_tier: Tier
    status: Literal["in_progress", "completed", "failed", "cancelled"]
    response: Annotated[dict[str, Any] | None, Meta(description="As its request's own, once completed.")]
    error: Error | None


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(Struct):
    object: Literal["list"]
    data: list[Model]


class UsageTotal(Struct):
    jobs: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: Money


class UsageRow(UsageTotal):
    """It has the one of `day`, `model`, `run` and `priority` that `by` names."""

    day: str = ""
    model: str = ""
    run: str = ""
    priority: str = ""


class BudgetStanding(Struct):
    limit: Money
    spent: Money
    reserved: Money
    left: Money
    period: str | None
    renews_at: int | None


class UsageReport(Struct, rename={"first": "from", "last": "to"}):
    object: Literal["usage"]
    tenant: str
    first: str
    last: str
    data: list[UsageRow]
    total: UsageTotal
    budget: BudgetStanding | None
