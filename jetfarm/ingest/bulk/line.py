"""One run's calls to the farm."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from jetfarm.broker import results, signals
from jetfarm.broker.results import Cursor
from jetfarm.errors import BrokerUnavailable, InvalidJob
from jetfarm.ingest.bulk.planned import Order
from jetfarm.ingest.posting import offer
from jetfarm.protocol import limits
from jetfarm.protocol.about import About
from jetfarm.protocol.jobs import Job
from jetfarm.protocol.results import Result
from jetfarm.protocol.subjects import Lane, job_key
from jetfarm.tasks import Tasks

if TYPE_CHECKING:
    from jetfarm.ingest.client import Farm

PRIORITY = "bulk"
BURST_BYTES = 1024 * 1024
SUBMITTING = 64

_encode = msgspec.msgpack.Encoder(enc_hook=str).encode  # only subclasses of str reach the hook


async def ask_about(farm: "Farm", models: Sequence[str]) -> dict[str, About]:
    """Without the models for which no dispatcher answers."""
    connection, found = farm._connection, {}

    async def ask(model: str) -> None:
        with contextlib.suppress(BrokerUnavailable):
            subject = connection.names.about(Lane(PRIORITY, model, farm.tenant))
            found[model] = await signals.ask(connection, subject, None, About)

    await asyncio.gather(*map(ask, models))
    return found


class Line:
    def __init__(self, farm: "Farm", run: str, models: Sequence[str], *, local_only: bool) -> None:
        self.run = run
        self.models = models
        self.about: dict[str, About] = {}  # as last heard
        self._farm = farm
        self._local_only = local_only

    async def ask(self) -> Mapping[str, About]:
        found = await ask_about(self._farm, self.models)
        self.about |= found
        return found

    async def is_empty(self) -> bool:
        """Whether the run's lanes are known to hold no job."""
        found = await self.ask()
        return len(found) == len(self.models) and not any(about.unfinished for about in found.values())

    async def publish(self, orders: Iterable[tuple[str, Order]]) -> dict[str, InvalidJob]:
        """Returns once each job is accepted, but for those that never could be, which it gives by id."""
        burst, size, refused = list[tuple[str, Order, bytes]](), 0, dict[str, InvalidJob]()
        for job, order in orders:
            if burst and (size > BURST_BYTES or order.model != burst[0][1].model):
                await self._publish_burst(burst, refused)
                burst, size = [], 0
            burst.append((job, order, body := _encode(order.fields)))
            size += len(body)
        if burst:
            await self._publish_burst(burst, refused)
        return refused

    async def _publish_burst(self, burst: Sequence[tuple[str, Order, bytes]], refused: dict[str, InvalidJob]) -> None:
        """The SDK sees to large bodies, a full queue and outages. The rest go unchecked: the dispatcher checks all."""
        farm, run, local_only = self._farm, self.run, self._local_only
        shared: dict[str, Any] = {"v": limits.VERSION, "run": run, "local_only": local_only}
        shared["requires"] = ["local_only"] * local_only
        small = [
            (job_key(farm.tenant, run, job), Job(id=job, kind=order.kind, body=msgspec.Raw(body), **shared))
            for job, order, body in burst
            if len(body) <= limits.INLINE_BYTES
        ]
        lane = Lane(PRIORITY, burst[0][1].model, farm.tenant)
        taken = await offer(farm._open()[1], lane, small, farm._trace())
        if sum(taken) == len(burst):
            return
        accepted = {job.id for (_, job), is_taken in zip(small, taken, strict=True) if is_taken}
        rest = (each for each in burst if each[0] not in accepted)

        async def submit_each() -> None:
            for job, order, _ in rest:
                fields: Mapping[str, Any] = order.fields
                try:
                    await farm.submit(
                        model=order.model, id=job, run=run, priority=PRIORITY, local_only=local_only, **fields
                    )
                except InvalidJob as error:
                    refused[job] = error

        async with Tasks() as tasks:
            for _ in range(min(SUBMITTING, len(burst) - len(accepted))):
                tasks.spawn(submit_each())
            await tasks.join()

    def pages(self, after: Cursor | None) -> AsyncGenerator[tuple[list[tuple[Result, Cursor]], bool], None]:
        return results.pages(self._farm._connection, self._farm.tenant, self.run, after or Cursor())

    async def peek(self, job: str) -> Result | None:
        try:
            return await self._farm.job(job, run=self.run).peek()
        except InvalidJob:  # retention has removed its large answer
            return None

    async def cancel(self, job: str | None = None) -> None:
        await self._farm.cancel(job, run=self.run)
