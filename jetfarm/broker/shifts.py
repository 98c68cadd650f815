"""A worker's word to the ledgers of how long it has run."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import msgspec

from jetfarm.broker import signals
from jetfarm.broker.connection import Connection
from jetfarm.protocol.shifts import Rate, Shift
from jetfarm.tasks import Tasks

EVERY_S = 5.0


@contextlib.asynccontextmanager
async def announcing(connection: Connection, shift: Shift) -> AsyncIterator[None]:
    """From now until the block ends, unless the worker has no cost."""

    async def announce() -> None:
        if shift.rate != Rate():
            now = msgspec.structs.replace(shift, seen_ns=time.time_ns())
            await signals.announce(connection, connection.names.under("shifts"), now)

    async def repeat() -> None:
        while True:
            await announce()
            await asyncio.sleep(EVERY_S)

    try:
        async with Tasks() as tasks:
            tasks.spawn(repeat())
            yield
    finally:
        await announce()


def hearing(connection: Connection, handler: Callable[[Shift], None]) -> contextlib.AbstractAsyncContextManager[None]:
    return signals.hearing(connection, connection.names.under("shifts"), Shift, lambda shift, _: handler(shift))
