"""One viewer's picture. All that keeps a tenant to its own is here, or gets `tenant` from here. Policy only."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from msgspec.structs import replace

from jetfarm.broker.progress import Progress
from jetfarm.db.recent import Outcome
from jetfarm.ingest.glance.activity import activity, start_of
from jetfarm.ingest.glance.history import Past, merged_outcomes
from jetfarm.ingest.glance.present import Present
from jetfarm.ingest.glance.runs import runs
from jetfarm.ingest.glance.shapes import SPANS, ErrorRow, Glance, Notice, QueueRow, ScaleRow, Span, WorkerRow
from jetfarm.protocol.fleet import Lease
from jetfarm.protocol.subjects import PRIORITIES

T = TypeVar("T")

MOST_ROWS = {"queues": 50, "workers": 100, "runs": 20, "errors": 10, "models": 20, "tenants": 20}
LEDGER_LATE_S = 30.0


def view(
    past: Past | None,
    present: Present | None,
    told: Iterable[tuple[str, Progress, float]],
    tenant: str | None,
    span: Span,
    now_s: float,
) -> tuple[Glance, list[str]]:
    """Also the key of a job for each error, whose result has the message."""
    left_out: dict[str, int] = {}

    def shortened(name: str, rows: list[T]) -> list[T]:
        if len(rows) > MOST_ROWS[name]:
            left_out[name] = len(rows) - MOST_ROWS[name]
        return rows[: MOST_ROWS[name]]

    queues = _queues(present, tenant, now_s) if present else []
    seen = present.seen if present and tenant is None else None
    leases = sorted([*seen.workers, *seen.failures], key=lambda each: each.state == "serving") if seen else []
    scales = [each for each in seen.scaling if each.desired != each.workers] if seen else []
    failures = shortened("errors", _failures(past, tenant, span)) if past else []
    errors = [
        ErrorRow(each.tenant, each.run, each.model, each.error_code or "", each.jobs, each.last_ns / 1e9, "")
        for each in failures
    ]
    if found := activity(past, tenant, span) if past else None:
        found = replace(found, models=shortened("models", found.models), tenants=shortened("tenants", found.tenants))
    glance = Glance(
        now_s=now_s,
        tenant=tenant,
        span=span,
        notices=list(_notices(past, present, tenant is None, span, now_s)),
        unfinished=sum(queue.jobs for queue in queues) if present else None,
        serving_workers=sum(each.state == "serving" and each.role != "prefill" for each in leases) if seen else None,
        queues=shortened("queues", queues) if present else None,
        workers=list(map(_worker, shortened("workers", leases))) if seen else None,
        scaling=[ScaleRow(each.model, each.desired, each.reason) for each in scales[: MOST_ROWS["models"]]],
        runs=shortened("runs", runs(past, present, told, tenant, now_s - SPANS[span][0], now_s)),
        errors=errors if past else None,
        activity=found,
        left_out=left_out,
    )
    return glance, [each.key for each in failures]


def _queues(present: Present, tenant: str | None, now_s: float) -> list[QueueRow]:
    rows = []
    for queue in present.seen.queues:
        if tenant in (None, queue.tenant):
            oldest_s = max(now_s - ends.oldest_s, 0) if (ends := present.ends.get(queue)) else None
            rows.append(QueueRow(queue.tenant, queue.model, queue.priority, queue.jobs, oldest_s, queue.reason))
    return sorted(rows, key=lambda row: (not row.reason, PRIORITIES.index(row.priority), row.model, row.tenant))


def _worker(lease: Lease) -> WorkerRow:
    names = (name for name in WorkerRow.__struct_fields__ if name != "provider")
    return WorkerRow(provider=lease.origin.provider, **{name: getattr(lease, name) for name in names})


def _failures(past: Past, tenant: str | None, span: Span) -> list[Outcome]:
    start_s = start_of(past, span)
    outcomes = (outcome for at_s, found in past.slices.items() if at_s >= start_s for outcome in found.outcomes)
    failed = merged_outcomes(each for each in outcomes if each.error_code and tenant in (None, each.tenant))
    return sorted(failed, key=lambda each: -each.last_ns)


def _notices(past: Past | None, present: Present | None, operator: bool, span: Span, now_s: float) -> Iterator[Notice]:
    if not present:
        yield Notice("outage", "The broker is not answering. No job can be queued or finished until it is back.")
    elif not present.seen.dispatchers:
        yield Notice("outage", "No dispatcher is running, so no job can start.")
    if not past:
        yield Notice("outage", "The database is not answering, so charts, spend and errors are missing.")
    elif past.whole_since_s > start_of(past, span):
        yield Notice("note", "Older bills are still being read, so the figures are not complete yet.")
    if present and operator:
        if present.seen.results_full:
            yield Notice("outage", "RESULTS is full, so no job can start. Start a ledger, or raise streams.results_mb.")
        if now_s - present.billed_until_s > LEDGER_LATE_S:
            yield Notice("warning", f"The ledger is behind. Results without a bill: {present.seen.unbilled:,}.")
        if present.seen.config_error:
            yield Notice("warning", f"The dispatcher keeps its earlier settings: {present.seen.config_error}")
