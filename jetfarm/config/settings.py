"""Each setting, with its type, range and default."""

import json
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from jetfarm.errors import BadInput
from jetfarm.protocol.budgets import Budget, Period
from jetfarm.protocol.money import NANOS, Price
from jetfarm.protocol.subjects import DEFAULT_PREFIX

Seconds = Annotated[float, Meta(ge=1, le=1e9)]
Size = Annotated[int, Meta(ge=1, le=2**31)]
Wait = Annotated[float, Meta(ge=0, le=1e9)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Workers = Annotated[int, Meta(ge=0, le=10_000)]
Delay = Annotated[float, Meta(ge=0, le=86_400)]

MIB = 1024 * 1024

Key = tuple[str | int, ...]  # the way to a value, through tables and lists


def key_text(key: Key) -> str:
    """As TOML spells it."""

    def spell(part: str | int) -> str:
        if isinstance(part, int):
            return f"[{part}]"
        bare = re.fullmatch(r"[A-Za-z0-9_-]+", part)
        return "." + (part[:300] if bare else json.dumps(part[:300], ensure_ascii=not part.isprintable()))

    return "".join(map(spell, key))[1:]


class WrongSetting(BadInput):
    """`fault` continues a sentence that begins with the key. Whoever has the file adds the line."""

    def __init__(self, key: Key, fault: str) -> None:
        super().__init__(f"{key_text(key)} {fault}{'' if fault.endswith(('.', '?')) else '.'}")
        self.key = key


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class NatsSettings(_Section, frozen=True):
    """How to log in. A user and password, or a token, may also stand in the URL."""

    user: str | None = None
    password: str | None = None
    token: str | None = None
    credentials: str | None = None  # a .creds file
    nkey_seed: str | None = None  # a file that holds one
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None


class StreamSettings(_Section, frozen=True):
    replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    # Electing a stream's new leader pauses it for up to 8 s, and keep-alives must outlast that.
    ack_wait_s: Seconds = 20.0
    retention_s: Annotated[float, Meta(ge=2, le=1e9)] = 86_400.0
    jobs_mb: Size = 2048
    lane_jobs: Size = 2_000_000
    results_mb: Size = 4096
    tokens_mb: Size = 1024
    objects_mb: Size = 1024  # for each tenant
    receipts_mb: Size = 256
    cache_mb: Size = 256
    files_mb: Size = 4096
    records_mb: Size = 256  # of files and batches


class WaitLimits(_Section, frozen=True):
    """Seconds that a job with no deadline may wait for a cheaper worker, by priority."""

    interactive: Wait = 2.0
    standard: Wait = 60.0
    bulk: Wait = 3600.0


class DispatcherSettings(_Section, frozen=True):
    batch_tokens: Size = 16_384
    batch_wait_ms: Annotated[float, Meta(ge=0, le=5000)] = 10.0
    window_jobs: Annotated[int, Meta(ge=1, le=100_000)] = 1024
    bulk_floor: Annotated[float, Meta(ge=0, le=0.9)] = 0.1
    wait_limit_s: WaitLimits = WaitLimits()
    handover_tokens: Size = 128  # a decode worker that lacks fewer of a prompt computes them itself


class WorkerSettings(_Section, frozen=True):
    slots: Annotated[int, Meta(ge=1, le=4096)] = 256
    kv_cache_mb: Size | None = None
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    lease_s: Seconds = 5.0
    stall_s: Seconds = 60.0
    drain_s: Annotated[float, Meta(ge=0, le=86_400)] = 20.0


class GatewaySettings(_Section, frozen=True):
    first_token_s: Seconds = 10.0  # a worker whose first tokens take longer gets no interactive requests
    batch_lease_s: Seconds = 5.0  # silence after which a gateway's batches move
    drain_s: Annotated[float, Meta(ge=0, le=86_400)] = 20.0


class Shift(_Section, frozen=True):
    """One entry in a schedule of minimums."""

    min_workers: Workers
    days: str = "mon-sun"
    hours: str = "00:00-24:00"


class ScalingSettings(_Section, frozen=True):
    """None leaves a key to `[scaling]`, or to its default in scaling.py."""

    min_workers: Workers | None = None
    max_workers: Workers | None = None
    interactive_wait_s: Annotated[float, Meta(ge=0.01, le=1e9)] | None = None
    standard_wait_s: Seconds | None = None
    bulk_wait_s: Seconds | None = None
    fall_after_s: Delay | None = None
    sleep_after_s: Delay | None = None
    tokens_per_s: Annotated[float, Meta(ge=1, le=1e9)] | None = None
    start_s: Delay | None = None
    provision_s: Delay | None = None
    time_zone: str | None = None
    schedule: tuple[Shift, ...] | None = None


class _Costed(_Section, frozen=True, kw_only=True):
    """What a million tokens cost the operator. The dispatcher tries the cheapest workers first."""

    input_cost: Decimal = Decimal(0)
    output_cost: Decimal = Decimal(0)
    hourly_cost: Decimal = Decimal(0)  # of one worker; for reports, where it outranks the two above

    @property
    def cost(self) -> Price:
        return Price(int(self.input_cost * NANOS), int(self.input_cost * NANOS), int(self.output_cost * NANOS))


class ProviderSettings(_Costed, frozen=True, kw_only=True):
    """An OpenAI-compatible endpoint that serves a model."""

    url: str  # up to and including /v1
    model: str | None = None  # the provider's name for it, if another
    key_env: str | None = None  # the environment variable that holds the key
    dialect: Literal["auto", "openai", "anthropic", "groq", "together", "fireworks", "vllm", "generic"] = "auto"
    kinds: tuple[Literal["chat", "completion", "score", "embed"], ...] | None = None
    features: tuple[str, ...] | None = None  # that it honours, if not those of its dialect
    context_tokens: Size | None = None
    concurrency: Annotated[int, Meta(ge=1, le=4096)] = 256  # the most; it adapts below this
    requests_per_minute: Size | None = None
    tokens_per_minute: Size | None = None
    timeout_s: Seconds = 600.0
    share_cache_hits: bool = False  # report the hits of a cache that all tenants share
    outside: bool = True  # false for one's own server, which may then run `local_only` jobs


class ModelSettings(_Costed, frozen=True, kw_only=True):
    """Prices of a million tokens, and how the model is served."""

    input_price: Decimal = Decimal(0)
    cached_input_price: Decimal | None = None  # as other input, unless it is given
    output_price: Decimal = Decimal(0)
    bulk_discount: Annotated[float, Meta(ge=0, le=1)] = 0.0  # the share taken off all three at bulk priority
    source: str | None = None  # the hub name or folder to load, if not the model's own name
    workers: Annotated[int, Meta(ge=0, le=64)] | None = None
    prefill_workers: Annotated[int, Meta(ge=0, le=64)] = 0  # beside those, which then take the role "decode"
    engine: Literal["torch", "vllm"] | None = None  # torch, if the model is loaded at all
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: str = "auto"
    speculation: Literal["auto", "off"] = "auto"
    draft_model: str | None = None
    quantize: str | None = None
    engine_args: dict[str, Any] = {}
    providers: dict[str, ProviderSettings] = {}
    scaling: ScalingSettings | None = None

    @property
    def without_prices(self) -> "ModelSettings":
        return msgspec.structs.replace(self, input_price=0, cached_input_price=None, output_price=0, bulk_discount=0)

    @property
    def names_engine(self) -> bool:
        """Whether it says anything about loading the model in a worker."""
        return msgspec.structs.replace(self.without_prices, providers={}) != ModelSettings()

    @property
    def only_providers(self) -> bool:
        return bool(self.providers) and not self.names_engine

    @property
    def price(self) -> Price:
        cached = self.input_price if self.cached_input_price is None else self.cached_input_price
        return Price(int(self.input_price * NANOS), int(cached * NANOS), int(self.output_price * NANOS))

    def price_at(self, priority: str) -> Price:
        if priority != "bulk":
            return self.price
        share = 1 - Decimal(str(self.bulk_discount))  # as it was written, so that 0.1 is a tenth exactly
        return Price(*(int(nanos * share) for nanos in msgspec.structs.astuple(self.price)))


class AliasSettings(_Section, frozen=True):
    """A name that stands for models. With no `split` it stands for the model of its own name."""

    split: dict[str, Weight] = {}
    fallback: tuple[str, ...] = ()


class TenantSettings(_Section, frozen=True):
    weight: Annotated[float, Meta(ge=0.001, le=1e6)] = 1.0
    local_only: bool = False  # for all of its jobs
    cache_s: Wait = 0.0  # how long the gateway may answer a deterministic request from its cache
    requests_per_minute: Size | None = None
    tokens_per_minute: Size | None = None
    budget: Decimal | None = None  # in the currency of the prices
    budget_period: Period | None = None  # with none, the budget is for all time

    @property
    def spending_limit(self) -> Budget | None:
        return None if self.budget is None else Budget(int(self.budget * NANOS), self.budget_period)

    files_mb: Size = 2048
    batches: Annotated[int, Meta(ge=1, le=1000)] = 32  # that are unfinished


class Config(_Section, frozen=True):
    prefix: str = DEFAULT_PREFIX
    nats: NatsSettings = NatsSettings()
    streams: StreamSettings = StreamSettings()
    dispatcher: DispatcherSettings = DispatcherSettings()
    worker: WorkerSettings = WorkerSettings()
    gateway: GatewaySettings = GatewaySettings()
    scaling: ScalingSettings = ScalingSettings()
    models: dict[str, ModelSettings] = {}
    aliases: dict[str, AliasSettings] = {}
    tenants: dict[str, TenantSettings] = {}

    def targets(self, name: str) -> list[str]:
        """The models that may serve a job for this model or alias."""
        alias = self.aliases.get(name, AliasSettings())
        versions = [model for model, weight in alias.split.items() if weight] or [name]
        return list(dict.fromkeys((*versions, *alias.fallback)))

    def price(self, name: str, served_model: str, priority: str) -> Price:
        """An alias may have a price of its own, whatever serves it."""
        settings = self.models.get(name if name in self.models and not self.is_model(name) else served_model)
        return settings.price_at(priority) if settings else Price()

    def is_bare(self, name: str) -> bool:
        """Whether it only names a list of other models. Any entry under [models] is then there for its prices."""
        alias, settings = self.aliases.get(name), self.models.get(name, ModelSettings())
        return bool(
            alias and name not in (*alias.split, *alias.fallback) and not ("/" in name or settings.names_engine)
        )

    def is_model(self, name: str) -> bool:
        """False for an alias that stands only for other names."""
        alias = self.aliases.get(name, AliasSettings())
        return not alias.split or name in (*alias.split, *alias.fallback)
