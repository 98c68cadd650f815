"""How a job ends, and the chunks that lead there."""

from decimal import Decimal
from typing import Literal

import msgspec

from jetfarm.protocol import limits
from jetfarm.protocol.money import Price, Usage, money, money_text

Status = Literal["ok", "error", "cancelled"]
FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


class Error(msgspec.Struct, frozen=True):
    """Why a job failed. If it is `retryable`, the same body under a new id may succeed."""

    code: str
    message: str
    retryable: bool = False

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class ObjectRef(msgspec.Struct, frozen=True):
    """An object in the tenant's bucket."""

    name: str


class TokenLogprob(msgspec.Struct, frozen=True, omit_defaults=True):
    """A token's logprob under the model itself: before temperature, penalties, bias and filters."""

    token_id: int
    token: str
    logprob: float
    top: list["TokenLogprob"] = []


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True):
    """In a chunk it is a piece: the first has the `id` and the whole `name`, and each adds to the `arguments`."""

    index: int  # among the choice's calls
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


class Echo(msgspec.Struct, frozen=True, omit_defaults=True):
    """A completion's prompt. Its first token has no logprob, and stands here with 0."""

    text: str
    logprobs: list[TokenLogprob] | None = None


class Choice(msgspec.Struct, omit_defaults=True):
    """One of a job's `n` answers."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprob] | None = None
    tool_calls: list[ToolCall] = []
    echo: Echo | None = None  # only the first choice has it, for all


class Chunk(msgspec.Struct, frozen=True, omit_defaults=True):
    """A piece of one choice. `offset` counts that choice's earlier tokens.

    `text` is what those tokens released: it lags them while a character or a stop string is incomplete. An upstream
    provider tells no token ids, so its chunks have none, and their `offset` is 0.
    """

    index: int
    offset: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprob] | None = None
    tool_calls: list[ToolCall] = []
    echo: Echo | None = None


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """A job's one ending: both its answer and its charge."""

    v: int = limits.VERSION
    id: str
    run: str
    tenant: str
    model: str  # as the job named it, so perhaps an alias
    kind: str
    priority: str
    digest: str  # of the model, kind and body: tells a repeat of a job from another job under its id
    status: Status
    choices: list[Choice] = []
    scores: list[float] | None = None  # for each choice of a score job, or each document of a rerank job
    score_tokens: list[int] | None = None  # of a score job: how many tokens each sum has
    embeddings: list[list[float]] | None = None  # of an embed job: a vector for each input
    error: Error | None = None
    usage: Usage = Usage()
    price: Price = Price()
    cost_nanos: int = 0
    served_model: str = ""  # the model that ran it; empty if none did
    provider: str = ""  # the upstream provider that ran it; empty for the farm's own engines
    edition: str = ""  # of the model that ran it
    worker: str = ""
    worker_us: int = 0  # this job's share of the engine's busy time
    trace_id: str = ""  # of the trace that the job was part of
    queued_ns: int  # the job's JOBS timestamp
    finished_ns: int
    ref: ObjectRef | None = None  # set while `choices` or `embeddings` lie in the object store; the SDK resolves it

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text if self.choices else ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The first choice's."""
        return self.choices[0].tool_calls if self.choices else []

    @property
    def finish_reason(self) -> str | None:
        """The first choice's: None for an error, or if nothing is generated."""
        if self.status == "cancelled":
            return "cancelled"
        return self.choices[0].finish_reason if self.choices and self.status == "ok" else None

    @property
    def cost(self) -> Decimal:
        return money(self.cost_nanos)

    def failed_with(self, error: Error) -> "Result":
        """The same job's result as an error, with no answer and no charge."""
        blank = msgspec.structs.replace(self, choices=[], scores=None, score_tokens=None, embeddings=None)
        return msgspec.structs.replace(blank, status="error", error=error, usage=Usage(), cost_nanos=0)

    def to_json(self) -> str:
        """One line of JSON, as `jetfarm results` prints it. Money is in decimal strings."""
        fields = msgspec.to_builtins(self)
        del fields["cost_nanos"], fields["ref"]
        fields["price"] = {name: money_text(nanos) for name, nanos in fields["price"].items()}
        extra = {"text": self.text, "finish_reason": self.finish_reason, "cost": money_text(self.cost_nanos)}
        return msgspec.json.encode(fields | extra).decode()
