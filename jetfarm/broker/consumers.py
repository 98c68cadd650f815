"""Reading streams: a pull on a shared, durable consumer, and a private reader that keeps order."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterable

import msgspec

from jetfarm.broker import jetstream
from jetfarm.broker.connection import Connection
from jetfarm.broker.jetstream import ConsumerInfo, Stored
from jetfarm.broker.wire import Message
from jetfarm.errors import BrokerUnavailable

NS = 10**9
PULL_S = 1.0
# 2.9.10 drops a pull without a word if a message comes just as it expires, so its end is not awaited for long.
_SLACK_S = 0.05


class Puller:
    """Keeps at most one pull open. Messages wait here between calls, so a fetch may be cancelled safely."""

    def __init__(self, connection: Connection, stream: str, consumer: str) -> None:
        self._connection = connection
        self._inbox = connection.new_inbox()
        self._stream = stream
        self.consumer = consumer
        self._arrived: list[Stored] = []
        self._news = asyncio.Event()
        self._pulls = 0
        self._owed = 0
        self._gives_up_s = 0.0
        self.missed = False  # the server has, or may have, sent more than has arrived
        self.unanswered = 0  # what the pull before this one was still owed, if the server never said that it ended
        self.silent = False  # two pulls had no answer at all, which is how a deleted consumer looks

    def listening(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._connection.listen(f"{self._inbox}.*", self._on_message)

    @property
    def open(self) -> bool:
        """Whether messages have come, or may yet, without a new pull."""
        return bool(self._arrived or self._owed)

    async def fetch(self, most: int) -> list[Stored]:
        """What has arrived, as soon as anything has; nothing if the pull expires first."""
        if not self.open:
            self._pulls += 1
            self._owed = most
            self._gives_up_s = time.monotonic() + PULL_S + _SLACK_S
            request = b'{"batch":%d,"expires":%d}' % (most, PULL_S * NS)
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self.consumer}"
            await self._connection.send(subject, request, f"{self._inbox}.{self._pulls}")
        if not self._arrived and self._owed:
            self._news.clear()
            try:
                async with asyncio.timeout(max(self._gives_up_s - time.monotonic(), 0.05)):
                    await self._news.wait()
            except TimeoutError:
                self.silent, self.unanswered, self._owed = bool(self.unanswered), self._owed, 0
        arrived, self._arrived = self._arrived, []
        return arrived

    def _on_message(self, message: Message) -> None:
        # A delivery has an ack subject. Headers cannot tell, since a producer may have set any.
        if message.reply:
            self._arrived.append(_delivery(message))
            self._owed, self.unanswered, self.silent = max(self._owed - 1, 0), 0, False
            self._news.set()
            return
        headers, pull = message.headers, int(message.subject.rpartition(".")[2])
        if message.status not in ("404", "408"):
            # A deleted consumer or a change of leader: let the pull time out soon rather than spin.
            asyncio.get_running_loop().call_later(0.2, self._give_up, pull)
        elif pull == self._pulls and self._owed:
            self.missed |= bool(self.unanswered) or int(headers.get("Nats-Pending-Messages", self._owed)) != self._owed
            self._owed, self.unanswered, self.silent = 0, 0, False
            self._news.set()
        elif self.unanswered and pull == self._pulls - bool(self._owed):  # it was only late
            self.missed |= int(headers.get("Nats-Pending-Messages", self.unanswered)) != self.unanswered
            self.unanswered = 0

    def _give_up(self, pull: int) -> None:
        if pull == self._pulls:
            self._owed, self.silent = 0, True
            self._news.set()


def _delivery(message: Message) -> Stored:
    # $JS.ACK.[<domain>.<account>.]<stream>.<consumer>.<deliveries>.<seq>.<consumer seq>.<time>.<pending>[.<token>]
    tokens = message.reply.split(".")
    deliveries, seq, consumer_seq, stored_ns, pending = map(int, tokens[4:9] if len(tokens) == 9 else tokens[6:11])
    return Stored(
        message.subject, message.data, seq, stored_ns, message.reply, consumer_seq, deliveries, pending, message.head
    )


async def declare_durable(
    connection: Connection, stream: str, name: str, subject: str, ack_wait_s: float, idle_s: float = 0, note: str = ""
) -> ConsumerInfo:
    """Create the consumer, or bring its settings up to date."""
    config = {
        "durable_name": name,
        "description": note,
        "filter_subject": subject,
        "ack_policy": "explicit",
        "ack_wait": int(ack_wait_s * NS),
        "max_ack_pending": 1_000_000,  # the default of 1,000 would throttle a fleet; pulls bound it instead
        "max_deliver": -1,  # at a limit the message would just stay in the stream, unanswered
        "inactive_threshold": int(idle_s * NS),
    }
    request = {"stream_name": stream, "config": config}
    return await jetstream.api(connection, f"CONSUMER.DURABLE.CREATE.{stream}.{name}", ConsumerInfo, request)


async def ack(connection: Connection, ack_subjects: Iterable[str]) -> None:
    await _tell(connection, ack_subjects, b"")


async def nak(connection: Connection, ack_subjects: Iterable[str], delay_s: float = 0) -> None:
    await _tell(connection, ack_subjects, b'-NAK {"delay":%d}' % (delay_s * NS) if delay_s else b"-NAK")


async def keep_alive(connection: Connection, ack_subjects: Iterable[str]) -> None:
    await _tell(connection, ack_subjects, b"+WPI")


async def _tell(connection: Connection, ack_subjects: Iterable[str], word: bytes) -> None:
    for subject in list(ack_subjects):
        if connection.connected:
            await connection.client.publish(subject, word)


class Reader:
    """A stream's messages after `position`, in order and once each, across reconnects and restarts.

    Its consumer has an unguessable name and keeps no state: after any gap or silence it is replaced.
    """

    def __init__(self, connection: Connection, stream: str, subject: str, position: int, headers_only: bool) -> None:
        self.position = position
        self.caught_up = False
        self._connection = connection
        self._stream = stream
        self._subject = subject
        self._headers_only = headers_only
        self._puller: Puller | None = None
        self._listening = contextlib.AsyncExitStack()
        self._consumer_seq = 0

    async def read(self, most: int = 256) -> list[Stored]:
        """The next messages. It returns none when it starts with nothing to read, and about once a second."""
        if self._puller is None:
            self._puller = await self._start()
            if self.caught_up:
                return []
        puller, messages = self._puller, []
        for message in await puller.fetch(most):
            if message.consumer_seq != self._consumer_seq + 1:
                puller.silent = True
                break
            self._consumer_seq += 1
            if message.seq > self.position:
                self.position = message.seq
                messages.append(message)
        puller.silent |= puller.missed  # no later message would show the gap that a lost last one leaves
        self.caught_up = not (puller.silent or puller.unanswered) and (not messages or messages[-1].pending == 0)
        if puller.silent:
            await self.close()
        return messages

    async def _start(self) -> Puller:
        retries = self._connection.retries()
        while True:
            name = secrets.token_hex(16)
            try:
                info = await self._create(name)
                break
            except jetstream.ApiError as error:
                # A cluster refuses in several ways while it has no peer to place the consumer on.
                await retries.pause(BrokerUnavailable(str(error)))
            except BrokerUnavailable as error:
                # It may have been placed on a node that has just died, where the same name would be sent again.
                await retries.pause(error)
        puller = Puller(self._connection, self._stream, name)
        await self._listening.enter_async_context(puller.listening())
        self._consumer_seq = 0
        self.caught_up = info.num_pending == 0
        return puller

    async def _create(self, name: str) -> ConsumerInfo:
        config = {
            "name": name,
            "filter_subject": self._subject,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.position + 1,
            "ack_policy": "none",
            "headers_only": self._headers_only,
            "inactive_threshold": 30 * NS,
            "mem_storage": True,
            "num_replicas": 1,
        }
        subject = f"$JS.API.CONSUMER.CREATE.{self._stream}.{name}.{self._subject}"
        request = msgspec.json.encode({"stream_name": self._stream, "config": config})
        return await jetstream.call_once(self._connection, subject, request, ConsumerInfo)

    async def close(self) -> None:
        puller, self._puller = self._puller, None
        await self._listening.aclose()
        if puller:
            # The server ignores a request that has no reply subject, though nobody awaits this one's.
            subject = f"$JS.API.CONSUMER.DELETE.{self._stream}.{puller.consumer}"
            await self._connection.send(subject, reply=self._connection.new_inbox())


@contextlib.asynccontextmanager
async def reading(
    connection: Connection, stream: str, subject: str, position: int = 0, *, headers_only: bool = False
) -> AsyncIterator[Reader]:
    reader = Reader(connection, stream, subject, position, headers_only)
    try:
        yield reader
    finally:
        await reader.close()
