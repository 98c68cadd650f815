"""The gateway in this process: its port, which also serves health and metrics, its keys and its signals."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from jetfarm.broker import jetstream, scrapes, signals
from jetfarm.broker.connection import Connection
from jetfarm.cli import health, ports, roles
from jetfarm.cli.health import Health, Probe
from jetfarm.cli.loop import Stop
from jetfarm.cli.place import Place
from jetfarm.cli.reloading import follow
from jetfarm.cli.threads import Errand
from jetfarm.config import Config
from jetfarm.db.database import Database, DatabaseUnavailable
from jetfarm.errors import JetfarmError
from jetfarm.ingest.gateway import usage
from jetfarm.ingest.gateway.app import create_app
from jetfarm.ingest.gateway.chores import chores
from jetfarm.ingest.gateway.door import KeyDoor, is_local
from jetfarm.ingest.gateway.page import routes as page
from jetfarm.ingest.gateway.server import serve
from jetfarm.ingest.gateway.services import Services
from jetfarm.ingest.gateway.traffic import Traffic
from jetfarm.ingest.glance.observer import Observer
from jetfarm.metrics.samples import Sample
from jetfarm.protocol.fleet import Fleet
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
        return Health(self._trouble, self._samples())

    def _samples(self) -> Iterator[Sample]:
        yield Sample("gateway_open_requests", self.traffic.open)
        yield Sample("gateway_keys_stale", float(bool(self._door.trouble)))
        for (route, status), count in self.traffic.ended.items():
            yield Sample("gateway_requests_total", count, {"route": route, "status": str(status)})
        yield from self.traffic.seconds.samples()
        for outcome, count in self._services.cache.lookups.items():
            yield Sample("response_cache_lookups_total", count, {"outcome": outcome})


async def serve_gateway(
    place: Place,
    listener: socket.socket,
    config_path: Path | None,
    whole_farm: bool,
    model: str | None,
    operators: tuple[str, int] | None = None,
) -> None:
    """With `whole_farm` it is part of `jetfarm up`, and reports that farm's health as well as its own.

    `operators` is a host and a port for health and metrics that tenants cannot reach.
    """
    ports.allow_many_connections()
    url = place.db_url()
    if url == place.default_db_url:
        place.make_home()
    with contextlib.closing(Database(url, timeout_s=KEYS_TIMEOUT_S)) as db, contextlib.closing(Database(url)) as bills:
        async with roles.joined(place, "gateway") as role, Tasks() as after_requests:
            if place.nats and not place.db:
                log.warning("With no --db, this gateway reads its keys from %s.", db)
                await roles.refuse_another_database(role.connection, db)
            door = KeyDoor(db, loopback=ports.is_loopback(listener))
            services = Services(role.connection, role.config, after_requests, door)
            if model:
                services.lookout.expect(model)
            gateway = _Gateway(services, door)
            await follow(config_path, role.config, gateway, "gateway", role.tasks)
            role.database = Errand(db.check)
            role.watch(gateway.started, gateway.health)
            role.tasks.spawn(gateway.start(db))
            for chore in chores(services):
                role.tasks.spawn(chore)
            probe = _of_farm(place, role.connection, role.probe, role.process) if whole_farm else role.probe
            observer = Observer(role.connection, bills)
            role.tasks.spawn(observer.keep_observing())
            app = create_app(
                services,
                [
                    usage.router(bills),
                    page.router(observer, door),
                    _health_routes(probe, role.probe, role.serves, door),
                ],
            )
            app.add_middleware(gateway.traffic.counting)
            log.info("The API is at %s/v1. Health and metrics are at %s.", *[ports.url_of(listener)] * 2)
            with contextlib.ExitStack() as stack:
                if operators:
                    address = stack.enter_context(health.serving(*operators, probe, "--metrics-port"))
                    log.info("The operator's metrics are at %s.", address)
                await serve(app, listener, (stop := Stop()).asked, stop.at_once, role.config.gateway.drain_s)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_WORK_S):
                    while gateway.traffic.open:
                        await asyncio.sleep(0.01)
                    await after_requests.join()


def _health_routes(whole: Probe, own: Probe, serves: Callable[[], str], door: KeyDoor) -> APIRouter:
    """Tenants reach this port, and even totals would tell them of each other's work."""

    async def look(request: Request) -> Health:
        if request.scope["path"] == "/readyz":
            return Health(serves()) if "own" in request.query_params else await whole(False)
        if not is_local(request):
            return Health("", [Sample("ready", float(not (await own(False)).trouble), {"role": "gateway"})])
        samples = (await whole(True)).samples
        is_open = door.started.is_set() and not door.needs_key
        return Health("", [sample for sample in samples if is_open or "tenant" not in sample.labels])

    async def report(request: Request) -> Response:
        path = request.scope["path"]
        found = Health() if path == "/healthz" else await look(request)
        status, content_type, body = health.respond(path, lambda _: found)
        return Response(body, status, {"content-type": content_type})

    router = APIRouter()
    for path in ("/healthz", "/readyz", "/metrics"):
        router.add_api_route(path, report)
    return router


def _of_farm(place: Place, connection: Connection, own: Probe, process: str) -> Probe:
    async def probe(measured: bool) -> Health:
        if measured:
            answers, gateway = await asyncio.gather(scrapes.gather(connection), own(True))
            answers[process] = list(gateway.samples)  # even with the broker away
            return Health(
                gateway.trouble,
                [
                    msgspec.structs.replace(sample, labels={**sample.labels, "process": name})
                    for name, samples in sorted(answers.items())
                    for sample in samples
                ],
            )
        trouble = (await own(False)).trouble
        if trouble or not place.running():  # it is announced once its workers have loaded
            return Health(trouble or "starting")
        try:
            await signals.ask(connection, connection.names.status, "", Fleet, roles.ASKING_S)
        except JetfarmError:
            return Health("no dispatcher is running")
        return Health()

    return probe
