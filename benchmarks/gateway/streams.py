"""One gateway's memory with many streams open, each of them running and getting a token a second."""

import asyncio
import time
from typing import NamedTuple

from benchmarks.gateway.clients import STREAMED, Client, Endpoint
from benchmarks.gateway.farm import with_gateway
from benchmarks.load.processes import POLL_S, START_S, Deployment, Failed
from jetfarm.broker import overview

LIMIT_MB = 500
STEP_S = 1.0
MAX_TOKENS = 1000  # more than there is time for


class Held(NamedTuple):
    idle_mb: float
    peak_mb: float
    events_per_s: float
    cores: float  # that the gateway used meanwhile


class _Reader:
    def __init__(self) -> None:
        self.events = 0

    async def read(self, endpoint: Endpoint) -> None:
        """Until it is cancelled."""
        client, last = await Client.open(endpoint), b""

        def on_piece(piece: bytes) -> None:
            nonlocal last
            last = piece
            self.events += piece.count(b'"content":" one')

        try:
            status = await client.exchange(endpoint.request(**STREAMED, max_tokens=MAX_TOKENS), on_piece)
        finally:
            client.close()
        raise Failed(f"A stream ended early, with status {status}: {last[:500].decode(errors='replace')}")


async def _hold(farm: Deployment, endpoint: Endpoint, streams: int, seconds: float) -> Held:
    gateway, readers = farm.processes.running["gateway"], [_Reader() for _ in range(streams)]
    idle_bytes = peak_bytes = gateway.memory_info().rss
    reading = asyncio.gather(*(tasks := [asyncio.ensure_future(reader.read(endpoint)) for reader in readers]))

    async def until_each_has_an_event(not_before_s: float) -> int:
        nonlocal peak_bytes
        before = [reader.events for reader in readers]
        while time.monotonic() < not_before_s or any(r.events == n for r, n in zip(readers, before, strict=True)):
            if (await asyncio.wait([reading], timeout=POLL_S))[0]:
                reading.result()
            peak_bytes = max(peak_bytes, gateway.memory_info().rss)
        return sum(reader.events for reader in readers) - sum(before)

    try:
        await until_each_has_an_event(0)
        began_s, cpu_s = time.monotonic(), sum(gateway.cpu_times()[:2])
        events = await until_each_has_an_event(began_s + seconds)
        took_s, cpu_s = time.monotonic() - began_s, sum(gateway.cpu_times()[:2]) - cpu_s
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(reading, *tasks, return_exceptions=True)
    while (await overview.overview(farm.operator)).queues:  # hanging up must cancel every job
        await asyncio.sleep(POLL_S)
    peak_bytes = max(peak_bytes, gateway.memory_info().rss)
    return Held(idle_bytes / 1e6, peak_bytes / 1e6, events / took_s, cpu_s / took_s)


async def hold(streams: int, seconds: float, step_s: float = STEP_S) -> Held:
    async with with_gateway() as (farm, endpoint):
        await farm.add_engine("benchmarks.gateway.dripping", streams, step_s)
        holding = _hold(farm, endpoint, streams, seconds)
        return await farm.processes.watching(holding, "the open streams", seconds + 2 * START_S)


async def measure(streams: int, seconds: float) -> bool:
    held = await hold(streams, seconds)
    print(
        f"{streams:,} streams: the gateway went from {held.idle_mb:.0f} MB to at most {held.peak_mb:.0f} MB, "
        f"and sent {held.events_per_s:,.0f} events a second on {held.cores:.0%} of a core. The limit is {LIMIT_MB} MB."
    )
    return held.peak_mb < LIMIT_MB
