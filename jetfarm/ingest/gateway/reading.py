"""A request's body, within limits that hold while it is read."""

import asyncio
import json
import re
from collections.abc import AsyncIterator

import msgspec
from starlette.requests import ClientDisconnect, Request

from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.protocol import limits

JSON_BYTES = limits.BODY_BYTES
JSON_DEPTH = 128
JSON_VALUES = 2_000_000  # each takes far more memory as an object than as text
SILENCE_S = 60.0
HELD_BYTES = 256 * 1024 * 1024  # of all the bodies that are being read

_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_SAME_BRACKETS = bytes.maketrans(b"{}", b"[]")
_decode = msgspec.json.Decoder().decode


async def pieces(request: Request, most_bytes: int) -> AsyncIterator[bytes]:
    too_large = Refusal(413, "too_large", f"The body is over the limit of {most_bytes:,} bytes.")
    stated, size = request.headers.get("content-length", ""), 0
    if stated.isdecimal() and (len(stated) > 18 or int(stated) > most_bytes):
        raise too_large
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "unsupported_encoding", "The body must not be compressed: leave out Content-Encoding.")
    source = request.stream()
    while True:
        try:
            async with asyncio.timeout(SILENCE_S):
                piece = await anext(source)
        except StopAsyncIteration:
            return
        except (ClientDisconnect, TimeoutError):
            raise Refusal(408, "incomplete_body", "The body stopped coming before its end.") from None
        if (size := size + len(piece)) > most_bytes:
            raise too_large
        yield piece


class JsonReader:
    def __init__(self) -> None:
        self._held = 0

    async def read(self, request: Request, most_bytes: int = JSON_BYTES) -> object:
        data = bytearray()
        try:
            async for piece in pieces(request, most_bytes):
                data += piece
                self._held += len(piece)
                if self._held > HELD_BYTES:
                    raise Refusal(503, "overloaded", "The gateway is reading too many large bodies.", retry_after_s=1)
        finally:
            self._held -= len(data)
        return parse(bytes(data), unicode_only=True)


def parse(data: bytes, *, unicode_only: bool = False) -> object:
    if data.count(b"[") + data.count(b"{") > JSON_DEPTH or len(data) > JSON_VALUES:
        _check_shape(_STRINGS.sub(b"", data))
    try:
        return _decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = error
    try:  # NaN and halves of surrogate pairs: reading those lets the field be refused by name
        value = json.loads(data.decode("utf-8-sig"))
    except ValueError:
        raise Refusal(400, "invalid_json", f"The body is not valid JSON: {cause}.") from None
    if unicode_only and (path := _broken_text(value)) is not None:
        param = path.removeprefix(".")[:200]
        message = f"`{param or 'body'}` holds broken Unicode: half of a surrogate pair."
        raise Refusal(400, "invalid_value", message, param=param or None)
    return value


def _broken_text(value: object) -> str | None:
    """The path of the first text or name that cannot be UTF-8."""
    if isinstance(value, str):
        return "" if _SURROGATE.search(value) else None
    if isinstance(value, dict):
        for name, member in value.items():
            if (path := "" if _SURROGATE.search(name) else _broken_text(member)) is not None:
                return f".{name}{path}"
    for index, member in enumerate(value if isinstance(value, list) else ()):
        if (path := _broken_text(member)) is not None:
            return f"[{index}]{path}"
    return None


def _check_shape(bare: bytes) -> None:
    """`bare` is JSON without its strings."""
    brackets = bare.translate(_SAME_BRACKETS, _NOT_BRACKETS)
    if bare.count(b",") + len(brackets) // 2 > JSON_VALUES:
        raise Refusal(413, "too_large", f"The body holds more than {JSON_VALUES:,} values.")
    depth = 0
    for opened in brackets.split(b"]"):
        if (depth := depth + len(opened) - 1) >= JSON_DEPTH:
            raise Refusal(400, "too_deep", f"The body is nested more than {JSON_DEPTH} levels deep.")
