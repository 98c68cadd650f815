"""From a delivery to a job that a worker can run, or to the answer that it gets instead."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from jetfarm.broker import consumers, custody, jetstream, objects, results
from jetfarm.broker.connection import Connection
from jetfarm.broker.custody import DeadLetter
from jetfarm.broker.jetstream import Stored
from jetfarm.dispatcher.entry import Entry
from jetfarm.dispatcher.measure import measure
from jetfarm.errors import InvalidJob, QueueFull
from jetfarm.protocol import jobs, limits, traces
from jetfarm.protocol.bounds import extent_of
from jetfarm.protocol.features import features_of
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.subjects import NO_MODEL, Lane, job_key, tenant_of
from jetfarm.protocol.transcript import Ending, failure
from jetfarm.telemetry import trail

LARGE_BODIES_AT_ONCE = 4
MISADDRESSED_SCAN = 1000


@dataclass(frozen=True, slots=True)
class Refusal:
    ticket: Ticket
    ending: Ending


class Admission:
    def __init__(self, connection: Connection, has_budget: Callable[[str], bool]) -> None:
        self._connection = connection
        self._has_budget = has_budget
        self._large = asyncio.Semaphore(LARGE_BODIES_AT_ONCE)
        self._scanned: dict[str, int] = {}

    async def admit(self, lane: Lane, delivery: Stored) -> Entry | Refusal | None:
        """None means that the delivery has been settled and acknowledged."""
        if lane.model == NO_MODEL and not delivery.data:  # published only to learn its sequence
            await consumers.ack(self._connection, [delivery.ack_subject])
            return None
        try:
            fields = jobs.decode_map(delivery.data)
            run, job_id = jobs.identify(fields)
        except InvalidJob as error:
            await self._bury(lane.tenant, delivery, error)
            await consumers.ack(self._connection, [delivery.ack_subject])
            return None
        ticket = Ticket(
            key=job_key(lane.tenant, run, job_id),
            id=job_id,
            run=run,
            tenant=lane.tenant,
            model=lane.model,
            priority=lane.priority,
            seq=delivery.seq,
            queued_ns=delivery.stored_ns,
            ack_subject=delivery.ack_subject,
            trace=traces.read(fields.get("traceparent"), fields.get("tracestate")) or traces.of_head(delivery.head),
        )
        verdict: Entry | Refusal
        try:
            verdict = await self._read(lane, ticket, fields)
        except InvalidJob as error:
            verdict = Refusal(ticket, failure(error.code, str(error)))
        except QueueFull as error:
            verdict = Refusal(ticket, failure("storage_full", str(error), retryable=True))
        if await self._has_result(ticket):
            return None
        if isinstance(verdict, Entry):
            trail.admitted(ticket)
        return verdict

    async def _read(self, lane: Lane, ticket: Ticket, fields: dict[str, object]) -> Entry:
        job = jobs.parse_job(fields)
        if job.body_ref is None:
            return await self._fill(lane, ticket, job, job.body)
        async with self._large:
            data = await objects.get(self._connection, lane.tenant, job.body_ref, limits.BODY_BYTES)
            return await self._fill(lane, ticket, job, jobs.decode_map(data))

    async def _fill(self, lane: Lane, ticket: Ticket, job: jobs.Job, body_fields: object) -> Entry:
        body, encoded = jobs.checked_body(lane.model, job.kind, body_fields)
        ticket.kind, ticket.stream, ticket.deadline = job.kind, job.stream, job.deadline
        ticket.digest = jobs.digest(lane.model, job.kind, encoded)
        if len(encoded) <= limits.INLINE_BYTES:
            ticket.body = encoded
        else:
            ticket.body_ref = job.body_ref or await objects.put(
                self._connection, lane.tenant, encoded, objects.HOLDER_WAIT_S
            )
        entry = Entry(ticket, lane, measure(lane.tenant, body), features_of(body), job.session, job.local_only)
        entry.extent = extent_of(body) if self._has_budget(lane.tenant) else None
        return entry

    async def _has_result(self, ticket: Ticket) -> bool:
        """If so the delivery is a repeat, which is settled here so that nothing is computed twice."""
        result = await results.stored(self._connection, ticket.tenant, ticket.key)
        if result is None:
            return False
        if result.digest == ticket.digest or result.queued_ns == ticket.queued_ns:
            await consumers.ack(self._connection, [ticket.ack_subject])
        else:
            await custody.conflict(self._connection, ticket)
        return True

    async def clear_misaddressed(self, subject: str, error: InvalidJob) -> None:
        """Bury the messages on a subject that names no lane.

        It may hold a literal wildcard, which as a consumer's filter would take other lanes' jobs, so they are fetched
        one by one and compared.
        """
        stream = self._connection.names.jobs_stream
        pattern = ">" if ">" in subject.split(".") else subject
        seq = self._scanned.pop(subject, 0)
        for _ in range(MISADDRESSED_SCAN):
            message = await jetstream.next_message(self._connection, stream, seq + 1, pattern)
            if message is None:
                return
            seq = message.seq
            if message.subject == subject:
                await self._bury(_tenant_of(subject), message, error)
                await jetstream.delete_message(self._connection, stream, seq)
        self._scanned[subject] = seq

    async def _bury(self, tenant: str | None, message: Stored, error: InvalidJob) -> None:
        letter = DeadLetter(
            subject=message.subject, seq=message.seq, code=error.code, message=str(error), start=message.data
        )
        await custody.bury(self._connection, tenant, letter)


def _tenant_of(subject: str) -> str | None:
    try:
        return tenant_of(subject)
    except InvalidJob:
        return None
