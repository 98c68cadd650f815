"""A throwaway Postgres server, and the fixtures that run a test on SQLite and on Postgres."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import psycopg
import pytest

PACKAGED_BINARIES = (
    "usr/lib/postgresql/*/bin/initdb",
    "opt/homebrew/opt/postgresql*/bin/initdb",
    "usr/local/opt/postgresql*/bin/initdb",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin/initdb",
)
PASSWORD = "throwaway-secret"
WAIT_S = 60


def find_binaries() -> Path:
    """The folder of the server's programs. Without one the calling test skips, or fails where it must run."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    for pattern in PACKAGED_BINARIES:
        if found := sorted(Path("/").glob(pattern)):
            return found[-1].parent
    reason = "Postgres is not installed: `apt-get install postgresql`, or `brew install postgresql`."
    if os.environ.get("JETFARM_REQUIRE_POSTGRES") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


class Postgres:
    """A server on a free loopback port. `with Postgres() as server` starts it, and removes it afterwards."""

    def __init__(self) -> None:
        self._binaries = find_binaries()
        # Not under pytest's tmp_path, which only its owner may enter: Postgres refuses to run as root.
        self._folder = Path(tempfile.mkdtemp(prefix="jetfarm-postgres-"))
        self._as_owner: dict[str, Any] = {"cwd": self._folder, "env": os.environ | {"LC_ALL": "C"}}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._as_owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port: int = probe.getsockname()[1]
        self._process: subprocess.Popen[bytes] | None = None
        self._numbers = itertools.count()

    def __enter__(self) -> "Postgres":
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        assert self._process, "the server is not running"
        return self._process.pid

    def start(self) -> None:
        """Returns once it takes connections. After a stop it has the same port and the same data."""
        if not (self._folder / "data").exists():
            self._initialise()
        log = self._folder / "log"
        # Without fsync a commit still outlasts a killed server; only a killed machine loses it.
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [self._binaries / "postgres", *options], stdout=output, stderr=output, **self._as_owner
            )
        deadline_s = time.monotonic() + WAIT_S
        while self._process.poll() is None and time.monotonic() < deadline_s:
            with suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres"), connect_timeout=2):
                return
            time.sleep(0.05)
        raise RuntimeError(f"Postgres did not start:\n{log.read_text()}")

    def stop(self, immediate: bool = False) -> None:
        """`immediate` is a crash: no checkpoint, and recovery at the next start."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if immediate else signal.SIGINT)
            self._process.wait(WAIT_S)
            self._process = None

    def close(self) -> None:
        self.stop(immediate=True)
        shutil.rmtree(self._folder)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Suspend the server and every backend: sockets stay open, and nothing answers."""
        server = psutil.Process(self.pid)
        server.suspend()
        backends = server.children()
        try:
            for backend in backends:
                with suppress(psutil.NoSuchProcess):
                    backend.suspend()
            yield
        finally:
            for process in (*backends, server):
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def new_database(self, encoding: str = "UTF8") -> str:
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
        return self._url(name)

    def _url(self, database: str) -> str:
        return f"postgresql://jetfarm:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def _initialise(self) -> None:
        password = self._folder / "password"
        password.write_text(PASSWORD)
        password.chmod(0o644)
        options = ["-D", "data", "-U", "jetfarm", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync"]
        done = subprocess.run([self._binaries / "initdb", *options], capture_output=True, text=True, **self._as_owner)
        if done.returncode:
            raise RuntimeError(f"initdb failed:\n{done.stderr}")


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    """Shared by the whole session. A test that stops or freezes a server makes its own."""
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def db_url(request: pytest.FixtureRequest, tmp_path: Path) -> str:
    """An empty database of each kind, not yet migrated."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'db' / 'bills.db'}"
    server: Postgres = request.getfixturevalue("postgres")
    return server.new_database()
