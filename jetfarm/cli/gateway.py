"""The gateway in this process: its port, which also serves health and metrics, its keys and its signals."""

import asyncio
import contextlib
import logging
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from jetfarm.broker import jetstream, overview
from jetfarm.broker.connection import Connection
from jetfarm.cli import health, ports, roles
from jetfarm.cli.health import Health, Probe, Sample
from jetfarm.cli.loop import Stop
from jetfarm.cli.place import Place
from jetfarm.cli.reloading import follow
from jetfarm.config import Config
from jetfarm.db.database import Database, DatabaseUnavailable
from jetfarm.errors import JetfarmError
from jetfarm.ingest.gateway import usage
from jetfarm.ingest.gateway.app import create_app
from jetfarm.ingest.gateway.chores import chores
from jetfarm.ingest.gateway.door import KeyDoor
from jetfarm.ingest.gateway.server import serve
from jetfarm.ingest.gateway.services import Services
from jetfarm.ingest.gateway.traffic import Traffic
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

KEYS_TIMEOUT_S = 5.0
RETRY_S = 1.0
LAST_WORK_S = 2.0  # for cancelling the jobs of requests that were cut off


class _Gateway:
    def __init__(self, services: Services, door: KeyDoor) -> None:
        self.started = asyncio.Event()
        self.traffic = Traffic()
        self.config_error = ""
        self._services = services
        self._door = door
        self._trouble = ""

    def reconfigure(self, config: Config) -> None:
        self._services.config, self.config_error = config, ""

    async def start(self, db: Database) -> None:
        while True:
            try:
                await asyncio.to_thread(db.migrate if db.is_sqlite else db.check)
                break
            except DatabaseUnavailable as error:
                if not self._trouble:
                    log.warning("%s The gateway waits for it, since it holds the keys.", error)
                self._trouble = "the database is away"
                await asyncio.sleep(RETRY_S)
        self._trouble, connection = "", self._services.connection
        async with Tasks() as tasks:
            reading = tasks.spawn(self._door.keep_reading())
            await self._door.started.wait()
            if not self._door.needs_key:
                log.info("No key has been created in %s, so none is asked for.", db)
            elif not self._door.any_created:
                log.warning("Off loopback every request needs a key, and there is none. Run `jetfarm keys create`.")
            await jetstream.stream_info(connection, connection.names.results_stream)  # waits until there is one
            self.started.set()
            await reading

    def health(self) -> Health:
        return Health(self._trouble, list(self._samples()))

    def _samples(self) -> Iterator[Sample]:
        yield Sample("gateway_open_requests", self.traffic.open)
        yield Sample("gateway_keys_stale", bool(self._door.trouble))
        for (route, status), count in self.traffic.ended.items():
            yield Sample("gateway_requests_total", count, {"route": route, "status": str(status)})
        for route, seconds in self.traffic.seconds.items():
            yield Sample("gateway_request_seconds_total", seconds, {"route": route})


async def serve_gateway(
    place: Place, listener: socket.socket, config_path: Path | None, whole_farm: bool, model: str | None
) -> None:
    """With `whole_farm` it is part of `jetfarm up`, and reports that farm's health as well as its own."""
    ports.allow_many_connections()
    url = place.db_url()
    if url == place.default_db_url:
        place.make_home()
    with contextlib.closing(Database(url, timeout_s=KEYS_TIMEOUT_S)) as db, contextlib.closing(Database(url)) as bills:
        async with roles.joined(place) as role, Tasks() as after_requests:
            if place.nats and not place.db:
                log.warning("With no --db, this gateway reads its keys from %s.", db)
                await roles.refuse_another_database(role.connection, db)
            door = KeyDoor(db, loopback=ports.is_loopback(listener))
            services = Services(role.connection, role.config, after_requests, door)
            if model:
                services.lookout.expect(model)
            gateway = _Gateway(services, door)
            await follow(config_path, role.config, gateway, "gateway", role.tasks)
            role.watch("gateway", gateway.started, gateway.health)
            role.tasks.spawn(gateway.start(db))
            for chore in chores(services):
                role.tasks.spawn(chore)
            probe = _of_farm(place, role.connection, role.probe) if whole_farm else role.probe
            app = create_app(services, [usage.router(bills), _health_routes(probe, role.probe)])
            app.add_middleware(gateway.traffic.counting)
            log.info("The API is at %s/v1. Health and metrics are at %s.", *[ports.url_of(listener)] * 2)
            await serve(app, listener, (stop := Stop()).asked, stop.at_once, role.config.gateway.drain_s)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_WORK_S):
                    while gateway.traffic.open:
                        await asyncio.sleep(0.01)
                    await after_requests.join()


def _health_routes(whole: Probe, own: Probe) -> APIRouter:
    async def report(request: Request) -> Response:
        path, found = request.scope["path"], Health()
        if path != "/healthz":
            probe = own if "own" in request.query_params else whole
            try:
                found = await asyncio.wait_for(probe(), health.TIMEOUT_S)
            except (JetfarmError, TimeoutError) as error:
                found = Health(str(error) or "no answer in time")
        status, content_type, body = health.respond(path, lambda: found)
        return Response(body, status, {"content-type": content_type})

    router = APIRouter()
    for path in ("/healthz", "/readyz", "/metrics"):
        router.add_api_route(path, report)
    return router


def _of_farm(place: Place, connection: Connection, own: Probe) -> Probe:
    async def probe() -> Health:
        gateway = await own()
        if gateway.trouble or not place.running():  # it is announced once its workers have loaded
            return Health(gateway.trouble or "starting", gateway.samples)
        seen = await overview.overview(connection)
        queued: Counter[tuple[str, str]] = Counter()
        for queue in seen.queues:
            queued[queue.model, queue.priority] += queue.jobs
        samples = [
            Sample("workers", len(seen.workers)),
            Sample("unbilled_results", seen.unbilled),
            *(Sample("unfinished_jobs", count, {"model": key[0], "priority": key[1]}) for key, count in queued.items()),
            *(sample for lease in seen.workers for sample in roles.lease_samples(lease)),
            *gateway.samples,
        ]
        return Health("" if seen.dispatchers else "no dispatcher is running", samples)

    return probe
