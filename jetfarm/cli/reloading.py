"""Applies a changed config file to a running dispatcher or gateway."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import Protocol

import msgspec

from jetfarm.config import Config, ModelSettings, parse_config, read_config
from jetfarm.config.settings import key_text
from jetfarm.errors import BadInput
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

POLL_S = 0.5
READ_AT_START = ("prefix", "nats", "streams", "worker")


class Reconfigurable(Protocol):
    config_error: str

    def reconfigure(self, config: Config) -> None: ...


class Reloader:
    """Compares contents, not times or inodes, so it sees an editor's rename and a swapped symlink alike."""

    def __init__(self, path: Path, started_with: Config, role: Reconfigurable, name: str | None = "dispatcher") -> None:
        """With no `name` it logs nothing, for a process whose dispatcher says it all."""
        self._path = path
        self._started_with = self._applied = started_with
        self._role = role
        self._name = name
        self._seen: bytes | str | None = None  # the content, or why there is none
        self._settled: bytes | str | None = None

    async def catch_up(self) -> None:
        """A restarted role may begin with an older copy, and must not admit jobs at its prices."""
        self.notice(content := await asyncio.to_thread(self.read))
        with contextlib.suppress(BadInput):
            if self._parse(content) != self._applied:
                await self._poll()

    async def follow(self) -> None:
        while True:
            await self._poll()

    async def _poll(self) -> None:
        await asyncio.sleep(POLL_S)
        self.notice(await asyncio.to_thread(self.read))

    def read(self) -> bytes | str:
        try:
            return read_config(self._path)
        except BadInput as error:
            return str(error)

    def notice(self, content: bytes | str) -> None:
        """Acts on content once it has been the same twice running: half of a file may well be valid."""
        steady, self._seen = content == self._seen, content
        if steady and content != self._settled:
            self._settled = content
            try:
                self._apply(self._parse(content))
            except BadInput as error:
                self._role.config_error = str(error)
                if self._name:
                    log.error("%s The %s keeps its earlier settings.", error, self._name)

    def _parse(self, content: bytes | str) -> Config:
        if isinstance(content, str):
            raise BadInput(content)
        if not content.strip() and self._applied != Config():
            raise BadInput(f"{self._path} is empty. To go back to the defaults, leave a comment in it.")
        return parse_config(self._path, content)

    def _apply(self, config: Config) -> None:
        if config == self._applied and not self._role.config_error:
            return
        kept = {name: getattr(self._started_with, name) for name in READ_AT_START}
        self._role.reconfigure(msgspec.structs.replace(config, **kept))
        self._applied = config
        if not self._name:
            return
        log.warning("The %s applied the aliases, prices, tenants and [%s] of %s.", self._name, self._name, self._path)
        if stale := needing_restart(self._started_with, config):
            log.warning("Changes to %s take effect only after a restart.", ", ".join(stale))


async def follow(path: Path | None, started_with: Config, role: Reconfigurable, name: str, tasks: Tasks) -> None:
    """Returns once the role has the file's present settings, and leaves a task that applies later ones."""
    if path and (path.is_file() or not path.exists()):  # a pipe can be read only once
        reloader = Reloader(path, started_with, role, name)
        await reloader.catch_up()
        tasks.spawn(reloader.follow())


def needing_restart(old: Config, new: Config) -> list[str]:
    def serving(config: Config, model: str) -> ModelSettings:
        return msgspec.structs.replace(config.models.get(model, ModelSettings()).without_prices, scaling=None)

    return [
        *(name for name in READ_AT_START if getattr(old, name) != getattr(new, name)),
        *["gateway.drain_s"] * (old.gateway.drain_s != new.gateway.drain_s),
        *(key_text(("models", name)) for name in old.models | new.models if serving(old, name) != serving(new, name)),
    ]
