"""Every role's samples, asked for over NATS, so that one port can serve a whole farm's."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence

import msgspec

from jetfarm.broker import signals
from jetfarm.broker.connection import Connection
from jetfarm.metrics.samples import Sample
from jetfarm.tasks import Tasks

PAGE_SAMPLES = 1000  # sure to fit one message
LEAST_WAIT_S = 0.2  # for the roles that nobody knows of, such as a second ledger
MOST_WAIT_S = 3.0
MOST_ANSWERS = 8  # under way at once


class _Page(msgspec.Struct, frozen=True):
    process: str
    samples: list[Sample]
    last: bool


def answering(
    connection: Connection, process: str, measure: Callable[[], Coroutine[None, None, list[Sample]]], tasks: Tasks
) -> contextlib.AbstractAsyncContextManager[None]:
    under_way: set[asyncio.Task[None]] = set()

    async def answer(reply: str) -> None:
        samples = await measure()
        for start in range(0, len(samples), PAGE_SAMPLES):
            end = start + PAGE_SAMPLES
            await signals.announce(connection, reply, _Page(process, samples[start:end], end >= len(samples)))

    def on_question(_: str, reply: str) -> None:
        if reply.startswith(f"{connection.names.inbox(None)}.") and len(under_way) < MOST_ANSWERS:
            under_way.add(task := tasks.spawn(answer(reply)))
            task.add_done_callback(under_way.discard)

    return signals.noticing(connection, connection.names.under("metrics"), on_question)


async def gather(connection: Connection) -> dict[str, list[Sample]]:
    """By process. One that does not answer in time is left out."""
    begun: dict[str, list[Sample]] = {}
    whole: dict[str, list[Sample]] = {}

    def on_page(page: _Page, _: str) -> None:
        begun.setdefault(page.process, []).extend(page.samples)
        if page.last:
            whole[page.process] = begun.pop(page.process)

    inbox, due_s = connection.new_inbox(), time.monotonic() + MOST_WAIT_S
    async with signals.hearing(connection, inbox, _Page, on_page):
        await connection.send(connection.names.under("metrics"), reply=inbox)
        await asyncio.sleep(LEAST_WAIT_S)
        while connection.connected and time.monotonic() < due_s and (begun or not _is_everyone(list(whole.values()))):
            await asyncio.sleep(LEAST_WAIT_S / 4)
    return whole


def _is_everyone(answers: Sequence[list[Sample]]) -> bool:
    def named(name: str) -> Iterator[Sample]:
        return (sample for samples in answers for sample in samples if sample.name == name)

    roles = [sample.labels.get("role") for sample in named("ready")]
    leased = sum(sample.value for name in ("workers", "prefill_workers") for sample in named(name))
    return "dispatcher" in roles and "ledger" in roles and roles.count("worker") >= leased
