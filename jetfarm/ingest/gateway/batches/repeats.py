"""One batch for each Idempotency-Key. Its receipt holds the batch as it was made, so a repeat can finish making it."""

import msgspec

from jetfarm.broker import jetstream
from jetfarm.ingest.gateway import calls, refusals
from jetfarm.ingest.gateway.batches.records import BATCH_PREFIX, Batch, Unfinished
from jetfarm.ingest.gateway.services import Services
from jetfarm.protocol.subjects import short_hash


class _Receipt(msgspec.Struct, frozen=True):
    digest: str  # of the request
    batch: Batch


class Repeats:
    def __init__(self, services: Services, tenant: str, key: str, request: msgspec.Struct) -> None:
        self._connection, self._store = services.connection, services.store
        self._subject = self._connection.names.receipt(tenant, BATCH_PREFIX + calls.name_of(tenant, key))
        self._digest = short_hash(msgspec.json.encode(request, order="deterministic").decode())

    async def earlier(self) -> Batch | None:
        """The key's batch, as it is now. Raises Refusal."""
        stored = await jetstream.last_message(self._connection, self._connection.names.receipts_stream, self._subject)
        if stored is None:
            return None
        digest, batch = msgspec.structs.astuple(msgspec.msgpack.decode(stored.data, type=_Receipt))
        if digest != self._digest:
            raise refusals.key_conflict()
        if not await self._store.batches.get(batch.tenant, batch.id):  # its gateway is about to write it, or has died
            await self._store.unfinished.put(batch.tenant, batch.id, Unfinished(batch.id, batch.input_file))
            await self._store.batches.put(batch.tenant, batch.id, batch)
        return await self._store.batch(batch.tenant, batch.id)

    async def settle(self, batch: Batch) -> Batch:
        """Store the batch, unless a twin's came first. Returns the one that counts."""
        receipt = msgspec.msgpack.encode(_Receipt(self._digest, batch))
        await jetstream.append_after(self._connection, self._subject, receipt, 0)
        first = await self.earlier()
        assert first, "there is a receipt"
        return first
