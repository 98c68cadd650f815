"""What gateways keep for /v1/files and /v1/batches: small records, changed by compare-and-set, and bytes in pieces."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

import msgspec

from jetfarm.broker import consumers, jetstream
from jetfarm.broker.connection import Connection
from jetfarm.errors import JetfarmError
from jetfarm.protocol import limits
from jetfarm.protocol.subjects import escape, unescape

PIECE_BYTES = limits.INLINE_BYTES
READ_AHEAD = 4

R = TypeVar("R", bound=msgspec.Struct)


class Kept(NamedTuple, Generic[R]):
    record: R
    seq: int  # which a write must name to replace it


class Records(Generic[R]):
    """One kind of record. A name must be a subject's token, so never a user's own text."""

    def __init__(self, connection: Connection, kind: str, shape: type[R]) -> None:
        self._connection = connection
        self._stream = connection.names.records_stream
        self._kind = kind
        self._decode = msgspec.msgpack.Decoder(shape).decode

    def _subject(self, tenant: str | None, name: str) -> str:
        return self._connection.names.under("record", self._kind, "*" if tenant is None else escape(tenant), name)

    async def get(self, tenant: str, name: str) -> Kept[R] | None:
        stored = await jetstream.last_message(self._connection, self._stream, self._subject(tenant, name))
        return Kept(self._decode(stored.data), stored.seq) if stored else None

    async def put(self, tenant: str, name: str, record: R, replaces: int = 0) -> Kept[R] | None:
        """None if another write came first."""
        data = msgspec.msgpack.encode(record)
        if seq := await jetstream.append_after(self._connection, self._subject(tenant, name), data, replaces):
            return Kept(record, seq)
        kept = await self.get(tenant, name)  # that write may have been an earlier try of this one
        return kept if kept and kept.record == record else None

    async def change(self, tenant: str, name: str, to: Callable[[R], R]) -> R | None:
        """`to` may be called again, on a newer record. None if there is no record."""
        while kept := await self.get(tenant, name):
            if await self.put(tenant, name, changed := to(kept.record), kept.seq):
                return changed
        return None

    async def remove(self, tenant: str, name: str) -> None:
        while kept := await self.get(tenant, name):
            await jetstream.delete_message(self._connection, self._stream, kept.seq)

    async def names(self, tenant: str | None = None) -> list[tuple[str, str]]:
        """Each with its tenant before it, in order. None stands for all tenants."""
        info = await jetstream.stream_info(self._connection, self._stream, self._subject(tenant, "*"))
        tokens = (subject.split(".") for subject in info.state.subjects)
        return sorted((unescape(each[-2]), each[-1]) for each in tokens)

    async def all(self, tenant: str | None = None) -> list[Kept[R]]:
        found: dict[str, Kept[R]] = {}
        async with consumers.reading(self._connection, self._stream, self._subject(tenant, "*")) as reader:
            while not reader.caught_up:
                found |= {each.subject: Kept(self._decode(each.data), each.seq) for each in await reader.read()}
        return list(found.values())


class Content(msgspec.Struct, frozen=True):
    """Where some bytes lie. Each writer numbers its own pieces, so a stale one overwrites none that count."""

    name: str
    size: int = 0
    pieces: dict[str, int] = {}  # how many count, by writer, in order


class ContentGone(JetfarmError):
    """It was deleted while it was read."""


def _piece(connection: Connection, tenant: str, content: str, piece: str) -> str:
    return connection.names.under("piece", escape(tenant), content, piece)


async def extend(connection: Connection, tenant: str, content: Content, writer: str, data: bytes) -> Content:
    """The new bytes count once the result is put in a record. It waits while the stream is full."""
    count = content.pieces.get(writer, 0)
    for start in range(0, len(data), PIECE_BYTES):
        subject = _piece(connection, tenant, content.name, f"{writer}-{count}")
        await jetstream.append_after(connection, subject, data[start : start + PIECE_BYTES], None)
        count += 1
    return Content(content.name, content.size + len(data), content.pieces | {writer: count}) if data else content


async def read(connection: Connection, tenant: str, content: Content) -> AsyncGenerator[bytes, None]:
    """Raises ContentGone."""
    pieces = (f"{writer}-{number}" for writer, count in content.pieces.items() for number in range(count))
    subjects = (_piece(connection, tenant, content.name, piece) for piece in pieces)
    async with contextlib.aclosing(_fetched(connection, subjects)) as fetched:
        async for data in fetched:
            if data is None:
                raise ContentGone("The file's content is no longer in NATS.")
            yield data


async def _fetched(connection: Connection, subjects: Iterable[str]) -> AsyncGenerator[bytes | None, None]:
    stream, ahead = connection.names.files_stream, collections.deque[asyncio.Future[bytes | None]]()
    try:
        for subject in subjects:
            ahead.append(asyncio.ensure_future(jetstream.last_data(connection, stream, subject)))
            if len(ahead) == READ_AHEAD:
                yield await ahead.popleft()
        while ahead:
            yield await ahead.popleft()
    finally:
        for fetch in ahead:
            fetch.cancel()


async def discard(connection: Connection, tenant: str, content: str) -> None:
    """Every piece, whether it counts or not. One by one, since a filtered purge harms consumers on 2.9.10."""
    stream, subject, seqs = connection.names.files_stream, _piece(connection, tenant, content, "*"), list[int]()
    async with consumers.reading(connection, stream, subject, headers_only=True) as reader:
        while not reader.caught_up:
            seqs += [piece.seq for piece in await reader.read(1024)]
    for seq in seqs:
        await jetstream.delete_message(connection, stream, seq)


async def space(connection: Connection) -> tuple[int, int]:
    """The bytes that all tenants' files take, and the most that they may."""
    info = await jetstream.stream_info(connection, connection.names.files_stream)
    return info.state.bytes, info.config.max_bytes
