"""Publishing a job whose body has been checked."""

import msgspec

from jetfarm.broker import objects
from jetfarm.broker.connection import Connection
from jetfarm.broker.jobs import Publisher
from jetfarm.protocol import jobs, limits
from jetfarm.protocol.subjects import Lane


async def post(
    connection: Connection, publisher: Publisher, lane: Lane, key: str, job: jobs.Job, body: bytes, full_s: float | None
) -> None:
    """`job` has no body yet. Raises QueueFull after `full_s` with no room; None waits for ever."""
    if len(body) > limits.INLINE_BYTES:
        job = msgspec.structs.replace(job, body_ref=await objects.put(connection, lane.tenant, body, full_s))
    else:
        job = msgspec.structs.replace(job, body=msgspec.Raw(body))
    await publisher.publish(lane, key, job, full_s)
