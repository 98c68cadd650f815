"""Publishing a job whose body has been checked."""

import itertools
from collections.abc import Sequence

import msgspec

from jetfarm.broker import objects
from jetfarm.broker.connection import Connection
from jetfarm.broker.jobs import Publisher
from jetfarm.protocol import jobs, limits
from jetfarm.protocol.subjects import Lane
from jetfarm.protocol.traces import Trace
from jetfarm.telemetry import trail


async def post(
    connection: Connection,
    publisher: Publisher,
    lane: Lane,
    key: str,
    job: jobs.Job,
    body: bytes,
    full_s: float | None,
    trace: Trace | None = None,
) -> None:
    """`job` has no body yet. Raises QueueFull after `full_s` with no room; None waits for ever."""
    with trail.publishing(lane, job.run, (job.id,), trace) as trace:
        if len(body) > limits.INLINE_BYTES:
            job = msgspec.structs.replace(job, body_ref=await objects.put(connection, lane.tenant, body, full_s))
        else:
            job = msgspec.structs.replace(job, body=msgspec.Raw(body))
        await publisher.publish(lane, key, msgspec.structs.replace(job, **trace.headers) if trace else job, full_s)
    trail.published(lane, job.run, job.id, trace)


async def offer(
    publisher: Publisher, lane: Lane, keyed: Sequence[tuple[str, jobs.Job]], trace: Trace | None
) -> list[bool]:
    """`Publisher.offer`, for jobs of one run. They share a span."""
    if not keyed:
        return []
    run, ids = keyed[0][1].run, [job.id for _, job in keyed]
    with trail.publishing(lane, run, ids, trace) as trace:
        if trace:
            keyed = [(key, msgspec.structs.replace(job, **trace.headers)) for key, job in keyed]
        taken = await publisher.offer(lane, keyed)
    if trail.is_logged():
        for id in itertools.compress(ids, taken):
            trail.published(lane, run, id, trace)
    return taken
