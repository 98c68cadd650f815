"""Ending a job. Dispatchers and workers do it the same way, as whoever holds the delivery must."""

import logging
import time

import msgspec

from jetfarm.broker import consumers, jetstream, results
from jetfarm.broker.connection import Connection
from jetfarm.broker.tokens import Fenced, TokenLog
from jetfarm.protocol import limits
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.transcript import Ending, Transcript
from jetfarm.telemetry import trail

log = logging.getLogger(__name__)

DEAD_LETTER_BYTES = 4096


class DeadLetter(msgspec.Struct, frozen=True, kw_only=True):
    """A message that cannot be answered by a result: it has no id, or its id belongs to another job."""

    v: int = limits.VERSION
    subject: str
    seq: int
    code: str
    message: str
    start: bytes = b""  # the first bytes of the message


async def finish(connection: Connection, ticket: Ticket, transcript: Transcript, ending: Ending) -> None:
    result = transcript.result(ticket, ending, time.time_ns())
    if await results.store(connection, ticket.key, result):
        trail.ended(ticket, result)
    # Ack only once the result is stored: a crash in between costs a redelivery, never a job.
    await consumers.ack(connection, [ticket.ack_subject])


async def end_early(connection: Connection, ticket: Ticket, ending: Ending) -> None:
    """End a job that is not running here. A streamed one keeps, and is billed for, what its log has."""
    if not ticket.stream:
        return await finish(connection, ticket, Transcript(), ending)
    while token_log := await take_over(connection, ticket):
        try:
            await token_log.append([], token_log.transcript.meter, ending)
        except Fenced:
            continue
        return await finish(connection, ticket, token_log.transcript, ending)
    return None


async def take_over(connection: Connection, ticket: Ticket) -> TokenLog | None:
    """A streamed job's log, with any earlier writer fenced. None if nothing is left to do for the job."""
    token_log = TokenLog(connection, ticket)
    while True:
        try:
            await token_log.load()
            if token_log.digest != ticket.digest:
                await conflict(connection, ticket)
            elif token_log.ending:  # its last holder died between the last record and the result
                await finish(connection, ticket, token_log.transcript, token_log.ending)
            elif token_log.empty:
                return token_log
            else:
                await token_log.append([], token_log.transcript.meter)
                return token_log
            return None
        except Fenced:
            if await results.stored(connection, ticket.tenant, ticket.key):
                await consumers.ack(connection, [ticket.ack_subject])
                return None


async def conflict(connection: Connection, ticket: Ticket) -> None:
    message = f"The id {ticket.id!r} in the run {ticket.run!r} already names a job with another body."
    subject = connection.names.result(ticket.tenant, ticket.key)
    letter = DeadLetter(subject=subject, seq=ticket.seq, code="id_conflict", message=message)
    await bury(connection, ticket.tenant, letter, ticket)
    await consumers.ack(connection, [ticket.ack_subject])


async def bury(connection: Connection, tenant: str | None, letter: DeadLetter, ticket: Ticket | None = None) -> None:
    extra = trail.about_ticket(ticket) if ticket else {"jetfarm": {"tenant": tenant}}
    log.warning("Dead letter %d: %s", letter.seq, letter.message, extra=extra)
    data = msgspec.msgpack.encode(msgspec.structs.replace(letter, start=letter.start[:DEAD_LETTER_BYTES]))
    headers = None if connection.old_cluster else {"Nats-Msg-Id": str(letter.seq)}
    retries = connection.retries()
    while True:
        try:
            await jetstream.append(connection, connection.names.dead(tenant), data, headers)
            return
        except jetstream.StreamFull as error:  # the server's disk; the stream itself drops its oldest
            await retries.pause(error)
