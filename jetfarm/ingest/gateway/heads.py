"""uvicorn's HTTP, with the limits on a request's head that it lacks."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jetfarm.ingest.gateway.refusals import Refusal

HEAD_BYTES = 64 * 1024


class Http(HttpToolsProtocol):
    _unended = 0  # bytes of a head, or of a body's trailers, that the parser is still collecting
    _upgrading = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_silent()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        for start in range(0, len(data), HEAD_BYTES):
            if not self.transport.is_closing():
                self._feed(data[start : start + HEAD_BYTES])
        if self.cycle is None or self.cycle.response_complete:
            self._close_if_silent()

    def _feed(self, data: bytes) -> None:
        self._unended += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(Refusal(400, "invalid_http", "The request is not valid HTTP."))
        except httptools.HttpParserUpgrade as upgrade:
            if self._upgrading:
                self._decline_upgrade(data[upgrade.args[0] :])
        if self._unended >= HEAD_BYTES:
            self._refuse(Refusal(431, "too_large", f"The URL and headers are over the limit of {HEAD_BYTES:,} bytes."))

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with each request, and the parser would then skip the body. So read it anew."""
        lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._upgrading, self.parser = False, httptools.HttpRequestParser(self)
        self._feed(b"\r\n".join((*lines, b"", rest)))

    def _close_if_silent(self) -> None:
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def _refuse(self, refusal: Refusal) -> None:
        if not self.transport.is_closing():
            body = bytes(refusal.response().body)
            head = b"HTTP/1.1 %d \r\ncontent-type: application/json\r\ncontent-length: %d" % (refusal.status, len(body))
            self.transport.write(b"%b\r\nconnection: close\r\n\r\n%b" % (head, body))
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._unended = 0
        self._upgrading = self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"
        if not self._upgrading:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unended = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unended = 0
        if not self._upgrading:
            super().on_message_complete()
