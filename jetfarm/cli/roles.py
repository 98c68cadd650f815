"""One role in this process, with its health port and its signals."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jetfarm.broker import jetstream, scrapes, shifts
from jetfarm.broker.connection import Connection, connected, public_url
from jetfarm.broker.overview import LEDGER
from jetfarm.cli.health import Health, serving
from jetfarm.cli.loop import Stop
from jetfarm.cli.place import Place
from jetfarm.cli.reloading import follow
from jetfarm.cli.threads import Errand, in_daemon_thread
from jetfarm.config import Config
from jetfarm.errors import BadInput, BrokerUnavailable, JetfarmError
from jetfarm.metrics.samples import Sample
from jetfarm.protocol.fleet import Origin, Role
from jetfarm.protocol.shifts import Rate, Shift
from jetfarm.protocol.subjects import short_hash
from jetfarm.tasks import Tasks
from jetfarm.workers.cards import card_samples
from jetfarm.workers.engines.interface import Engine, EngineFailed, Misconfigured
from jetfarm.workers.worker import LOCAL, Worker, announce_failure

if TYPE_CHECKING:
    from jetfarm.db.database import Database

log = logging.getLogger(__name__)

CLOSE_S = 3.0
ASKING_S = 2.0  # that a probe waits for the broker, the database or a GPU


class _Role:
    """What the roles have in common. `health` is replaced once the role exists."""

    def __init__(self, name: str, connection: Connection, config: Config, tasks: Tasks) -> None:
        self.name = name
        self.process = f"{name}-{secrets.token_hex(3)}"
        self.gauges: Callable[[], Awaitable[list[Sample]]] | None = None  # samples that take a question to get
        self.database: Errand[None] | None = None  # a check of the one that the role needs
        self.connection = connection
        self.config = config
        self.tasks = tasks
        self._started = asyncio.Event()
        self._health: Callable[[], Health] = Health

    def watch(self, started: asyncio.Event, health: Callable[[], Health]) -> None:
        async def announce() -> None:
            try:
                async with asyncio.timeout(5):
                    await started.wait()
            except TimeoutError:
                if self.name != "dispatcher" and not health().trouble:
                    log.warning("The %s is waiting for the farm's streams, which a dispatcher creates.", self.name)
                await started.wait()
            print("ready", flush=True)

        self._started, self._health = started, health
        self.tasks.spawn(announce())

    async def probe(self, measured: bool) -> Health:
        """It never waits long: what cannot be read in time is left out."""
        trouble = self.serves() or await self._database_trouble()
        if not measured:
            return Health(trouble)
        samples = [Sample("ready", float(not trouble), {"role": self.name}), *self._health().samples]
        if self.gauges and self.connection.connected and self._started.is_set():
            with contextlib.suppress(JetfarmError, TimeoutError):
                async with asyncio.timeout(ASKING_S):
                    samples += await self.gauges()
        return Health(trouble, samples)

    async def samples(self) -> list[Sample]:
        return list((await self.probe(True)).samples)

    def serves(self) -> str:
        """Why the role cannot serve, if it cannot. It may do without its database for a while."""
        if not self.connection.connected:
            return "NATS is away"
        return self._health().trouble or ("" if self._started.is_set() else "starting")

    async def _database_trouble(self) -> str:
        try:
            if self.database:
                await self.database.result(ASKING_S)
        except (JetfarmError, TimeoutError):
            return "the database is away"
        return ""


@contextlib.asynccontextmanager
async def joined(place: Place, name: str) -> AsyncIterator[_Role]:
    url, config = place.broker()

    async def exit_when_closed(connection: Connection) -> None:
        await connection.closed.wait()
        raise BrokerUnavailable(f"NATS at {public_url(url)} closed the connection: {connection.client.last_error}")

    async with connected(url, config, None) as connection, Tasks() as tasks:
        tasks.spawn(exit_when_closed(connection))
        role = _Role(name, connection, config, tasks)
        async with scrapes.answering(connection, role.process, role.samples, tasks):
            yield role


@contextlib.asynccontextmanager
async def _role(place: Place, name: str, host: str, port: int) -> AsyncIterator[_Role]:
    async with joined(place, name) as role:
        with serving(host, port, role.probe) as address:
            log.info("Health and metrics are at %s.", address)
            yield role


async def serve_dispatcher(place: Place, host: str, port: int, config_path: Path | None, fixed_fleet: bool) -> None:
    from jetfarm.dispatcher.service import Dispatcher

    async with _role(place, "dispatcher", host, port) as role:
        dispatcher = Dispatcher(role.connection, role.config, fixed_fleet=fixed_fleet)
        await follow(config_path, role.config, dispatcher, "dispatcher", role.tasks)

        def samples() -> Iterator[Sample]:
            for name in ("deliveries", "batches", "lapses"):
                yield Sample(f"dispatcher_{name}_total", dispatcher.counts[name])
            for scale in dispatcher.scaler.own():
                yield Sample("desired_workers", scale.desired, {"model": scale.model})
            yield from dispatcher.figures.samples()

        role.gauges = dispatcher.gauges
        role.watch(dispatcher.started, lambda: Health("", samples()))
        await dispatcher.run((stop := Stop()).asked, stop.at_once)


async def serve_ledger(place: Place, host: str, port: int) -> None:
    from jetfarm.db.database import Database
    from jetfarm.db.ledger import Ledger
    from jetfarm.db.shifts import keeping

    with contextlib.closing(Database(place.db_url())) as db:
        async with _role(place, "ledger", host, port) as role:
            if place.nats and not place.db:
                log.warning(
                    "With no --db, this ledger bills into %s. Every ledger of a farm must use the same database.", db
                )
                await refuse_another_database(role.connection, db)
            ledger = Ledger(role.connection, role.config, db, _mark(db))
            role.database = Errand(db.check)
            role.watch(ledger.started, lambda: Health(ledger.trouble, ledger.figures.samples()))
            async with keeping(role.connection, db):
                await ledger.run((stop := Stop()).asked, stop.at_once)


def _mark(db: "Database") -> str:
    return short_hash(socket.gethostname() if db.is_sqlite else "", str(db))


async def refuse_another_database(connection: Connection, db: "Database") -> None:
    """A ledger that was not given the farm's database would take some bills elsewhere; a gateway would see no keys."""
    info = await jetstream.consumer_info(connection, connection.names.results_stream, LEDGER)
    if info and info.config.description not in ("", _mark(db)):
        raise BadInput("This farm's bills and keys are in another database. Name it with --db.")


async def serve_worker(
    place: Place,
    host: str,
    port: int,
    model: str,
    load: Callable[[Config], Engine],
    origin: Origin = LOCAL,
    edition: Callable[[], str] = str,
    hourly_nanos: int = 0,
    worker_role: Role = "both",
) -> None:
    """`edition` is asked once the model is loaded, and so downloaded."""
    started_ns, rate = time.time_ns(), Rate(hourly_nanos, origin.cost)
    shift = Shift(secrets.token_hex(6), model, origin.provider, rate, started_ns, started_ns)
    try:
        # One that fails, or is sent away, while it loads has been paid for too.
        async with _role(place, "worker", host, port) as role, shifts.announcing(role.connection, shift):
            try:
                engine = await in_daemon_thread(lambda: load(role.config))
            except EngineFailed as error:
                await announce_failure(role.connection, model, origin, str(error), worker_role)
                raise
            try:
                mark = await in_daemon_thread(edition)
                worker = Worker(role.connection, role.config, model, engine, origin, mark, worker_role)
                worker.name, worker.start_s = shift.worker, max(time.time_ns() - started_ns, 0) / 1e9
                await _work(role, worker, engine, shift)
            finally:
                # vLLM's own processes would keep the GPU. The engine may be hung, so the wait is bounded.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(CLOSE_S):
                        await in_daemon_thread(engine.close)
    except Misconfigured as error:
        raise BadInput(str(error)) from None  # its exit status tells a supervisor that a restart would not help


async def _work(role: _Role, worker: Worker, engine: Engine, shift: Shift) -> None:
    def health() -> Health:
        lease = worker.lease()
        trouble = f"{lease.state}: {lease.reason}" if lease.reason else lease.state
        up_s = (time.time_ns() - shift.started_ns) / 1e9
        samples = worker.figures.samples(lease, engine.capacity(), shift.rate, up_s)
        return Health("" if lease.state == "serving" else trouble, samples)

    if not shift.provider:
        cards = Errand(lambda: card_samples(worker.name))
        role.gauges = lambda: cards.result(ASKING_S)
    role.watch(worker.started, health)
    await worker.run((stop := Stop()).asked, stop.at_once)
