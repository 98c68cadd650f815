"""Charts and spend from slices of bills. Policy only."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from jetfarm.db.recent import Work
from jetfarm.ingest.glance.history import FINE_S, Past, floor
from jetfarm.ingest.glance.shapes import SPANS, Activity, Latency, Span, SpendRow
from jetfarm.protocol.money import MILLION, money_text
from jetfarm.protocol.shifts import Rate
from jetfarm.protocol.subjects import PRIORITIES

LATELY_S = 30
WORKER_GONE_S = 30  # since a ledger last heard of it


def start_of(past: Past, span: Span) -> int:
    length_s, step_s = SPANS[span]
    return floor(past.read_s, step_s) - length_s


def activity(past: Past, tenant: str | None, span: Span) -> Activity:
    length_s, step_s = SPANS[span]
    start_s, lately_s = start_of(past, span), floor(past.read_s - LATELY_S, FINE_S)
    steps: list[list[Work]] = [[] for _ in range(length_s // step_s)]
    rows, late = list[Work](), list[Work]()
    for at_s, found in past.slices.items():
        if at_s >= start_s:
            own = [row for row in found.work if tenant in (None, row.tenant)]
            rows += own
            if (step := (at_s - start_s) // step_s) < len(steps):  # the step under way would look like a fall
                steps[step] += own
            if at_s >= lately_s:
                late += own
    latencies = [
        Latency(priority, p50_s, p95_s, [_quantile_s(step, priority, 0.95) for step in steps])
        for priority in PRIORITIES
        if (p50_s := _quantile_s(rows, priority, 0.5)) is not None
        and (p95_s := _quantile_s(rows, priority, 0.95)) is not None
    ]
    operator = tenant is None
    paid = [each for each in past.paid if operator and each.seen_ns > start_s * 10**9]
    paid_nanos = sum(
        Rate(each.hourly_nanos).time_nanos((each.seen_ns - max(each.started_ns, start_s * 10**9)) // 1000)
        for each in paid
    )
    hourly_nanos = sum(each.hourly_nanos for each in paid if past.read_s - each.seen_ns / 1e9 < WORKER_GONE_S)
    return Activity(
        start_s=start_s,
        step_s=step_s,
        prompt_tokens_per_s=[round(sum(row.prompt_tokens for row in step) / step_s, 3) for step in steps],
        completion_tokens_per_s=[round(sum(row.completion_tokens for row in step) / step_s, 3) for step in steps],
        tokens_per_s=sum(row.prompt_tokens + row.completion_tokens for row in late) / (past.read_s - lately_s),
        jobs_per_s=sum(row.jobs for row in late) / (past.read_s - lately_s),
        latencies=latencies,
        total=_spend("", rows, operator),
        models=_spend_by(lambda row: row.model, rows, operator),
        tenants=_spend_by(lambda row: row.tenant, rows, operator) if operator else [],
        paid=money_text(paid_nanos) if paid else None,
        hourly=money_text(hourly_nanos) if paid else None,
    )


def _quantile_s(rows: Iterable[Work], priority: str, share: float) -> float | None:
    """Within the band that holds it, jobs count as evenly spread."""
    bands: dict[str, tuple[int, int, int]] = {}
    for row in rows:
        if row.priority == priority and row.status == "ok":
            least, most, jobs = bands.get(row.band, (row.least_ms, row.most_ms, 0))
            bands[row.band] = min(least, row.least_ms), max(most, row.most_ms), jobs + row.jobs
    rank = share * sum(jobs for _, _, jobs in bands.values())
    for least, most, jobs in sorted(bands.values()):
        if rank <= jobs:
            return max(round(least + (most - least) * rank / jobs), 0) / 1000
        rank -= jobs
    return None


def _spend_by(name: Callable[[Work], str], rows: Iterable[Work], operator: bool) -> list[SpendRow]:
    groups: defaultdict[str, list[Work]] = defaultdict(list)
    for row in rows:
        groups[name(row)].append(row)
    spent = [_spend(group, own, operator) for group, own in groups.items()]
    return sorted(spent, key=lambda row: (-float(row.billed), -row.jobs, row.name))


def _spend(name: str, rows: Sequence[Work], operator: bool) -> SpendRow:
    prompt, completion = sum(row.prompt_tokens for row in rows), sum(row.completion_tokens for row in rows)
    billed, cost = sum(row.billed_nanos for row in rows), sum(row.cost_nanos for row in rows) if operator else 0

    def per_million(nanos: float) -> str | None:
        return money_text(round(nanos * MILLION / (prompt + completion))) if prompt + completion else None

    return SpendRow(
        name=name,
        jobs=sum(row.jobs for row in rows),
        failed=sum(row.jobs for row in rows if row.status == "error"),
        prompt_tokens=prompt,
        cached_tokens=sum(row.cached_tokens for row in rows),
        completion_tokens=completion,
        billed=money_text(round(billed)),
        billed_per_million=per_million(billed),
        cost=money_text(round(cost)) if cost else None,
        cost_per_million=per_million(cost) if cost else None,
    )
