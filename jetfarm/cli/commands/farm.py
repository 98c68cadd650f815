"""Commands that run a whole farm, or report on one."""

from datetime import datetime
from typing import Annotated, Literal

import typer
from typer import Option

from jetfarm.cli import loop
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.extras import require
from jetfarm.cli.options import LOOPBACK, MODEL, ApiHost, ApiPort, Json, MetricsHost, MetricsPort
from jetfarm.cli.place import Place
from jetfarm.errors import BadInput

_DAY = ["%Y-%m-%d"]


def up(
    *,
    model: Annotated[str | None, MODEL] = None,
    workers: Annotated[
        int | None, Option(min=0, max=64, help="For each model.", show_default="one for each GPU, or one")
    ] = None,
    max_workers: Annotated[
        int | None,
        Option(min=1, max=64, help="Scale each model with its load, from --workers up to this.", show_default=False),
    ] = None,
    port: ApiPort = 8000,
    nats_port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 4222,
    host: ApiHost = LOOPBACK,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = LOOPBACK,
    flags: EngineFlags,
    place: Place,
) -> None:
    """Run a whole farm on this machine, for one model or all in the config. Prints `ready` once it takes jobs."""
    from jetfarm.cli import farms

    metrics = [] if metrics_port is None else [f"--metrics-port={metrics_port}", f"--metrics-host={metrics_host}"]
    loop.run(farms.up(place, model, workers, flags, host, port, nats_port, max_workers, gateway_flags=metrics))


def status(
    *,
    watch: Annotated[bool, Option("--watch", help="Keep showing it, with runs, charts, spend and errors.")] = False,
    span: Annotated[
        Literal["15m", "1h", "24h"] | None, Option(help="How far --watch looks back.", show_default="15m")
    ] = None,
    as_json: Json = False,
    place: Place,
) -> None:
    """Show workers, queues, and why any job is waiting."""
    if watch:
        require("server", "sqlalchemy")
        from jetfarm.cli.watch import watch as keep_showing

        return loop.run(keep_showing(place, span or "15m", as_json=as_json))
    if span:
        raise BadInput("--span is for --watch. Pass both.")
    from jetfarm.cli import reports

    return loop.run(reports.status(place, as_json=as_json))


def usage(
    *,
    by: Annotated[
        Literal["tenant", "model", "served_model", "provider", "priority", "run", "day"],
        Option(help="Days are in UTC."),
    ] = "tenant",
    tenant: Annotated[str | None, Option(help="Only this tenant's bills.")] = None,
    run: Annotated[str | None, Option(metavar="NAME", help="Only this run's bills.")] = None,
    start: Annotated[datetime | None, Option("--from", formats=_DAY, metavar="DATE", help="The first day.")] = None,
    end: Annotated[datetime | None, Option("--to", formats=_DAY, metavar="DATE", help="The last day.")] = None,
    as_json: Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    place: Place,
) -> None:
    """Add up the bills. A date is written as 2031-01-31."""
    first, last = (moment.date() if moment else None for moment in (start, end))
    if first and last and first > last:
        raise BadInput(f"--from {first} is after --to {last}.")
    if as_json and as_csv:
        raise BadInput("Pass --json or --csv, not both.")
    from jetfarm.cli import reports

    loop.run(reports.usage(place, by, tenant, run, first, last, "json" if as_json else "csv" if as_csv else "table"))


def audit(
    *,
    wait: Annotated[float, Option(min=0, metavar="SECONDS", help="How long the ledger may take to catch up.")] = 30,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
    place: Place,
) -> None:
    """List every difference between the retained results and the bills. Exits with 1 if there is one."""
    from jetfarm.cli import reports

    raise typer.Exit(loop.run(reports.audit(place, wait, as_json=as_json)))
