"""JetStream's requests, typed, and tried again while the broker is away."""

import base64
from datetime import datetime
from typing import TypeVar

import msgspec

from jetfarm.broker.connection import Connection
from jetfarm.errors import BrokerUnavailable, JetfarmError

CONSUMER_NOT_FOUND = 10014
NO_MESSAGE = 10037
STREAM_NAME_IN_USE = 10058
STREAM_NOT_FOUND = 10059
WRONG_LAST_SEQUENCE = 10071
_FULL = frozenset({10002, 10023, 10077})  # the account's, the server's or the stream's limit
_IN_PROGRESS = frozenset({10158, 10164})  # the cluster has yet to decide an earlier, rival write


class ApiError(JetfarmError):
    def __init__(self, code: int, description: str) -> None:
        super().__init__(f"NATS refused: {description} (error {code}).")
        self.code = code
        self.description = description


class StreamFull(ApiError):
    """Back-pressure: nothing was stored, and nothing older was dropped."""


class _Problem(msgspec.Struct):
    code: int = 0
    err_code: int = 0
    description: str = ""


class Reply(msgspec.Struct):
    error: _Problem | None = None


class PubAck(Reply):
    seq: int = 0
    duplicate: bool = False


class StreamState(msgspec.Struct):
    messages: int = 0
    bytes: int = 0
    first_seq: int = 0
    last_seq: int = 0
    subjects: dict[str, int] = {}


class StreamLimits(msgspec.Struct):
    max_bytes: int = -1
    num_replicas: int = 1


class StreamInfo(Reply):
    config: StreamLimits = msgspec.field(default_factory=StreamLimits)
    state: StreamState = msgspec.field(default_factory=StreamState)

    @property
    def fill(self) -> float:
        return self.state.bytes / self.config.max_bytes if self.config.max_bytes > 0 else 0.0


class _Position(msgspec.Struct):
    stream_seq: int = 0


class _ConsumerConfig(msgspec.Struct):
    description: str = ""


class ConsumerInfo(Reply):
    config: _ConsumerConfig = msgspec.field(default_factory=_ConsumerConfig)
    ack_floor: _Position = msgspec.field(default_factory=_Position)
    num_pending: int = 0
    num_ack_pending: int = 0
    num_waiting: int = 0


class _RawMessage(msgspec.Struct):
    subject: str = ""
    seq: int = 0
    data: str = ""
    time: str = ""


class _MessageReply(Reply):
    message: _RawMessage = msgspec.field(default_factory=_RawMessage)


class Stored(msgspec.Struct, frozen=True, gc=False):
    """A message in a stream. Only a consumer's delivery has the last five fields."""

    subject: str
    data: bytes
    seq: int
    stored_ns: int
    ack_subject: str = ""
    consumer_seq: int = 0
    deliveries: int = 0  # this one included
    pending: int = 0
    head: bytes = b""


R = TypeVar("R", bound=Reply)


async def call(
    connection: Connection, subject: str, data: bytes, reply_type: type[R], headers: dict[str, str] | None = None
) -> R:
    """A request that is safe to repeat. Raises ApiError if it is refused for good."""
    retries = None
    while True:
        try:
            return await call_once(connection, subject, data, reply_type, headers)
        except BrokerUnavailable as error:
            retries = retries or connection.retries()
            await retries.pause(error)


async def call_once(
    connection: Connection, subject: str, data: bytes, reply_type: type[R], headers: dict[str, str] | None = None
) -> R:
    reply = msgspec.json.decode((await connection.request(subject, data, headers)).data, type=reply_type)
    if reply.error is None:
        return reply
    raise _error(reply.error)


def _error(problem: _Problem) -> JetfarmError:
    if problem.err_code in _FULL:
        return StreamFull(problem.err_code, problem.description)
    if problem.err_code == STREAM_NOT_FOUND:
        return BrokerUnavailable("The farm's streams do not exist yet: a dispatcher creates them when it starts.")
    if problem.code == 503 or problem.err_code in _IN_PROGRESS or "offline" in problem.description:
        return BrokerUnavailable(f"JetStream is unavailable: {problem.description}.")
    return ApiError(problem.err_code, problem.description)


async def api(connection: Connection, verb: str, reply_type: type[R], request: object = None) -> R:
    data = b"" if request is None else msgspec.json.encode(request)
    return await call(connection, f"$JS.API.{verb}", data, reply_type)


async def append(connection: Connection, subject: str, data: bytes, headers: dict[str, str] | None = None) -> PubAck:
    return await call(connection, subject, data, PubAck, headers)


async def append_after(connection: Connection, subject: str, data: bytes, last_seq: int | None) -> int | None:
    """Append only if `last_seq` is the subject's last message (0: it has none; None: whatever it has).

    Waits while the stream is full. Returning None means that the subject has moved on, which an earlier
    try of this very call may have caused.
    """
    headers = None if last_seq is None else {"Nats-Expected-Last-Subject-Sequence": str(last_seq)}
    retries = None
    while True:
        try:
            return (await call(connection, subject, data, PubAck, headers)).seq
        except StreamFull as error:
            retries = retries or connection.retries()
            await retries.pause(error)
        except ApiError as error:
            if error.code != WRONG_LAST_SEQUENCE:
                raise
            return None


async def stream_info(connection: Connection, stream: str, subjects: str | None = None) -> StreamInfo:
    return await api(connection, f"STREAM.INFO.{stream}", StreamInfo, subjects and {"subjects_filter": subjects})


async def consumer_info(connection: Connection, stream: str, name: str) -> ConsumerInfo | None:
    try:
        return await api(connection, f"CONSUMER.INFO.{stream}.{name}", ConsumerInfo)
    except ApiError as error:
        if error.code != CONSUMER_NOT_FOUND:
            raise
        return None


async def last_message(connection: Connection, stream: str, subject: str) -> Stored | None:
    """From the stream's leader, so fit for decisions."""
    return await _get(connection, stream, {"last_by_subj": subject})


async def last_data(connection: Connection, stream: str, subject: str) -> bytes | None:
    """What `last_message` holds, for a stream that allows direct gets.

    These cost the server far less, and one that holds the only copy is the leader.
    """
    if connection.client.standalone:
        try:
            message = await connection.request(f"$JS.API.DIRECT.GET.{stream}.{subject}")
            if message.data or message.status == "404":
                return message.data or None
        except BrokerUnavailable:
            pass  # the ordinary get waits for the broker
    stored = await last_message(connection, stream, subject)
    return stored.data if stored else None


async def next_message(connection: Connection, stream: str, seq: int, subject: str = ">") -> Stored | None:
    """The first message at or after `seq`."""
    return await _get(connection, stream, {"seq": max(seq, 1), "next_by_subj": subject})


async def _get(connection: Connection, stream: str, request: object) -> Stored | None:
    try:
        raw = (await api(connection, f"STREAM.MSG.GET.{stream}", _MessageReply, request)).message
    except ApiError as error:
        if error.code != NO_MESSAGE:
            raise
        return None
    return Stored(raw.subject, base64.b64decode(raw.data), raw.seq, _nanoseconds(raw.time))


def _nanoseconds(text: str) -> int:
    whole, _, fraction = text.removesuffix("Z").partition(".")
    return int(datetime.fromisoformat(f"{whole}Z").timestamp()) * 10**9 + int(fraction.ljust(9, "0"))


async def peek(connection: Connection, stream: str, subject: str) -> bytes | None:
    """A subject's last message, by a request that permissions can limit to one tenant.

    Any replica may answer, so it can miss a write that was just acknowledged: never decide by its None.
    """
    retries = connection.retries()
    while True:
        try:
            message = await connection.request(f"$JS.API.DIRECT.GET.{stream}.{subject}")
            return message.data or None
        except BrokerUnavailable as error:
            await retries.pause(error)


async def delete_message(connection: Connection, stream: str, seq: int) -> None:
    try:
        await api(connection, f"STREAM.MSG.DELETE.{stream}", Reply, {"seq": seq, "no_erase": True})
    except ApiError as error:
        if error.code not in (10043, 10057):  # already gone
            raise


async def purge_below(connection: Connection, stream: str, seq: int) -> None:
    """Never filtered: on 2.9.10 that makes every consumer skip its backlog."""
    if seq > 1:  # the server takes a missing or zero sequence for "everything"
        await api(connection, f"STREAM.PURGE.{stream}", Reply, {"seq": seq})
