"""JOBS: publishing to a lane, and finding and pulling the lanes that have work."""

import logging
import time
from collections.abc import Sequence

import msgspec

from jetfarm.broker import consumers, jetstream
from jetfarm.broker.connection import Connection, Retries
from jetfarm.broker.jetstream import ConsumerInfo, PubAck, Reply
from jetfarm.errors import QueueFull
from jetfarm.protocol.jobs import Job
from jetfarm.protocol.subjects import Lane, short_hash

log = logging.getLogger(__name__)

IDLE_CONSUMER_S = 3600.0
WAKE_EVERY_S = 60.0

_encode = msgspec.msgpack.Encoder().encode
_decode_ack = msgspec.json.Decoder(PubAck).decode


class Publisher:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._woken: set[str] = set()
        self._woken_s = self._quiet_until_s = 0.0

    async def publish(self, lane: Lane, key: str, job: Job, full_wait_s: float | None) -> None:
        """Returns once the job is accepted. While the queue is full it waits, for ever if `full_wait_s` is None."""
        subject, data = self._connection.names.job(lane), _encode(job)
        # Refusing a duplicate would put an old cluster's replicas at risk. The dispatcher drops repeats anyway.
        headers = None if self._connection.old_cluster else {"Nats-Msg-Id": key}
        retries = None
        while True:
            try:
                await jetstream.call(self._connection, subject, data, PubAck, headers)
                break
            except jetstream.StreamFull as error:
                if time.monotonic() >= self._quiet_until_s:
                    self._quiet_until_s = time.monotonic() + WAKE_EVERY_S
                    log.info("The queue is full (%s), so publishing waits for room.", error.description)
                retries = retries or Retries(self._connection, full_wait_s)
                await retries.pause(
                    QueueFull(
                        f"The queue is full ({error.description}), so the job {job.id!r} was not accepted. "
                        "Try later, add workers, or raise streams.jobs_mb or streams.lane_jobs."
                    )
                )
        await self._wake(lane, subject)

    async def offer(self, lane: Lane, jobs: Sequence[tuple[str, Job]]) -> list[bool]:
        """One quick try at many jobs, each with its key. Any that is not known to be accepted is for `publish`."""
        subject, plain = self._connection.names.job(lane), self._connection.old_cluster
        requests = [(_encode(job), None if plain else {"Nats-Msg-Id": key}) for key, job in jobs]
        answers = await self._connection.request_each(subject, requests)
        await self._wake(lane, subject)
        return [bool(answer) and _decode_ack(answer).error is None for answer in answers]

    async def _wake(self, lane: Lane, subject: str) -> None:
        # Dispatchers look for new lanes once a second; this spares a first job that wait.
        if time.monotonic() - self._woken_s > WAKE_EVERY_S:
            self._woken, self._woken_s = set(), time.monotonic()
        if subject not in self._woken:
            self._woken.add(subject)
            await self._connection.send(self._connection.names.wake(lane))


async def subjects_in_use(connection: Connection) -> dict[str, int]:
    """Stored jobs by subject. After a crash 2.9.10 also counts some that were acknowledged."""
    return (await jetstream.stream_info(connection, connection.names.jobs_stream, ">")).state.subjects


async def backlog(connection: Connection, lane: Lane) -> tuple[int, int | None, int]:
    """JOBS' last sequence, that of the lane's oldest job, and how many the lane holds."""
    stream, subject = connection.names.jobs_stream, connection.names.job(lane)
    # With a wildcard: for a literal subject, 2.9.10 counts nothing once the block of its first message has gone.
    any_priority = connection.names.under("jobs", "*", lane.tokens.partition(".")[2])
    state = (await jetstream.stream_info(connection, stream, any_priority)).state
    if not (count := state.subjects.get(subject, 0)):
        return state.last_seq, None, 0
    oldest = await jetstream.next_message(connection, stream, 0, subject)
    return state.last_seq, oldest.seq if oldest else state.first_seq, count


def consumer_name(lane: Lane) -> str:
    return f"{lane.priority}-{short_hash(lane.model, lane.tenant)}"


async def declare_lane(connection: Connection, lane: Lane, ack_wait_s: float) -> ConsumerInfo:
    # One literal filter each: 2.9.10 accepts some overlapping filters and then delivers to both.
    names = connection.names
    return await consumers.declare_durable(
        connection, names.jobs_stream, consumer_name(lane), names.job(lane), ack_wait_s, IDLE_CONSUMER_S
    )


async def lane_info(connection: Connection, lane: Lane) -> ConsumerInfo | None:
    return await jetstream.consumer_info(connection, connection.names.jobs_stream, consumer_name(lane))


async def forget_lane(connection: Connection, lane: Lane) -> None:
    """Delete the consumer, so that the next one delivers whatever the stream still holds."""
    try:
        await jetstream.api(connection, f"CONSUMER.DELETE.{connection.names.jobs_stream}.{consumer_name(lane)}", Reply)
    except jetstream.ApiError as error:
        if error.code != jetstream.CONSUMER_NOT_FOUND:
            raise
