"""Opening a tenant's account from its bills, so that a new budget counts what was spent before it was set."""

import asyncio
import contextlib
import logging
from datetime import date

from jetfarm.broker import accounts, overview, signals
from jetfarm.broker.connection import Connection
from jetfarm.db import bills
from jetfarm.db.database import Database
from jetfarm.errors import InvalidJob, JetfarmError
from jetfarm.protocol.subjects import tenant_of
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

BILLED_WAIT_S = 10.0
RETRY_S = 1.0


async def open_on_request(connection: Connection, db: Database) -> None:
    """A dispatcher keeps asking until the account is open, so a try that fails here is simply dropped."""
    wanted: set[str] = set()
    turn = asyncio.Lock()  # one sum at a time leaves the database to billing

    async def try_once(tenant: str) -> None:
        try:
            await _open(connection, db, tenant, tasks, turn)
        except JetfarmError as error:
            log.warning("The budget of the tenant %r waits for its bills. %s", tenant, error)
            await asyncio.sleep(RETRY_S)
        finally:
            wanted.remove(tenant)

    def on_request(subject: str, _: str) -> None:
        with contextlib.suppress(InvalidJob):
            if (tenant := tenant_of(subject)) not in wanted:
                wanted.add(tenant)
                tasks.spawn(try_once(tenant))

    async with Tasks() as tasks, signals.noticing(connection, connection.names.under("opening.*"), on_request):
        await asyncio.Event().wait()


async def _open(connection: Connection, db: Database, tenant: str, tasks: Tasks, turn: asyncio.Lock) -> None:
    account = accounts.account_of(connection, tenant, tasks)
    if (await accounts.read(account)).open:
        return
    async with turn:
        cursor = await accounts.last_result_seq(connection)
        if not await overview.wait_until_billed(connection, BILLED_WAIT_S):
            return
        rows = await asyncio.to_thread(bills.usage, db, "day", tenant=tenant)
    # A later result may be in the sums or not. None of the tenant's jobs starts meanwhile, so these soon cease.
    if await accounts.next_result(connection, tenant, cursor) is None:
        day_nanos = {(date.fromisoformat(row.group or "") - bills.EPOCH).days: row.cost_nanos for row in rows}
        await account.change(lambda value: value.begin(cursor, day_nanos))
