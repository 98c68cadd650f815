"""What the broker knows now: the fleet, the ends of each queue, the batches under way, and the ledger's place."""

import asyncio
import time
from typing import NamedTuple

import msgspec

from jetfarm.broker import jetstream, overview
from jetfarm.broker.connection import Connection
from jetfarm.broker.overview import Overview, Queue
from jetfarm.broker.shelf import Records
from jetfarm.ingest.gateway.batches.records import Batch, Unfinished
from jetfarm.protocol import limits
from jetfarm.protocol.subjects import Lane

MOST_LANES = 100  # whose ends are looked at, the longest first
MOST_BATCHES = 256


class Ends(NamedTuple):
    oldest_s: float  # when the oldest job was accepted
    run: str  # that of both the oldest and the newest job; empty if they differ


class Present(NamedTuple):
    seen: Overview
    ends: dict[Queue, Ends]
    batches: list[Batch]
    billed_until_s: float


class _Named(msgspec.Struct):
    run: str = ""


async def look(connection: Connection) -> Present:
    seen = await overview.overview(connection)
    ends = {}
    for queue in sorted(seen.queues, key=lambda queue: -queue.jobs)[:MOST_LANES]:
        if found := await _ends(connection, Lane(queue.priority, queue.model, queue.tenant)):
            ends[queue] = found
    names = (await Records(connection, "unfinished", Unfinished).names())[:MOST_BATCHES]
    batches = await asyncio.gather(*(Records(connection, "batch", Batch).get(*name) for name in names))
    return Present(seen, ends, [kept.record for kept in batches if kept], await _billed_until_s(connection, seen))


async def _ends(connection: Connection, lane: Lane) -> Ends | None:
    stream, subject = connection.names.jobs_stream, connection.names.job(lane)
    oldest = await jetstream.next_message(connection, stream, 0, subject)
    newest = await jetstream.last_message(connection, stream, subject)
    if not oldest:
        return None
    run = _run_of(oldest.data)
    return Ends(oldest.stored_ns / 1e9, run if not newest or run == _run_of(newest.data) else "")


def _run_of(data: bytes) -> str:
    """No dispatcher may have checked this job yet."""
    decode = msgspec.json.decode if data.lstrip().startswith(b"{") else msgspec.msgpack.decode
    try:
        return decode(data, type=_Named).run[: limits.NAME_BYTES]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ""


async def _billed_until_s(connection: Connection, seen: Overview) -> float:
    now_s, stream = time.time(), connection.names.results_stream
    if not seen.unbilled:
        return now_s
    ledger = await jetstream.consumer_info(connection, stream, overview.LEDGER)
    oldest = await jetstream.next_message(connection, stream, ledger.ack_floor.stream_seq + 1 if ledger else 0)
    return min(now_s, oldest.stored_ns / 1e9) if oldest else now_s
