"""The load generator: HTTP on bare sockets, so that it leaves the cores to what it measures."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import httptools
import msgspec

from benchmarks.load.jobs import MODEL, Shape, answer
from benchmarks.load.processes import Failed

SHAPE = Shape()
ANSWER = answer(SHAPE.answer)[1]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

_numbers = itertools.count()


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    delta: _Message | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Completion(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


_decode = msgspec.json.Decoder(_Completion).decode


def is_right(body: bytes, *, stream: bool) -> bool:
    """Whether it has the whole answer, its usage, and a stream's end."""
    parts = [body]
    if stream:
        parts = [line.removeprefix(b"data: ") for line in body.splitlines() if line.startswith(b"data: ")]
        if not parts or parts.pop() != b"[DONE]":
            return False
    try:
        pieces = list(map(_decode, parts))
    except msgspec.DecodeError:
        return False
    said = (choice.delta if stream else choice.message for piece in pieces for choice in piece.choices)
    text = "".join(message.content or "" for message in said if message)
    return text == ANSWER and pieces[-1].usage == _Usage(SHAPE.answer)


@dataclass
class Endpoint:
    name: str
    port: int
    key: str
    answered: int = 0

    def request(self, **more: Any) -> bytes:
        """A chat like no other, so that no cache can answer it."""
        body = msgspec.json.encode({"model": MODEL, **SHAPE.body(next(_numbers)), **more})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {self.key}\r\n"
        return b"%bcontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (head.encode(), len(body), body)


class Client(asyncio.Protocol):
    """One connection, kept alive."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._parser = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[int] | None = None

    @classmethod
    async def open(cls, endpoint: Endpoint) -> "Client":
        return (await asyncio.get_running_loop().create_connection(lambda: cls(endpoint), "127.0.0.1", endpoint.port))[
            1
        ]

    def close(self) -> None:
        self._transport.close()

    async def exchange(self, request: bytes, on_piece: Callable[[bytes], object]) -> int:
        """Returns the status, once the whole body has been handed over."""
        self._on_piece, self._ended = on_piece, self._loop.create_future()
        self._transport.write(request)
        return await self._ended

    async def chat(self, *, stream: bool) -> float:
        """The seconds that it took. Raises Failed unless the answer is the right one."""
        request, body = self._endpoint.request(**STREAMED if stream else {}), bytearray()
        began_s = time.perf_counter()
        status = await self.exchange(request, body.extend)
        seconds = time.perf_counter() - began_s
        if status != 200 or not is_right(bytes(body), stream=stream):
            raise Failed(f"{self._endpoint.name} answered {status}: {body[:500].decode(errors='replace')}")
        self._endpoint.answered += 1
        return seconds

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self._ended and not self._ended.done():
            self._ended.set_exception(Failed(f"{self._endpoint.name} hung up before its answer's end."))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        self._on_piece(piece)

    def on_message_complete(self) -> None:
        if self._ended and not self._ended.done():
            self._ended.set_result(self._parser.get_status_code())


@dataclass
class Sample:
    seconds: float = 0.0
    latencies_s: list[float] = field(default_factory=list)

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(self.seconds + other.seconds, self.latencies_s + other.latencies_s)

    @property
    def per_s(self) -> float:
        return len(self.latencies_s) / self.seconds

    @property
    def median_ms(self) -> float:
        return statistics.median(self.latencies_s) * 1000

    @property
    def p99_ms(self) -> float:
        return sorted(self.latencies_s)[len(self.latencies_s) * 99 // 100] * 1000


async def back_to_back(endpoint: Endpoint, clients: int, seconds: float, *, stream: bool) -> Sample:
    """Each client asks again as soon as it has its answer."""
    opened, latencies_s = [await Client.open(endpoint) for _ in range(clients)], list[float]()
    began_s = time.perf_counter()

    async def keep_asking(client: Client) -> None:
        while time.perf_counter() - began_s < seconds:
            latencies_s.append(await client.chat(stream=stream))

    try:
        await asyncio.gather(*map(keep_asking, opened))
    finally:
        for client in opened:
            client.close()
    return Sample(time.perf_counter() - began_s, latencies_s)
