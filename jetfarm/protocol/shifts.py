"""What a worker costs the farm's operator. It travels apart from results, which tenants can read."""

import msgspec

from jetfarm.protocol.money import Price, Usage

HOUR_US = 3600 * 10**6


class Rate(msgspec.Struct, frozen=True):
    """A worker is paid by the hour, or failing that by the token."""

    hourly_nanos: int = 0
    tokens: Price = Price()

    def time_nanos(self, us: int) -> int:
        return (us * self.hourly_nanos + HOUR_US // 2) // HOUR_US

    def work_nanos(self, worker_us: int, usage: Usage) -> int:
        return self.time_nanos(worker_us) if self.hourly_nanos else self.tokens.cost_nanos(usage)


class Shift(msgspec.Struct, frozen=True):
    """A worker's life so far, its loading included. Each repeats the one before, so a lost one does no harm."""

    worker: str
    model: str
    provider: str
    rate: Rate
    started_ns: int
    seen_ns: int
