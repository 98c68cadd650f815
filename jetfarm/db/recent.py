"""The bills of a few seconds, added up. Every query is a short range of one index, however large the table is."""

from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, Float, Text, bindparam, case, cast, func, literal_column, or_, select

from jetfarm.db.bills import _loaded
from jetfarm.db.tables import bills, shifts
from jetfarm.protocol.money import MILLION
from jetfarm.protocol.shifts import HOUR_US

MOST_GROUPS = 20_000  # of one query


class Work(NamedTuple):
    """Jobs of one band: those whose milliseconds have the same length and the same first digit."""

    tenant: str
    model: str
    priority: str
    status: str
    band: str
    jobs: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    billed_nanos: float  # these two are only shown, and a float's sum cannot overflow
    cost_nanos: float
    least_ms: int
    most_ms: int


class Outcome(NamedTuple):
    """Jobs of one run that ended alike."""

    tenant: str
    run: str
    model: str
    error_code: str | None
    jobs: int
    billed_nanos: float
    first_ns: int
    last_ns: int
    key: str  # of one of them


class Paid(NamedTuple):
    """A worker that is paid by the hour."""

    hourly_nanos: int
    started_ns: int
    seen_ns: int


_c = bills.c
_within = (_c.finished_ns >= bindparam("start_ns"), _c.finished_ns < bindparam("end_ns"))
_ms = (_c.finished_ns - _c.queued_ns) // literal_column("1000000", BigInteger)
_digits = cast(_ms, Text)
_band = func.substr(_digits, 1, 1, type_=Text).concat(cast(func.length(_digits), Text)).label("band")
_billed = func.sum(cast(_c.cost_nanos, Float))
# As `Rate.work_nanos` has it. A worker with no configured cost has no shift.
_by_time = cast(_c.worker_us, Float) * shifts.c.hourly_cost / float(HOUR_US)
_by_tokens = (
    cast(_c.prompt_tokens, Float) * shifts.c.input_cost + cast(_c.completion_tokens, Float) * shifts.c.output_cost
)
_cost = func.coalesce(func.sum(case((shifts.c.hourly_cost > 0, _by_time), else_=_by_tokens / float(MILLION))), 0.0)
_tokens = [cast(func.sum(each), BigInteger) for each in _c["prompt_tokens", "cached_tokens", "completion_tokens"]]
_work_groups = (_c.tenant, _c.model, _c.priority, _c.status, _band)
_outcome_groups = (_c.tenant, _c.run, _c.model, _c.error_code)

_NEWEST = select(func.max(_c.finished_ns)).where(*_within)
_WORK = (
    select(*_work_groups, func.count(), *_tokens, _billed, _cost, func.min(_ms), func.max(_ms))
    .outerjoin_from(bills, shifts, _c.worker == shifts.c.worker)
    .where(*_within)
    .group_by(*_work_groups)
    .limit(MOST_GROUPS)
)
_OUTCOMES = (
    select(
        *_outcome_groups, func.count(), _billed, func.min(_c.finished_ns), func.max(_c.finished_ns), func.max(_c.key)
    )
    .where(*_within, or_(_c.run != "", _c.error_code.is_not(None)))
    .group_by(*_outcome_groups)
    .order_by(func.count().desc())
    .limit(MOST_GROUPS)
)


def _range(start_s: int, end_s: int) -> dict[str, int]:
    return {"start_ns": start_s * 10**9, "end_ns": end_s * 10**9}


def newest_s(connection: Connection, start_s: int, end_s: int) -> int | None:
    """When the last job of that time finished, so that a reader can skip an idle night in one step."""
    found: int | None = connection.scalar(_NEWEST, _range(start_s, end_s))
    return None if found is None else found // 10**9


def paid_since(connection: Connection, start_s: int) -> list[Paid]:
    query = select(*shifts.c["hourly_cost", "started_ns", "seen_ns"])
    found = connection.execute(query.where(shifts.c.hourly_cost > 0, shifts.c.seen_ns > start_s * 10**9))
    return [Paid(*row) for row in found]


def sums(connection: Connection, start_s: int, end_s: int) -> tuple[list[Work], list[Outcome]]:
    work = [Work(*map(_loaded, row)) for row in connection.execute(_WORK, _range(start_s, end_s))]
    return work, [Outcome(*map(_loaded, row)) for row in connection.execute(_OUTCOMES, _range(start_s, end_s))]
