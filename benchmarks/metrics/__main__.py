"""`python -m benchmarks.metrics`. The exit status is 1 if metrics cost 2% of the farm's jobs a second, or more.

The load benchmark's farm runs with recording on and a scrape every 5 s, in turns with the same farm whose recording
is patched out. Two such runs differ by more than 2% by chance, so the verdict comes from a direct count: the CPU time
of a job's recording and of its share of the scrapes, over all the CPU time that the farm spends on a job. The farm
keeps the cores busy, so that is also the share of jobs a second. The farms' own figures fail only if every pair loses
2% or more.
"""

import argparse
import asyncio
import statistics
import sys
import time

import jetfarm
from benchmarks.harness import cpu_name, usable_cpus
from benchmarks.load import overhead
from benchmarks.load.__main__ import count
from benchmarks.load.overhead import SHAPE, Timing
from benchmarks.load.processes import Deployment, Failed, deployment
from benchmarks.metrics.direct import recording_us
from jetfarm.broker import scrapes
from jetfarm.cli import loop
from jetfarm.errors import JetfarmError
from jetfarm.metrics.exposition import exposed
from jetfarm.metrics.samples import Sample
from jetfarm.tasks import Tasks

TARGET = 0.02
SCRAPE_EVERY_S = 5.0  # Prometheus is usually set to 15
TIMED_SCRAPES = 20


async def scrape(farm: Deployment) -> list[Sample]:
    samples = [sample for answer in (await scrapes.gather(farm.operator)).values() for sample in answer]
    exposed(samples)
    return samples


async def time_farm(jobs: int, *, on: bool, timed_scrapes: int = 0) -> tuple[Timing, float]:
    """And the CPU seconds of one scrape in all processes, if any are timed."""

    async def keep_scraping() -> None:
        while True:
            await asyncio.gather(scrape(farm), asyncio.sleep(SCRAPE_EVERY_S))

    program = ("benchmarks.metrics.role", "on" if on else "off")
    async with deployment(program=program) as farm, jetfarm.connect(farm.processes.url) as client:
        farm.processes.start("worker", sys.executable, "-m", *program, "worker", *farm.place)
        await farm.processes.until_logged("worker", "ready\n")
        async with Tasks() as tasks:
            if on:
                tasks.spawn(keep_scraping())
            timing = await overhead.time_jobs(farm, client, jobs)
        samples = await scrape(farm)
        for name in ("job_seconds", "time_per_output_token_seconds"):
            if (counted := sum(sum(each.counts) for each in samples if each.name == name)) != jobs * on:
                raise Failed(f"With recording {program[1]}, {name} counted {counted:,} of {jobs:,} jobs.")
        return timing, await _scrape_cpu_s(farm, timed_scrapes) if timed_scrapes else 0.0


async def _scrape_cpu_s(farm: Deployment, times: int) -> float:
    """Less what the farm spends idling for as long."""

    def spent_s() -> float:
        return sum(farm.processes.cpu_s().values())

    before_s, began_s = spent_s(), time.monotonic()
    for _ in range(times):
        await scrape(farm)
    between_s = spent_s()
    await asyncio.sleep(time.monotonic() - began_s)
    return max((between_s - before_s) - (spent_s() - between_s), 0.0) / times


async def measure(jobs: int, rounds: int) -> bool:
    print(f"{cpu_name()}, {len(usable_cpus())} cores; {jobs:,} jobs a run.")
    timings: dict[bool, list[Timing]] = {True: [], False: []}
    scrape_s = 0.0
    for turn in range(rounds):
        for on in (True, False) if turn % 2 else (False, True):
            timed_scrapes = TIMED_SCRAPES if on and not turn else 0
            timing, spent_s = await time_farm(jobs, on=on, timed_scrapes=timed_scrapes)
            scrape_s = spent_s if timed_scrapes else scrape_s
            timings[on].append(timing)
            print(f"  metrics {'on ' if on else 'off'} {timing}")
    losses = [1 - on.jobs_per_s / off.jobs_per_s for on, off in zip(timings[True], timings[False], strict=True)]
    print(f"Jobs a second lost: {statistics.median(losses):.1%} (pairs from {min(losses):.1%} to {max(losses):.1%}).")
    job_us = statistics.median(sum(timing.cpu_us.values()) for timing in timings[False])
    scraping_us = scrape_s / SCRAPE_EVERY_S / statistics.median(each.jobs_per_s for each in timings[True]) * 1e6
    share = ((recorded_us := recording_us(SHAPE)) + scraping_us) / job_us
    print(
        f"Directly: recording {recorded_us:.1f} µs and scraping {scraping_us:.1f} µs, of {job_us:.0f} µs of CPU a job: "
        f"{share:.2%}. The target is under {TARGET:.0%}."
    )
    return share < TARGET and min(losses) < TARGET


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.metrics")
    parser.add_argument("--jobs", type=count, default=20_000, metavar="N", help="in each run (20,000)")
    parser.add_argument("--rounds", type=count, default=4, metavar="N", help="pairs of runs (4)")
    options = parser.parse_args()
    try:
        met = loop.run(measure(options.jobs, options.rounds))
    except (Failed, JetfarmError) as error:
        sys.exit(str(error))
    except loop.Interrupted as interrupted:
        sys.exit(interrupted.exit_status)
    sys.exit(0 if met else "Missed.")


if __name__ == "__main__":
    main()
