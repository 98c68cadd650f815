"""HTTP to the provider. Whatever goes wrong leaves here as a Fault."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping

import aiohttp
import msgspec

from jetfarm.protocol import limits
from jetfarm.protocol.traces import Trace
from jetfarm.workers.engines.upstream import faults, headers, wire
from jetfarm.workers.engines.upstream.address import Address
from jetfarm.workers.engines.upstream.faults import Blame, Fault

CONNECT_S = 10.0
ERROR_BYTES = 64 * 1024
_IDLE_S = 4.0  # uvicorn, which serves vLLM, hangs up after 5
_LAST_BYTES_S = 1.0

Payload = Mapping[str, object]
Listener = Callable[[headers.RateLimits], None]


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers={"User-Agent": "jetfarm"},  # never the key: aiohttp shows a session's headers to a proxy too
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_S),
    )


class Endpoint:
    """The provider, for one attempt. `listener` hears the rate limits of each response."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        address: Address,
        listener: Listener | None = None,
        trace: Trace | None = None,
    ) -> None:
        self._trace = trace.headers if trace else {}
        self._session = session
        self._address = address
        self._listener = listener

    async def get(self, path: str) -> bytes:
        async with self._request(path, None) as response:
            return await _whole(response)

    async def post(self, path: str, payload: Payload, shape: type[wire.R]) -> wire.R:
        async with self._request(path, payload) as response:
            return wire.decode(await _whole(response), shape)

    async def stream(self, path: str, payload: Payload, take: Callable[[wire.Event], bool]) -> None:
        """Give `take` each event until it returns false. An answer that is not a stream is one event."""
        async with self._request(path, payload) as response:
            if response.content_type == "application/json" or not payload["stream"]:
                take(wire.decode(await _whole(response), wire.Event))
                return
            splitter, ended = wire.EventSplitter(), False
            while not ended:
                data = await response.content.readany()
                ended = not data
                for event in splitter.feed(data or b"\n\n"):
                    if event == b"[DONE]":
                        await _spare_connection(response)
                        return
                    if not take(wire.decode(event, wire.Event)):
                        return

    @contextlib.asynccontextmanager
    async def _request(self, path: str, payload: Payload | None) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            data = None if payload is None else msgspec.json.encode(payload)
        except UnicodeError:
            raise Fault(Blame.JOB, "The job holds text that is not valid Unicode.", "invalid_job") from None
        try:
            # Leaving a response unread closes its connection, which is how a provider hears of an abort.
            async with self._session.request(
                "GET" if data is None else "POST",
                self._address.url(path),
                data=data,
                headers={"Content-Type": "application/json", **self._trace, **self._address.login},
                allow_redirects=False,
                proxy=self._address.proxy,
            ) as response:
                if self._listener:
                    self._listener(headers.rate_limits(response.headers, time.time()))
                await _check(response)
                yield response
        except aiohttp.ConnectionTimeoutError:
            raise Fault(Blame.UNREACHABLE, f"no connection within {CONNECT_S:g} s") from None
        except aiohttp.ClientConnectorError as error:
            raise Fault(Blame.UNREACHABLE, str(error)) from None
        except aiohttp.ClientHttpProxyError as error:
            raise Fault(Blame.UNREACHABLE, f"HTTP {error.status} from the proxy") from None
        except aiohttp.InvalidURL:
            raise Fault(Blame.SETTINGS, "its URL, or the proxy's, is not valid") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # Their texts quote the URL, and raw bytes of the answer.
            raise Fault(Blame.UNKNOWN, f"a broken connection ({type(error).__name__})") from None


async def _check(response: aiohttp.ClientResponse) -> None:
    status = response.status
    if 300 <= status < 400:
        place = response.headers.get("Location", "").partition("?")[0]
        raise Fault(Blame.SETTINGS, f"HTTP {status}, a redirect to {place}, and none is followed", status=status)
    if status >= 400:
        body = await _read(response, ERROR_BYTES)
        raise faults.from_response(status, body, headers.retry_after_s(response.headers, time.time()))
    if response.content_type == "text/html":
        raise Fault(Blame.SETTINGS, "a web page in place of an answer", status=status)


async def _whole(response: aiohttp.ClientResponse) -> bytes:
    data = await _read(response, limits.RESULT_BYTES + 1)
    if len(data) > limits.RESULT_BYTES:
        raise too_large()
    return data


def too_large() -> Fault:
    return Fault(Blame.JOB, f"The answer is over {limits.RESULT_BYTES:,} bytes. Ask for less.", "too_large")


async def _read(response: aiohttp.ClientResponse, most: int) -> bytes:
    data = bytearray()
    while len(data) < most and (piece := await response.content.read(most - len(data))):
        data += piece
    return bytes(data)


async def _spare_connection(response: aiohttp.ClientResponse) -> None:
    """A connection is used again only if its response was read to the end, which comes just after the last event."""
    with contextlib.suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_LAST_BYTES_S):
            await _read(response, ERROR_BYTES)
