"""The token log: one history for each streamed job, with one writer at a time and any number of readers.

Each append expects the one before. Where the server lets two rivals through all the same, the first record with
a given number counts, and everybody passes over the later ones.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, Sequence

import msgspec

from jetfarm.broker import consumers, jetstream, results
from jetfarm.broker.connection import Connection
from jetfarm.broker.jetstream import Stored
from jetfarm.broker.wire import Message
from jetfarm.protocol import limits
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.results import Chunk
from jetfarm.protocol.transcript import Ending, Meter, Record, Transcript

READER_BACKLOG = 1024  # live records held for a slow reader; past that it replays from the log
FETCHED_SINGLY = 16  # records; a consumer is faster only for more

_decode = msgspec.msgpack.Decoder(Record).decode
_encode = msgspec.msgpack.Encoder().encode


class Fenced(Exception):
    """Another holder has written to the log since this one last did."""


class TokenLog:
    """A holder's view of a job's history. `transcript` has only what the log has."""

    def __init__(self, connection: Connection, ticket: Ticket) -> None:
        self.transcript = Transcript()
        self.ending: Ending | None = None
        self.digest = ticket.digest  # after `load`, that of the job that began the log
        self._connection = connection
        self._subject = connection.names.log(ticket.tenant, ticket.key)
        self._writer = secrets.token_hex(4)
        self._records = 0
        self._last_seq = 0

    @property
    def empty(self) -> bool:
        return self._records == 0

    async def load(self) -> None:
        """Read what others have appended. Raises Fenced if the log was trimmed, as only an ended job's is."""
        stream = self._connection.names.tokens_stream
        last = await jetstream.last_message(self._connection, stream, self._subject)
        if last is None and not self.empty:
            raise Fenced
        if last is None or last.seq == self._last_seq:
            return
        if _decode(last.data).n - self._records > FETCHED_SINGLY:
            async with consumers.reading(self._connection, stream, self._subject, self._last_seq) as reader:
                while self._last_seq < last.seq and not reader.caught_up:
                    for message in await reader.read():
                        self._read(message)
        while self._last_seq < last.seq:  # also whatever a consumer on a lagging replica lacked
            following = await self._next()
            if following is None:
                raise Fenced
            self._read(following)

    async def _next(self) -> Stored | None:
        stream = self._connection.names.tokens_stream
        return await jetstream.next_message(self._connection, stream, self._last_seq + 1, self._subject)

    async def append(self, chunks: Sequence[Chunk], meter: Meter, end: Ending | None = None) -> None:
        """Append in as few records as fit a message. Raises Fenced."""
        record = Record(
            n=self._records, digest=self.digest, writer=self._writer, chunks=list(chunks), meter=meter, end=end
        )
        data = _encode(record)
        if len(data) > limits.INLINE_BYTES and len(chunks) > 1:
            await self.append(chunks[: len(chunks) // 2], meter)
            await self.append(chunks[len(chunks) // 2 :], meter, end)
            return None
        connection = self._connection
        while True:
            # An old cluster refuses a second first record on its replicas, where a refusal is a risk.
            expected = None if connection.old_cluster and self.empty else self._last_seq
            seq = await jetstream.append_after(connection, self._subject, data, expected)
            if seq is not None and not connection.old_cluster:
                return self._apply(record, seq)
            # See who has this number. After a refusal it may be us, if only the answer to an earlier try was lost.
            tried_after = self._last_seq
            while message := await self._next():
                if self._read(message):
                    if message.data != data:
                        raise Fenced
                    return None
            if self._last_seq == tried_after:
                raise Fenced

    def _read(self, message: Stored) -> bool:
        """Whether the record counts."""
        record = _decode(message.data)
        if record.n > self._records:  # the log's start is trimmed
            raise Fenced
        if record.n < self._records:
            self._last_seq = message.seq
            return False
        self._apply(record, message.seq)
        return True

    def _apply(self, record: Record, seq: int) -> None:
        self.transcript.add(record.chunks)
        self.transcript.meter = record.meter
        self.digest, self.ending = record.digest, record.end
        self._records, self._last_seq = record.n + 1, seq


async def follow(connection: Connection, tenant: str, key: str) -> AsyncGenerator[Record, None]:
    """A job's records from the first, in order and once each.

    It ends at the last record, or as soon as the job has a result, from which a reader takes the rest.
    """
    names = connection.names
    live: asyncio.Queue[Message] = asyncio.Queue(READER_BACKLOG)
    expected = position = 0
    looked = False

    def on_message(message: Message) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            live.put_nowait(message)

    async with (
        connection.listen(names.tokens(tenant, key), on_message),
        connection.listen(names.done(tenant, key), on_message),
    ):
        while not await jetstream.peek(connection, names.results_stream, names.result(tenant, key)):
            # A new job's first record has often come live by now. Trying that once spares the server a consumer.
            last = None
            if looked or live.empty():
                last = await jetstream.peek(connection, names.tokens_stream, names.log(tenant, key))
            behind = last is not None and _decode(last).n >= expected and (looked or live.empty())
            looked = True
            if behind:
                source = _replay(connection, names.log(tenant, key), position, then=live)
            else:
                source = _live(connection, live, position)
            async with contextlib.aclosing(source):
                async for record, seq in source:
                    if record.n > expected:  # the log's start is trimmed, so the job has ended
                        return
                    position = seq
                    if record.n == expected:
                        expected += 1
                        yield record
                        if record.end:
                            return


async def _replay(
    connection: Connection, subject: str, position: int, then: asyncio.Queue[Message]
) -> AsyncGenerator[tuple[Record, int], None]:
    async with consumers.reading(connection, connection.names.tokens_stream, subject, position) as reader:
        while not reader.caught_up:
            for message in await reader.read():
                yield _decode(message.data), message.seq
    async for item in _live(connection, then, reader.position):
        yield item


async def _live(
    connection: Connection, live: asyncio.Queue[Message], position: int
) -> AsyncGenerator[tuple[Record, int], None]:
    """The records after `position` as the server republishes them, until a pause, a gap or the news of a result."""
    while True:
        try:
            async with asyncio.timeout(results.recheck_s(connection, results.RECHECK_S / 2)):
                message = await live.get()
        except TimeoutError:
            return
        headers = message.headers
        if message.subject.split(".")[1] != "tokens":
            return
        if (seq := int(headers["Nats-Sequence"])) > position:
            if int(headers["Nats-Last-Sequence"]) != position:
                return
            position = seq
            yield _decode(message.data), seq
