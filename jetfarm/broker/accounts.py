"""A tenant's account in LIMITS, and settling it from RESULTS. Any number of processes may do so at once."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable

import msgspec

from jetfarm.broker import consumers, jetstream, results, signals
from jetfarm.broker.connection import Connection
from jetfarm.broker.jetstream import Stored
from jetfarm.broker.shared import Shared
from jetfarm.protocol.budgets import Account, Charge, Hold
from jetfarm.protocol.subjects import key_of_result
from jetfarm.tasks import Tasks

ASK_LEDGER_S = 0.1
SETTLE_RESULTS = 1024
REVIEW_S = 2.0
REVIEW_HOLDS = 32  # at a time, in turn
IDLE_REVIEW_S = 60.0


class _Cost(msgspec.Struct, gc=False):
    finished_ns: int
    cost_nanos: int = 0


_decode_cost = msgspec.msgpack.Decoder(_Cost).decode


def account_of(connection: Connection, tenant: str, tasks: Tasks) -> Shared[Account]:
    return Shared(connection, connection.names.account(tenant), Account, tasks)


async def read(account: Shared[Account]) -> Account:
    return await account.change(lambda value: msgspec.structs.replace(value, holds=dict(value.holds)))


async def next_result(connection: Connection, tenant: str, after: int) -> Stored | None:
    names = connection.names
    return await jetstream.next_message(connection, names.results_stream, after + 1, names.results(tenant, None))


async def last_result_seq(connection: Connection) -> int:
    return (await jetstream.stream_info(connection, connection.names.results_stream)).state.last_seq


class Settler:
    """`settled` is called whenever money may have come free."""

    def __init__(self, connection: Connection, tenant: str, account: Shared[Account], settled: Callable[[], None]):
        self.caught_up = False  # once: before that the account may lack what was spent while nobody kept it
        self.gather_s = 0.0  # how long to let results pile up for one write
        self._connection = connection
        self._tenant = tenant
        self._account = account
        self._settled = settled
        self._still_open = True  # as the last review found it

    async def follow(self) -> None:
        while True:
            self.caught_up = False
            account = await read(self._account)
            if not account.open:
                await signals.announce(self._connection, self._connection.names.opening(self._tenant))
                await asyncio.sleep(ASK_LEDGER_S)
            elif account.cursor > await last_result_seq(self._connection):  # RESULTS is not the stream that it was
                await self._close_before(account.cursor + 1)
            else:
                await self._follow_from(account.cursor)

    async def _follow_from(self, after: int) -> None:
        """Returns if the account has to be opened afresh."""
        connection, names, checked_s = self._connection, self._connection.names, -1.0
        async with consumers.reading(connection, names.results_stream, names.results(self._tenant, None), after) as got:
            while True:
                messages = await got.read(SETTLE_RESULTS)
                # After the read: the ledger moves the horizon before it purges, so a gap in these shows there.
                if checked_s < 0 or (messages and time.monotonic() - checked_s > 1):
                    checked_s, purged = time.monotonic(), (await results.horizon(connection)).seq
                    if purged > after and not await self._close_before(purged):
                        return
                if messages:
                    charges = list(map(_charge, messages))
                    if not await self._account.change(functools.partial(Account.settle, after=after, charges=charges)):
                        return
                    after = messages[-1].seq
                elif not self._still_open:
                    self._still_open = True
                    return
                if messages or not self.caught_up:
                    self.caught_up |= got.caught_up
                    self._settled()
                if messages and got.caught_up:
                    await asyncio.sleep(self.gather_s)

    async def _close_before(self, seq: int) -> bool:
        """Results up to `seq` are gone, so only the bills can tell what they cost. Returns whether it stays open."""

        def close(account: Account) -> bool:
            account.open &= account.cursor >= seq
            return account.open

        return await self._account.change(close)

    async def review(self, retention_s: float) -> None:
        """Drop the holds that no result will settle, and keep a quiet tenant's cursor ahead of retention."""
        seen: dict[bytes, Hold] = {}
        over: dict[bytes, Hold] = {}
        moved_s, turn = time.monotonic(), 0
        while True:
            await asyncio.sleep(ASK_LEDGER_S if over else min(REVIEW_S, retention_s / 4))  # one is seldom alone
            account = await read(self._account)
            self._still_open = account.open
            old = [(name, hold) for name, hold in account.holds.items() if seen.get(name) == hold]
            seen, turn = account.holds, turn + REVIEW_HOLDS if turn + REVIEW_HOLDS < len(old) else 0
            due = dict(itertools.islice(old, turn, turn + REVIEW_HOLDS))
            verdicts = await asyncio.gather(*map(self._is_over, due.values()))
            over = dict(itertools.compress(due.items(), verdicts))
            if account.open and (over or time.monotonic() - moved_s > min(IDLE_REVIEW_S, retention_s / 4)):
                moved_s = time.monotonic()
                await self._drop(over)

    async def _is_over(self, hold: Hold) -> bool:
        """A job leaves JOBS only once its result is stored, if it is to have one."""
        if hold.until_s:
            return hold.until_s <= time.time()
        job = await jetstream.next_message(self._connection, self._connection.names.jobs_stream, hold.seq)
        return job is None or job.seq != hold.seq

    async def _drop(self, over: dict[bytes, Hold]) -> None:
        """Only once every result stored so far is settled, since theirs may be among those."""
        last_seq = await last_result_seq(self._connection)
        while True:
            cursor = (await read(self._account)).cursor
            result = await next_result(self._connection, self._tenant, cursor)
            if not await self._close_before((await results.horizon(self._connection)).seq):
                return
            if result is None or result.seq > last_seq:
                break
            await asyncio.sleep(ASK_LEDGER_S)

        def drop(account: Account) -> None:
            if account.open and account.cursor >= cursor:
                account.cursor = max(account.cursor, last_seq)
                account.holds = {name: hold for name, hold in account.holds.items() if over.get(name) != hold}

        await self._account.change(drop)
        self._settled()


def _charge(message: Stored) -> Charge:
    try:
        cost = _decode_cost(message.data)
        return Charge(message.seq, key_of_result(message.subject), max(cost.cost_nanos, 0), cost.finished_ns)
    except msgspec.DecodeError:  # the ledger reports it, and bills nothing
        return Charge(message.seq, "", 0, message.stored_ns)
