"""One bill for each result: writing them, adding them up and reading them back."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from operator import attrgetter
from typing import Any, Literal

import msgspec
from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    Label,
    Text,
    bindparam,
    cast,
    func,
    literal_column,
    null,
    select,
    tuple_,
)
from sqlalchemy.dialects import postgresql, sqlite

from jetfarm.db.database import Database
from jetfarm.db.tables import bills
from jetfarm.protocol.results import Result

log = logging.getLogger(__name__)

Grouping = Literal["tenant", "model", "served_model", "provider", "priority", "run", "day"]

EPOCH = date(1970, 1, 1)
DAY_NS = 86_400 * 10**9
INT64_MAX = 2**63 - 1
PAGE_ROWS = 5000
ESCAPED = "\ufffd"  # starts a name that is stored in Python's escape notation
NAME_CHARS = 300  # above the protocol's limits, and two such names still fit a Postgres index entry

_SQLITE_INSERT = str(sqlite.insert(bills).on_conflict_do_nothing().compile(dialect=sqlite.dialect()))


class Bill(msgspec.Struct, frozen=True):
    """A row of `bills`, in its columns' order. Prices are nanos for a million tokens."""

    key: str
    queued_ns: int
    job_id: str
    tenant: str
    run: str
    model: str
    kind: str
    priority: str
    status: str
    error_code: str | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    input_price: int
    cached_input_price: int
    output_price: int
    cost_nanos: int
    worker: str
    worker_us: int
    finished_ns: int
    served_model: str
    provider: str


_names = attrgetter(*(field.name for field in msgspec.structs.fields(Bill) if field.type is str))
_numbers = attrgetter(*(field.name for field in msgspec.structs.fields(Bill) if field.type is int))


@dataclass(frozen=True)
class UsageRow:
    """The sums over one group's bills. `group` is None for the grand total."""

    group: str | None
    jobs: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost_nanos: int
    worker_us: int


def record(db: Database, results: Sequence[tuple[str, Result]]) -> int:
    """Bill each (key, result) that has no bill yet, in one transaction. Returns how many were new."""
    return len(record_new(db, results))


def record_new(db: Database, results: Sequence[tuple[str, Result]]) -> list[Bill]:
    """As `record`, but returns the new bills. Of all who try one, only one gets it."""
    if not results:
        return []
    # Two ledgers that lock their rows in the same order cannot deadlock.
    rows = sorted((_stored_bill(key, result) for key, result in results), key=attrgetter("key", "queued_ns"))
    with db.transaction(write=True) as connection:
        return _insert_sqlite(connection, rows) if db.is_sqlite else _insert_postgres(connection, rows)


def usage(
    db: Database,
    by: Grouping | None,
    *,
    tenant: str | None = None,
    run: str | None = None,
    first: date | None = None,
    last: date | None = None,
    limit: int | None = None,
) -> list[UsageRow]:
    """Sums for each group, sorted by group; a day is YYYY-MM-DD in UTC. `by=None` gives one row, the total.

    Jobs that finished on the days `first` and `last` count. With more than `limit` groups, any of them are left out.
    """
    group = group_column(by)
    # SQLite fails a sum that passes 64 bits, as nanos of a small currency unit can, so each goes in two halves.
    summed = bills.c["prompt_tokens", "cached_tokens", "completion_tokens", "cost_nanos", "worker_us"]
    halves = [func.sum(half) for number in summed for half in (number // 2**32, number % 2**32)]
    query = select(group, func.count(), *halves).select_from(bills).where(*conditions(tenant, run, first, last))
    if by is not None:
        query = query.group_by(group)
    with db.transaction() as connection:
        found: Sequence[Any] = connection.execute(query.limit(limit)).all()

    rows = []
    for value, jobs, *sums in found:
        totals = (int(high or 0) * 2**32 + int(low or 0) for high, low in zip(sums[::2], sums[1::2], strict=True))
        rows.append(UsageRow(group_name(by, value), jobs, *totals))
    # Sorted here, since the two databases collate differently.
    return sorted(rows, key=lambda row: row.group or "")


def group_column(by: Grouping | None) -> Label[Any]:
    return (bills.c.finished_ns // DAY_NS if by == "day" else bills.c[by] if by else null()).label("usage_group")


def group_name(by: Grouping | None, value: Any) -> str | None:
    name: str | None = (EPOCH + timedelta(days=value)).isoformat() if by == "day" else _loaded(value)
    return name


def conditions(
    tenant: str | None, run: str | None, first: date | None, last: date | None
) -> Iterator[ColumnElement[bool]]:
    start_ns, end_ns = span_ns(first, last)
    if tenant is not None:
        yield bills.c.tenant == _stored_name(tenant)
    if run is not None:
        yield bills.c.run == _stored_name(run)
    if first is not None:
        yield bills.c.finished_ns >= start_ns
    if last is not None:
        yield bills.c.finished_ns < end_ns


def span_ns(first: date | None, last: date | None) -> tuple[int, int]:
    """From the start of `first` to the end of `last`."""
    return _start_ns(((first or date.min) - EPOCH).days), _start_ns(((last or date.max) - EPOCH).days + 1)


def _start_ns(day: int) -> int:
    return max(-INT64_MAX, min(day * DAY_NS, INT64_MAX))


def bills_for(db: Database, keys: Iterable[str]) -> list[Bill]:
    """The bills under these keys, by key and then by age. A key that was used again after retention has several."""
    wanted = sorted(set(keys))
    found: list[Bill] = []
    with db.transaction() as connection:
        for start in range(0, len(wanted), PAGE_ROWS):
            page = select(bills).where(bills.c.key.in_(wanted[start : start + PAGE_ROWS]))
            found += map(_loaded_bill, connection.execute(page))
    return sorted(found, key=lambda bill: (bill.key, bill.queued_ns))


def bills_since(db: Database, finished_ns: int) -> Iterator[Bill]:
    """The bills of jobs that finished at that time or later, oldest first.

    Each page is a transaction of its own, so a slow reader holds nothing open.
    """
    order = (bills.c.finished_ns, bills.c.key, bills.c.queued_ns)
    ordered = select(bills).order_by(*order).limit(PAGE_ROWS)
    query = ordered.where(bills.c.finished_ns >= finished_ns)
    while True:
        with db.transaction() as connection:
            page = connection.execute(query).all()
        yield from map(_loaded_bill, page)
        if len(page) < PAGE_ROWS:
            return
        last = page[-1]
        query = ordered.where(
            bills.c.finished_ns >= last.finished_ns, tuple_(*order) > (last.finished_ns, last.key, last.queued_ns)
        )


def bill_of(key: str, result: Result) -> Bill:
    """The result's bill, as it would be read back."""
    return _loaded_bill(msgspec.structs.astuple(_stored_bill(key, result)))


def _insert_sqlite(connection: Connection, rows: list[Bill]) -> list[Bill]:
    # As tuples: SQLAlchemy's binding of each parameter by name costs more than inserting the row.
    count = connection.exec_driver_sql(_SQLITE_INSERT, list(map(msgspec.structs.astuple, rows))).rowcount
    if count == len(rows):
        return rows
    # We hold the write lock, so the table's last rows are ours.
    return [
        Bill(*row) for row in connection.execute(select(bills).order_by(literal_column("rowid").desc()).limit(count))
    ]


def _insert_postgres(connection: Connection, rows: list[Bill]) -> list[Bill]:
    # The batch travels as one JSON parameter: binding twenty parameters a row costs more than inserting it.
    source = (
        func.json_to_recordset(cast(bindparam("rows", type_=Text), JSON))
        .table_valued(*bills.c)
        .render_derived(with_types=True)
    )
    statement = postgresql.insert(bills).from_select(list(bills.c), select(source)).on_conflict_do_nothing()
    returning = statement.returning(bills.c.key, bills.c.queued_ns)
    new = connection.execute(returning, {"rows": msgspec.json.encode(rows).decode()}).all()
    if len(new) == len(rows):
        return rows
    by_key = {(row.key, row.queued_ns): row for row in reversed(rows)}
    return [by_key[key, queued_ns] for key, queued_ns in new]


def _stored_bill(key: str, result: Result) -> Bill:
    """The result's bill, in a form that no database refuses: one refused row would block its whole batch."""
    tokens, price = result.usage, result.price
    bill = Bill(
        key=key,
        queued_ns=result.queued_ns,
        job_id=result.id,
        tenant=result.tenant,
        run=result.run,
        model=result.model,
        kind=result.kind,
        priority=result.priority,
        status=result.status,
        error_code=result.error.code if result.error else None,
        prompt_tokens=tokens.prompt_tokens,
        cached_tokens=tokens.cached_tokens,
        completion_tokens=tokens.completion_tokens,
        input_price=price.input,
        cached_input_price=price.cached_input,
        output_price=price.output,
        cost_nanos=result.cost_nanos,
        worker=result.worker,
        worker_us=result.worker_us,
        finished_ns=result.finished_ns,
        # A worker from before aliases does not say, and its bill must equal the one that the migration filled in.
        served_model=result.served_model or (result.model if result.worker else ""),
        provider=result.provider,
    )
    names, numbers = _names(bill), _numbers(bill)
    text = "".join(names) + (bill.error_code or "")
    if len(text) <= NAME_CHARS and text.isascii() and "\0" not in text and sum(map(abs, numbers)) <= INT64_MAX:
        return bill
    return Bill(key, *(stored(key, value) for value in msgspec.structs.astuple(bill)[1:]))


def stored(key: str, value: Any) -> Any:
    """The value in a form that no database refuses."""
    if isinstance(value, int) and abs(value) > INT64_MAX:
        log.error("The bill for %s holds %d, which is beyond 64 bits; it is stored as the nearest value.", key, value)
        return INT64_MAX if value > 0 else -INT64_MAX
    return _stored_name(value) if isinstance(value, str) else value


def _stored_name(name: str) -> str:
    """Postgres refuses NUL, and both drivers refuse lone surrogates. Distinct names stay distinct."""
    if len(name) > NAME_CHARS:
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
        name = f"{name[: NAME_CHARS - len(digest) - 1]}~{digest}"
    if name.startswith(ESCAPED) or "\0" in name or not (name.isascii() or _is_unicode(name)):
        unsafe = {ord(char): repr(char)[1:-1] for char in name if char in "\0\\" or not _is_unicode(char)}
        return ESCAPED + name.translate(unsafe)
    return name


def _is_unicode(text: str) -> bool:
    return not any("\ud800" <= char <= "\udfff" for char in text)


def _loaded(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(ESCAPED):
        return value[1:].encode("ascii", "backslashreplace").decode("unicode_escape")
    return value


def _loaded_bill(row: Iterable[Any]) -> Bill:
    return Bill(*map(_loaded, row))
