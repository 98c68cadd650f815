"""What `status`, `usage` and `audit` print."""

import contextlib
import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import TYPE_CHECKING, Literal

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table

from jetfarm.broker import overview
from jetfarm.broker.connection import connected
from jetfarm.cli.extras import require
from jetfarm.cli.place import Place
from jetfarm.errors import JetfarmError
from jetfarm.ingest.tables.delimited_output import guarded
from jetfarm.protocol.fleet import Lease, Scale, pairing
from jetfarm.protocol.money import money_text

if TYPE_CHECKING:
    from jetfarm.db.bills import Grouping

OUTAGE_S = 3.0
AUDIT_OUTAGE_S = 30.0
LEDGER_WAIT_S = 3.0


def plain_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)  # names are users' text
    if not console.is_terminal:
        console.width = 1000
    return console


def _table(text: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = [Column(name, overflow="fold") for name in text] + [Column(name, justify="right") for name in numbers]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    return table


def print_table(text: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    plain_console().print(_table(text, numbers, rows))


def _print_csv(names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In UTF-8, whatever the terminal's encoding. Tenants choose their runs' names, so none may act as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([names, *([guarded(str(cell)) for cell in row] for row in rows)])
    sys.stdout.buffer.write(text.getvalue().encode(errors="backslashreplace"))


async def status(place: Place, *, as_json: bool) -> None:
    async with connected(*place.broker(), OUTAGE_S) as connection:
        seen = await overview.overview(connection)
    if as_json:
        report = msgspec.to_builtins(seen)
        for lease in (*report["workers"], *report["failures"]):
            for name in ("held", "awaiting", "ended", "returned", "outgrown"):  # which a status leaves empty
                del lease[name]
        print(json.dumps(report, indent=2))
        return
    console = plain_console()
    console.print(
        f"Dispatchers: {len(seen.dispatchers)}. Workers: {len(seen.workers)}. "
        f"Unfinished jobs: {sum(queue.jobs for queue in seen.queues):,}. "
        f"Results kept: {seen.results:,} ({seen.unbilled:,} not yet billed). Dead letters: {seen.dead_letters:,}."
    )
    if seen.workers:
        rows = (
            (w.worker, w.model, w.origin.provider or "-", w.role, w.state, w.running, w.jobs, round(w.tokens_per_s))
            for w in seen.workers
        )
        text = ("worker", "model", "provider", "role", "state")
        console.print("", _table(text, ("running", "done", "tokens/s"), rows))
    if seen.scaling:
        numbers = ("desired", "serving", "backlog tokens", "a worker's tokens/s", "start s")
        console.print("", _table(("model", "scaled by"), numbers, map(_scale_row, seen.scaling)))
    if seen.aliases:
        console.print("", _table(("alias", "stands for"), (), seen.aliases.items()))
    if seen.queues:
        queues = ((queue.model, queue.priority, queue.tenant, queue.jobs) for queue in seen.queues)
        console.print("", _table(("model", "priority", "tenant"), ("unfinished",), queues))
    for reason in dict.fromkeys(queue.reason for queue in seen.queues if queue.reason):
        console.print(f"Waiting: {reason.rstrip('.')}.")
    for lease in seen.workers:
        if lease.state == "paused":
            console.print(f"{_named(lease)} is paused: {lease.reason}")
    for line in unpaired(seen.workers):
        console.print(line)
    for lease in seen.failures:
        console.print(f"{_named(lease)} stopped: {lease.reason}")
    if seen.config_error:
        console.print(f"The dispatcher keeps its earlier settings: {seen.config_error}")


def unpaired(leases: Sequence[Lease]) -> Iterator[str]:
    """Nothing fails for want of a partner, so without this a split fleet could quietly not be one."""
    present = {(lease.role, pairing(lease)) for lease in leases if lease.state == "serving"}
    for lease in leases:
        if lease.role != "both" and lease.state == "serving":
            other, outcome = ("decode", "is idle") if lease.role == "prefill" else ("prefill", "computes all prompts")
            if (other, pairing(lease)) not in present:
                yield f"{_named(lease)} {outcome}: no {other} worker has its files, engine, dtype and quantisation."


def _scale_row(scale: Scale) -> tuple[object, ...]:
    measured = ("-" if figure is None else round(figure) for figure in (scale.tokens_per_s, scale.start_s))
    return (scale.model, scale.reason, scale.desired, scale.workers, scale.backlog_tokens, *measured)


def _named(lease: Lease) -> str:
    through = f" through {lease.origin.provider}" if lease.origin.provider else ""
    return f"The worker {lease.worker} on {lease.host}, for {lease.model}{through},"


async def usage(
    place: Place,
    by: "Grouping",
    tenant: str | None,
    run: str | None,
    first: date | None,
    last: date | None,
    form: Literal["table", "json", "csv"],
) -> None:
    require("server", "sqlalchemy")
    from jetfarm.db import costs
    from jetfarm.db.database import Database

    await _let_ledger_catch_up(place)
    url, found = place.db_url(), []
    if place.has_db():
        with contextlib.closing(Database(url)) as db:
            db.check()
            found = costs.costs(db, by, tenant=tenant, run=run, first=first, last=last)
    if place.nats and url == place.default_db_url:
        print(f"These are the bills in {place.default_db}. Pass --db for another farm's.", file=sys.stderr)
    names = ["jobs", "prompt_tokens", "cached_tokens", "completion_tokens", "worker_seconds", "cost"]
    titles = ["jobs", "prompt", "cached", "completion", "worker s", "cost"]
    rows: list[tuple[object, ...]] = [
        (
            row.group,
            row.jobs,
            row.prompt_tokens,
            row.cached_tokens,
            row.completion_tokens,
            round(row.worker_us / 1e6, 3),
            money_text(row.cost_nanos),
        )
        for row in (each.usage for each in found)
    ]
    if any(each.work_nanos or each.idle_nanos for each in found):
        names += ["billed_per_million", "work_cost", "work_per_million", "idle_cost"]
        titles[-1:] = ["billed", "billed/M", "work cost", "work cost/M", "idle cost"]
        blank = {"json": None, "csv": "", "table": "-"}[form]
        for index, each in enumerate(found):
            amounts = (each.billed_per_million, each.work_nanos, each.work_per_million, each.idle_nanos)
            rows[index] += tuple(blank if nanos is None else money_text(nanos) for nanos in amounts)
    if form == "csv":
        _print_csv((by, *names), rows)
    elif form == "json":
        print(json.dumps([dict(zip((by, *names), row, strict=True)) for row in rows], indent=2))
    elif rows:
        rows = [(row[0] or "-", *row[1:]) for row in rows]
        print_table((by,), titles, rows)
    else:
        print("Nothing has been billed on those days." if first or last else "Nothing has been billed.")


async def audit(place: Place, wait_s: float, *, as_json: bool) -> int:
    """Returns the exit status."""
    require("server", "sqlalchemy")
    from jetfarm.db.audit import Audit
    from jetfarm.db.database import Database

    count = 0
    with contextlib.closing(Database(place.db_url())) as db:
        async with connected(*place.broker(), AUDIT_OUTAGE_S) as connection:
            db.check()
            checked = Audit(connection, db)
            async for each in checked.differences(wait_s):
                count += 1
                line = f"{each.kind}: tenant {each.tenant!r}, run {each.run!r}, job {each.id!r}. {each.detail}"
                print(msgspec.json.encode(each).decode() if as_json else line)
    total = f"Checked {checked.results:,} results and {checked.bills:,} bills. Differences: {count:,}."
    print(total, file=sys.stderr if as_json else sys.stdout)
    return 1 if count else 0


async def _let_ledger_catch_up(place: Place) -> None:
    """So that the bill for a job that has just ended is there. The database alone serves if no farm answers."""
    with contextlib.suppress(JetfarmError):
        async with connected(*place.broker(), 0) as connection:
            if not await overview.wait_until_billed(connection, LEDGER_WAIT_S):
                Console(stderr=True).print(f"{await overview.unbilled(connection):,} results are not billed yet.")
