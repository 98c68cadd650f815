"""RESULTS: written once by whoever holds a job, and read by its tenant and the ledger."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

import msgspec

from jetfarm.broker import consumers, jetstream, objects
from jetfarm.broker.connection import Connection
from jetfarm.errors import BrokerUnavailable, InvalidJob, QueueFull, ResultsLost
from jetfarm.protocol import limits
from jetfarm.protocol.results import Choice, Error, Result

RECHECK_S = 2.0
SLOWEST_RECHECK_S = 10.0
RECHECKS_PER_S = 200  # of one connection, until its waits are that far apart

decode = msgspec.msgpack.Decoder(Result).decode
_encode = msgspec.msgpack.Encoder().encode


class Cursor(msgspec.Struct, frozen=True):
    """A place in RESULTS. The time lets a subscriber whose run is quiet show that it missed nothing."""

    seq: int = 0
    until_ns: int = 0


async def store(connection: Connection, key: str, result: Result) -> bool:
    """First writer wins. False means that the job had a result already, perhaps from an earlier try of this call."""
    data = _encode(result)
    if len(data) > limits.INLINE_BYTES:
        data = _encode(await _by_reference(connection, result, len(data)))
    return await jetstream.append_after(connection, connection.names.result(result.tenant, key), data, 0) is not None


async def _by_reference(connection: Connection, result: Result, size: int) -> Result:
    """The result with its answer in the object store, or else an error, which is free."""
    error = Error("too_large", f"The result is {size:,} bytes, and the limit is {limits.RESULT_BYTES:,}.")
    if size <= limits.RESULT_BYTES:
        try:
            answer = _encode(result.embeddings if result.kind == "embed" else result.choices)
            ref = await objects.put(connection, result.tenant, answer, objects.HOLDER_WAIT_S)
            return msgspec.structs.replace(result, choices=[], embeddings=None, ref=ref)
        except QueueFull as full:
            error = Error("storage_full", str(full), retryable=True)
    return result.failed_with(error)


async def stored(connection: Connection, tenant: str, key: str) -> Result | None:
    """The leader's word on whether a job has ended. A large result comes without its answer."""
    data = await jetstream.last_data(connection, connection.names.results_stream, connection.names.result(tenant, key))
    return None if data is None else decode(data)


async def peek(connection: Connection, tenant: str, key: str) -> Result | None:
    data = await jetstream.peek(connection, connection.names.results_stream, connection.names.result(tenant, key))
    return await _whole(connection, decode(data)) if data else None


async def _whole(connection: Connection, result: Result) -> Result:
    if result.ref is None:
        return result
    data = await objects.get(connection, result.tenant, result.ref, limits.RESULT_BYTES)
    if result.kind == "embed":
        embeddings = msgspec.msgpack.decode(data, type=list[list[float]])
        return msgspec.structs.replace(result, embeddings=embeddings, ref=None)
    return msgspec.structs.replace(result, choices=msgspec.msgpack.decode(data, type=list[Choice]), ref=None)


def recheck_s(connection: Connection, least_s: float) -> float:
    """The pause between looks for a missed announcement. Thousands of quiet waits must not flood the broker."""
    return min(max(connection.client.listeners / RECHECKS_PER_S, least_s), SLOWEST_RECHECK_S)


async def wait(connection: Connection, tenant: str, key: str) -> Result:
    """Wait for the server's announcement, and look again now and then in case it was missed."""
    announced: asyncio.Queue[bytes] = asyncio.Queue()
    async with connection.listen(
        connection.names.done(tenant, key), lambda message: announced.put_nowait(message.data)
    ):
        pause_s = 0.1  # short at first, in case a replica that lags answered the first look
        while True:
            if result := await peek(connection, tenant, key):
                return result
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    data = await announced.get()
                return await _whole(connection, decode(data))
            pause_s = min(pause_s * 4, recheck_s(connection, RECHECK_S))


async def subscribe(
    connection: Connection, tenant: str, run: str | None, name: str | None, *, follow: bool, skip_lost: bool
) -> AsyncGenerator[Result, None]:
    """Results in the order stored. With a `name`, the place is saved each time the next one is asked for."""
    names = connection.names
    saved = None if name is None else names.cursor(tenant, run, name)
    cursor = (saved and await _read_cursor(connection, saved)) or await horizon(connection)
    saved_ns = 0

    async def move(to: Cursor, *, save: bool = True) -> None:
        nonlocal cursor, saved_ns
        cursor = to
        if saved and save:
            await jetstream.append(connection, saved, _encode(to))
            saved_ns = to.until_ns

    async with consumers.reading(connection, names.results_stream, names.results(tenant, run), cursor.seq) as reader:
        while True:
            asked_ns = time.time_ns()
            messages = await reader.read()
            # After the read: the ledger moves the horizon before it purges, so a gap in these shows there.
            if not skip_lost and time.time_ns() - cursor.until_ns > consumers.NS:
                _check_not_overtaken(cursor, await horizon(connection))
            for message in messages:
                result = decode(message.data)
                yield result if result.ref is None else await _whole(connection, result)
                await move(Cursor(message.seq, max(message.stored_ns, cursor.until_ns)))
            if reader.caught_up:
                idle = Cursor(cursor.seq, max(asked_ns, cursor.until_ns))
                await move(idle, save=not follow or asked_ns - saved_ns > 10 * consumers.NS)
                if not follow:
                    return
            elif not messages and connection.closed.is_set():
                raise BrokerUnavailable("The connection to NATS is closed.")


async def pages(
    connection: Connection, tenant: str, run: str, after: Cursor
) -> AsyncGenerator[tuple[list[tuple[Result, Cursor]], bool], None]:
    """A run's results a few at a time, each with its place, and whether they are the newest. It never ends.

    It skips what retention removed. `after` is the place of a result: if that is gone, the place may be of an earlier
    stream of the same name, so it starts from the first.
    """
    stream, subject = connection.names.results_stream, connection.names.results(tenant, run)
    if after.seq:
        async with consumers.reading(connection, stream, subject, after.seq - 1, headers_only=True) as reader:
            while not (first := await reader.read(1)) and not reader.caught_up:
                pass
        after = after if first and Cursor(first[0].seq, first[0].stored_ns) == after else Cursor()
    async with consumers.reading(connection, stream, subject, after.seq) as reader:
        while True:
            page = []
            for message in await reader.read():
                result, place = decode(message.data), Cursor(message.seq, message.stored_ns)
                if result.ref is None:
                    page.append((result, place))
                    continue
                with contextlib.suppress(InvalidJob):  # retention has just removed its answer
                    page.append((await _whole(connection, result), place))
                yield page, False  # one large answer at a time
                page = []
            if connection.closed.is_set():
                raise BrokerUnavailable("The connection to NATS is closed.")
            yield page, reader.caught_up


def _check_not_overtaken(cursor: Cursor, purged: Cursor) -> None:
    if cursor.seq < purged.seq and cursor.until_ns < purged.until_ns:
        raise ResultsLost(
            "This subscription fell behind retention, so results that it had not read may be gone. "
            "Pass skip_lost=True to go on from the oldest one kept; the ledger still lists every job."
        )


async def horizon(connection: Connection) -> Cursor:
    """The newest result that retention has removed, or is about to."""
    return await _read_cursor(connection, connection.names.horizon) or Cursor()


async def move_horizon(connection: Connection, to: Cursor) -> None:
    await jetstream.append(connection, connection.names.horizon, _encode(to))


async def _read_cursor(connection: Connection, subject: str) -> Cursor | None:
    data = await jetstream.peek(connection, connection.names.cursors_stream, subject)
    return msgspec.msgpack.decode(data, type=Cursor) if data else None
