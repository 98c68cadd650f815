"""A farm of two workers, each on a core of its own."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass

import psutil

from benchmarks.farm_side import standing_farm
from benchmarks.harness import usable_cpus
from benchmarks.workloads import MODEL
from jetfarm.broker import overview
from jetfarm.broker.connection import Connection, connected
from jetfarm.cli.place import Place
from jetfarm.errors import JetfarmError
from jetfarm.ingest.client import Farm
from jetfarm.protocol.fleet import Lease

OUTAGE_S = 30.0


@dataclass(frozen=True)
class Pair:
    farm: Farm
    connection: Connection

    async def leases(self) -> list[Lease]:
        leases = (await overview.fleet(self.connection)).workers
        if len(leases) != 2:
            raise JetfarmError(f"The farm should have two workers, and has {len(leases)}.")
        return leases

    async def idle_leases(self) -> list[Lease]:
        """A lease that still holds jobs may be older than the last result, and so may its counters."""
        while any(lease.running for lease in await self.leases()):
            await asyncio.sleep(0.05)
        return await self.leases()


@contextlib.asynccontextmanager
async def pair(dtype: str, *, split: bool, handover_tokens: int | None = None) -> AsyncIterator[Pair]:
    if not hasattr(os, "sched_setaffinity") or len(usable_cpus()) < 2:
        raise JetfarmError("This benchmark pins each of two workers to a core, so it needs Linux and two cores.")
    config = f'[worker]\nthreads = 1\n[models."{MODEL}"]\nworkers = {2 - split}\nprefill_workers = {int(split)}\n'
    config += f"[dispatcher]\nhandover_tokens = {handover_tokens}\n" if handover_tokens else ""
    async with contextlib.AsyncExitStack() as stack:
        place = Place(stack.enter_context(standing_farm("--dtype", dtype, "--device", "cpu", config=config)).home)
        connection = await stack.enter_async_context(connected(*place.broker(), OUTAGE_S))
        found = Pair(await stack.enter_async_context(place.farm("bench")), connection)
        cpus = usable_cpus()
        for lease, cpu in zip(await found.leases(), (cpus[0], cpus[-1]), strict=True):
            _pin(lease.pid, cpu)
        yield found


def _pin(pid: int, cpu: int) -> None:
    """Linux pins a thread at a time. Later ones inherit it."""
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {cpu})
