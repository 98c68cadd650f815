"""The token log: one history for each streamed job, with one writer at a time and any number of readers."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, Sequence

import msgspec
from nats.aio.msg import Msg

from jetfarm.broker import consumers, jetstream, results
from jetfarm.broker.connection import Connection
from jetfarm.protocol import limits
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.results import Chunk
from jetfarm.protocol.transcript import Ending, Meter, Record, Transcript

READER_BACKLOG = 1024  # live records held for a slow reader; past that it replays from the log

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
        async with consumers.reading(self._connection, stream, self._subject, self._last_seq) as reader:
            while self._last_seq < last.seq:
                messages = await reader.read()
                for message in messages:
                    self._apply(_decode(message.data), message.seq)
                if not messages and await jetstream.last_message(self._connection, stream, self._subject) is None:
                    raise Fenced

    async def append(self, chunks: Sequence[Chunk], meter: Meter, end: Ending | None = None) -> None:
        """Append in as few records as fit a message. Raises Fenced."""
        record = Record(
            n=self._records, digest=self.digest, writer=self._writer, chunks=list(chunks), meter=meter, end=end
        )
        data = _encode(record)
        if len(data) > limits.INLINE_BYTES and len(chunks) > 1:
            await self.append(chunks[: len(chunks) // 2], meter)
            await self.append(chunks[len(chunks) // 2 :], meter, end)
            return
        seq = await jetstream.append_after(self._connection, self._subject, data, self._last_seq)
        if seq is None:
            # The record may be there all the same, if only the answer to an earlier try was lost.
            last = await jetstream.last_message(self._connection, self._connection.names.tokens_stream, self._subject)
            if last is None or last.data != data:
                raise Fenced
            seq = last.seq
        self._apply(record, seq)

    def _apply(self, record: Record, seq: int) -> None:
        if record.n != self._records:
            raise Fenced
        self.transcript.add(record.chunks)
        self.transcript.meter = record.meter
        self.digest, self.ending = record.digest, record.end
        self._records, self._last_seq = record.n + 1, seq


async def follow(connection: Connection, tenant: str, key: str) -> AsyncGenerator[Record, None]:
    """A job's records from the first, in order and once each.

    It ends at the last record, or as soon as the job has a result, from which a reader takes the rest.
    """
    names = connection.names
    live: asyncio.Queue[Msg] = asyncio.Queue(READER_BACKLOG)
    expected = position = 0

    def on_message(message: Msg) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            live.put_nowait(message)

    async with (
        connection.listen(names.tokens(tenant, key), on_message),
        connection.listen(names.done(tenant, key), on_message),
    ):
        while not await jetstream.peek(connection, names.results_stream, names.result(tenant, key)):
            last = await jetstream.peek(connection, names.tokens_stream, names.log(tenant, key))
            behind = last is not None and _decode(last).n >= expected
            sources = [_replay(connection, names.log(tenant, key), position)] if behind else []
            for source in [*sources, _live(live, names.tokens(tenant, key))]:
                async with contextlib.aclosing(source):
                    async for record, seq in source:
                        if record.n > expected:
                            break
                        if record.n == expected:
                            expected, position = expected + 1, seq
                            yield record
                            if record.end:
                                return


async def _replay(connection: Connection, subject: str, position: int) -> AsyncGenerator[tuple[Record, int], None]:
    async with consumers.reading(connection, connection.names.tokens_stream, subject, position) as reader:
        while not reader.caught_up:
            for message in await reader.read():
                yield _decode(message.data), message.seq


async def _live(live: asyncio.Queue[Msg], subject: str) -> AsyncGenerator[tuple[Record, int], None]:
    """Records as the server republishes them, until a pause or the news of a result."""
    while True:
        try:
            async with asyncio.timeout(results.RECHECK_S / 2):
                message = await live.get()
        except TimeoutError:
            return
        if message.subject != subject:
            return
        yield _decode(message.data), int((message.headers or {}).get("Nats-Sequence", 0))
