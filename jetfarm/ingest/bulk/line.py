"""One run's calls to the farm."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jetfarm.broker import results, signals
from jetfarm.broker.results import Cursor
from jetfarm.errors import BrokerUnavailable, InvalidJob
from jetfarm.ingest.bulk.planned import Order
from jetfarm.protocol.about import About
from jetfarm.protocol.results import Result
from jetfarm.protocol.subjects import Lane

if TYPE_CHECKING:
    from jetfarm.ingest.client import Farm

PRIORITY = "bulk"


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

    async def publish(self, job: str, order: Order) -> None:
        fields: Mapping[str, Any] = order.fields
        await self._farm.submit(
            model=order.model, id=job, run=self.run, priority=PRIORITY, local_only=self._local_only, **fields
        )

    def pages(self, after: Cursor | None) -> AsyncGenerator[tuple[list[tuple[Result, Cursor]], bool], None]:
        return results.pages(self._farm._connection, self._farm.tenant, self.run, after or Cursor())

    async def peek(self, job: str) -> Result | None:
        try:
            return await self._farm.job(job, run=self.run).peek()
        except InvalidJob:  # retention has removed its large answer
            return None

    async def cancel(self, job: str | None = None) -> None:
        await self._farm.cancel(job, run=self.run)
