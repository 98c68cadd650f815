"""One gateway's hold on a batch. Every write names its holder, so a gateway that was replaced changes nothing."""

import asyncio
import secrets
from collections.abc import Callable

from msgspec.structs import replace

from jetfarm.broker.shelf import Kept
from jetfarm.ingest.gateway.batches.records import Batch
from jetfarm.ingest.gateway.batches.store import Store


class Replaced(Exception):
    """Another gateway has the batch now."""


class Hold:
    def __init__(self, store: Store, batch: Batch) -> None:
        self.batch = batch  # as last written, so with any cancellation until then
        self.name = batch.holder
        self._store = store
        self._writing = asyncio.Lock()

    @classmethod
    async def take(cls, store: Store, kept: Kept[Batch]) -> "Hold | None":
        """None if the batch has changed since it was read."""
        batch = replace(kept.record, holder=secrets.token_hex(8))
        return cls(store, batch) if await store.batches.put(batch.tenant, batch.id, batch, kept.seq) else None

    async def write(self, change: Callable[[Batch], Batch] = lambda batch: batch) -> None:
        """Each write renews the hold. Raises Replaced."""

        def own(stored: Batch) -> Batch:
            if stored.holder != self.name:
                raise Replaced
            return change(stored)

        async with self._writing:
            if not (written := await self._store.batches.change(self.batch.tenant, self.batch.id, own)):
                raise Replaced
            self.batch = written

    async def release(self) -> None:
        await self.write(lambda batch: replace(batch, holder=""))
