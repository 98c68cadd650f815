"""Removing what nobody needs any more. Each step is safe to repeat, and to run in several ledgers at once."""

import time
from collections.abc import AsyncIterator

from jetfarm.broker import consumers, jetstream, objects, results
from jetfarm.broker.cancels import marker_seq
from jetfarm.broker.connection import Connection
from jetfarm.broker.consumers import NS
from jetfarm.broker.jetstream import Stored
from jetfarm.broker.overview import LEDGER
from jetfarm.protocol.subjects import unescape

LOG_KEPT_S = 60.0  # after that, a reader takes an ended job's text from its result
LOG_PRESSURE = 0.5
OBJECT_MARGIN_S = 3600.0  # an object is written before the job or result that names it, perhaps long before


async def trim(connection: Connection, retention_s: float, billed_seq: int) -> None:
    """`billed_seq` is the sequence up to which every result is in the database."""
    now_ns = time.time_ns()
    expired_ns = now_ns - int(retention_s * NS)
    # The log first: a record with no result is taken for an unfinished job's.
    await _trim_token_log(connection, now_ns - int(min(LOG_KEPT_S, retention_s / 2) * NS), expired_ns)
    await _trim_results(connection, expired_ns, billed_seq)
    await _trim_cancels(connection)
    await _trim_objects(connection, now_ns)


async def forget_what_is_billed(connection: Connection) -> int:
    """The ledgers then start from the oldest result, and remove none until they are past it. Returns how many."""
    stream = connection.names.results_stream
    try:
        await jetstream.api(connection, f"CONSUMER.DELETE.{stream}.{LEDGER}", jetstream.Reply)
    except jetstream.ApiError as error:
        if error.code != jetstream.CONSUMER_NOT_FOUND:
            raise
    return (await jetstream.stream_info(connection, stream)).state.messages


async def _trim_token_log(connection: Connection, before_ns: int, expired_ns: int) -> None:
    """Purge below the oldest unfinished job.

    If that job has stood for as long as results are kept, or the log is filling up, ended jobs' records behind it
    are deleted one by one, which is slower. So no ended job has a record from before `expired_ns` afterwards.
    """
    names, stream = connection.names, connection.names.tokens_stream
    info = await jetstream.stream_info(connection, stream)
    if not info.state.messages:
        return
    pressed = info.fill > LOG_PRESSURE
    ended: dict[str, bool] = {}
    keep: Stored | None = None
    position = info.state.first_seq - 1
    async with consumers.reading(connection, stream, names.under("log.*.*"), position, headers_only=True) as reader:
        async for record in _records(reader, info.state.last_seq):
            if keep and not pressed and record.stored_ns >= expired_ns:
                break
            if record.subject not in ended:
                ended[record.subject] = await _has_ended(connection, record, expired_ns)
            if not (ended[record.subject] and (pressed or record.stored_ns < before_ns)):
                keep = keep or record
            elif keep:
                await jetstream.delete_message(connection, stream, record.seq)
            position = record.seq
    await jetstream.purge_below(connection, stream, keep.seq if keep else position + 1)


async def _records(reader: consumers.Reader, last_seq: int) -> AsyncIterator[Stored]:
    while reader.position < last_seq and not reader.caught_up:
        for record in await reader.read(1024):
            yield record


async def _has_ended(connection: Connection, record: Stored, expired_ns: int) -> bool:
    *_, tenant, key = record.subject.split(".")
    if await results.stored(connection, unescape(tenant), key):
        return True
    if record.stored_ns >= expired_ns:
        return False
    # A stale worker can begin a log after its job's result has gone. No queued job is old enough to own that one.
    oldest = await jetstream.next_message(connection, connection.names.jobs_stream, 0)
    return oldest is None or oldest.stored_ns > record.stored_ns + LOG_KEPT_S * NS


async def _trim_results(connection: Connection, before_ns: int, billed_seq: int) -> None:
    stream = connection.names.results_stream
    # Purge only to the horizon of an earlier round, which every replica shows to subscribers by now.
    announced = await results.horizon(connection)
    await jetstream.purge_below(connection, stream, min(announced.seq, billed_seq) + 1)
    last = await _last_before(connection, stream, before_ns, billed_seq)
    if last and last.seq > announced.seq:
        await results.move_horizon(connection, results.Cursor(last.seq, last.stored_ns))


async def _trim_cancels(connection: Connection) -> None:
    names = connection.names
    markers = (await jetstream.stream_info(connection, names.cancels_stream)).state
    if not markers.messages:
        return
    jobs = (await jetstream.stream_info(connection, names.jobs_stream)).state
    oldest_job = jobs.first_seq if jobs.messages else jobs.last_seq + 1
    async with consumers.reading(connection, names.cancels_stream, names.under("cancel.*.*")) as reader:
        while not reader.caught_up:
            for marker in await reader.read():
                if marker.seq <= markers.last_seq and marker_seq(marker.data) < oldest_job:
                    await jetstream.delete_message(connection, names.cancels_stream, marker.seq)


async def _trim_objects(connection: Connection, now_ns: int) -> None:
    names = connection.names
    ours = await objects.bucket_streams(connection)
    if not ours:
        return
    before_ns = now_ns
    for stream in (names.jobs_stream, names.results_stream):
        if oldest := await jetstream.next_message(connection, stream, 0):
            before_ns = min(before_ns, oldest.stored_ns)
    for stream in ours:
        if last := await _last_before(connection, stream, before_ns - int(OBJECT_MARGIN_S * NS), 2**63):
            await jetstream.purge_below(connection, stream, last.seq + 1)


async def _last_before(connection: Connection, stream: str, before_ns: int, most_seq: int) -> Stored | None:
    """The last message up to `most_seq` that was stored before a time, by bisection."""
    state = (await jetstream.stream_info(connection, stream)).state
    low, high, found = max(state.first_seq, 1), min(state.last_seq, most_seq), None
    probe = low  # usually nothing is old enough, and the first message shows it
    while low <= high:
        message = await jetstream.next_message(connection, stream, probe)
        if message and message.seq <= high and message.stored_ns < before_ns:
            found, low = message, message.seq + 1
        else:
            high = probe - 1
        probe = (low + high) // 2
    return found
