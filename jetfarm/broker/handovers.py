"""The messages in which a prompt's KV pages pass from a prefill worker to a decode worker. None is stored.

The decoder asks, and each request is the credit for one answer, so nothing arrives that it has no room for:

    Ask ──▶ Pending or Failed        once
    Next ──▶ Offer, Pending, Complete or Failed        for each piece; it also frees the one before
    Read ──▶ the bytes, or none if it is gone        for each fragment of the piece on offer
    Leave        once, with no answer
"""

import asyncio
import contextlib
import zlib
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from jetfarm.broker import signals
from jetfarm.broker.connection import Connection
from jetfarm.errors import BrokerUnavailable, JetfarmError

PROMPT_TOKENS = 131_072  # the most in one hand-over; with the engine's parameters, they fit a message
PARAMETER_BYTES = 64 * 1024
FRAGMENT_BYTES = 256 * 1024  # tokens and leases share the connection, and wait behind these
FRAGMENTS_IN_FLIGHT = 4  # of one piece
DROPPED = "It has dropped the prompt."

Cause = Literal["refused", "mismatched", "silent", "damaged", "failed"]


class Broken(JetfarmError):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class _Call(msgspec.Struct, frozen=True, tag=True):
    id: str  # of the hand-over


class Ask(_Call, frozen=True):
    fingerprint: str  # of the model, its edition and its KV layout
    tenant: str
    priority: int
    tokens: list[int]
    held: int
    parameters: bytes


class Next(_Call, frozen=True):
    pass


class Read(_Call, frozen=True):
    offset: int


class Leave(_Call, frozen=True):
    pass


class Offer(msgspec.Struct, frozen=True, tag=True):
    start: int
    stop: int
    size: int
    checksum: int
    busy_s: float


class Pending(msgspec.Struct, frozen=True, tag=True):
    """The prefill worker is alive, and has no piece yet."""


class Complete(msgspec.Struct, frozen=True, tag=True):
    pass


class Failed(msgspec.Struct, frozen=True, tag=True):
    cause: Cause
    message: str


Call = Ask | Next | Read | Leave
Answer = Offer | Pending | Complete | Failed

_decode = msgspec.msgpack.Decoder(Answer).decode


def checksum(handover_id: str, start: int, stop: int, data: bytes | bytearray | memoryview) -> int:
    """It covers the piece's place too, so sound bytes cannot pass for another piece's."""
    return zlib.crc32(data, zlib.crc32(f"{handover_id} {start} {stop}".encode()))


def answering(
    connection: Connection, worker: str, handler: Callable[[Call, str], None]
) -> contextlib.AbstractAsyncContextManager[None]:
    return signals.hearing(connection, connection.names.prefill(worker), Call, handler)  # type: ignore[arg-type]


class Caller:
    """The decoder's end of one hand-over. Nothing is tried twice: each method raises Broken instead."""

    def __init__(self, connection: Connection, worker: str, handover_id: str, silence_s: float) -> None:
        self._connection = connection
        self._subject = connection.names.prefill(worker)
        self._id = handover_id
        self._silence_s = silence_s

    async def ask(self, ask: Ask) -> None:
        if len(ask.tokens) > PROMPT_TOKENS or len(ask.parameters) > PARAMETER_BYTES:
            raise Broken("refused", f"A hand-over takes at most {PROMPT_TOKENS:,} tokens.")
        await self._answer(ask)

    async def next_offer(self) -> Offer | None:
        """None after the last piece."""
        while isinstance(answer := await self._answer(Next(self._id)), Pending):
            pass
        return answer if isinstance(answer, Offer) else None

    async def read(self, offer: Offer) -> bytes:
        offsets, fragments = range(0, offer.size, FRAGMENT_BYTES), []
        for at in range(0, len(offsets), FRAGMENTS_IN_FLIGHT):
            reads = (self._request(Read(self._id, offset)) for offset in offsets[at : at + FRAGMENTS_IN_FLIGHT])
            fragments += await asyncio.gather(*reads)
            if not fragments[-1]:
                raise Broken("failed", DROPPED)
        return await asyncio.to_thread(self._checked, offer, fragments)

    async def leave(self) -> None:
        await signals.announce(self._connection, self._subject, Leave(self._id))

    def _checked(self, offer: Offer, fragments: Sequence[bytes]) -> bytes:
        data = b"".join(fragments)
        if len(data) != offer.size or checksum(self._id, offer.start, offer.stop, data) != offer.checksum:
            raise Broken("damaged", "A piece does not match its checksum.")
        return data

    async def _answer(self, call: Call) -> Answer:
        try:
            answer: Answer = _decode(await self._request(call))
        except msgspec.DecodeError:
            raise Broken("damaged", "An answer cannot be read.") from None
        if isinstance(answer, Failed):
            raise Broken(answer.cause, answer.message)
        return answer

    async def _request(self, call: Call) -> bytes:
        try:
            reply = await self._connection.request(
                self._subject, msgspec.msgpack.encode(call), timeout_s=self._silence_s
            )
        except BrokerUnavailable:
            raise Broken("silent", "It does not answer.") from None
        return reply.data
