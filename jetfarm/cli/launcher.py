"""The one-machine farm: nats-server, a dispatcher, a ledger and workers, each in a process of its own."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from jetfarm.broker import jetstream, overview, signals
from jetfarm.broker.connection import Connection, connected
from jetfarm.cli import processes
from jetfarm.cli.nats_binary import find_nats_server
from jetfarm.cli.options import EngineFlags
from jetfarm.cli.place import Place, Running
from jetfarm.cli.processes import Child, Family
from jetfarm.errors import BrokerUnavailable, JetfarmError
from jetfarm.protocol.fleet import Fleet
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
STOP_S = 5.0
CANCELLING_S = 5.0
BILLING_S = 45.0  # outlasts the ack wait, after which a killed ledger's results are delivered again

# The streams' own sizes bound the disk. The server's default, a share of free space, would refuse to create
# them on a small disk although they start empty.
NATS_CONFIG = "jetstream { max_file_store: 1024GB }\n"


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise JetfarmError(
            f"This needs {missing[0]}, which comes with jetfarm's `{extra}` extra: "
            f"run `pip install '.[{extra}]'` in jetfarm's folder."
        )


class LocalFarm:
    def __init__(self, place: Place, family: Family, flags: EngineFlags) -> None:
        self.url = place.nats or ""
        self.hurry = asyncio.Event()  # cuts the workers' grace period short
        self.drain = False
        self._place = place
        self._family = family
        self._flags = flags
        self._env = {name: value for name, value in os.environ.items() if name != "JETFARM_CONFIG"}
        self._env.setdefault("JETFARM_LOG", "warning")
        self._broker: list[Child] = []
        self._services: list[Child] = []
        self._workers: list[Child] = []

    @contextlib.asynccontextmanager
    async def running(self, models: Sequence[str], nats_port: int, *, private: bool) -> AsyncIterator[Connection]:
        """Enters once jobs are accepted and each of `models` has its worker. The caller holds the home's lock."""
        place, db_url = self._place, self._place.db or self._place.default_db_url
        if not self.url:
            self._start_broker(nats_port)
        async with contextlib.AsyncExitStack() as stack:
            connection = await self._connect(stack)
            self._env |= {"JETFARM_NATS": self.url, "JETFARM_DB": db_url, "JETFARM_HOME": str(place.home)}
            threads = place.config.worker.threads or max(_cores() // max(len(models), 1), 1)
            own = [f"--threads={threads}"] if len(models) > 1 else []
            self._workers = [
                self._role("worker", f"--model={model}", *self._flags.arguments(), *own) for model in models
            ]
            self._services = [self._role("dispatcher")]
            await asyncio.to_thread(migrate, db_url)
            self._services.append(self._role("ledger"))
            await self._until(lambda: self._is_ready(connection))
            place.announce(Running(self.url, db_url, place.config, private))
            stack.push_async_callback(self._stop_roles, connection)
            async with Tasks() as tasks:
                tasks.spawn(self._family.supervise())
                try:
                    yield connection
                except asyncio.CancelledError:
                    if private:
                        await _let_cancelled_jobs_end(connection, models)
                    raise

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
        config = [f"--config={self._place.config_path}"] if self._place.config_path else []
        # -P keeps the user's folder, and any torch.py in it, off the module path.
        return self._family.start(name, [sys.executable, "-P", "-m", "jetfarm", name, *config, *arguments], self._env)

    def _check_children(self) -> None:
        for child in self._family.children:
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

    async def _is_ready(self, connection: Connection) -> bool:
        fleet = await signals.ask(connection, connection.names.status, None, Fleet)
        leased = {lease.pid for lease in fleet.workers if lease.host == socket.gethostname()}
        if not all(worker.process.pid in leased for worker in self._workers):
            return False
        ledger = await jetstream.consumer_info(connection, connection.names.results_stream, overview.LEDGER)
        return bool(ledger and ledger.num_waiting)

    async def _stop_roles(self, connection: Connection) -> None:
        """Workers first, and the ledger only once it has billed all that they stored."""
        if self.drain:
            await processes.stop(self._workers, signal.SIGTERM, self._place.config.worker.drain_s + STOP_S, self.hurry)
        await processes.stop(self._workers, signal.SIGINT, STOP_S)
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


async def _let_cancelled_jobs_end(connection: Connection, models: Sequence[str]) -> None:
    """An interrupted command has cancelled its jobs. Any that are left end when a farm next runs in the home."""
    with contextlib.suppress(TimeoutError, BrokerUnavailable):
        async with asyncio.timeout(CANCELLING_S):
            while any(queue.model in models for queue in (await overview.overview(connection)).queues):
                await asyncio.sleep(0.05)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _claim_port(port: int) -> int:
    """The port if it is free, or any free one for 0. It stays the same when the server is restarted."""
    from jetfarm.cli.health import bind_error

    try:
        with socket.create_server((LOOPBACK, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise bind_error(LOOPBACK, port, "--nats-port", error) from None


def migrate(url: str) -> str:
    """Returns the database's name, without its password."""
    from jetfarm.db.database import Database

    with contextlib.closing(Database(url)) as db:
        db.migrate()
        return str(db)
