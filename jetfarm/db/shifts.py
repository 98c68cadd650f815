"""The ledger's second job: keeping the workers' shifts, from which costs are worked out."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from jetfarm.broker import shifts
from jetfarm.broker.connection import Connection
from jetfarm.db import costs
from jetfarm.db.database import Database
from jetfarm.errors import JetfarmError
from jetfarm.protocol.shifts import Shift
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

GAP_S = 1.0
MOST_UNWRITTEN = 100_000  # workers, while the database is away


@contextlib.asynccontextmanager
async def keeping(connection: Connection, db: Database) -> AsyncIterator[None]:
    unwritten: dict[str, Shift] = {}
    news, failing = asyncio.Event(), False

    def hear(shift: Shift) -> None:
        if shift.worker in unwritten or len(unwritten) < MOST_UNWRITTEN:
            unwritten[shift.worker] = shift
            news.set()

    async def write() -> None:
        nonlocal failing
        heard = list(unwritten.values())
        try:
            await asyncio.to_thread(costs.record, db, heard)
        except JetfarmError as error:  # billing meets the same fault, and reports it
            log.debug("Cannot keep the workers' shifts: %s", error)
            failing = True
            return
        failing = False
        for shift in heard:
            if unwritten[shift.worker] is shift:
                del unwritten[shift.worker]
        if not unwritten:
            news.clear()

    async def keep() -> None:
        while await news.wait():
            await write()
            await asyncio.sleep(GAP_S)

    async with shifts.hearing(connection, hear), Tasks() as tasks:
        tasks.spawn(keep())
        yield
    if unwritten and not failing:
        await write()
