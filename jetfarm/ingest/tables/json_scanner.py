"""Finding where the values of a JSON document begin and end, without holding the document or parsing them."""

import re
from collections.abc import Iterator

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import limits
from jetfarm.ingest.tables.jsonl import STRING, TOKEN

_SPACE = re.compile(rb"(?:\s|\xef\xbb\xbf)*+")
_GAP = re.compile(rb"(?:[\s,]|\xef\xbb\xbf)*+")
_SCALAR = re.compile(rb"[^,\]}\r\n]*")
_TEXT = re.compile(STRING + rb'|"[^\r\n]*')
_QUICK_BYTES = 64 * 1024


def _object(levels: int) -> bytes:
    inner = STRING + (b"|" + _object(levels - 1) if levels > 1 else b"")
    return rb'\{[^{}"]*+(?:(?:' + inner + rb')[^{}"]*+)*\}'


_QUICK = re.compile(rb"[\s,]*+(" + _object(4) + rb")")  # most rows, in one step


class TooLong(BadInput):
    pass


class Scanner:
    def __init__(self, blocks: Iterator[bytes], name: str) -> None:
        self._blocks = blocks
        self._name = name
        self._buffer = b""
        self._at = 0
        self._counted = 0
        self._line = 1
        self._dropped = 0
        self._start = 0  # of the last value, in the buffer

    @property
    def offset(self) -> int:
        return self._dropped + self._at

    def line(self, *, of_value: bool = False) -> int:
        """Of the last value's start, or of what comes next. It only moves on."""
        until = max(self._start if of_value else self._at, self._counted)
        count = self._buffer.count
        span = self._counted, until
        self._line += count(b"\n", *span) + count(b"\r", *span) - count(b"\r\n", self._counted, until + 1)
        self._counted = until
        return self._line

    def peek(self, *, past_commas: bool = False) -> bytes:
        """The next byte that is not a space; none at the end."""
        while True:
            self._at = _end(_GAP if past_commas else _SPACE, self._buffer, self._at)
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def take(self, expected: bytes) -> None:
        if self.peek() != expected:
            raise self.broken(f"{expected.decode()!r} should come here" if self.peek() else "the file is cut short")
        self._at += 1

    def broken(self, cause: str) -> BadInput:
        return BadInput(
            f"{self._name}, line {self.line():,}: the JSON is broken: {cause}. Mend it, or export it again."
        )

    def elements(self) -> Iterator[bytes]:
        """Of the array that comes next."""
        self.take(b"[")
        while True:
            if quick := _QUICK.match(self._buffer, self._at, self._at + _QUICK_BYTES):
                self._start, self._at = quick.span(1)
                yield quick[1]
            elif self.peek(past_commas=True) in (b"]", b""):
                return self.take(b"]")
            else:
                yield self.value()

    def value(self) -> bytes:
        """The next one, well-formed or not."""
        first = self.peek()
        if first in (b"{", b"["):
            size = self._nested()
        else:
            pattern = _TEXT if first == b'"' else _SCALAR
            while _end(pattern, self._buffer, self._at) == len(self._buffer) and self._fill():
                pass
            size = max(_end(pattern, self._buffer, self._at) - self._at, len(first))
        self._start = self._at
        self._at += size
        return self._buffer[self._start : self._at]

    def _nested(self) -> int:
        """Its size. One that lacks its closing brace ends where the next row begins a line, or the array ends."""
        opened = bytearray()
        size = 0
        while True:
            buffer, start = self._buffer, self._at
            for token in TOKEN.finditer(buffer, start + size):
                at, first = token.start(), buffer[token.start()]
                if first == ord('"'):
                    if token.end() == len(buffer):
                        break  # the next block may hold more of it
                elif first in b"[{":
                    if first == ord("{") and opened.endswith(b"{") and _begins_row(buffer[max(start, at - 200) : at]):
                        return at - start
                    opened.append(first)
                    if len(opened) > 100 * limits.NESTING:
                        raise self.broken(f"it is nested deeper than the limit of {limits.NESTING} levels")
                elif first == ord("]") and b"[" not in opened:
                    return at - start
                else:
                    del opened[max(opened.rfind(b"[" if first == ord("]") else b"{"), 0) :]
                    if not opened:
                        return token.end() - start
                size = token.end() - start
            if not self._fill():
                raise self.broken("what opens here is never closed, so the file may be cut short")

    def _fill(self) -> bool:
        """At least doubles what is at hand, so that a long value is not searched again for each block."""
        kept = len(self._buffer) - self._at
        if kept > limits.ROW_BYTES:
            raise TooLong(
                f"{self._name}, line {self.line():,}: a row is longer than the limit of {limits.ROW_BYTES:,} bytes, "
                "or is never closed. Mend or remove it."
            )
        blocks, size = [], 0
        for block in self._blocks:
            blocks.append(block)
            size += len(block)
            if size >= min(kept, limits.ROW_BYTES - kept) and not block.endswith(b"\r"):
                break
        if blocks:
            self.line()
            self._buffer = b"".join([self._buffer[self._at :], *blocks])
            self._dropped += self._at
            self._at = self._counted = self._start = 0
        return bool(blocks)


def _end(pattern: re.Pattern[bytes], buffer: bytes, at: int) -> int:
    found = pattern.match(buffer, at)
    return found.end() if found else at


def _begins_row(before: bytes) -> bool:
    """Inside an object, a brace belongs after a colon."""
    return before.rstrip(b" \t").endswith((b"\n", b"\r")) and not before.rstrip().endswith(b":")
