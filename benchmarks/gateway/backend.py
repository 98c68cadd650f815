"""An OpenAI server that does nothing: `python -m benchmarks.gateway.backend PORT`.

Its bytes are made once. A stream has the events that the gateway sends for the idle engine's answer.
"""

import asyncio
import sys
from typing import cast

import httptools
import msgspec

from benchmarks.gateway.clients import ANSWER, SHAPE
from benchmarks.load.jobs import MODEL
from jetfarm.cli import loop

_USAGE = {"prompt_tokens": SHAPE.prompt, "completion_tokens": SHAPE.answer, "total_tokens": SHAPE.prompt + SHAPE.answer}
_MESSAGE = {"role": "assistant", "content": ANSWER}


def _json(kind: str, *choices: dict[str, object], **more: object) -> bytes:
    head = {"id": "chatcmpl-0", "object": kind, "created": 0, "model": MODEL}
    return msgspec.json.encode({**head, "choices": [{"index": 0, **each} for each in choices], **more})


def _response(content_type: bytes, body: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b" % (content_type, len(body), body)


_EVENTS = (
    _json("chat.completion.chunk", {"delta": _MESSAGE, "finish_reason": None}),
    _json("chat.completion.chunk", {"delta": {}, "finish_reason": "stop"}),
    _json("chat.completion.chunk", usage=_USAGE),
    b"[DONE]",
)
_STREAM = _response(b"text/event-stream", b"".join(b"data: %b\n\n" % event for event in _EVENTS))
_WHOLE = _response(
    b"application/json", _json("chat.completion", {"message": _MESSAGE, "finish_reason": "stop"}, usage=_USAGE)
)


class _Asked(msgspec.Struct):
    stream: bool = False


_decode = msgspec.json.Decoder(_Asked).decode


class _Answering(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)
        self._body = b""

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        self._body += piece

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        self._transport.write(_STREAM if body and _decode(body).stream else _WHOLE)


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(_Answering, "127.0.0.1", port, backlog=4096)
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    loop.run(serve(int(sys.argv[1])))
