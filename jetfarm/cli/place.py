"""Which farm a command means: its home, its broker, its database and its settings."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec
import platformdirs

from jetfarm.cli.options import ConfigFile, Db, Home, Nats
from jetfarm.config import Config, WrongSetting, parse_config, read_config
from jetfarm.config.reading import located
from jetfarm.errors import BadInput, JetfarmError
from jetfarm.ingest.client import Farm
from jetfarm.protocol.subjects import Subjects

OUTAGE_S = 600.0  # how long a producer's command waits for a broker that has gone away


class Running(msgspec.Struct, frozen=True):
    """What a farm writes in its home while it runs there."""

    nats: str
    db: str
    config: Config
    private: bool  # it stops when its command ends, so others may not leave jobs with it
    config_path: str = ""


class HomeBusy(JetfarmError):
    pass


class Place:
    def __init__(self, home: Home = None, nats: Nats = None, db: Db = None, config_path: ConfigFile = None) -> None:
        self.home = Path(os.path.expanduser(home or platformdirs.user_data_path("jetfarm"))).absolute()
        self.nats = nats
        self.db = db
        self.config_path = config_path.absolute() if config_path else None
        self._content = read_config(config_path) if config_path else b""
        self.config = parse_config(config_path, self._content) if config_path else Config()
        self._state = self.home / "farm.json"

    def running(self) -> Running | None:
        """The farm in this home. The lock is the proof: a killed farm leaves its file behind."""
        try:
            running = msgspec.json.decode(self._state.read_bytes(), type=Running)
        except (OSError, msgspec.DecodeError):
            return None
        with contextlib.suppress(HomeBusy), self.locked(0):
            return None
        return running

    def broker(self) -> tuple[str, Config]:
        """The URL of the farm's NATS, and the settings to use it with."""
        if self.nats:
            return self.nats, self.config
        if running := self.running():
            return running.nats, self.config if self.config_path else running.config
        raise JetfarmError(f"No farm is running in {self.home}. Start one with `jetfarm up`, or pass --nats URL.")

    def settings(self) -> Config:
        """As `broker` gives them, but needing no farm."""
        running = None if self.nats or self.config_path else self.running()
        return running.config if running else self.config

    def followed_path(self) -> Path | None:
        """The file that `settings` came from."""
        running = None if self.nats or self.config_path else self.running()
        return Path(running.config_path) if running and running.config_path else self.config_path

    @contextlib.contextmanager
    def locating(self) -> Iterator[None]:
        """Adds the file and the line to a mistake that shows only beside the flags."""
        try:
            yield
        except WrongSetting as wrong:
            raise located(wrong, self.config_path, self._content) if self.config_path else wrong from None

    @contextlib.contextmanager
    def config_copy(self) -> Iterator[Path]:
        """The config as it was read, so that a role can be restarted whatever has become of the file since."""
        path = self.home / "config-at-start.toml"
        _write_private(path, self._content)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def farm(self, tenant: str, outage_s: float = OUTAGE_S) -> Farm:
        url, config = self.broker()
        return Farm(url, tenant, Subjects(config.prefix), config.nats, outage_s, None)

    def db_url(self) -> str:
        running = None if self.db else self.running()
        return self.db or (running.db if running else self.default_db_url)

    def has_db(self) -> bool:
        """False while the home's own is meant, and nothing has created it."""
        return self.db_url() != self.default_db_url or self.default_db.exists()

    @property
    def default_db(self) -> Path:
        return self.home / "bills.db"

    @property
    def default_db_url(self) -> str:
        return f"sqlite:///{str(self.default_db).replace('%', '%25').replace('?', '%3F')}"

    def make_home(self) -> None:
        try:
            self.home.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> BadInput:
        return BadInput(f"Cannot use {self.home} as the home: {error.strerror}.")

    @contextlib.contextmanager
    def locked(self, wait_s: float) -> Iterator[None]:
        """Raises HomeBusy. Whoever holds the lock knows that any farm's file in the home is stale."""
        lock = filelock.FileLock(self.home / "farm.lock", timeout=wait_s)
        self.make_home()
        try:
            lock.acquire()
        except filelock.Timeout:
            raise HomeBusy(f"A farm is already running in {self.home}. Stop it, or pass another --home.") from None
        except OSError as error:
            raise self._unusable(error) from None
        try:
            self._state.unlink(missing_ok=True)
            yield
        finally:
            self._state.unlink(missing_ok=True)
            lock.release()

    def announce(self, running: Running) -> None:
        _write_private(self._state, msgspec.json.encode(running))


def _write_private(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:  # it holds passwords
        file.write(content)
    partial.replace(path)
