"""Runs and their progress, from the bills, the queues, the batches, and what producers tell. Policy only."""

from collections import Counter
from collections.abc import Iterable

from jetfarm.broker.progress import Progress
from jetfarm.ingest.gateway.batches.records import BATCH_PREFIX, is_id
from jetfarm.ingest.gateway.calls import RUN as REQUESTS
from jetfarm.ingest.glance.history import FINE_S, Past, floor
from jetfarm.ingest.glance.present import Present
from jetfarm.ingest.glance.shapes import RunRow
from jetfarm.protocol.money import money_text

PACE_S = 60  # over which a run's speed is taken
SHORTEST_PACE_S = 3.0
QUIET_S = 15.0
UNDER_WAY = ("running", "waiting", "validating", "finalizing", "cancelling")

Name = tuple[str, str]  # a tenant and its run


class _Rows(dict[Name, RunRow]):
    def __missing__(self, name: Name) -> RunRow:
        row = self[name] = RunRow(tenant=name[0], run=name[1])
        row.source = "batch" if is_id(BATCH_PREFIX, row.run) else "jobs"
        return row


def runs(
    past: Past | None,
    present: Present | None,
    told: Iterable[tuple[str, Progress, float]],
    tenant: str | None,
    since_s: float,
    now_s: float,
) -> list[RunRow]:
    """Those under way first, then the latest."""
    rows = _Rows()
    if past:
        _from_bills(rows, past, tenant)
    if present:
        _from_broker(rows, present)
    for teller, progress, heard_s in told:
        row = rows[teller, progress.run]
        if progress.state == "running" or row.last_s < heard_s + QUIET_S:  # or else the name is in use again
            row.source, row.model, row.last_s = "file", progress.model, heard_s
            row.done, row.failed, row.total, row.estimated = progress.done, progress.failed, progress.total, False
            row.state = "waiting" if (progress.state, row.state) == ("running", "waiting") else progress.state
    shown = [
        row
        for row in rows.values()
        if tenant in (None, row.tenant)
        and row.run not in ("", REQUESTS)
        and (row.state in UNDER_WAY or row.last_s >= since_s)
    ]
    for row in shown:
        if row.state == "running" and row.total and row.jobs_per_s:
            row.left_s = max(row.total - row.done, 0) / row.jobs_per_s
    return sorted(shown, key=lambda row: (0 if row.state in UNDER_WAY else now_s + 60 - row.last_s, row.run))


def _from_bills(rows: _Rows, past: Past, tenant: str | None) -> None:
    pace_s = floor(past.read_s - PACE_S, FINE_S)
    billed, lately, first_s = Counter[Name](), Counter[Name](), dict[Name, float]()
    for at_s, found in past.slices.items():
        for outcome in found.outcomes:
            if tenant in (None, outcome.tenant):
                row = rows[name := (outcome.tenant, outcome.run)]
                row.model, row.last_s = outcome.model, max(row.last_s, outcome.last_ns / 1e9)
                row.done += outcome.jobs
                row.failed += outcome.jobs * bool(outcome.error_code)
                billed[name] += round(outcome.billed_nanos)
                lately[name] += outcome.jobs * (at_s >= pace_s)
                first_s[name] = min(first_s.get(name, past.read_s), outcome.first_ns / 1e9)
    for name, row in rows.items():
        row.billed = money_text(billed[name])
        if (seconds := past.read_s - max(first_s[name], pace_s)) >= SHORTEST_PACE_S:
            row.jobs_per_s = lately[name] / seconds
        if past.read_s - row.last_s < QUIET_S:
            row.state = "running"


def _from_broker(rows: _Rows, present: Present) -> None:
    queued = {(queue.tenant, queue.model) for queue in present.seen.queues}
    stuck = {(queue.tenant, queue.model) for queue in present.seen.queues if queue.reason}
    for row in rows.values():
        if (row.tenant, row.model) not in queued:
            row.state = "done"
    for queue, ends in present.ends.items():
        # Counting a run's jobs would mean reading the whole queue. One that has both ends is taken to have it all.
        row = rows[queue.tenant, ends.run]
        row.model, row.state, row.estimated = queue.model, "running", True
        row.total = (row.total or row.done) + queue.jobs
    for batch in present.batches:
        row, progress = rows[batch.tenant, batch.id], batch.progress
        row.done, row.failed = progress.completed + progress.failed, progress.failed
        row.total, row.estimated, row.model = batch.rows or None, False, next(iter(batch.models), "")
        row.state = {"in_progress": "running", "completed": "done"}.get(batch.status, batch.status)
    for row in rows.values():
        if row.state == "running" and (row.tenant, row.model) in stuck:
            row.state = "waiting"
