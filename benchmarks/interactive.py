"""Time interactive jobs on an idle farm and behind bulk backlogs. Exits with status 1 if a target is missed."""

import argparse
import asyncio
import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from benchmarks import workloads
from benchmarks.farm_side import standing_farm
from benchmarks.harness import cpu_name, exit_with_verdict, progress, usable_cpus
from benchmarks.workloads import MODEL, Row
from jetfarm.broker import signals
from jetfarm.broker.connection import Connection, connected
from jetfarm.broker.overview import overview
from jetfarm.cli.place import Place
from jetfarm.errors import JetfarmError
from jetfarm.ingest.client import Farm
from jetfarm.protocol.fleet import Lease
from jetfarm.tasks import Tasks

MOST_SLOWDOWN = 3.0
LEAST_THROUGHPUT = 0.8
ANSWER_TOKENS = 16
HIGHEST_RATE = 1.0  # interactive jobs a second
HIGHEST_SHARE = 0.4  # of the machine's time, were they served one by one with nothing else to do
BACKLOG_JOBS = 2000
ALONE_S = 25.0
PATIENCE_S = 900.0  # for any one part
BACKLOGS = ("decode-heavy", "prefill-heavy")


@dataclass(frozen=True)
class Chat:
    first_token_s: float
    gaps_s: list[float]  # between chunks, each shared out over its tokens
    total_s: float
    prefill_tokens: int
    decode_tokens: int


@dataclass(frozen=True)
class Work:
    """What the engine computed for bulk jobs in a stretch of time."""

    seconds: float
    prefill_tokens: int
    decode_tokens: int
    preemptions: int

    @property
    def tokens_per_s(self) -> float:
        return (self.prefill_tokens + self.decode_tokens) / self.seconds

    def __str__(self) -> str:
        decoded = self.decode_tokens / (self.prefill_tokens + self.decode_tokens)
        return f"{self.tokens_per_s:.0f} tokens/s ({decoded:.0%} decoded, {self.preemptions} preemptions)"


class Prompts:
    """Each is numbered, so that it shares no more than the chat template's opening with any other."""

    def __init__(self, seed: int) -> None:
        self._rng = Random(seed)
        self._numbers = itertools.count()
        self._lines, self._questions = (
            [row["body"]["messages"][-1]["content"] for row in workloads.build(name, seed).rows]
            for name in ("classify", "generate")
        )

    def line(self, answer_tokens: int) -> Row:
        return self._job(self._rng.choice(self._lines), answer_tokens)

    def backlog(self, name: str) -> Iterator[Row]:
        while True:
            if name == "decode-heavy":
                yield self.line(self._rng.randint(32, 160))
            else:
                yield self._job("\n".join(self._rng.sample(self._questions, 6)), 4)

    def _job(self, text: str, answer_tokens: int) -> Row:
        messages = [{"role": "user", "content": f"{next(self._numbers)}. {text}"}]
        lengths = {"min_tokens": answer_tokens, "max_tokens": answer_tokens}
        return {"model": MODEL, "messages": messages, "temperature": 0, **lengths}


class Watch:
    """Follows the one worker's leases."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._heard = asyncio.Event()
        self.lease: Lease

    def hear(self, lease: Lease, _: str) -> None:
        self.lease = lease
        self._heard.set()

    async def ask(self) -> Lease:
        self._heard.clear()
        await signals.announce(self._connection, self._connection.names.roll_call)
        await self._heard.wait()
        return self.lease

    async def after_step(self) -> tuple[float, Lease]:
        """The counters move once a step, which may take seconds, so a stretch starts and stops when they do."""
        before = _tokens(await self.ask())
        while _tokens(await self.ask()) == before:
            await asyncio.sleep(0.02)
        return time.perf_counter(), self.lease

    async def drained(self) -> None:
        while (await overview(self._connection)).queues:
            await asyncio.sleep(0.2)


def _tokens(lease: Lease) -> int:
    return lease.prefill_tokens + lease.decode_tokens


def work_between(start: tuple[float, Lease], stop: tuple[float, Lease], chats: Sequence[Chat] = ()) -> Work:
    (start_s, first), (stop_s, last) = start, stop
    return Work(
        stop_s - start_s,
        last.prefill_tokens - first.prefill_tokens - sum(chat.prefill_tokens for chat in chats),
        last.decode_tokens - first.decode_tokens - sum(chat.decode_tokens for chat in chats),
        last.preemptions - first.preemptions,
    )


async def chat(farm: Farm, prompt: Row, delay_s: float) -> Chat:
    """Timed from the moment that was drawn for it, so that a late start of this process counts too."""
    started_s = time.perf_counter() + delay_s
    await asyncio.sleep(delay_s)
    job = await farm.submit(**prompt, priority="interactive", stream=True)
    chunks = [(time.perf_counter(), len(chunk.token_ids)) async for chunk in job.stream() if chunk.token_ids]
    usage = (await job.result()).usage
    gaps_s = [
        (at_s - last_s) / count for (last_s, _), (at_s, count) in itertools.pairwise(chunks) for _ in range(count)
    ]
    prefill_tokens = usage.prompt_tokens - usage.cached_tokens
    return Chat(chunks[0][0] - started_s, gaps_s, chunks[-1][0] - started_s, prefill_tokens, usage.completion_tokens)


async def keep_deep(farm: Farm, jobs: Iterator[Row], run: str, watch: Watch, submitted: asyncio.Event) -> None:
    finished = watch.lease.jobs - BACKLOG_JOBS
    while True:
        count, finished = watch.lease.jobs - finished, watch.lease.jobs
        await farm.submit_many(itertools.islice(jobs, count), priority="bulk", run=run)
        submitted.set()
        await asyncio.sleep(5)


async def behind_backlog(
    name: str, bulk: Farm, people: Farm, watch: Watch, prompts: Prompts, moments_s: list[float]
) -> tuple[Work, Work, list[Chat]]:
    """Bulk work alone, and then the same backlog with interactive jobs."""
    submitted, before = asyncio.Event(), await watch.ask()
    async with Tasks() as tasks:
        tasks.spawn(keep_deep(bulk, prompts.backlog(name), name, watch, submitted))
        await submitted.wait()
        # The first steps only fill the slots, so they are unlike the rest.
        while (start := await watch.after_step())[1].jobs == before.jobs:
            pass
        await asyncio.sleep(ALONE_S)
        middle = await watch.after_step()
        chats = await asyncio.gather(*(chat(people, prompts.line(ANSWER_TOKENS), at_s) for at_s in moments_s))
        stop = await watch.after_step()
    await bulk.cancel(run=name)
    await watch.drained()
    return work_between(start, middle), work_between(middle, stop, chats), chats


def p95(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


def describe(chats: Sequence[Chat]) -> str:
    firsts, gaps = [each.first_token_s for each in chats], [gap for each in chats for gap in each.gaps_s]
    return (
        f"  first token: median {statistics.median(firsts) * 1e3:.0f} ms, p95 {p95(firsts) * 1e3:.0f} ms, "
        f"worst {max(firsts) * 1e3:.0f} ms\n"
        f"  gap between tokens: median {statistics.median(gaps) * 1e3:.0f} ms, p95 {p95(gaps) * 1e3:.0f} ms"
    )


def judge(name: str, idle: Sequence[Chat], alone: Work, together: Work, chats: Sequence[Chat]) -> bool:
    idle_s, busy_s = (p95([each.first_token_s for each in side]) for side in (idle, chats))
    slowdown, kept = busy_s / idle_s, together.tokens_per_s / alone.tokens_per_s
    fast, full = slowdown <= MOST_SLOWDOWN, kept >= LEAST_THROUGHPUT
    print(
        f"\nBehind {BACKLOG_JOBS:,} {name} bulk jobs\n{describe(chats)}\n"
        f"  bulk alone: {alone}\n  bulk beside them: {together}\n"
        f"  p95 first token: {busy_s * 1e3:.0f} ms against {idle_s * 1e3:.0f} ms idle, {slowdown:.2f}x; "
        f"target at most {MOST_SLOWDOWN:.0f}x: {'met' if fast else 'MISSED'}\n"
        f"  bulk keeps {kept:.0%} of its throughput; target {LEAST_THROUGHPUT:.0%}: {'met' if full else 'MISSED'}",
        flush=True,
    )
    return fast and full


async def measure(place: Place, prompts: Prompts, arguments: argparse.Namespace) -> bool:
    rng, samples = Random(arguments.seed), arguments.samples
    async with contextlib.AsyncExitStack() as stack:
        connection = await stack.enter_async_context(connected(*place.broker(), PATIENCE_S))
        bulk, people = [await stack.enter_async_context(place.farm(tenant)) for tenant in ("bulk", "people")]
        watch = Watch(connection)
        await stack.enter_async_context(signals.hearing(connection, connection.names.leases, Lease, watch.hear))

        progress("Idle farm")
        async with asyncio.timeout(PATIENCE_S):
            print(f"{MODEL}, {(await watch.ask()).dtype}; {cpu_name()}, {len(usable_cpus())} cores")
            # One by one, so that none waits for another. The first few warm the farm up.
            idle = [await chat(people, prompts.line(ANSWER_TOKENS), rng.uniform(0, 0.1)) for _ in range(samples + 3)][
                3:
            ]
        each_s = statistics.mean(each.total_s for each in idle)
        rate = min(HIGHEST_RATE, HIGHEST_SHARE / each_s)
        print(
            f"Interactive jobs: {samples} in each part, each a one-line message with a streamed answer of "
            f"{ANSWER_TOKENS} tokens.\nBehind a backlog they come at random moments, {rate:.2f} a second, "
            f"which on their own would take {rate * each_s:.0%} of the machine's time.\n\nIdle\n{describe(idle)}",
            flush=True,
        )
        met = True
        for name in arguments.backlogs:
            progress(f"Behind a {name} backlog")
            moments_s = [rng.uniform(0, samples / rate) for _ in range(samples)]
            async with asyncio.timeout(PATIENCE_S + samples / rate):
                met &= judge(name, idle, *await behind_backlog(name, bulk, people, watch, prompts, moments_s))
        return met


def run(arguments: argparse.Namespace) -> bool:
    prompts = Prompts(arguments.seed)
    with standing_farm("--dtype", arguments.dtype) as farm:
        try:
            return asyncio.run(measure(Place(farm.home), prompts, arguments))
        except TimeoutError:
            raise JetfarmError(f"A part did not end in {PATIENCE_S:.0f} s. Run it on a quiet machine.") from None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interactive", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks the prompts and the moments")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto")
    parser.add_argument("--samples", type=int, default=60, help="interactive jobs in each part")
    parser.add_argument("--backlogs", nargs="+", choices=BACKLOGS, default=BACKLOGS)
    arguments = parser.parse_args()
    if arguments.samples < 20:
        parser.error("a p95 needs --samples of 20 or more")
    arguments.backlogs = list(dict.fromkeys(arguments.backlogs))
    exit_with_verdict(lambda: run(arguments))


if __name__ == "__main__":
    main()
