"""Jobs a second through the farm with an engine that does nothing, beside the bare chain.

The farm and the two ways of writing the chain take turns, each with a fresh nats-server, the same short chats and the
same event loop. Each one's median counts. The target is set against the chain as nats-py's JetStream calls give it;
the tuned one shows what the broker itself allows.

The farm is timed from the SDK's first publish until the SDK has read every result and the database holds every bill.
Its dispatcher, ledger and one worker are a process each, and one more, this one, publishes and reads. So the farm has
four Python processes to the chain's one, on the same cores: compare the CPU time for a job too.
"""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass

import jetfarm
from benchmarks.load import chain
from benchmarks.load.jobs import Shape, publish
from benchmarks.load.processes import MEASURE_S, Deployment, Failed, Processes, deployment, server
from jetfarm.broker import overview
from jetfarm.db import bills

TARGET = 0.5
SHAPE = Shape()


@dataclass(frozen=True)
class Timing:
    jobs_per_s: float
    cpu_us: dict[str, float]  # for a job, by process

    def __str__(self) -> str:
        each = ", ".join(f"{name} {spent:.0f}" for name, spent in self.cpu_us.items())
        return f"{self.jobs_per_s:,.0f} jobs/s; {sum(self.cpu_us.values()):.0f} µs of CPU a job ({each})"


async def _timed(processes: Processes, work: Coroutine[None, None, None], jobs: int) -> Timing:
    before, began_s = processes.cpu_s(), time.perf_counter()
    await processes.watching(work, "the timed run")
    seconds = time.perf_counter() - began_s
    return Timing(jobs / seconds, {name: (now - before[name]) / jobs * 1e6 for name, now in processes.cpu_s().items()})


async def time_chain(way: type[chain.Ordinary | chain.Tuned], jobs: int) -> Timing:
    async with server() as processes, await chain.connect(processes.url) as client:
        await chain.declare(client)
        return await _timed(processes, way(client, SHAPE, jobs).run(), jobs)


async def time_farm(jobs: int, shape: Shape = SHAPE) -> Timing:
    async with deployment() as farm, jetfarm.connect(farm.processes.url) as client:
        await farm.add_worker()
        return await time_jobs(farm, client, jobs, shape)


async def time_jobs(farm: Deployment, client: jetfarm.Farm, jobs: int, shape: Shape = SHAPE) -> Timing:
    timing = await _timed(farm.processes, _run(farm, client, shape, jobs), jobs)
    (billed,) = bills.usage(farm.db, None)
    if (billed.jobs, billed.completion_tokens) != (jobs, jobs * shape.answer):
        raise Failed(f"{jobs:,} jobs of {shape.answer} tokens each were billed as {billed}.")
    return timing


async def _run(farm: Deployment, client: jetfarm.Farm, shape: Shape, jobs: int) -> None:
    async def read() -> None:
        seen: set[str] = set()
        async with contextlib.aclosing(client.results()) as results:
            async for result in results:
                if result.error:
                    raise Failed(f"The job {result.id} failed with {result.error}")
                seen.add(result.id)
                if len(seen) == jobs:
                    return

    await asyncio.gather(publish(client, shape, range(jobs)), read())
    await overview.wait_until_billed(farm.operator, MEASURE_S)


async def measure(jobs: int, rounds: int) -> bool:
    print(f"{jobs:,} jobs a round. The farm: client, dispatcher, worker and ledger, a process each; bills in SQLite.")
    sides: dict[str, Callable[[], Awaitable[Timing]]] = {
        "ordinary chain": lambda: time_chain(chain.Ordinary, jobs),
        "tuned chain": lambda: time_chain(chain.Tuned, jobs),
        "farm": lambda: time_farm(jobs),
    }
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            timing = await side()
            rates[name].append(timing.jobs_per_s)
            print(f"  {name:<15} {timing}")
    ours = statistics.median(rates.pop("farm"))
    chains = {name: statistics.median(each) for name, each in rates.items()}
    for name, rate in chains.items():
        print(f"Farm {ours:,.0f} jobs/s, {name} {rate:,.0f}: {ours / rate:.2f}x.")
    print(f"The target is at least {TARGET}x the ordinary chain.")
    return ours / chains["ordinary chain"] >= TARGET
