"""Commands that run one role each, or prepare a deployment."""

import functools
import socket
from pathlib import Path
from typing import Annotated

from typer import Option

from jetfarm.cli import loop, ports
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.extras import GATEWAY, require, require_engine
from jetfarm.cli.options import LOOPBACK, MODEL, ApiHost, ApiPort, Host, MetricsHost, MetricsPort, Port
from jetfarm.cli.place import Place
from jetfarm.errors import BadInput
from jetfarm.protocol.fleet import Role
from jetfarm.protocol.subjects import Subjects

REBILL_OUTAGE_S = 15.0  # outlasts an election


def dispatcher(
    *,
    port: Port = 0,
    host: Host = LOOPBACK,
    place: Place,
    watch: Annotated[Path | None, Option(hidden=True, help="The file to follow, where --config is a copy.")] = None,
    fixed_fleet: Annotated[bool, Option(hidden=True, help="Fail the jobs that no present worker can run.")] = False,
) -> None:
    """Create the streams, and pack jobs into batches for workers. More than one gives standbys."""
    require("server", "prometheus_client")
    from jetfarm.cli import roles

    loop.run(roles.serve_dispatcher(place, host, port, watch or place.config_path, fixed_fleet))


def worker(
    *,
    model: Annotated[str, MODEL],
    role: Annotated[
        Role, Option(help="A prefill worker computes long prompts for decode workers, which take the jobs.")
    ] = "both",
    flags: EngineFlags,
    threads: Annotated[int | None, Option(min=1, max=1024, show_default="every core")] = None,
    port: Port = 0,
    host: Host = LOOPBACK,
    place: Place,
) -> None:
    """Serve one model. SIGTERM drains it."""
    from jetfarm.cli import recipes

    with place.locating():
        recipe = recipes.recipe(place.settings(), model, flags, role)
    if threads and recipe.engine == "upstream":
        raise BadInput("The upstream engine runs no model itself, so it cannot honour --threads. Leave it out.")
    require_engine(recipe.engine)
    from jetfarm.cli import roles

    load = functools.partial(recipe.load, threads=threads)
    origin, edition, hourly_nanos = recipe.origin, recipe.edition, recipe.hourly_nanos
    loop.run(roles.serve_worker(place, host, port, model, load, origin, edition, hourly_nanos, role))


def ledger(
    *,
    port: Port = 0,
    host: Host = LOOPBACK,
    place: Place,
) -> None:
    """Bill each result once, and apply retention. More than one gives standbys."""
    require("server", "sqlalchemy", "prometheus_client")
    from jetfarm.cli import roles

    loop.run(roles.serve_ledger(place, host, port))


def gateway(
    *,
    port: ApiPort = 8000,
    host: ApiHost = LOOPBACK,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
    place: Place,
    watch: Annotated[Path | None, Option(hidden=True, help="The file to follow, where --config is a copy.")] = None,
    inherited: Annotated[int | None, Option("--socket", hidden=True, help="The listener of `jetfarm up`.")] = None,
    expect: Annotated[str | None, Option(hidden=True, help="A model to list before it has a worker.")] = None,
) -> None:
    """Serve OpenAI's API. Any number can run side by side. SIGTERM drains it."""
    require("server", *GATEWAY, "sqlalchemy", "prometheus_client")
    with ports.listen(host, port) if inherited is None else socket.socket(fileno=inherited) as listener:
        from jetfarm.cli.gateway import serve_gateway

        operators = None if metrics_port is None else (metrics_host, metrics_port)
        loop.run(
            serve_gateway(place, listener, watch or place.followed_path(), inherited is not None, expect, operators)
        )


def migrate(*, place: Place) -> None:
    """Create the tables of bills and keys, or bring them up to date."""
    require("server", "sqlalchemy")
    from jetfarm.cli import launcher

    print(f"{launcher.migrate(place.db_url())} is up to date.")


def rebill(*, place: Place) -> None:
    """After the database is restored: have the ledgers bill each retained result that it lacks."""
    from jetfarm.broker import retention
    from jetfarm.broker.connection import connected

    async def rewind() -> int:
        async with connected(*place.broker(), REBILL_OUTAGE_S) as connection:
            return await retention.forget_what_is_billed(connection)

    print(f"The ledgers will read {loop.run(rewind()):,} results again. None is billed twice.")


def permissions(*, place: Place) -> None:
    """Print nats-server accounts that keep the config's tenants apart."""
    from jetfarm.broker.permissions import accounts

    settings = place.config
    if not settings.tenants:
        raise BadInput("Name each tenant in a --config file, with a line such as [tenants.acme].")
    print(accounts(Subjects(settings.prefix), settings.tenants), end="")
