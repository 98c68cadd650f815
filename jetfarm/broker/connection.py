"""One connection to NATS, with requests that outlast reconnects and leader elections."""

import asyncio
import contextlib
import itertools
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import nats.errors

from jetfarm.broker.client import Client
from jetfarm.broker.login import check_key_files, tls_context
from jetfarm.broker.wire import Message
from jetfarm.config import Config, NatsSettings
from jetfarm.errors import BadInput, BrokerUnavailable, JetfarmError
from jetfarm.protocol.subjects import Subjects

log = logging.getLogger(__name__)

OLDEST_SERVER = (2, 9, 10)
SMALLEST_MAX_PAYLOAD = 1024 * 1024
REQUEST_TIMEOUT_S = 3.0
TIMEOUT_SLACK_S = 0.05  # requests whose time is up within this of each other share a timer
STUCK_S = 12.0  # longer than an election


class NoResponders(BrokerUnavailable):
    """Nobody listens on the subject."""


class NotPermitted(JetfarmError):
    """The server's permissions forbid the subject."""


def public_url(url: str) -> str:
    """The URL without its password or token."""
    return re.sub(r"(^|,|//)[^/,]*@", r"\1", url)


class Connection:
    """`patience_s` is how long a call is tried again while the broker is away; None is for ever."""

    def __init__(self, url: str, names: Subjects, tenant: str | None, patience_s: float | None) -> None:
        self.url = url
        self.names = names
        self.patience_s = patience_s
        self.client = Client()
        self.closed = asyncio.Event()
        self._inbox = f"{names.inbox(tenant)}.{secrets.token_hex(8)}"
        self._counter = itertools.count()
        self._waiting: dict[str, tuple[str, asyncio.Future[Message]]] = {}
        self._loop = asyncio.get_running_loop()  # asking for it costs a system call
        self._first_error: asyncio.Future[Exception] = self._loop.create_future()
        self._due: dict[int, dict[str, asyncio.Future[Message]]] = {}  # by the timer that fails them
        self._errors = 0
        self._unstuck_s = time.monotonic()
        self._complaint = ""

    @property
    def connected(self) -> bool:
        return self.client.is_connected

    @property
    def old_cluster(self) -> bool:
        """Whether this is a cluster from before 2.11, which needs care in two ways.

        It checks an expected sequence before it agrees on the order, so two rival appends can both succeed. And a
        replica that is killed after refusing a write comes back with its sequences shifted.
        """
        if not self.client.clustered:
            return False
        version = self.client.connected_server_version
        return (version.major, version.minor) < (2, 11)

    async def open(self, login: NatsSettings) -> None:
        """Connect, or fail once every server of the URL has been tried. After that it reconnects for ever."""
        connecting = asyncio.ensure_future(self._connect(login))
        try:
            outcomes: list[asyncio.Future[Any]] = [connecting, self._first_error]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not connecting.done():
                raise self._unreachable(self._first_error.result())
            await connecting
        except JetfarmError:
            raise
        except (nats.errors.Error, OSError) as error:
            raise self._unreachable(error) from None
        except ValueError:
            raise BadInput("The NATS URL is malformed. Write it as nats://HOST:PORT.") from None
        finally:
            connecting.cancel()
        self._check_server()
        await self.client.listen(f"{self._inbox}.r.*", self._on_reply)
        with contextlib.suppress(nats.errors.Error, RuntimeError):
            for _ in range(2):  # the client's first ping overtakes the subscription, and so any refusal of it
                await self.client.flush(timeout=int(REQUEST_TIMEOUT_S))
        if "permissions violation" in str(self.client.last_error).lower():
            await self.close()
            raise NotPermitted(
                f"This NATS user may not subscribe under {self._inbox.rpartition('.')[0]}. Check the tenant."
            )

    async def _connect(self, login: NatsSettings) -> None:
        check_key_files(login)
        await self.client.connect(
            [_with_scheme(url.strip()) for url in self.url.split(",")],
            user=login.user,
            password=login.password,
            token=login.token,
            user_credentials=login.credentials,
            nkeys_seed=login.nkey_seed,
            tls=tls_context(login),
            inbox_prefix=f"{self._inbox}.c",
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.25,  # type: ignore[arg-type]
            # A frozen or cut-off server sends no reset, so only pings reveal it.
            ping_interval=1,
            max_outstanding_pings=3,
            flush_timeout=REQUEST_TIMEOUT_S,
            error_cb=self._on_error,
            disconnected_cb=self._on_disconnect,
            closed_cb=self._on_closed,
        )

    def _unreachable(self, error: Exception) -> BrokerUnavailable:
        # A name with several addresses, such as localhost, gives a plain OSError that lists each failure.
        refused = isinstance(error, ConnectionRefusedError) or "Connect call failed" in str(error)
        cause = "connection refused" if refused else str(error) or "no answer"
        return BrokerUnavailable(
            f"Cannot connect to NATS at {public_url(self.url)}: {cause.removeprefix('nats: ')}. "
            "Check the address and the login, or start a farm with `jetfarm up`."
        )

    def _check_server(self) -> None:
        version = self.client.connected_server_version
        found = (version.major, version.minor, version.patch)
        if found < OLDEST_SERVER:
            raise JetfarmError(f"nats-server {'.'.join(map(str, found))} is too old: jetfarm needs 2.9.10 or later.")
        if self.client.max_payload < SMALLEST_MAX_PAYLOAD:
            raise JetfarmError(f"The server's max_payload is {self.client.max_payload:,}: raise it to at least 1MB.")

    async def close(self) -> None:
        if self.connected:
            with contextlib.suppress(nats.errors.Error, OSError, RuntimeError):
                await self.client.flush(timeout=1)
        # The client raises if it has output for a transport that is gone; nothing can be done for that output.
        with contextlib.suppress(TimeoutError, nats.errors.Error, OSError, RuntimeError, TypeError):
            async with asyncio.timeout(2):
                await self.client.close()
        await self._on_closed()

    def new_inbox(self) -> str:
        return f"{self._inbox}.{next(self._counter)}"

    async def send(self, subject: str, data: bytes = b"", reply: str = "") -> None:
        """Publish at most once. Nothing is buffered while the broker is away: it would arrive stale."""
        if self.connected:
            await self.client.publish(subject, data, reply)

    @contextlib.asynccontextmanager
    async def listen(self, subject: str, handler: Callable[[Message], None]) -> AsyncIterator[None]:
        def on_message(message: Message) -> None:
            # A consumer can be made to deliver anywhere, but its messages keep the subject that they were stored on.
            if message.subject == subject:
                handler(message)

        self._check_open()
        subscription = await self.client.listen(subject, handler if "*" in subject else on_message)
        try:
            yield
        finally:
            with contextlib.suppress(nats.errors.Error):  # the connection has closed
                await self.client.unlisten(subscription)

    async def request(
        self,
        subject: str,
        data: bytes = b"",
        headers: dict[str, str] | None = None,
        timeout_s: float = REQUEST_TIMEOUT_S,
    ) -> Message:
        """One try. Unlike the client's own, it fails at once on a disconnect or a refused permission."""
        if not self.client.is_connected or self.closed.is_set():
            self._check_open()
            raise BrokerUnavailable(f"NATS at {public_url(self.url)} is away.")
        loop = self._loop
        reply = f"{self._inbox}.r.{next(self._counter)}"
        answer: asyncio.Future[Message] = loop.create_future()
        self._waiting[reply] = (subject, answer)
        tick = int((loop.time() + timeout_s) / TIMEOUT_SLACK_S) + 1
        due = self._due.get(tick)
        if due is None:
            due = self._due[tick] = {}
            loop.call_at(tick * TIMEOUT_SLACK_S, self._time_out, tick)
        due[reply] = answer
        try:
            await self.client.publish(subject, data, reply, headers)
            message = await answer
        finally:
            del self._waiting[reply], due[reply]
        if not message.data and message.status == "503":
            raise NoResponders(
                f"No farm answers under the prefix {self.names.prefix!r} at {public_url(self.url)}. "
                "Is JetStream on, and has a dispatcher started?"
            )
        return message

    async def request_each(self, subject: str, requests: Sequence[tuple[bytes, dict[str, str] | None]]) -> list[bytes]:
        """One try at each body with its headers, at a fraction of `request`'s cost. No answer is an empty one."""
        answers, owed, news = [b""] * len(requests), len(requests), asyncio.Event()
        inbox = self.new_inbox()

        def on_answer(message: Message) -> None:
            nonlocal owed
            answers[int(message.subject.rpartition(".")[2])] = message.data
            owed -= 1
            if not owed:
                news.set()

        with contextlib.suppress(TimeoutError, nats.errors.Error):
            async with self.listen(f"{inbox}.*", on_answer):
                for number, (data, headers) in enumerate(requests):
                    if not self.client.is_connected:
                        return answers
                    await self.client.publish(subject, data, f"{inbox}.{number}", headers)
                async with asyncio.timeout(REQUEST_TIMEOUT_S):
                    await news.wait()
        return answers

    def retries(self) -> "Retries":
        return Retries(self, self.patience_s)

    async def unstick(self, error: Exception) -> None:
        """Say that a call keeps failing, and try another server: this one may be cut off from its cluster."""
        if time.monotonic() - self._unstuck_s > STUCK_S:
            self._unstuck_s = time.monotonic()
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.warning("%s Still trying.", error)
            if self.connected and "," in self.url:
                await self.client.force_reconnect()

    def _check_open(self) -> None:
        if self.closed.is_set():
            raise BrokerUnavailable(f"The connection to NATS at {public_url(self.url)} is closed.")

    def _fail(self, answer: asyncio.Future[Message], cause: str) -> None:
        if not answer.done():
            answer.set_exception(BrokerUnavailable(f"NATS at {public_url(self.url)} {cause}."))

    def _time_out(self, tick: int) -> None:
        for answer in self._due.pop(tick).values():
            self._fail(answer, "did not answer in time")

    def _on_reply(self, message: Message) -> None:
        waiting = self._waiting.get(message.subject)
        if waiting and not waiting[1].done():
            waiting[1].set_result(message)

    async def _on_error(self, error: Exception) -> None:
        text = str(error).lower()
        if "permissions violation" in text:
            for subject, answer in self._waiting.values():
                if f'{subject.lower().removeprefix("$js")}"' in text and not answer.done():
                    answer.set_exception(NotPermitted(f"This NATS user may not publish to {subject}."))
            log.info("%s", error)
            return
        log.debug("NATS: %r", error)
        self._errors += 1
        if self._errors > self.url.count(",") and not self._first_error.done():
            self._first_error.set_result(error)

    async def _on_disconnect(self) -> None:
        if not self.client.is_closed:
            log.info("Lost NATS at %s; reconnecting.", public_url(self.url))
        for _, answer in self._waiting.values():
            self._fail(answer, "is away")

    async def _on_closed(self) -> None:
        self.closed.set()


@contextlib.asynccontextmanager
async def connected(url: str, config: Config, patience_s: float | None) -> AsyncIterator[Connection]:
    """A connection for a role or an operator's command, which no tenant owns."""
    connection = Connection(url, Subjects(config.prefix), None, patience_s)
    await connection.open(config.nats)
    try:
        yield connection
    finally:
        await connection.close()


class Retries:
    """The pauses between tries of one call."""

    def __init__(self, connection: Connection, patience_s: float | None) -> None:
        self._connection = connection
        self._patience_s = patience_s
        self._since_s = time.monotonic()
        self._pause_s = 0.02

    async def pause(self, error: Exception) -> None:
        """Wait for the next try, or raise `error` if there is to be none."""
        spent = self._patience_s is not None and time.monotonic() - self._since_s >= self._patience_s
        if spent or self._connection.closed.is_set():
            raise error
        if isinstance(error, BrokerUnavailable) and time.monotonic() - self._since_s > STUCK_S:
            await self._connection.unstick(error)
        await asyncio.sleep(self._pause_s)
        self._pause_s = min(self._pause_s * 2, 0.5)


def _with_scheme(url: str) -> str:
    url = url if "://" in url else f"nats://{url}"
    return url if re.search(r":\d+/?$", url) else f"{url.rstrip('/')}:4222"
