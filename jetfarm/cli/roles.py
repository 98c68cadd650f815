"""One role in this process, with its health port and its signals."""

import asyncio
import concurrent.futures
import contextlib
import logging
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from jetfarm.broker import jetstream
from jetfarm.broker.connection import Connection, connected, public_url
from jetfarm.broker.overview import LEDGER
from jetfarm.cli.health import Health, Sample, serving
from jetfarm.cli.loop import Stop
from jetfarm.cli.place import Place
from jetfarm.cli.reloading import follow
from jetfarm.config import Config
from jetfarm.errors import BadInput, BrokerUnavailable
from jetfarm.protocol.fleet import Lease, Origin
from jetfarm.protocol.subjects import short_hash
from jetfarm.tasks import Tasks
from jetfarm.workers.engines.interface import Engine, EngineFailed, Misconfigured
from jetfarm.workers.worker import LOCAL, Worker, announce_failure

if TYPE_CHECKING:
    from jetfarm.db.database import Database

log = logging.getLogger(__name__)

T = TypeVar("T")

CLOSE_S = 3.0
WORKER_COUNTERS = ("jobs", "prefill_tokens", "decode_tokens", "drafted_tokens", "accepted_tokens", "preemptions")


def lease_samples(lease: Lease) -> Iterator[Sample]:
    labels = {"model": lease.model, "worker": lease.worker}
    yield Sample("worker_running_jobs", lease.running, labels)
    for name in WORKER_COUNTERS:
        yield Sample(f"worker_{name}_total", getattr(lease, name), labels)


class _Role:
    """What the roles have in common. `health` is replaced once the role exists."""

    def __init__(self, connection: Connection, config: Config, tasks: Tasks) -> None:
        self.connection = connection
        self.config = config
        self.tasks = tasks
        self._started = asyncio.Event()
        self._health: Callable[[], Health] = Health

    def watch(self, name: str, started: asyncio.Event, health: Callable[[], Health]) -> None:
        async def announce() -> None:
            try:
                await asyncio.wait_for(started.wait(), 5)
            except TimeoutError:
                if name != "dispatcher" and not health().trouble:
                    log.warning("The %s is waiting for the farm's streams, which a dispatcher creates.", name)
                await started.wait()
            print("ready", flush=True)

        self._started, self._health = started, health
        self.tasks.spawn(announce())

    async def probe(self) -> Health:
        health = self._health()
        if not self.connection.connected:
            return Health("NATS is away", health.samples)
        return health if self._started.is_set() else Health(health.trouble or "starting", health.samples)


@contextlib.asynccontextmanager
async def joined(place: Place) -> AsyncIterator[_Role]:
    url, config = place.broker()

    async def exit_when_closed(connection: Connection) -> None:
        await connection.closed.wait()
        raise BrokerUnavailable(f"NATS at {public_url(url)} closed the connection: {connection.client.last_error}")

    async with connected(url, config, None) as connection, Tasks() as tasks:
        tasks.spawn(exit_when_closed(connection))
        yield _Role(connection, config, tasks)


@contextlib.asynccontextmanager
async def _role(place: Place, host: str, port: int) -> AsyncIterator[_Role]:
    async with joined(place) as role:
        with serving(host, port, role.probe) as address:
            log.info("Health and metrics are at %s.", address)
            yield role


async def serve_dispatcher(place: Place, host: str, port: int, config_path: Path | None, fixed_fleet: bool) -> None:
    from jetfarm.dispatcher.service import Dispatcher

    async with _role(place, host, port) as role:
        dispatcher = Dispatcher(role.connection, role.config, fixed_fleet=fixed_fleet)
        await follow(config_path, role.config, dispatcher, "dispatcher", role.tasks)

        def health() -> Health:
            names = ("deliveries", "batches", "lapses")
            return Health("", [Sample(f"dispatcher_{name}_total", dispatcher.counts[name]) for name in names])

        role.watch("dispatcher", dispatcher.started, health)
        await dispatcher.run((stop := Stop()).asked, stop.at_once)


async def serve_ledger(place: Place, host: str, port: int) -> None:
    from jetfarm.db.database import Database
    from jetfarm.db.ledger import Ledger

    with contextlib.closing(Database(place.db_url())) as db:
        async with _role(place, host, port) as role:
            if place.nats and not place.db:
                log.warning(
                    "With no --db, this ledger bills into %s. Every ledger of a farm must use the same database.", db
                )
                await refuse_another_database(role.connection, db)
            ledger = Ledger(role.connection, role.config, db, _mark(db))
            role.watch(
                "ledger",
                ledger.started,
                lambda: Health(ledger.trouble, [Sample("bills_total", ledger.counts["bills"])]),
            )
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
) -> None:
    """`edition` is asked once the model is loaded, and so downloaded."""
    try:
        async with _role(place, host, port) as role:
            try:
                engine = await _in_daemon_thread(lambda: load(role.config))
            except EngineFailed as error:
                await announce_failure(role.connection, model, origin, str(error))
                raise
            try:
                mark = await _in_daemon_thread(edition)
                await _work(role, Worker(role.connection, role.config, model, engine, origin, mark))
            finally:
                # vLLM's own processes would keep the GPU. The engine may be hung, so the wait is bounded.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(_in_daemon_thread(engine.close), CLOSE_S)
    except Misconfigured as error:
        raise BadInput(str(error)) from None  # its exit status tells a supervisor that a restart would not help


async def _work(role: _Role, worker: Worker) -> None:
    def health() -> Health:
        lease = worker.lease()
        trouble = f"{lease.state}: {lease.reason}" if lease.reason else lease.state
        return Health("" if lease.state == "serving" else trouble, list(lease_samples(lease)))

    role.watch("worker", worker.started, health)
    await worker.run((stop := Stop()).asked, stop.at_once)


async def _in_daemon_thread(call: Callable[[], T]) -> T:
    """Unlike `to_thread`, this lets Ctrl-C end the process in the middle of a long download."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="engine", daemon=True).start()
    return await asyncio.wrap_future(future)
