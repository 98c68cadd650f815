"""The one-machine farm: nats-server, a dispatcher, a ledger, a gateway and workers, each in a process of its own."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from jetfarm.broker import jetstream, overview, signals
from jetfarm.broker.connection import Connection, connected
from jetfarm.cli import ports, processes
from jetfarm.cli.autoscaling import Autoscaler
from jetfarm.cli.crew import Crew
from jetfarm.cli.lineup import Launch
from jetfarm.cli.loop import BAD_INPUT
from jetfarm.cli.nats_binary import find_nats_server
from jetfarm.cli.options import LOOPBACK
from jetfarm.cli.place import Place, Running
from jetfarm.cli.processes import Child, Family
from jetfarm.errors import BadInput, BrokerUnavailable, JetfarmError
from jetfarm.protocol.fleet import Fleet
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

JETFARM = (sys.executable, "-P", "-m", "jetfarm")  # -P keeps the user's folder, and any torch.py in it, off the path
STOP_S = 5.0
CANCELLING_S = 5.0
BILLING_S = 45.0  # outlasts the ack wait, after which a killed ledger's results are delivered again

# The streams' own sizes bound the disk. The server's default, a share of free space, would refuse to create
# them on a small disk although they start empty.
NATS_CONFIG = "jetstream { max_file_store: 1024GB }\n"


class Front(NamedTuple):
    """What a gateway is started with. The launcher keeps the socket, so that clients wait out a restart."""

    listener: socket.socket
    model: str | None  # listed from the start
    flags: Sequence[str] = ()


class LocalFarm:
    def __init__(
        self,
        place: Place,
        family: Family,
        launches: Sequence[Launch],
        front: Front | None = None,
        crews: Mapping[str, Crew] | None = None,
    ) -> None:
        """`launches` start at once. The `crews` then grow and shrink."""
        self.url = place.nats or ""
        self.hurry = asyncio.Event()  # cuts the grace periods short
        self.drain = False
        self._place = place
        self._family = family
        self._launches = launches
        self._front = front
        self._crews = crews or {}
        self._env = {name: value for name, value in os.environ.items() if name != "JETFARM_CONFIG"}
        self._env.setdefault("JETFARM_LOG", "warning")
        self._broker: list[Child] = []
        self._services: list[Child] = []
        self._gateway: list[Child] = []
        self._workers: dict[Child, Launch] = {}

    @contextlib.asynccontextmanager
    async def running(self, nats_port: int, private_to: Sequence[str] = ()) -> AsyncIterator[Connection]:
        """Enters once jobs are accepted, and each worker holds a lease or has failed. The caller locks the home.

        A farm that is private to some models or aliases fails as soon as one of them has no worker left.
        """
        place, db_url = self._place, self._place.db or self._place.default_db_url
        if not self.url:
            self._start_broker(nats_port)
        async with contextlib.AsyncExitStack() as stack:
            connection = await self._connect(stack)
            self._env |= {"JETFARM_NATS": self.url, "JETFARM_DB": db_url, "JETFARM_HOME": str(place.home)}
            if place.config_path:
                self._env["JETFARM_CONFIG"] = str(stack.enter_context(place.config_copy()))
            await self._start_roles(connection, db_url, private=bool(private_to))
            self._check_workers(private_to, lambda worker: bool(worker.fate))
            place.announce(Running(self.url, db_url, place.config, bool(private_to), str(place.config_path or "")))
            stack.push_async_callback(self._stop_roles, connection)
            async with Tasks() as tasks:
                tasks.spawn(self._family.supervise())
                if self._crews:
                    autoscaler = Autoscaler(place.config, self._crews, self._family, self._workers, self._worker)
                    tasks.spawn(autoscaler.run(connection, place.config_path))
                if private_to:
                    tasks.spawn(self._fail_when_unserved(private_to))
                try:
                    yield connection
                except asyncio.CancelledError:
                    if private_to:
                        await _let_cancelled_jobs_end(connection, private_to)
                    raise

    def serving(self) -> list[Launch]:
        return [launch for worker, launch in self._workers.items() if not worker.fate]

    async def _start_roles(self, connection: Connection, db_url: str, *, private: bool) -> None:
        path = self._place.config_path
        watch = [f"--watch={path}"] if path and path.is_file() else []
        self._services = [self._role("dispatcher", *watch, *["--fixed-fleet"] * private)]
        await asyncio.to_thread(migrate, db_url)
        self._services.append(self._role("ledger"))
        if front := self._front:
            fd, listed = front.listener.fileno(), [f"--expect={front.model}"] if front.model else []
            command = [*JETFARM, "gateway", f"--socket={fd}", *watch, *listed, *front.flags]
            self._gateway = [self._family.start("gateway", command, self._env, fds=[fd])]
        # A worker that fails at once tells the dispatcher why, so that must be listening first.
        await self._until(lambda: _dispatcher_listens(connection))
        for turn in sorted({launch.turn for launch in self._launches}):
            self._workers |= {self._worker(launch): launch for launch in self._launches if launch.turn == turn}
            await self._until(lambda: self._workers_settled(connection))
        await self._until(lambda: _ledger_listens(connection))
        if front:
            await self._until(lambda: _gateway_answers(front.listener))

    def _check_workers(self, names: Sequence[str], is_lost: Callable[[Child], bool]) -> None:
        """Raises if all the workers are lost, or all for one of `names`. Each has printed its own cause."""
        able = {worker: launch for worker, launch in self._workers.items() if launch.role != "prefill"}
        groups = [
            [worker for worker, launch in able.items() if launch.recipe.model in targets]
            for targets in map(self._place.config.targets, names)
        ]
        for workers in groups or [list(able)]:
            if workers and all(map(is_lost, workers)):
                error = BadInput if all(worker.retired for worker in workers) else JetfarmError
                fates = "; ".join(dict.fromkeys(f"the {worker.name} {worker.fate}" for worker in workers))
                raise error(f"The farm has no worker for its jobs: {fates}.")

    async def _fail_when_unserved(self, names: Sequence[str]) -> None:
        while True:
            await asyncio.sleep(0.2)
            self._check_workers(names, lambda worker: worker.retired)

    def _start_broker(self, port: int) -> None:
        server, home = find_nats_server(), self._place.home
        port = _claim_port(port)
        (home / "nats.conf").write_text(NATS_CONFIG)
        (home / "nats.log").write_text("")
        options = ["-c", home / "nats.conf", "-sd", home, "-l", home / "nats.log", "-a", LOOPBACK, "-p", port]
        self._broker = [self._family.start("nats-server", [str(part) for part in (server, *options)], self._env)]
        self.url = f"nats://{LOOPBACK}:{port}"

    async def _connect(self, stack: contextlib.AsyncExitStack) -> Connection:
        stack.push_async_callback(processes.stop, self._broker, signal.SIGINT, STOP_S)
        while True:
            self._check_children()
            try:
                return await stack.enter_async_context(connected(self.url, self._place.config, 2.0))
            except BrokerUnavailable:
                if not self._broker:
                    raise
                await asyncio.sleep(processes.POLL_S)

    def _role(self, name: str, *arguments: str) -> Child:
        return self._family.start(name, [*JETFARM, name, *arguments], self._env)

    def _worker(self, launch: Launch) -> Child:
        command = [*JETFARM, "worker", *launch.arguments]
        return self._family.start(f"worker ({launch})", command, {**self._env, **launch.env}, BAD_INPUT)

    def _check_children(self) -> None:
        for child in (*self._broker, *self._services, *self._gateway):
            if child.fate:
                where = f" Its log is {self._place.home / 'nats.log'}." if child in self._broker else ""
                raise JetfarmError(f"The farm did not start: its {child.name} {child.fate}.{where}")

    async def _until(self, condition: Callable[[], Awaitable[bool]]) -> None:
        while True:
            self._check_children()
            with contextlib.suppress(BrokerUnavailable):
                if await condition():
                    return
            await asyncio.sleep(0.05)

    async def _workers_settled(self, connection: Connection) -> bool:
        fleet = await overview.fleet(connection)
        leased = {lease.pid for lease in fleet.workers if lease.host == socket.gethostname()}
        return all(worker.process.pid in leased or worker.fate for worker in self._workers)

    async def _stop_roles(self, connection: Connection) -> None:
        """The gateway, whose requests need workers; then those; and the ledger once it has billed all their results."""
        if self._front:
            self._front.listener.close()
        if self.drain:
            await processes.stop(self._gateway, signal.SIGTERM, self._place.config.gateway.drain_s + STOP_S, self.hurry)
        await processes.stop(self._gateway, signal.SIGINT, STOP_S)
        workers = list(self._workers)
        if self.drain:
            drain_s = self._place.config.worker.drain_s + STOP_S
            # These are draining already, and a second signal would cut that short.
            leaving = [worker for crew in self._crews.values() for worker in crew.leaving]
            await asyncio.gather(
                processes.stop([each for each in workers if each not in leaving], signal.SIGTERM, drain_s, self.hurry),
                processes.wait(leaving, drain_s, self.hurry),
            )
        await processes.stop(workers, signal.SIGINT, STOP_S)
        dispatcher, ledger = self._services
        await processes.stop([dispatcher], signal.SIGINT, STOP_S)
        if ledger.fate:
            ledger = self._role("ledger")
        billed = False
        with contextlib.suppress(BrokerUnavailable):
            billed = await overview.wait_until_billed(connection, BILLING_S)
        if not billed:
            log.warning("Some results are not billed yet. They will be when a farm next runs in this home.")
        await processes.stop([ledger], signal.SIGINT, STOP_S)


async def _dispatcher_listens(connection: Connection) -> bool:
    return bool((await signals.ask(connection, connection.names.status, None, Fleet)).dispatchers)


async def _ledger_listens(connection: Connection) -> bool:
    ledger = await jetstream.consumer_info(connection, connection.names.results_stream, overview.LEDGER)
    return bool(ledger and ledger.num_waiting)


async def _gateway_answers(listener: socket.socket) -> bool:
    """Its /readyz is the whole farm's, and so waits for us. `?own` asks for the gateway's alone."""
    with contextlib.suppress(OSError):  # a timeout too
        async with asyncio.timeout(1):
            reader, writer = await asyncio.open_connection(*ports.local_address(listener))
            with contextlib.closing(writer):
                writer.write(b"GET /readyz?own HTTP/1.0\r\n\r\n")
                return b" 200 " in await reader.readline()
    return False


async def _let_cancelled_jobs_end(connection: Connection, models: Sequence[str]) -> None:
    """An interrupted command has cancelled its jobs. Any that are left end when a farm next runs in the home."""
    with contextlib.suppress(TimeoutError, BrokerUnavailable):
        async with asyncio.timeout(CANCELLING_S):
            while any(queue.model in models for queue in (await overview.overview(connection)).queues):
                await asyncio.sleep(0.05)


def _claim_port(port: int) -> int:
    """The port if it is free, or any free one for 0. It stays the same when the server is restarted."""
    with ports.listen(LOOPBACK, port, "--nats-port") as probe:
        return int(probe.getsockname()[1])


def migrate(url: str) -> str:
    """Returns the database's name, without its password."""
    from jetfarm.db.database import Database

    with contextlib.closing(Database(url)) as db:
        db.migrate()
        return str(db)
