"""The marks that a job leaves on its way: a debug line and a span at each step. None holds a prompt or an answer."""

import contextlib
import logging
import time
from collections.abc import Coroutine, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.results import Result
from jetfarm.protocol.subjects import Lane
from jetfarm.protocol.traces import Trace
from jetfarm.telemetry import spans

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

log = logging.getLogger("jetfarm.jobs")

Extra = dict[str, dict[str, object]]

_UNTRACED = contextlib.nullcontext()
_run_span: ContextVar["Span | None"] = ContextVar("run_span", default=None)  # a worker runs each job in its own task


def is_logged() -> bool:
    return log.isEnabledFor(logging.DEBUG)


def about(job: str, run: str, tenant: str, trace_id: str | None, **more: object) -> Extra:
    """For a record's `extra`. A JSON line has these as fields."""
    return {"jetfarm": {"job": job, "run": run, "tenant": tenant, "trace_id": trace_id or None, **more}}


def about_ticket(ticket: Ticket, **more: object) -> Extra:
    trace_id = ticket.trace.trace_id if ticket.trace else None
    return about(ticket.id, ticket.run, ticket.tenant, trace_id, model=ticket.model, **more)


def publishing(
    lane: Lane, run: str, ids: Sequence[str], trace: Trace | None
) -> contextlib.AbstractContextManager[Trace | None]:
    """Yields the context that the jobs are to carry."""
    tracer = spans.tracer or (spans.programs_tracer() if trace else None)
    if tracer:
        return _publish_span(tracer, lane, run, ids, trace)
    return contextlib.nullcontext(trace) if trace else _UNTRACED


@contextlib.contextmanager
def _publish_span(
    tracer: "Tracer", lane: Lane, run: str, ids: Sequence[str], trace: Trace | None
) -> Iterator[Trace | None]:
    attributes = _attributes(lane, run) | ({"jetfarm.job": ids[0]} if len(ids) == 1 else {"jetfarm.jobs": len(ids)})
    span = spans.begin(tracer, "publish", "PRODUCER", trace, attributes, None)
    try:
        yield spans.trace_of(span) or trace
    except BaseException as error:
        spans.fail(span, type(error).__name__)
        raise
    finally:
        span.end()


def published(lane: Lane, run: str, id: str, trace: Trace | None) -> None:
    if is_logged():
        extra = about(id, run, lane.tenant, trace.trace_id if trace else None, model=lane.model, event="published")
        log.debug("The job %r is published.", id, extra=extra)


def admitted(ticket: Ticket) -> None:
    if is_logged():
        log.debug("The job %r is admitted.", ticket.id, extra=about_ticket(ticket, event="admitted"))


def running(ticket: Ticket, worker: str, work: Coroutine[None, None, None]) -> Coroutine[None, None, None]:
    """`work`, which is all that a worker does with the job, under a span if there is to be one."""
    if is_logged():
        extra = about_ticket(ticket, event="started", worker=worker)
        log.debug("The job %r starts on the worker %s.", ticket.id, worker, extra=extra)
    return _under_span(spans.tracer, ticket, worker, work) if spans.tracer and ticket.trace else work


async def _under_span(tracer: "Tracer", ticket: Ticket, worker: str, work: Coroutine[None, None, None]) -> None:
    now_ns = time.time_ns()
    _queue_span(tracer, ticket, now_ns).end(now_ns)
    # The outcome stands unless `ended` replaces it.
    own = {"jetfarm.job": ticket.id, "jetfarm.worker": worker, "jetfarm.status": "handed_back"}
    span = spans.begin(tracer, "run", "CONSUMER", ticket.trace, _attributes(ticket, ticket.run) | own, now_ns)
    token = _run_span.set(span)
    try:
        await work
    finally:
        _run_span.reset(token)
        span.end()


def onward(trace: Trace) -> Trace:
    """The context for what a running job calls."""
    span = _run_span.get()
    return (spans.trace_of(span) if span else None) or trace


def ended(ticket: Ticket, result: Result) -> None:
    usage, code = result.usage, result.error.code if result.error else None
    if is_logged():
        extra = about_ticket(
            ticket,
            event="ended",
            status=result.status,
            error=code,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            seconds=round(max(result.finished_ns - result.queued_ns, 0) / 1e9, 6),
        )
        log.debug("The job %r ended: %s.", ticket.id, code or result.status, extra=extra)
    if not (spans.tracer and ticket.trace):
        return
    run_span = _run_span.get()
    span = run_span or _queue_span(spans.tracer, ticket, result.finished_ns)  # it ended without reaching a worker
    span.set_attributes(
        {
            "jetfarm.status": result.status,
            "gen_ai.response.model": result.served_model,
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
        }
    )
    if code:
        spans.fail(span, code)
    if run_span is None:
        span.end()


def billed(result: Result) -> None:
    extra = about(result.id, result.run, result.tenant, result.trace_id, model=result.model, event="billed")
    log.debug("The job %r is billed.", result.id, extra=extra)


def _queue_span(tracer: "Tracer", ticket: Ticket, until_ns: int) -> "Span":
    attributes = _attributes(ticket, ticket.run) | {"jetfarm.job": ticket.id}
    # The job's timestamp is by the broker's clock, which may be ahead of ours.
    return spans.begin(tracer, "queue", "INTERNAL", ticket.trace, attributes, min(ticket.queued_ns, until_ns))


def _attributes(lane: Lane | Ticket, run: str) -> dict[str, str | int]:
    own = {"jetfarm.run": run, "jetfarm.tenant": lane.tenant, "jetfarm.priority": lane.priority}
    return {**own, "gen_ai.request.model": lane.model}
