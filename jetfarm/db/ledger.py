"""The ledger: it turns each stored result into one bill, and lets retention remove what is billed."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from jetfarm.broker import consumers, jetstream, results, retention
from jetfarm.broker.connection import Connection
from jetfarm.broker.jetstream import Stored
from jetfarm.broker.overview import LEDGER
from jetfarm.config import Config
from jetfarm.db import accounts, bills
from jetfarm.db.database import Database, DatabaseUnavailable
from jetfarm.db.figures import Figures
from jetfarm.protocol.results import Result
from jetfarm.protocol.subjects import key_of_result
from jetfarm.tasks import Tasks
from jetfarm.telemetry import trail

log = logging.getLogger(__name__)

T = TypeVar("T")

BATCH_RESULTS = 1000
GATHER_S = 0.05  # a commit for each result would cost more than the results themselves
RETRY_S = 1.0
TRIM_EVERY_S = 10.0


class Ledger:
    """Any number may run: they share one consumer, and a bill is inserted once however often it is tried."""

    def __init__(self, connection: Connection, config: Config, db: Database, db_mark: str = "") -> None:
        self._db_mark = db_mark  # kept with the consumer, to tell a later ledger which database the farm bills into
        self.started = asyncio.Event()
        self.trouble = ""  # why the database cannot be written, while it cannot
        self.figures = Figures(config)
        self._connection = connection
        self._settings = config.streams
        self._db = db
        self._holding: list[Stored] = []

    async def run(self, stop: asyncio.Event, at_once: asyncio.Event | None = None) -> None:
        """Serve until `stop`. Unless `at_once` is set by then, it first bills what its open pull brings."""
        async with Tasks() as tasks:
            billing = tasks.spawn(self._bill(stop))
            tasks.spawn(self._keep_alive())
            tasks.spawn(self._trim())
            tasks.spawn(self._open_accounts())
            await stop.wait()
            if not (at_once and at_once.is_set()):
                await asyncio.wait([billing], timeout=3 * consumers.PULL_S)
        await consumers.nak(self._connection, (message.ack_subject for message in self._holding))

    async def _declare(self) -> None:
        names = self._connection.names
        subject, ack_wait_s = names.under("results.*.*.*"), self._settings.ack_wait_s
        await consumers.declare_durable(
            self._connection, names.results_stream, LEDGER, subject, ack_wait_s, note=self._db_mark
        )

    async def _bill(self, stop: asyncio.Event) -> None:
        await self._patiently(self._db.migrate if self._db.is_sqlite else self._db.check)
        await self._declare()
        self.started.set()
        puller = consumers.Puller(self._connection, self._connection.names.results_stream, LEDGER)
        async with puller.listening():
            while puller.open or not stop.is_set():
                self._holding = await puller.fetch(BATCH_RESULTS)
                if self._holding:
                    # A fetch returns the first that arrive. The rest of a backlog is close behind them.
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(GATHER_S):
                            while self._holding[-1].pending and puller.open:
                                self._holding += await puller.fetch(BATCH_RESULTS)
                    await self._record(self._holding)
                    # Ack only after the commit. Retention purges up to these acks.
                    await consumers.ack(self._connection, (message.ack_subject for message in self._holding))
                    caught_up, self._holding = not self._holding[-1].pending, []
                    if caught_up:
                        await asyncio.sleep(GATHER_S)
                elif puller.silent:
                    await self._declare()

    async def _record(self, messages: list[Stored]) -> None:
        rows: list[tuple[str, Result]] = []
        for message in messages:
            try:
                rows.append((key_of_result(message.subject), results.decode(message.data)))
            except msgspec.DecodeError as error:
                log.error("Message %d in RESULTS is not a result, and is not billed: %s", message.seq, error)
        self.figures.note(await self._patiently(lambda: bills.record_new(self._db, rows)))
        if trail.is_logged():
            for _, result in rows:
                trail.billed(result)

    async def _patiently(self, write: Callable[[], T]) -> T:
        """Results wait in their stream for as long as the database is away."""
        while True:
            try:
                written = await asyncio.to_thread(write)
            except DatabaseUnavailable as error:
                if not self.trouble:
                    log.warning("%s Billing waits for it.", error)
                self.trouble = str(error)
                await asyncio.sleep(RETRY_S)
            else:
                self.trouble = ""
                return written

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._settings.ack_wait_s / 4)
            await consumers.keep_alive(self._connection, (message.ack_subject for message in self._holding))

    async def _open_accounts(self) -> None:
        await self.started.wait()
        await accounts.open_on_request(self._connection, self._db)

    async def _trim(self) -> None:
        await self.started.wait()
        while True:
            began_s = time.monotonic()
            try:
                info = await jetstream.consumer_info(self._connection, self._connection.names.results_stream, LEDGER)
                await retention.trim(
                    self._connection, self._settings.retention_s, info.ack_floor.stream_seq if info else 0
                )
            except jetstream.ApiError as error:
                log.warning("Retention will try again: %s", error)
            await asyncio.sleep(
                max(min(TRIM_EVERY_S, self._settings.retention_s / 4) - (time.monotonic() - began_s), 0.1)
            )
