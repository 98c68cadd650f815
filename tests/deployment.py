"""A farm whose roles are real processes, which tests can kill and freeze."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import jetfarm
from jetfarm.broker import overview
from jetfarm.broker.connection import connected
from jetfarm.config import load_config
from jetfarm.db import bills
from jetfarm.db.database import Database
from tests.rig import MODEL, PRICES
from tests.servers import WAIT_S, free_port, until

ROOT = Path(__file__).resolve().parents[1]


class Role:
    def __init__(self, name, command, env, log):
        self.name = name
        self.port = free_port()
        self.log = log
        self._command, self._env = [*command, f"--port={self.port}"], env
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, env=self._env, cwd=ROOT, stdout=log, stderr=log)

    @property
    def alive(self):
        return self.process.poll() is None

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    async def get(self, path):
        """The status and the text, or (0, "") if nothing listens."""

        def fetch():
            try:
                with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", timeout=10) as response:
                    return response.status, response.read().decode()
            except urllib.error.HTTPError as error:
                return error.code, error.read().decode()
            except OSError:
                return 0, ""

        return await asyncio.to_thread(fetch)

    async def metric(self, name):
        return float((await self.get("/metrics"))[1].partition(f"\njetfarm_{name} ")[2].split()[0])

    async def until_status(self, status):
        async def reached():
            assert self.alive, self.log.read_text()
            return (await self.get("/readyz"))[0] == status

        await until(reached, 4 * WAIT_S)


class Deployment:
    def __init__(self, folder, url, db_url, model=MODEL, worker_flags=None):
        """With `worker_flags` the workers run the torch engine, and otherwise the scripted one."""
        self.folder, self.url, self.db_url, self.model = folder, url, db_url, model
        self.roles = []
        self._worker_flags = worker_flags
        self._config_path = folder / "farm.toml"
        self._env = os.environ | {"JETFARM_NATS": url, "JETFARM_DB": db_url, "JETFARM_CONFIG": str(self._config_path)}
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, *_):
        await self._stack.aclose()
        for role in self.roles:
            role.kill()
        crashed = [role.log.read_text() for role in self.roles if "Traceback" in role.log.read_text()]
        assert kind or not crashed, crashed[0]

    async def start(self, workers=1, **sections):
        sections = {f"models.{json.dumps(self.model)}": PRICES, **sections}
        self._config_path.write_text(
            "".join(
                f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
                for name, values in sections.items()
            )
        )
        self.config = load_config(self._config_path)
        self.db = self._stack.enter_context(contextlib.closing(Database(self.db_url)))
        self.db.migrate()
        self.operator = await self._stack.enter_async_context(connected(self.url, self.config, None))
        self.dispatcher, self.ledger, *self.workers = await self.add("dispatcher", "ledger", *["worker"] * workers)

    def spawn(self, name):
        command = ["jetfarm", name]
        if name == "worker":
            command = ["tests.scripted"] if self._worker_flags is None else [*command, *self._worker_flags]
            command.append(f"--model={self.model}")
        log = self.folder / f"{name}-{len(self.roles)}.log"
        self.roles.append(Role(name, [sys.executable, "-m", *command], self._env, log))
        return self.roles[-1]

    async def add(self, *names):
        """Returns the roles once they are ready."""
        roles = [self.spawn(name) for name in names]
        for role in roles:
            await role.until_status(200)
        await until(lambda: self._leased([role for role in roles if role.name == "worker"]))
        return roles

    async def _leased(self, workers):
        return {worker.process.pid for worker in workers} <= (await self.leases()).keys()

    async def leases(self):
        """By process id."""
        return {lease.pid: lease for lease in (await overview.fleet(self.operator)).workers}

    async def client(self, **options):
        return await self._stack.enter_async_context(jetfarm.connect(self.url, **options))

    async def command(self, *arguments, status=0):
        command = [sys.executable, "-m", "jetfarm", *arguments]
        done = await asyncio.to_thread(subprocess.run, command, env=self._env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-2000:] + done.stderr
        return done.stdout

    @contextlib.contextmanager
    def frozen(self, role):
        role.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            role.signal(signal.SIGCONT)

    async def bills(self):
        """Once every stored result has been billed."""
        assert await overview.wait_until_billed(self.operator, WAIT_S)
        with contextlib.closing(Database(self.db_url)) as db:
            return list(bills.bills_since(db, 0))
