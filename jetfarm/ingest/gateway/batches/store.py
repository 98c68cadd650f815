"""A tenant's files and batches in NATS: finding, listing, counting against its limits, and removing."""

import asyncio
import itertools
import time
from collections.abc import Callable

from jetfarm.broker import shelf
from jetfarm.broker.connection import Connection
from jetfarm.broker.shelf import R, Records
from jetfarm.ingest.gateway.batches.records import (
    BATCH_PREFIX,
    FILE_PREFIX,
    KEPT_S,
    Batch,
    File,
    Unfinished,
    is_id,
    made_s,
)
from jetfarm.ingest.gateway.refusals import not_found
from jetfarm.ingest.openai import Json

MOST_FILES = 10_000  # of a tenant
MOST_BATCHES_KEPT = 10_000  # of a tenant
READ_AT_ONCE = 128


class Store:
    def __init__(self, connection: Connection) -> None:
        self.files = Records(connection, "file", File)
        self.batches = Records(connection, "batch", Batch)
        self.unfinished = Records(connection, "unfinished", Unfinished)
        self.news = asyncio.Event()  # this gateway has taken a batch
        self._connection = connection

    async def file(self, tenant: str, id: str) -> File:
        """Raises Refusal."""
        kept = await self.files.get(tenant, id) if is_id(FILE_PREFIX, id) else None
        if not (kept and kept.record.is_shown(time.time())):
            raise not_found("file", id)
        return kept.record

    async def batch(self, tenant: str, id: str) -> Batch:
        """Raises Refusal."""
        if not (kept := await self.batches.get(tenant, id) if is_id(BATCH_PREFIX, id) else None):
            raise not_found("batch", id)
        return kept.record

    async def taken(self, tenant: str, before: int = 0) -> tuple[int, int]:
        """How many files the tenant has, and their bytes with those that its batches have written so far.

        An upload under way counts if it began `before`, so that of two which do not both fit, the first goes on.
        """
        marks, now_s = [kept.record for kept in await self.unfinished.all(tenant)], time.time()
        in_use = {mark.input_file for mark in marks}
        found = await asyncio.gather(*(self.batches.get(tenant, mark.batch) for mark in marks))
        written = sum(kept.record.progress.size for kept in found if kept and not kept.record.finalizing_s)
        sizes = [
            file.content.size
            for file, seq in await self.files.all(tenant)
            if (file.whole or seq < before) and (file.id in in_use or not file.is_over(now_s))
        ]
        return len(sizes), sum(sizes) + written

    async def _inputs(self, tenant: str) -> set[str]:
        return {kept.record.input_file for kept in await self.unfinished.all(tenant)}

    async def clear_away(self, tenant: str, id: str) -> None:
        """Remove a file whose time is over, unless a batch still reads it."""
        kept = await self.files.get(tenant, id)
        # In this order: a new batch says that it reads the file, and then checks that its time is not over.
        if kept and kept.record.is_over(time.time()) and id not in await self._inputs(tenant):
            await shelf.discard(self._connection, tenant, kept.record.content.name)
            await self.files.remove(tenant, id)

    async def sweep(self) -> None:
        """Safe to repeat, and to run in several gateways at once."""
        now_s = time.time()
        for file, _ in await self.files.all():
            if file.is_over(now_s):
                await self.clear_away(file.tenant, file.id)
        for tenant, named in itertools.groupby(await self.batches.names(), key=lambda each: each[0]):
            for newer, (_, id) in enumerate(reversed(list(named))):
                old = newer >= MOST_BATCHES_KEPT or made_s(id) + KEPT_S <= now_s
                if old and not await self.unfinished.get(tenant, id):
                    await self.batches.remove(tenant, id)


async def page(
    records: Records[R], tenant: str, after: str | None, limit: int, body: Callable[[R], Json | None], *, rising: bool
) -> Json:
    """A list in OpenAI's shape. A record that has no `body` is left out."""
    ids = [id for _, id in await records.names(tenant) if not after or (id > after if rising else id < after)]
    rest, data = iter(ids if rising else reversed(ids)), list[Json]()
    while len(data) <= limit and (some := list(itertools.islice(rest, min(limit + 1, READ_AT_ONCE)))):
        found = await asyncio.gather(*(records.get(tenant, id) for id in some))
        data += filter(None, (body(kept.record) for kept in found if kept))
    shown = data[:limit]
    first, last = (shown[0]["id"], shown[-1]["id"]) if shown else (None, None)
    return {"object": "list", "data": shown, "first_id": first, "last_id": last, "has_more": len(data) > limit}
