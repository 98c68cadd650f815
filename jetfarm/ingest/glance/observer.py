"""Reads the farm for whoever is looking. Viewers share each reading, and with no viewer nothing is read."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn, TypeVar

from msgspec.structs import replace

from jetfarm.broker import results
from jetfarm.broker.connection import Connection
from jetfarm.broker.progress import Told
from jetfarm.db.database import Database
from jetfarm.errors import BrokerUnavailable, JetfarmError
from jetfarm.ingest.glance.history import History, Past
from jetfarm.ingest.glance.present import Present, look
from jetfarm.ingest.glance.shapes import ErrorRow, Glance, Span
from jetfarm.ingest.glance.view import view

log = logging.getLogger(__name__)

T = TypeVar("T")

FRESH_S = 1.0
REST = 2.0  # times as long as a reading took, before the next
VIEW_REST = 10.0  # times the CPU time of a view, for which it is shown again
LONGEST_VIEW_S = 10.0
WAIT_S = 2.5  # of a viewer, for a reading
STALE_S = 15.0  # a reading that takes longer counts as an outage
BROKER_TIMEOUT_S = 8.0
LEDGER_KNOWN_S = 60.0
MESSAGES_WAIT_S = 1.0
MOST_MESSAGES = 2000


class _Source(Generic[T]):
    def __init__(self, what: str, read: Callable[[], Awaitable[T]]) -> None:
        self._what = what
        self._read = read
        self._value: T | None = None
        self._failed = False
        self._began_s = self._due_s = 0.0
        self._wanted = asyncio.Event()
        self._over = asyncio.Event()

    async def keep_reading(self) -> NoReturn:
        while True:
            await self._wanted.wait()
            try:
                self._value, self._failed = await self._read(), False
            except Exception as error:  # the page must never end the gateway
                if not self._failed:
                    expected = isinstance(error, JetfarmError | TimeoutError)
                    log.warning("Cannot show %s. %s", self._what, error, exc_info=not expected)
                self._value, self._failed = None, True
            rest_s = FRESH_S if self._failed else max(FRESH_S, REST * (time.monotonic() - self._began_s))
            self._due_s = time.monotonic() + min(rest_s, STALE_S)
            self._wanted.clear()
            self._over.set()

    async def get(self) -> T | None:
        if not self._wanted.is_set() and time.monotonic() >= self._due_s:
            if time.monotonic() - self._due_s > STALE_S:  # nobody has looked for a while
                self._value = None
            self._began_s, self._over = time.monotonic(), asyncio.Event()
            self._wanted.set()
        if self._wanted.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(self._began_s + WAIT_S - time.monotonic(), 0)):
                    await self._over.wait()
        return None if self._wanted.is_set() and time.monotonic() - self._began_s > STALE_S else self._value


class Observer:
    def __init__(self, connection: Connection, db: Database) -> None:
        self._connection = connection
        self._history = History(db)
        self._told = Told()
        self._billed_until_s = self._looked_s = 0.0
        self._present = _Source("the queues", self._look)
        self._past = _Source("the bills", self._read_bills)
        self._views: dict[tuple[str | None, Span], asyncio.Task[tuple[Glance, float]]] = {}
        self._messages: dict[str, str] = {}

    async def keep_observing(self) -> NoReturn:
        async with self._told.listening(self._connection):
            await asyncio.gather(self._present.keep_reading(), self._past.keep_reading())
        raise AssertionError

    async def glance(self, tenant: str | None, span: Span) -> Glance:
        """None is the operator. It answers within a few seconds, whatever is away."""
        if (making := self._views.get((tenant, span))) is None:
            making = self._views[tenant, span] = asyncio.create_task(self._make(tenant, span))
            making.add_done_callback(lambda made: self._keep(made, (tenant, span)))
        return (await asyncio.shield(making))[0]

    def _keep(self, made: asyncio.Task[tuple[Glance, float]], key: tuple[str | None, Span]) -> None:
        """A busy farm's day takes a second to add up, under the interpreter lock that the API needs too."""
        cpu_s = 0.0 if made.cancelled() or made.exception() else made.result()[1]
        made.get_loop().call_later(min(max(VIEW_REST * cpu_s, FRESH_S / 2), LONGEST_VIEW_S), self._views.pop, key)

    async def _make(self, tenant: str | None, span: Span) -> tuple[Glance, float]:
        """With the CPU time that it took."""
        present, past = await self._present.get(), await self._past.get()
        told = self._told.runs(now_s := time.time())

        def timed() -> tuple[Glance, list[str], float]:
            began_s = time.thread_time()
            return *view(past, present, told, tenant, span, now_s), time.thread_time() - began_s

        glance, keys, cpu_s = await asyncio.to_thread(timed)
        if glance.errors:
            if present:
                await self._fetch_messages(glance.errors, keys)
            glance.errors[:] = (
                replace(row, message=self._messages.get(key, "")) for row, key in zip(glance.errors, keys, strict=True)
            )
        return glance, cpu_s

    async def _fetch_messages(self, errors: list[ErrorRow], keys: list[str]) -> None:
        """A bill has only the code."""
        if len(self._messages) > MOST_MESSAGES:
            self._messages.clear()
        with contextlib.suppress(JetfarmError, TimeoutError):
            async with asyncio.timeout(MESSAGES_WAIT_S):
                for row, key in zip(errors, keys, strict=True):
                    if key not in self._messages:
                        result = await results.stored(self._connection, row.tenant, key)
                        self._messages[key] = result.error.message if result and result.error else ""

    async def _look(self) -> Present:
        if not self._connection.connected:
            raise BrokerUnavailable("NATS is away.")
        async with asyncio.timeout(BROKER_TIMEOUT_S):
            present = await look(self._connection)
        self._billed_until_s, self._looked_s = present.billed_until_s, time.time()
        return present

    async def _read_bills(self) -> Past:
        now_s = time.time()
        # An old word would have every bill since then read again each time.
        billed_until_s = self._billed_until_s if now_s - self._looked_s < LEDGER_KNOWN_S else now_s
        return await asyncio.to_thread(self._history.refresh, now_s, billed_until_s)
