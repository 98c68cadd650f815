"""The checks of each model that a farm would serve: by its engine, in a process that can be killed, or its provider."""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import AsyncGenerator
from dataclasses import replace

import msgspec

from jetfarm.cli import recipes
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.extras import require_engine
from jetfarm.cli.lineup import line_up
from jetfarm.cli.place import Place
from jetfarm.cli.recipes import Local, Upstream
from jetfarm.config import Config
from jetfarm.errors import JetfarmError
from jetfarm.protocol.findings import Finding, failed

CHECKUP = (sys.executable, "-P", "-m", "jetfarm.workers.engines.checkup")

Checks = AsyncGenerator[Finding, None]


def checks(place: Place, model: str | None, flags: EngineFlags) -> list[Checks]:
    config, wants_vllm = place.settings(), flags.engine == "vllm"  # a recipe's flags also hold the config's engine
    try:
        with place.locating():
            if not (model or config.models or config.aliases):
                unnamed = Finding("model", "skip", "Name one with --model to check it.")
                return [_local(recipes.local(config, "", flags), config, needed=wants_vllm), _only(unnamed)]
            lineup = line_up(config, [model] if model else None, flags, None)
    except JetfarmError as error:
        return [_only(failed("model", error, "Correct the flags or the config."))]
    # Models that a config only prices may well be served on other machines.
    needed = bool(model or wants_vllm or not place.nats)
    return [*(_local(each, config, needed=needed) for each in lineup.local), *map(_upstream, lineup.upstream)]


async def _only(finding: Finding) -> Checks:
    yield finding


async def _local(recipe: Local, config: Config, *, needed: bool) -> Checks:
    try:
        require_engine(recipe.engine)
    except JetfarmError as error:
        detail = f"The {recipe.engine} engine is not installed, so no model, kernel or device is checked for it."
        yield Finding("engine", "fail" if needed else "skip", detail, str(error))
        return
    options = replace(recipe.options(config, None), arguments={})
    pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    with tempfile.TemporaryDirectory(prefix="jetfarm-doctor-") as scratch:
        child = await asyncio.create_subprocess_exec(
            *CHECKUP, recipe.engine, scratch, msgspec.json.encode(options), stdin=nothing, stdout=pipe, stderr=nothing
        )
        try:
            assert child.stdout
            async for line in child.stdout:
                yield msgspec.json.decode(line, type=Finding)
            if status := await child.wait():
                fix = f"Install the {recipe.engine} extra again, and check the GPU's driver if there is one."
                yield Finding("engine", "fail", f"The engine's check crashed with status {status}.", fix)
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.wait()


async def _upstream(recipe: Upstream) -> Checks:
    """By the requests that a worker starts with, which are free."""
    try:
        require_engine("upstream")
        from jetfarm.workers.engines.upstream.address import Address
        from jetfarm.workers.engines.upstream.endpoint import open_session
        from jetfarm.workers.engines.upstream.provider import Provider
        from jetfarm.workers.engines.upstream.survey import assume

        address = Address(recipe.settings)
        async with open_session() as session:
            profile = assume(recipe.model, recipe.settings, address.dialect)
            provider = Provider(session, address, recipe.settings, profile, lambda: None)
            await provider.start()
    except JetfarmError as error:
        yield failed("provider", error, "Correct the provider's settings.")
        return
    if provider.paused:
        yield Finding("provider", "fail", f"{provider.paused}.", "Check its `url`, the network and your account.")
    else:
        yield Finding("provider", "ok", f"{address.shown} accepts the settings for {recipe.model}.")
