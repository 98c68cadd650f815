"""Responses that wait for the farm, and stop waiting when the client hangs up."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jetfarm.errors import BrokerUnavailable, InvalidJob, QueueFull
from jetfarm.ingest.gateway import refusals
from jetfarm.ingest.gateway.events import DONE, error_event
from jetfarm.ingest.gateway.refusals import Refusal

BROKER_S = 20.0  # outlasts the election of a stream's leader
# Until then a stream's headers wait for its first event, so that a job which is refused gets its own status.
HEADERS_S = 5.0
KEEP_ALIVE_S = 15.0

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


@contextlib.asynccontextmanager
async def with_the_broker() -> AsyncIterator[None]:
    """For calls that take no time unless NATS is away or full."""
    try:
        async with asyncio.timeout(BROKER_S):
            yield
    except QueueFull:
        raise Refusal(503, "queue_full", "The farm's queue is full.", retry_after_s=5) from None
    except (TimeoutError, BrokerUnavailable, InvalidJob):  # the last, if retention has just removed a large result
        raise Refusal(503, "unavailable", "The farm's broker is away or full.", retry_after_s=5) from None


class _Watched(Response):
    def __init__(self, headers: Mapping[str, str], close: Callable[[], None]) -> None:
        super().__init__()
        self._own_headers = headers
        self._close = close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work, gone = asyncio.ensure_future(self._respond(scope, receive, send)), asyncio.ensure_future(hang_up())
        try:
            pause_s = HEADERS_S
            while not (await asyncio.wait([work, gone], timeout=pause_s, return_when=asyncio.FIRST_COMPLETED))[0]:
                await self._keep_alive(send)
                pause_s = KEEP_ALIVE_S
            if work.done():
                work.result()
        finally:
            gone.cancel()
            work.cancel()
            self._close()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError

    async def _keep_alive(self, send: Send) -> None:
        pass


class Awaited(_Watched):
    def __init__(
        self, content: Callable[[], Awaitable[object]], headers: Mapping[str, str], close: Callable[[], None]
    ) -> None:
        super().__init__(headers, close)
        self._content = content

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = refusals.json_response(await self._content(), 200, self._own_headers)
        except Refusal as refusal:
            response = refusal.response()
        self._close()  # before the client can send its next request
        await response(scope, receive, send)


class EventStream(_Watched):
    def __init__(
        self, events: AsyncGenerator[bytes, None], headers: Mapping[str, str], close: Callable[[], None]
    ) -> None:
        super().__init__(headers, close)
        self._events = events
        self._begun = self._ended = False

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        last = b""
        try:
            async with contextlib.aclosing(self._events) as events:
                async for event in events:
                    if self._begun and event.endswith(DONE):
                        last = event  # it shares a write with the body's end
                    else:
                        await self._write(send, event)
        except Refusal as refusal:
            if not self._begun:
                self._ended = True
                return await refusal.response()(scope, receive, send)
            last = error_event(refusal)
        self._ended = True
        self._close()
        return await send({"type": "http.response.body", "body": last})

    async def _keep_alive(self, send: Send) -> None:
        if not self._ended:
            await self._write(send, b": waiting\n\n")

    async def _write(self, send: Send, data: bytes) -> None:
        if not self._begun:
            self._begun = True
            headers = [
                (name.encode(), value.encode()) for name, value in {**self._own_headers, **_STREAM_HEADERS}.items()
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": True})
