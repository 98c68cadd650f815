"""The loads that both farms get, and what is timed in them."""

import asyncio
import contextlib
import itertools
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from random import Random

from benchmarks import workloads
from benchmarks.workloads import MODEL, Row
from jetfarm.ingest.client import Farm
from jetfarm.tasks import Tasks

STREAM_TOKENS = 192
ANSWER_TOKENS = 16
BATCH_TOKENS = 64


class Prompts:
    """Each is numbered, so that it shares no more than the chat template's opening with any other."""

    def __init__(self, seed: int) -> None:
        self._rng, self._numbers = Random(seed), itertools.count()
        self._lines, self._questions = (
            [row["body"]["messages"][-1]["content"] for row in workloads.build(name, seed).rows]
            for name in ("classify", "generate")
        )

    def line(self, answer_tokens: int) -> Row:
        messages = [{"role": "user", "content": f"{next(self._numbers)}. {self._rng.choice(self._lines)}"}]
        return _job(answer_tokens, messages=messages)

    def long(self, tokens: int) -> Row:
        """As text, so that the dispatcher has to guess its length."""
        text = "\n".join([f"{next(self._numbers)}.", *self._rng.sample(self._questions, len(self._questions))])
        return _job(ANSWER_TOKENS, prompt=text[: workloads.tokenizer().encode(text).offsets[tokens - 1][1]])


def _job(answer_tokens: int, **prompt: object) -> Row:
    return {"model": MODEL, "temperature": 0, "min_tokens": answer_tokens, "max_tokens": answer_tokens, **prompt}


@dataclass(frozen=True)
class Gap:
    """Between two chunks of a stream."""

    start_s: float
    stop_s: float
    tokens: int


class Streams:
    """Interactive chats, each followed at once by another."""

    def __init__(self) -> None:
        self.gaps: list[Gap] = []
        self.firsts: list[tuple[float, float]] = []  # when each was sent, and its wait for its first token

    @contextlib.asynccontextmanager
    async def running(self, farm: Farm, prompts: Prompts, count: int) -> AsyncIterator[None]:
        """Enters once all are live. The first ones differ in length, so that they do not all end together."""
        run, live = f"streams-{time.time_ns()}", [asyncio.Event() for _ in range(count)]
        async with Tasks() as tasks:
            for index, event in enumerate(live):
                tasks.spawn(self._keep(farm, prompts, run, STREAM_TOKENS * (index + 1) // count, event))
            for event in live:
                await event.wait()
            yield
        await farm.cancel(run=run)

    async def _keep(self, farm: Farm, prompts: Prompts, run: str, first_tokens: int, live: asyncio.Event) -> None:
        for tokens in itertools.chain([first_tokens], itertools.repeat(STREAM_TOKENS)):
            sent_s, last_s = time.perf_counter(), None
            job = await farm.submit(**prompts.line(tokens), priority="interactive", stream=True, run=run)
            async for chunk in job.stream():
                if chunk.token_ids:
                    now_s = time.perf_counter()
                    if last_s is None:
                        self.firsts.append((sent_s, now_s - sent_s))
                    else:
                        self.gaps.append(Gap(last_s, now_s, len(chunk.token_ids)))
                    last_s = now_s
                    live.set()
            await job.result()

    def between(self, start_s: float, stop_s: float) -> list[Gap]:
        return [gap for gap in self.gaps if start_s < gap.stop_s <= stop_s]


@dataclass(frozen=True)
class Answer:
    sent_s: float
    first_token_s: float  # the wait for it
    prompt_tokens: int


async def ask(farm: Farm, job: Row, delay_s: float = 0.0) -> Answer:
    """At the default priority. It is timed from the moment that was drawn for it."""
    sent_s = time.perf_counter() + delay_s
    await asyncio.sleep(delay_s)
    handle = await farm.submit(**job, stream=True)
    arrivals_s = [time.perf_counter() async for chunk in handle.stream() if chunk.token_ids]
    usage = (await handle.result()).usage
    return Answer(sent_s, arrivals_s[0] - sent_s, usage.prompt_tokens)


@dataclass(frozen=True)
class Live:
    gaps_s: list[float]  # one for each token: a chunk's gap is shared out over its tokens
    chunk_gaps_s: list[float]  # not shared out, so that a stall followed by a burst shows
    stream_tokens_per_s: float
    prompt_tokens_per_s: float
    stream_firsts_s: list[float]
    prompt_firsts_s: list[float]


async def live(farm: Farm, prompts: Prompts, streams: int, jobs: Sequence[Row], moments_s: Sequence[float]) -> Live:
    """From the first prompt's arrival to the last one's first token."""
    chats = Streams()
    async with chats.running(farm, prompts, streams):
        answers = await asyncio.gather(*(ask(farm, *each) for each in zip(jobs, moments_s, strict=True)))
    start_s, stop_s = answers[0].sent_s, max(each.sent_s + each.first_token_s for each in answers)
    gaps = chats.between(start_s, stop_s)
    return Live(
        gaps_s=[(gap.stop_s - gap.start_s) / gap.tokens for gap in gaps for _ in range(gap.tokens)],
        chunk_gaps_s=[gap.stop_s - gap.start_s for gap in gaps],
        stream_tokens_per_s=sum(gap.tokens for gap in gaps) / (stop_s - start_s),
        prompt_tokens_per_s=sum(each.prompt_tokens for each in answers) / (stop_s - start_s),
        stream_firsts_s=[wait_s for sent_s, wait_s in chats.firsts if sent_s >= start_s],
        prompt_firsts_s=[each.first_token_s for each in answers],
    )


@dataclass(frozen=True)
class Speeds:
    prompt_tokens_per_s: float
    output_tokens_per_s: float


async def batch(farm: Farm, jobs: Sequence[Row]) -> Speeds:
    """Of jobs that all come at once."""
    start_s = time.perf_counter()
    handles = await asyncio.gather(*(farm.submit(**job, priority="bulk") for job in jobs))
    usages = [(await handle.result()).usage for handle in handles]
    seconds = time.perf_counter() - start_s
    return Speeds(
        prompt_tokens_per_s=sum(usage.prompt_tokens for usage in usages) / seconds,
        output_tokens_per_s=sum(usage.completion_tokens for usage in usages) / seconds,
    )


async def beside_a_stream(farm: Farm, prompts: Prompts, tokens: int, samples: int) -> tuple[float, float]:
    """Prompts one by one. The medians of the wait for a first token, and of the stream's longest gap meanwhile."""
    chats = Streams()
    async with chats.running(farm, prompts, 1):
        answers = [await ask(farm, prompts.long(tokens), 0.1) for _ in range(samples)]
    stalls_s = [
        max(
            (
                gap.stop_s - gap.start_s
                for gap in chats.gaps
                if gap.stop_s > each.sent_s and gap.start_s < each.sent_s + each.first_token_s
            ),
            default=0.0,
        )
        for each in answers
    ]
    return statistics.median(each.first_token_s for each in answers), statistics.median(stalls_s)
