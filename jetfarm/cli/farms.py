"""The two lives of a one-machine farm: standing, under `jetfarm up`, and private to one command."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence

from jetfarm.broker.connection import public_url
from jetfarm.cli import ports
from jetfarm.cli.crew import Crew, span_of
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.extras import GATEWAY, require, require_farm
from jetfarm.cli.gpus import find_gpus
from jetfarm.cli.launcher import Front, LocalFarm
from jetfarm.cli.lineup import Launch, Lineup, launches, line_up
from jetfarm.cli.loop import Stop
from jetfarm.cli.place import HomeBusy, Place
from jetfarm.cli.processes import Family
from jetfarm.errors import BadInput
from jetfarm.ingest.client import Farm
from jetfarm.protocol import limits
from jetfarm.protocol.subjects import check_name

log = logging.getLogger(__name__)

MOST_PRIVATE_MODELS = 4


def _launches(place: Place, lineup: Lineup, workers: int | Mapping[str, int] | None) -> list[Launch]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    gpus = find_gpus() if any(each.settings.device != "cpu" for each in lineup.local) else []
    found = launches(lineup, place.config, workers, gpus, cores)
    require_farm(lineup.engines)
    return found


def _crews(
    place: Place, names: Sequence[str] | None, workers: int | None, max_workers: int, flags: EngineFlags
) -> tuple[list[Launch], dict[str, Crew]]:
    """What starts at once, and each local model's crew. Cores and cards are shared out for the largest farm."""
    lineup = line_up(place.config, names, flags, None)
    if not lineup.local:
        raise BadInput("No model is loaded on this machine, so nothing would honour --max-workers.")
    spans = {each.model: span_of(place.config, each.model, workers, max_workers) for each in lineup.local}
    planned = _launches(place, lineup, {model: span.most for model, span in spans.items()})
    fixed = [launch for launch in planned if launch.recipe in lineup.upstream or launch.role == "prefill"]
    scaled = [launch for launch in planned if launch.role != "prefill"]
    crews = {
        each.model: Crew(spans[each.model], [launch for launch in scaled if launch.recipe is each])
        for each in lineup.local
    }
    first = [launch for crew in crews.values() for launch in crew.launches[: crew.span.first]]
    return first + fixed, crews


async def up(
    place: Place,
    model: str | None,
    workers: int | None,
    flags: EngineFlags,
    host: str,
    port: int,
    nats_port: int,
    max_workers: int | None = None,
    gateway_flags: Sequence[str] = (),
) -> None:
    names = [model] if model else None
    with place.locating():
        if max_workers is None:
            planned, crews = _launches(place, line_up(place.config, names, flags, workers), workers), dict[str, Crew]()
        else:
            planned, crews = _crews(place, names, workers, max_workers, flags)
    require("server", *GATEWAY)
    with place.locked(1.0), ports.listen(host, port) as listener, Family() as family:
        farm, address = (
            LocalFarm(place, family, planned, Front(listener, model, gateway_flags), crews),
            ports.url_of(listener),
        )
        async with farm.running(nats_port):
            stop = Stop()
            print(f"NATS is at {public_url(farm.url)}, and health and metrics at {address}.", file=sys.stderr)
            print(f"OpenAI's API is at {address}/v1.", file=sys.stderr)
            for launch in farm.serving():
                print(f"Serving {launch}.", file=sys.stderr)
            for name, crew in crews.items():
                print(f"Scaling {name} from {crew.span.first} up to {crew.span.most} worker(s).", file=sys.stderr)
            print("ready", flush=True)
            await stop.asked.wait()
            farm.drain, farm.hurry = not stop.at_once.is_set(), stop.at_once


def is_standing(place: Place) -> bool:
    running = None if place.nats else place.running()
    return bool(place.nats or (running and not running.private))


def require_standing(place: Place) -> None:
    if not is_standing(place):
        raise BadInput("--detach needs a farm that keeps running. Start one with `jetfarm up`, or pass --nats URL.")


@contextlib.asynccontextmanager
async def farm_for(
    place: Place, tenant: str, models: Sequence[str], flags: EngineFlags, *, local_only: bool, one_job: bool = False
) -> AsyncIterator[Farm]:
    """The standing farm, or else a private one that serves `models` until the block ends."""
    check_name("tenant", tenant, limits.TENANT_BYTES)
    async with contextlib.AsyncExitStack() as stack:
        if await _lock_unless_standing(place, stack):
            local_only |= tenant in place.config.tenants and place.config.tenants[tenant].local_only
            with place.locating():
                lineup = line_up(place.config, models, flags, None, local_only=local_only)
            if len(lineup.local) > MOST_PRIVATE_MODELS:
                raise BadInput(
                    f"This needs {len(lineup.local)} models, and a private farm loads at most {MOST_PRIVATE_MODELS}. "
                    "List them in a config, and start a farm with `jetfarm up`."
                )
            planned = _launches(place, lineup.unsplit(), 1) if one_job else _launches(place, lineup, None)
            farm = LocalFarm(place, stack.enter_context(Family()), planned)
            await stack.enter_async_context(farm.running(0, private_to=models))
        elif ignored := _ignored_flags(place, flags):
            log.warning("A farm is already running, with its own settings, so %s has no effect.", " and ".join(ignored))
        yield await stack.enter_async_context(place.farm(tenant))


def _ignored_flags(place: Place, flags: EngineFlags) -> list[str]:
    ignored = flags.given()
    if running := None if place.nats else place.running():
        if place.db not in (None, running.db):
            ignored.append("--db")
        if place.config_path and place.config != running.config and str(place.config_path) != running.config_path:
            ignored.append("--config")
    return ignored


async def _lock_unless_standing(place: Place, stack: contextlib.AsyncExitStack) -> bool:
    waited = False
    while not is_standing(place):
        with contextlib.suppress(HomeBusy):
            stack.enter_context(place.locked(0.1))
            return True
        if not waited:
            log.warning("Waiting for another command's farm in %s. Pass another --home not to wait.", place.home)
            waited = True
        await asyncio.sleep(0.1)
    return False
