"""The settings of `--config FILE`, with their defaults. docs/configuration.md explains each."""

import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from jetfarm.errors import BadInput
from jetfarm.protocol import limits
from jetfarm.protocol.money import NANOS, Price
from jetfarm.protocol.subjects import DEFAULT_PREFIX, Subjects, check_name

Seconds = Annotated[float, Meta(ge=1, le=1e9)]
Size = Annotated[int, Meta(ge=1, le=2**31)]

MIB = 1024 * 1024
MOST_PRICE = 1_000_000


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


class DispatcherSettings(_Section, frozen=True):
    batch_tokens: Size = 16_384
    batch_wait_ms: Annotated[float, Meta(ge=0, le=5000)] = 10.0
    window_jobs: Annotated[int, Meta(ge=1, le=100_000)] = 1024


class WorkerSettings(_Section, frozen=True):
    slots: Annotated[int, Meta(ge=1, le=4096)] = 256
    kv_cache_mb: Size | None = None
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    lease_s: Seconds = 5.0
    stall_s: Seconds = 60.0
    drain_s: Annotated[float, Meta(ge=0, le=86_400)] = 20.0


class ModelSettings(_Section, frozen=True):
    """Prices of a million tokens. Cached input costs as much as other input unless it is given."""

    input_price: Decimal = Decimal(0)
    cached_input_price: Decimal | None = None
    output_price: Decimal = Decimal(0)

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            amount = getattr(self, name)
            if amount is not None and not (
                amount.is_finite() and 0 <= amount <= MOST_PRICE and amount * NANOS % 1 == 0
            ):
                raise ValueError(f"`{name}` must be from 0 to {MOST_PRICE:,}, with at most nine decimals")

    @property
    def price(self) -> Price:
        cached = self.input_price if self.cached_input_price is None else self.cached_input_price
        return Price(int(self.input_price * NANOS), int(cached * NANOS), int(self.output_price * NANOS))


class TenantSettings(_Section, frozen=True):
    weight: Annotated[float, Meta(ge=0.001, le=1e6)] = 1.0


class Config(_Section, frozen=True):
    prefix: str = DEFAULT_PREFIX
    nats: NatsSettings = NatsSettings()
    streams: StreamSettings = StreamSettings()
    dispatcher: DispatcherSettings = DispatcherSettings()
    worker: WorkerSettings = WorkerSettings()
    models: dict[str, ModelSettings] = {}
    tenants: dict[str, TenantSettings] = {}

    def __post_init__(self) -> None:
        Subjects(self.prefix)
        for tenant in self.tenants:
            check_name("tenant", tenant, limits.TENANT_BYTES)

    def price(self, model: str) -> Price:
        return self.models[model].price if model in self.models else Price()


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        return msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), Config)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    except (UnicodeError, tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise BadInput(f"{path}: {str(error).replace('`$.', '`')}") from None
