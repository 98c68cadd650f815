"""`jetfarm status --watch`: the page's picture, in a terminal."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from jetfarm.broker.connection import connected
from jetfarm.cli.place import Place
from jetfarm.cli.progress import duration
from jetfarm.cli.reports import OUTAGE_S, plain_console
from jetfarm.db.database import Database
from jetfarm.ingest.glance.observer import Observer
from jetfarm.ingest.glance.shapes import Activity, Glance, RunRow, Span
from jetfarm.tasks import Tasks

EVERY_S = 2.0
CHART_CELLS = 45
BAR_CELLS = 10
_LEVELS = " ▁▂▃▄▅▆▇█"
_STYLES = {"outage": "bold red", "warning": "yellow", "note": "dim"}


async def watch(place: Place, span: Span, *, as_json: bool) -> None:
    console = plain_console()
    with contextlib.closing(Database(place.db_url())) as db, contextlib.ExitStack() as stack:
        async with connected(*place.broker(), OUTAGE_S) as connection, Tasks() as tasks:
            observer, live = Observer(connection, db), None
            tasks.spawn(observer.keep_observing())
            if console.is_interactive and not as_json:
                logging.getLogger("jetfarm").setLevel(logging.ERROR)  # the picture says what is away
                live = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
            while True:
                glance = await observer.glance(None, span)
                if as_json:
                    print(msgspec.json.encode(glance).decode(), flush=True)
                elif live:
                    live.update(Group(*drawn(glance, console)), refresh=True)
                else:
                    console.print(Group(*drawn(glance, console), ""))
                await asyncio.sleep(EVERY_S)


def drawn(glance: Glance, console: Console) -> Iterator[RenderableType]:
    blocks = not console.options.ascii_only
    clock = time.strftime("%H:%M:%S", time.localtime(glance.now_s))
    yield Text(f"jetfarm at {clock}, over the last {glance.span}", "bold")
    for notice in glance.notices:
        yield Text(_safe(notice.text), _STYLES[notice.level])
    if glance.unfinished is not None:
        yield Text(f"Workers serving: {glance.serving_workers:,}. Unfinished jobs: {glance.unfinished:,}.")
    if glance.activity:
        yield from _activity(glance.activity, blocks)
    runs = (
        (row.run, row.tenant, row.state, _progress(row, blocks), row.failed, _span(row.left_s), _money(row.billed))
        for row in glance.runs
    )
    yield from _table(("run", "tenant", "state"), ("done", "failed", "left", "billed"), runs)
    queues = ((row.model, row.priority, row.tenant, row.jobs, _span(row.oldest_s)) for row in glance.queues or ())
    yield from _table(("queue", "priority", "tenant"), ("unfinished", "oldest"), queues)
    for reason in dict.fromkeys(row.reason for row in glance.queues or () if row.reason):
        yield Text(_safe(f"Waiting: {reason}."), "yellow")
    workers = (
        (
            row.worker if row.role == "both" else f"{row.worker} ({row.role})",
            *(row.model, f"{row.state}: {row.reason}" if row.reason else row.state),
            f"{row.slots - max(row.free_slots, 0)}/{row.slots}",
            f"{1 - max(row.free_tokens, 0) / row.kv_tokens:.0%}" if row.kv_tokens else "-",
            round(row.tokens_per_s),
        )
        for row in glance.workers or ()
    )
    yield from _table(("worker", "model", "state"), ("slots", "KV", "tokens/s"), workers)
    for scale in glance.scaling:
        yield Text(_safe(f"Workers wanted for {scale.model}: {scale.desired:,} ({scale.reason})."))
    for name, rows in (
        (("model", glance.activity.models), ("tenant", glance.activity.tenants)) if glance.activity else ()
    ):
        spend = (
            (
                *(row.name, row.jobs, row.prompt_tokens + row.completion_tokens),
                *map(_money, (row.billed, row.cost, row.billed_per_million, row.cost_per_million)),
            )
            for row in rows
        )
        yield from _table((name,), ("jobs", "tokens", "billed", "cost", "billed/M", "cost/M"), spend)
    errors = (
        (row.code, row.tenant, row.run or "-", row.message or "-", row.jobs, _span(glance.now_s - row.last_s))
        for row in glance.errors or ()
    )
    yield from _table(("error", "tenant", "run", "message"), ("jobs", "ago"), errors)
    if glance.left_out:
        yield Text(f"Not shown: {', '.join(f'{count:,} {name}' for name, count in glance.left_out.items())}.", "dim")


def _activity(activity: Activity, blocks: bool) -> Iterator[Text]:
    def line(name: str, values: Sequence[float], words: str) -> Text:
        return Text.assemble(f"{name:<12}", (_chart(values) if blocks else "", "cyan"), f" {words}")

    tokens = [sum(pair) for pair in zip(activity.prompt_tokens_per_s, activity.completion_tokens_per_s, strict=True)]
    yield line("throughput", tokens, f"{activity.tokens_per_s:,.0f} tokens/s")
    for each in activity.latencies:
        steps = [value or 0 for value in each.p95_steps_s]
        yield line(each.priority, steps, f"p95 {_span(each.p95_s)}")
    if activity.paid:
        yield Text(f"Workers have cost {_money(activity.paid)}, idle time included; now {_money(activity.hourly)}/h.")


def _chart(values: Sequence[float]) -> str:
    size = -(-len(values) // CHART_CELLS)
    cells = [max(values[at : at + size]) for at in range(0, len(values), size)]
    return "".join(_LEVELS[max(round(cell / max(cells) * (len(_LEVELS) - 1)), 1) if cell else 0] for cell in cells)


def _progress(row: RunRow, blocks: bool) -> str:
    if not row.total:
        return f"{row.done:,}"
    full = min(row.done * BAR_CELLS // row.total, BAR_CELLS)
    bar = f" {'█' * full}{'░' * (BAR_CELLS - full)}" * blocks
    return f"{row.done:,}/{'~' * row.estimated}{row.total:,}{bar}"


def _span(seconds: float | None) -> str:
    return "-" if seconds is None else f"{max(seconds, 0):.2g} s" if seconds < 10 else duration(seconds)


def _money(amount: str | None) -> str:
    return "-" if amount is None else f"{float(amount):,.{2 if float(amount) >= 1 else 4}f}"


def _safe(text: str) -> str:
    """An error's message may hold what a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _table(text: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[RenderableType]:
    columns = [Column(name, overflow="fold") for name in text]
    columns += [Column(name, justify="right", no_wrap=True) for name in numbers]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else _safe(str(cell))) for cell in row))
    if table.rows:
        yield from ("", table)
