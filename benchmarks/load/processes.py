"""A fresh nats-server, and a farm on it at default settings: a process for each role, and bills in SQLite."""

import asyncio
import contextlib
import math
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.load.jobs import MODEL
from jetfarm.broker import overview
from jetfarm.broker.connection import Connection, connected
from jetfarm.cli.nats_binary import find_nats_server
from jetfarm.config import Config
from jetfarm.db.database import Database

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
START_S = 60
MEASURE_S = 1200
POLL_S = 0.05


class Failed(Exception):
    """There is no figure to report."""


class Processes:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.url = f"nats://127.0.0.1:{free_port()}"
        self.running: dict[str, psutil.Popen] = {}

    def start(self, name: str, *command: str | Path, env: Mapping[str, str] | None = None) -> None:
        # A developer's own settings must not send these jobs or bills to a real farm.
        env = env or {key: value for key, value in os.environ.items() if not key.startswith("JETFARM_")}
        with (self.folder / f"{name}.log").open("wb") as log:
            self.running[name] = psutil.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=subprocess.STDOUT)

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def cpu_s(self) -> dict[str, float]:
        """Of each process so far, this one included as `client`."""
        everyone = {"client": psutil.Process(), **self.running}
        return {name: sum(process.cpu_times()[:2]) for name, process in everyone.items()}

    def family_cpu_s(self, name: str) -> float:
        """Of one process so far, with its living descendants."""
        spent_s = 0.0
        for process in (self.running[name], *self.running[name].children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                spent_s += sum(process.cpu_times()[:2])
        return spent_s

    async def watching(self, work: Coroutine[None, None, T], what: str, timeout_s: float = MEASURE_S) -> T:
        """Await `work`, but fail as soon as a process ends."""
        task = asyncio.ensure_future(work)
        try:
            for _ in range(math.ceil(timeout_s)):
                if (await asyncio.wait([task], timeout=1))[0]:
                    return task.result()
                for name, process in self.running.items():
                    if process.poll() is not None:
                        raise Failed(f"The {name} ended during {what}:\n{self.log(name)[-2000:]}")
            raise Failed(f"Gave up on {what} after {timeout_s:.0f} s.")
        finally:
            task.cancel()

    async def until_logged(self, name: str, words: str) -> None:
        async def logged() -> None:
            while words not in self.log(name):
                await asyncio.sleep(POLL_S)

        await self.watching(logged(), f"the start of the {name}", START_S)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.asynccontextmanager
async def server() -> AsyncIterator[Processes]:
    with tempfile.TemporaryDirectory(prefix="jetfarm-load-") as folder:
        processes = Processes(Path(folder))
        settings = processes.folder / "nats.conf"
        # The streams reserve their limits, which may be more than the disk that these runs need.
        settings.write_text(f'listen: "{processes.url.removeprefix("nats://")}"\njetstream {{max_file_store: 64GB}}\n')
        try:
            processes.start("nats-server", find_nats_server(), "-c", settings, "-sd", folder)
            await processes.until_logged("nats-server", "Server is ready")
            yield processes
        finally:
            for process in processes.running.values():
                with contextlib.suppress(psutil.NoSuchProcess):
                    family = process.children(recursive=True)
                    for each in (process, *family):
                        with contextlib.suppress(psutil.NoSuchProcess):
                            each.kill()
                process.wait()


class Deployment:
    def __init__(self, processes: Processes, operator: Connection, db: Database, place: Sequence[str]) -> None:
        self.processes = processes
        self.operator = operator
        self.db = db
        self.place = place  # the flags that put a role in this farm

    async def add_worker(self, tokens_per_s: float = math.inf) -> None:
        await self.add_engine("benchmarks.load.engine", tokens_per_s)

    async def add_engine(self, module: str, *arguments: object) -> None:
        """Returns once the dispatcher has its lease."""

        async def leased() -> None:
            while not (await overview.fleet(self.operator)).workers:
                await asyncio.sleep(POLL_S)

        command = ("-m", module, self.processes.url, *map(str, arguments))
        self.processes.start("worker", sys.executable, *command)
        await self.processes.watching(leased(), "the start of the worker", START_S)


@contextlib.asynccontextmanager
async def deployment(
    weights: Mapping[str, float] | None = None, settings: str = "", program: Sequence[str] = ("jetfarm",)
) -> AsyncIterator[Deployment]:
    """With no worker yet. `settings` are more tables for its config, and `program` is the module that runs a role."""
    async with server() as processes:
        config, db_url = processes.folder / "farm.toml", f"sqlite:///{processes.folder / 'bills.db'}"
        tenants = "".join(f"[tenants.{tenant}]\nweight = {weight}\n" for tenant, weight in (weights or {}).items())
        config.write_text(f'[models.{MODEL}]\ninput_price = "2"\noutput_price = "6"\n{tenants}{settings}')
        place = (f"--home={processes.folder}", f"--nats={processes.url}", f"--db={db_url}", f"--config={config}")
        for role in ("dispatcher", "ledger"):
            processes.start(role, sys.executable, "-m", *program, role, *place)
        for role in ("dispatcher", "ledger"):
            await processes.until_logged(role, "ready\n")
        with contextlib.closing(Database(db_url)) as db:
            async with connected(processes.url, Config(), START_S) as operator:
                yield Deployment(processes, operator, db, place)
