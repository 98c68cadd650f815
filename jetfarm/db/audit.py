"""Reconciles the results that the broker still holds with the bills in the database. It changes nothing."""

import asyncio
import itertools
from collections.abc import AsyncIterator

import msgspec

from jetfarm.broker import consumers, jetstream, overview, results
from jetfarm.broker.connection import Connection
from jetfarm.broker.jetstream import Stored
from jetfarm.db import bills
from jetfarm.db.bills import Bill
from jetfarm.db.database import Database
from jetfarm.protocol.subjects import key_of_result

PAGE = 500
SKEW_NS = 60 * consumers.NS  # a bill's time is a worker's, and the horizon's is the broker's


class Difference(msgspec.Struct, frozen=True):
    kind: str  # unbilled, mismatch, mispriced, no_result or unreadable
    tenant: str
    run: str
    id: str
    detail: str


class Audit:
    """Safe beside a running farm, and bounded in memory."""

    def __init__(self, connection: Connection, db: Database) -> None:
        self.results = self.bills = 0
        self._connection = connection
        self._db = db

    async def differences(self, ledger_wait_s: float) -> AsyncIterator[Difference]:
        connection, names = self._connection, self._connection.names
        last_seq = (await jetstream.stream_info(connection, names.results_stream)).state.last_seq
        await overview.wait_until_billed(connection, ledger_wait_s)
        async with consumers.reading(connection, names.results_stream, names.under("results.*.*.*")) as reader:
            while reader.position < last_seq and not reader.caught_up:
                messages = [message for message in await reader.read(PAGE) if message.seq <= last_seq]
                found = await asyncio.to_thread(bills.bills_for, self._db, [key_of_result(m.subject) for m in messages])
                billed = {(bill.key, bill.queued_ns): bill for bill in found}
                self.results += len(messages)
                for message in messages:
                    if difference := _compare(message, billed):
                        yield difference
        recent = bills.bills_since(self._db, await self._retained_since_ns())
        while page := await asyncio.to_thread(lambda: list(itertools.islice(recent, PAGE))):
            self.bills += len(page)
            for difference in await asyncio.gather(*map(self._orphaned, page)):
                if difference:
                    yield difference

    async def _retained_since_ns(self) -> int:
        horizon = await results.horizon(self._connection)
        return horizon.until_ns + SKEW_NS if horizon.seq else 0

    async def _orphaned(self, bill: Bill) -> Difference | None:
        try:
            result = await results.stored(self._connection, bill.tenant, bill.key)
        except msgspec.DecodeError:
            return None  # listed as unreadable
        if (result and result.queued_ns == bill.queued_ns) or bill.finished_ns < await self._retained_since_ns():
            return None
        detail = "A second bill, beside that of the stored result." if result else "A bill with no stored result."
        return Difference("no_result", bill.tenant, bill.run, bill.job_id, detail)


def _compare(message: Stored, billed: dict[tuple[str, int], Bill]) -> Difference | None:
    try:
        result = results.decode(message.data)
    except msgspec.DecodeError as error:
        return Difference("unreadable", "", "", "", f"Message {message.seq} on {message.subject}: {error}")
    due = bills.bill_of(key_of_result(message.subject), result)
    bill = billed.get((due.key, due.queued_ns))
    if bill is None:
        kind, detail = "unbilled", "A result with no bill."
    elif bill != due:
        pairs = zip(Bill.__struct_fields__, msgspec.structs.astuple(bill), msgspec.structs.astuple(due), strict=True)
        kind = "mismatch"
        detail = " ".join(f"The bill's {name} is {a!r}, and the result's {b!r}." for name, a, b in pairs if a != b)
    elif result.cost_nanos != (priced := result.price.cost_nanos(result.usage)):
        kind, detail = "mispriced", f"It cost {result.cost_nanos} billionths, and its price and usage give {priced}."
    else:
        return None
    return Difference(kind, result.tenant, result.run, result.id, detail)
