"""What the work cost the operator, beside what was billed for it. None of this is for tenants' eyes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.dialects import postgresql, sqlite

from jetfarm.db import bills, tables
from jetfarm.db.bills import DAY_NS, EPOCH, Grouping, UsageRow
from jetfarm.db.database import Database
from jetfarm.db.tables import shifts
from jetfarm.protocol.money import MILLION, Price, Usage
from jetfarm.protocol.shifts import Rate, Shift

# A worker's idle time belongs to no tenant, run, priority or alias.
IDLE_GROUPINGS = (None, "served_model", "provider", "day")

_RATE = (shifts.c.hourly_cost, shifts.c.input_cost, shifts.c.output_cost)


@dataclass(frozen=True)
class CostRow:
    usage: UsageRow  # its `cost_nanos` is what was billed
    work_nanos: int  # the jobs' share of the workers' time; 0 for workers with no configured cost
    idle_nanos: int | None  # the rest of the workers' time; None where it has no owner

    @property
    def billed_per_million(self) -> int | None:
        return self._per_million(self.usage.cost_nanos)

    @property
    def work_per_million(self) -> int | None:
        return self._per_million(self.work_nanos)

    def _per_million(self, nanos: int) -> int | None:
        tokens = self.usage.prompt_tokens + self.usage.completion_tokens
        return (nanos * MILLION + tokens // 2) // tokens if tokens else None


def record(db: Database, heard: Sequence[Shift]) -> None:
    """One shift for each worker. Several ledgers may write the same ones, in any order."""
    insert = (sqlite.insert if db.is_sqlite else postgresql.insert)(shifts)
    seen_ns = insert.excluded.seen_ns
    upsert = insert.on_conflict_do_update(
        index_elements=["worker"], set_={"seen_ns": seen_ns}, where=shifts.c.seen_ns < seen_ns
    )
    rows = [dict(zip(shifts.c.keys(), _stored(shift), strict=True)) for shift in heard]
    with db.transaction(write=True) as connection:
        connection.execute(upsert, sorted(rows, key=lambda row: row["worker"]))  # in one order, against deadlocks


def _stored(shift: Shift) -> list[Any]:
    rate = shift.rate
    costs = (rate.hourly_nanos, rate.tokens.input, rate.tokens.output)
    values = (shift.worker, shift.model, shift.provider, *costs, shift.started_ns, shift.seen_ns)
    return [bills.stored(shift.worker, value) for value in values]


def costs(
    db: Database,
    by: Grouping | None,
    *,
    tenant: str | None = None,
    run: str | None = None,
    first: date | None = None,
    last: date | None = None,
) -> list[CostRow]:
    """`bills.usage` with each group's costs. A group whose workers only idled has a row with no jobs."""
    used = {row.group: row for row in bills.usage(db, by, tenant=tenant, run=run, first=first, last=last)}
    group = bills.group_column(by)
    summed = tables.bills.c["worker_us", "prompt_tokens", "completion_tokens"]
    query = (
        select(group, *_RATE, *map(func.sum, summed))
        .join_from(tables.bills, shifts, tables.bills.c.worker == shifts.c.worker)
        .where(*bills.conditions(tenant, run, first, last))
        .group_by(*[group] * (by is not None), *_RATE)
    )
    start_ns, end_ns = bills.span_ns(first, last)
    paying = select(shifts).where(shifts.c.hourly_cost > 0, shifts.c.seen_ns > start_ns, shifts.c.started_ns < end_ns)
    owns_idle = by in IDLE_GROUPINGS and tenant is None and run is None
    work: Counter[str | None] = Counter()
    idle: Counter[str | None] = Counter()
    with db.transaction() as connection:
        found: Sequence[Any] = connection.execute(query).all() if connection.scalar(select(shifts).limit(1)) else ()
        for value, hourly, input_cost, output_cost, worker_us, prompt, completion in found:
            name, rate = bills.group_name(by, value), Rate(hourly, Price(input_cost, input_cost, output_cost))
            work[name] += rate.work_nanos(int(worker_us), Usage(int(prompt), 0, int(completion)))
            idle[name] -= rate.time_nanos(int(worker_us))
        for shift in connection.execute(paying) if owns_idle else ():
            for name, ns in _parts(by, shift, max(shift.started_ns, start_ns), min(shift.seen_ns, end_ns)):
                idle[name] += Rate(shift.hourly_cost).time_nanos(ns // 1000)
    return [
        # A shift is written some seconds later than its bills, so a busy worker's idle time can come out below 0.
        CostRow(
            used.get(name) or UsageRow(name, 0, 0, 0, 0, 0, 0), work[name], max(idle[name], 0) if owns_idle else None
        )
        for name in sorted(used.keys() | idle.keys(), key=lambda name: name or "")
    ]


def _parts(by: Grouping | None, shift: Any, start_ns: int, end_ns: int) -> Iterator[tuple[str | None, int]]:
    """The groups that a stretch of a shift falls to, each with its nanoseconds."""
    if by != "day":
        yield by and bills.group_name(by, shift.provider if by == "provider" else shift.model), end_ns - start_ns
        return
    for day in range(start_ns // DAY_NS, (end_ns - 1) // DAY_NS + 1):
        yield (EPOCH + timedelta(days=day)).isoformat(), min(end_ns, (day + 1) * DAY_NS) - max(start_ns, day * DAY_NS)
