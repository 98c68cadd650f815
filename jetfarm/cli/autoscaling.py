"""Keeps a one-machine farm's crews at the sizes that its dispatcher asks for."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from jetfarm.broker import overview
from jetfarm.broker.connection import Connection
from jetfarm.cli.crew import Crew, wanted
from jetfarm.cli.lineup import Launch
from jetfarm.cli.processes import Child, Family
from jetfarm.cli.reloading import Reloader
from jetfarm.config import Config
from jetfarm.config.scaling import scaling_of
from jetfarm.errors import BrokerUnavailable
from jetfarm.protocol.fleet import Fleet

log = logging.getLogger(__name__)

LOOK_S = 0.5
STOP_S = 5.0  # beyond a worker's grace period


class Autoscaler:
    def __init__(
        self,
        config: Config,
        crews: Mapping[str, Crew],
        family: Family,
        workers: dict[Child, Launch],
        start: Callable[[Launch], Child],
    ) -> None:
        """It takes over the crews' workers among `workers`, and keeps that up to date."""
        self.config_error = ""
        self._config = config
        self._crews = crews
        self._family = family
        self._workers = workers
        self._start = start
        self._pids: set[int] = set()
        self._began_s: float | None = None
        for crew in crews.values():
            for worker, launch in workers.items():
                crew.workers |= {place: worker for place, own in enumerate(crew.launches) if own is launch}

    def reconfigure(self, config: Config) -> None:
        self._config = config

    async def run(self, connection: Connection, config_path: Path | None) -> None:
        reloader = Reloader(config_path, self._config, self, None) if config_path and config_path.is_file() else None
        while True:
            if reloader:
                reloader.notice(await asyncio.to_thread(reloader.read))
            with contextlib.suppress(BrokerUnavailable):
                self.follow(await overview.fleet(connection), time.monotonic(), time.time())
            await asyncio.sleep(LOOK_S)

    def follow(self, fleet: Fleet, now_s: float, unix_s: float) -> None:
        """With no word from a dispatcher, no worker is sent away."""
        host = socket.gethostname()
        self._began_s = now_s if self._began_s is None else self._began_s
        running = {lease.pid: lease.running for lease in fleet.workers if lease.host == host}
        # A lease outlasts a crashed worker, and must not pass for that of one which somebody else started.
        self._pids = (self._pids & running.keys()) | {worker.process.pid for worker in self._workers}
        desired = {scale.model: scale.desired for scale in fleet.scaling}
        for model, crew in self._crews.items():
            for worker in crew.clear_up(now_s):
                del self._workers[worker]
            others = sum(
                (lease.model, lease.state, lease.origin.provider) == (model, "serving", "")
                and lease.role != "prefill"
                and not (lease.host == host and lease.pid in self._pids)
                for lease in fleet.workers
            )
            here = desired[model] - others if model in desired else len(crew.staying)
            if now_s - self._began_s < scaling_of(self._config, model).fall_after_s:
                here = max(here, crew.span.first)  # or those just loaded would leave before any job could come
            count = wanted(self._config, model, crew.span, here, unix_s)
            kill_s = now_s + self._config.worker.drain_s + STOP_S
            for worker in crew.shrink(count, lambda worker: running.get(worker.process.pid), kill_s):
                log.warning("The %s leaves, since the model needs %d.", worker.name, count)
                self._family.children.remove(worker)
            while (place := crew.vacancy(count, self._unsettled(running))) is not None:
                worker = crew.workers[place] = self._start(crew.launches[place])
                self._workers[worker] = crew.launches[place]
                log.warning("A %s starts, since the model needs %d.", worker.name, count)

    def _unsettled(self, leased: Mapping[int, int]) -> list[Launch]:
        """Of the workers that are loading, or giving their memory back."""
        workers = self._workers.items()
        return [launch for worker, launch in workers if not (worker.fate or worker.process.pid in leased)]
