"""What a viewer is given. Times are Unix seconds, and money is a decimal string."""

from typing import Literal

import msgspec

Span = Literal["15m", "1h", "24h"]
SPANS: dict[Span, tuple[int, int]] = {"15m": (900, 10), "1h": (3600, 60), "24h": (86_400, 900)}  # length and step


class Notice(msgspec.Struct, frozen=True):
    level: Literal["outage", "warning", "note"]
    text: str


class QueueRow(msgspec.Struct, frozen=True):
    tenant: str
    model: str
    priority: str
    jobs: int  # waiting or running
    oldest_s: float | None  # the age of the oldest
    reason: str  # why they are not moving, if they are not


class WorkerRow(msgspec.Struct, frozen=True):
    worker: str
    host: str
    model: str
    provider: str
    role: str
    state: str
    reason: str
    running: int
    slots: int
    free_slots: int
    kv_tokens: int
    free_tokens: int
    tokens_per_s: float
    jobs: int


class ScaleRow(msgspec.Struct, frozen=True):
    """A model that has another number of workers than it should."""

    model: str
    desired: int
    reason: str


class RunRow(msgspec.Struct, kw_only=True):
    tenant: str
    run: str
    source: Literal["file", "batch", "jobs"] = "jobs"
    model: str = ""
    state: str = "idle"
    done: int = 0  # failed ones included
    failed: int = 0
    total: int | None = None
    estimated: bool = False  # whether `total` is inferred from the queue
    jobs_per_s: float = 0.0
    left_s: float | None = None
    billed: str = "0"
    last_s: float = 0.0


class ErrorRow(msgspec.Struct, frozen=True):
    tenant: str
    run: str
    model: str
    code: str
    jobs: int
    last_s: float
    message: str  # of one of the latest; empty once retention has removed it


class SpendRow(msgspec.Struct, frozen=True):
    """The costs are the operator's own, and null for a tenant or where none is configured."""

    name: str
    jobs: int
    failed: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    billed: str
    billed_per_million: str | None
    cost: str | None
    cost_per_million: str | None


class Latency(msgspec.Struct, frozen=True):
    """From a job's acceptance to its result, of those that succeeded."""

    priority: str
    p50_s: float
    p95_s: float
    p95_steps_s: list[float | None]


class Activity(msgspec.Struct, frozen=True):
    """What the bills say of the span. The lists have a value for each whole step from `start_s`."""

    start_s: int
    step_s: int
    prompt_tokens_per_s: list[float]
    completion_tokens_per_s: list[float]
    tokens_per_s: float  # of late
    jobs_per_s: float
    latencies: list[Latency]  # most urgent first
    total: SpendRow
    models: list[SpendRow]
    tenants: list[SpendRow]
    paid: str | None  # for the operator: what hourly workers have cost, idle time included
    hourly: str | None  # and what those of now cost an hour


class Glance(msgspec.Struct, frozen=True, kw_only=True):
    """A part is null while its source is away. `workers` is always null for a tenant."""

    now_s: float
    tenant: str | None  # null for the operator
    span: Span
    notices: list[Notice]
    unfinished: int | None
    serving_workers: int | None
    queues: list[QueueRow] | None
    workers: list[WorkerRow] | None
    scaling: list[ScaleRow]
    runs: list[RunRow]
    errors: list[ErrorRow] | None
    activity: Activity | None
    left_out: dict[str, int]  # how many rows each shortened list lacks
