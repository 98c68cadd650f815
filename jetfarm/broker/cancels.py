"""Cancel markers. Each holds JOBS' last sequence, so a later job of the same name is untouched."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from jetfarm.broker import consumers, jetstream
from jetfarm.broker.connection import Connection
from jetfarm.errors import InvalidJob, JetfarmError
from jetfarm.protocol import limits
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.jobs import decode_map
from jetfarm.protocol.subjects import NO_MODEL, RUN_HASH_CHARS, Lane, id_hash
from jetfarm.protocol.transcript import CANCELLED, EXPIRED, Ending

FORGET_EVERY_S = 60.0


async def cancel(connection: Connection, tenant: str, target: str) -> None:
    """`target` is a job's key, a run's hash or an id's hash."""
    marker = {"v": limits.VERSION, "jobs_seq": await _last_job_seq(connection, tenant)}
    await jetstream.append(connection, connection.names.cancel(tenant, target), msgspec.msgpack.encode(marker))


async def _last_job_seq(connection: Connection, tenant: str) -> int:
    """A publish that is sure to be refused names the last sequence. The stream's info would show other tenants."""
    subject = connection.names.job(Lane("bulk", NO_MODEL, tenant))
    if connection.old_cluster:  # where a refusal is a risk, store an empty message, which dispatchers drop
        with contextlib.suppress(jetstream.StreamFull):
            return (await jetstream.append(connection, subject, b"")).seq
    try:
        await jetstream.append(connection, subject, b"", {"Nats-Expected-Last-Sequence": str(2**62)})
    except jetstream.ApiError as error:
        if error.code == jetstream.WRONG_LAST_SEQUENCE and (match := re.search(r"\d+", error.description)):
            return int(match[0])
        raise
    raise JetfarmError("NATS ignored an expected sequence, so it cannot run a farm.")


def marker_seq(data: bytes) -> int:
    """The last JOBS sequence that a marker covers; 0, which covers nothing, if it is malformed."""
    try:
        seq = decode_map(data).get("jobs_seq")
    except InvalidJob:
        return 0
    return seq if isinstance(seq, int) else 0


class Cancels:
    """A copy in memory of the markers that can still matter."""

    def __init__(self, connection: Connection) -> None:
        self.loaded = asyncio.Event()
        self._connection = connection
        self._markers: dict[str, int] = {}

    def verdict(self, ticket: Ticket) -> Ending | None:
        """How the job must end now, if it is cancelled or past its deadline."""
        if self._covers(ticket):
            return CANCELLED
        return EXPIRED if ticket.deadline is not None and ticket.deadline <= time.time() else None

    def _covers(self, ticket: Ticket) -> bool:
        if not self._markers:
            return False
        targets = (ticket.key, ticket.key[:RUN_HASH_CHARS], id_hash(ticket.tenant, ticket.id))
        subjects = (self._connection.names.cancel(ticket.tenant, target) for target in targets)
        return any(ticket.seq <= self._markers.get(subject, 0) for subject in subjects)

    async def follow(self, on_news: Callable[[], None]) -> NoReturn:
        names = self._connection.names
        forgot_s = time.monotonic()
        async with consumers.reading(self._connection, names.cancels_stream, names.under("cancel.*.*")) as reader:
            while True:
                messages = await reader.read()
                for message in messages:
                    if seq := marker_seq(message.data):
                        self._markers[message.subject] = max(seq, self._markers.get(message.subject, 0))
                if messages:
                    on_news()
                if reader.caught_up:
                    self.loaded.set()
                if self._markers and time.monotonic() - forgot_s > FORGET_EVERY_S:
                    first_seq = (await jetstream.stream_info(self._connection, names.jobs_stream)).state.first_seq
                    self._markers = {subject: seq for subject, seq in self._markers.items() if seq >= first_seq}
                    forgot_s = time.monotonic()
