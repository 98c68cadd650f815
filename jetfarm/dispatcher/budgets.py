"""Budgets: a job goes on to the planner only once the most that it can cost is reserved."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jetfarm.broker import accounts
from jetfarm.broker.connection import Connection
from jetfarm.config import Config
from jetfarm.dispatcher.entry import Entry
from jetfarm.errors import JetfarmError
from jetfarm.protocol.about import Served
from jetfarm.protocol.budgets import Account, Budget, Hold, Purse, hold_name
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.subjects import Lane
from jetfarm.protocol.transcript import Ending
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

RETRY_S = 1.0
# How long results pile up for one write: while jobs wait for them, while jobs come, and in a standby.
PRESSED_GATHER_S = 0.002
BUSY_GATHER_S = 0.05
IDLE_GATHER_S = 0.5
BUSY_S = 10.0


class Stalled(Exception):
    """The job is to go back to the queue."""


class Bid(NamedTuple):
    entry: Entry
    most_nanos: int
    has_worker: bool


def decide(account: Account, budget: Budget, bids: Sequence[Bid], now_s: float) -> dict[Entry, Ending | None]:
    """None lets a job run. One that is left out waits: it could fit once others have settled."""
    purse, verdicts = Purse(account, budget, now_s), dict[Entry, Ending | None]()
    for entry, most_nanos, has_worker in bids if account.open else ():
        name, seq = hold_name(entry.ticket.key), entry.ticket.seq
        if purse.has(name, seq):
            verdicts[entry] = None
        elif most_nanos > purse.standing.left_nanos:
            open_ended = bool(entry.extent and entry.extent.answer_tokens is None)
            verdicts[entry] = Ending("error", purse.standing.refusal(most_nanos, open_ended=open_ended))
        # With no worker it would keep the money from the tenant's other models for as long as that lasts.
        elif has_worker and purse.reserve({name: Hold(most_nanos, seq)}):
            verdicts[entry] = None
    return verdicts


class Budgets:
    def __init__(
        self, connection: Connection, config: Config, served: Callable[[Lane], list[Served]], tasks: Tasks
    ) -> None:
        self._connection = connection
        self._config = config
        self._started = False
        self._tasks = tasks
        self._ask_served = served
        self._served: dict[Lane, list[Served]] = {}
        self._tills: dict[str, _Till] = {}

    def binds(self, tenant: str) -> bool:
        return tenant in self._tills

    def unopened(self) -> list[str]:
        return [tenant for tenant, till in self._tills.items() if till.waiting and not till.settler.caught_up]

    def start(self) -> None:
        """Once the streams exist."""
        self._started = True
        self.configure(self._config)

    def configure(self, config: Config) -> None:
        self._config = config
        if not self._started:
            return
        budgets = {name: limit for name, tenant in config.tenants.items() if (limit := tenant.spending_limit)}
        for tenant in self._tills.keys() - budgets:
            self._tills.pop(tenant).close()
        for tenant, budget in budgets.items():
            if tenant not in self._tills:
                till = self._tills[tenant] = _Till(self._connection, tenant, budget, self._bid, self._tasks)
                till.task = self._tasks.spawn(till.run(config.streams.retention_s))
            self._tills[tenant].budget = budget
        self.tick()

    def tick(self) -> None:
        """Workers, prices or the period may have changed, or another dispatcher may have settled."""
        self._served.clear()
        for till in self._tills.values():
            till.tick()

    async def reserve(self, entry: Entry) -> Ending | None:
        """Waits until the job may run, or returns how it is to end instead. Raises Stalled."""
        till = self._tills.get(entry.lane.tenant)
        if till is None or entry.extent is None or entry.extent.most_nanos(self._models(entry.lane)) == 0:
            return None
        return await till.queue(entry)

    def sweep(self, verdict: Callable[[Ticket], Ending | None]) -> None:
        """End the waiting jobs that have a verdict."""
        for till in self._tills.values():
            till.answer({entry: ending for entry in till.waiting if (ending := verdict(entry.ticket))})

    def unblock(self, is_full: Callable[[Lane], bool]) -> None:
        """Give up the waiting jobs of a lane whose window has long been full.

        After a crash, the jobs that hold the money they wait for may be behind them, due for redelivery.
        """
        before_s = time.monotonic() - self._config.streams.ack_wait_s / 2
        for till in self._tills.values():
            stalled = {lane for lane, queued_s in till.queued_s.items() if queued_s < before_s and is_full(lane)}
            for entry in [entry for entry in till.waiting if entry.lane in stalled] if stalled else ():
                if not (future := till.waiting.pop(entry)).done():
                    future.set_exception(Stalled())

    def _models(self, lane: Lane) -> list[Served]:
        return self._served.get(lane) or self._served.setdefault(lane, self._ask_served(lane))

    def _bid(self, entry: Entry) -> Bid | None:
        models = self._models(entry.lane)
        most_nanos = entry.extent and entry.extent.most_nanos(models)
        return None if most_nanos is None else Bid(entry, most_nanos, any(each.editions for each in models))


class _Till:
    """One tenant's."""

    def __init__(
        self, connection: Connection, tenant: str, budget: Budget, bid: Callable[[Entry], Bid | None], tasks: Tasks
    ) -> None:
        self.budget = budget
        self.waiting: dict[Entry, asyncio.Future[Ending | None]] = {}
        self.queued_s: dict[Lane, float] = {}  # when each lane last brought a job
        self.task: asyncio.Task[None] | None = None
        self._tenant = tenant
        self._bid = bid
        self._news = asyncio.Event()
        self._busy_until_s = 0.0
        self._account = accounts.account_of(connection, tenant, tasks)
        self.settler = accounts.Settler(connection, tenant, self._account, self._news.set)

    async def run(self, retention_s: float) -> None:
        while True:
            try:
                async with Tasks() as tasks:
                    tasks.spawn(self.settler.follow())
                    tasks.spawn(self.settler.review(retention_s))
                    await self._grant()
            except JetfarmError as error:  # one tenant's account must not stop the others' jobs
                log.warning("Cannot keep the account of the tenant %r, so its jobs wait: %s", self._tenant, error)
                await asyncio.sleep(RETRY_S)

    def close(self) -> None:
        if self.task:
            self.task.cancel()
        self.answer(dict.fromkeys(self.waiting))

    def tick(self) -> None:
        if self.waiting:
            self._news.set()
        else:
            self.queued_s.clear()
            self.settler.gather_s = BUSY_GATHER_S if time.monotonic() < self._busy_until_s else IDLE_GATHER_S

    def queue(self, entry: Entry) -> "asyncio.Future[Ending | None]":
        self.waiting[entry] = asyncio.get_running_loop().create_future()
        self.queued_s[entry.lane] = time.monotonic()
        self._news.set()
        return self.waiting[entry]

    def answer(self, verdicts: dict[Entry, Ending | None]) -> None:
        for entry, verdict in verdicts.items():
            if (future := self.waiting.pop(entry, None)) and not future.done():
                future.set_result(verdict)

    async def _grant(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            if self.waiting and self.settler.caught_up:
                verdicts, bids = await self._account.change(self._decide)
                self.answer(verdicts)
                self._busy_until_s = time.monotonic() + BUSY_S
                self.settler.gather_s = PRESSED_GATHER_S if len(verdicts) < bids else BUSY_GATHER_S

    def _decide(self, account: Account) -> tuple[dict[Entry, Ending | None], int]:
        in_turn = sorted(self.waiting, key=lambda entry: (entry.urgency, entry.ticket.seq))
        bids = [bid for bid in map(self._bid, in_turn) if bid]
        return decide(account, self.budget, bids, time.time()), len(bids)
