"""Requests a second and median latency, beside LiteLLM's proxy. docs/benchmarks.md gives the method."""

import itertools
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.gateway import peer
from benchmarks.gateway.clients import SHAPE, Endpoint, Sample, back_to_back
from benchmarks.gateway.farm import TENANT, with_gateway
from benchmarks.load.processes import START_S, Failed, Processes, free_port
from jetfarm.broker import overview
from jetfarm.db import bills

WARM_UP_S = 1.0


class Case(NamedTuple):
    clients: int
    stream: bool

    def __str__(self) -> str:
        return f"{self.clients} at once, {'streamed' if self.stream else 'whole'}"


class Side(NamedTuple):
    endpoint: Endpoint
    processes: Sequence[str]


def misses(ours: Sample, theirs: Sequence[Sample]) -> list[str]:
    """Each figure is held against the best that any of the peer's settings reached."""
    slower = ours.per_s <= max(each.per_s for each in theirs)
    later = ours.median_ms > min(each.median_ms for each in theirs)
    return ["requests a second"] * slower + ["median latency"] * later


async def _time(
    processes: Processes, sides: Sequence[Side], case: Case, seconds: float, rounds: int
) -> Mapping[str, Sample]:
    samples = {side.endpoint.name: Sample() for side in sides}
    cpu_s = {name: Counter[str]() for name in samples}
    for turn in range(rounds):
        for endpoint, names in sides[:: -1 if turn % 2 else 1]:
            cpu_s[endpoint.name].subtract({name: processes.family_cpu_s(name) for name in names})
            asking = back_to_back(endpoint, case.clients, seconds, stream=case.stream)
            samples[endpoint.name] += await processes.watching(asking, "the timed run", seconds + START_S)
            cpu_s[endpoint.name].update({name: processes.family_cpu_s(name) for name in names})
    for name, sample in samples.items():
        cpu_us = {process: spent / len(sample.latencies_s) * 1e6 for process, spent in cpu_s[name].items()}
        each = ", ".join(f"{process} {spent:,.0f}" for process, spent in cpu_us.items())
        print(
            f"  {name:<18} {sample.per_s:>6,.0f}/s, median {sample.median_ms:6.1f} ms, p99 {sample.p99_ms:6.1f} ms; "
            f"{sum(cpu_us.values()):,.0f} µs of CPU a request ({each})"
        )
    return samples


async def measure(clients: int, seconds: float, rounds: int, peer_workers: Sequence[int]) -> bool:
    """With no `peer_workers` only our side is timed, and nothing is judged."""
    if peer_workers:
        peer.install()
    async with with_gateway() as (farm, ours):
        processes = farm.processes
        await farm.add_worker()
        sides = [Side(ours, list(processes.running))]
        if peer_workers:
            processes.start("backend", sys.executable, "-m", "benchmarks.gateway.backend", str(port := free_port()))
            await processes.until_logged("backend", "ready\n")
            for endpoint in await peer.start(processes, port, peer_workers):
                sides.append(Side(endpoint, [endpoint.name, "backend"]))
        for side, stream in itertools.product(sides, (False, True)):
            warming = back_to_back(side.endpoint, clients, min(WARM_UP_S, seconds), stream=stream)
            await processes.watching(warming, "the warm-up", 2 * START_S)
        met = True
        for case in itertools.starmap(Case, itertools.product(sorted({1, clients}), (False, True))):
            print(case)
            own, *theirs = (await _time(processes, sides, case, seconds, rounds)).values()
            if theirs:
                missed = misses(own, theirs)
                ratio = own.per_s / max(each.per_s for each in theirs)
                print(f"  {ratio:.2f}x LiteLLM's best rate: {'MISSED ' + ' and '.join(missed) if missed else 'met'}")
                met &= not missed
        await overview.wait_until_billed(farm.operator, START_S)
        billed = [(row.jobs, row.completion_tokens) for row in bills.usage(farm.db, None)]
        if billed != [(ours.answered, ours.answered * SHAPE.answer)]:
            raise Failed(f"{TENANT} got {ours.answered:,} answers, and its jobs and tokens were billed as {billed}.")
        return met
