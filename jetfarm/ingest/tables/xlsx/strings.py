"""Text in a workbook: its escapes, and the table of strings that cells point into."""

import os
import re
import struct
import sys
import tempfile
import weakref

from jetfarm.ingest.tables.xlsx.archive import Archive, Attributes, Handler, Refused, damaged, past_limit

CELL_CHARACTERS = 1 << 20  # in reading; spreadsheets themselves stop at 32,767
MEMORY_BYTES = 32 << 20

_NOT_XML = "\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff"
# An underscore is escaped where it would read as the start of an escape, also one that the next escape would close.
_SPECIAL = re.compile(f"[&<>\r{_NOT_XML}]|_(?=x[0-9A-Fa-f]{{4}}[_{_NOT_XML}])")
_MAYBE_SPECIAL = re.compile(f"[&<>\r_{_NOT_XML}]")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}
_ESCAPE = re.compile("_x(?i:(D[89AB][0-9A-F]{2})_(?-i:_x)(D[C-F][0-9A-F]{2})|(?!D[89A-F])([0-9A-F]{4}))_")
_SPAN = struct.Struct("<QQ")


def escaped(text: str) -> str:
    if not _MAYBE_SPECIAL.search(text):
        return text
    return _SPECIAL.sub(lambda match: _ENTITIES.get(match[0]) or f"_x{ord(match[0]):04X}_", text)


def unescaped(text: str) -> str:
    """Half a surrogate pair is no character, so its escape stays as it stands."""
    if "_x" not in text:
        return text
    return _ESCAPE.sub(lambda match: bytes.fromhex("".join(match.groups(""))).decode("utf-16-be"), text)


def too_long() -> Refused:
    return past_limit(f"a cell is longer than the limit of {CELL_CHARACTERS:,} characters")


class SharedStrings:
    """The first in memory and the rest on disk. Writers list them by first use, so the common ones come early."""

    def __init__(self) -> None:
        self._first: list[str] = []
        self._room_bytes = MEMORY_BYTES
        self._rest: _OnDisk | None = None

    def load(self, archive: Archive, part: str) -> None:
        items = _Items()
        for _ in archive.parse(part, items):
            for text in items.done:
                if self._rest is not None:
                    self._rest.add(text)
                    continue
                self._first.append(text)
                self._room_bytes -= sys.getsizeof(text) + 8
                if self._room_bytes < 0:
                    self._rest = _OnDisk()
            items.done.clear()
        if self._rest is not None:
            self._rest.flush()

    def at(self, index: int) -> str:
        if 0 <= index < len(self._first):
            return self._first[index]
        if self._rest is None or not 0 <= index - len(self._first) < self._rest.count:
            raise damaged("a cell points to a text that is not there")
        return self._rest.at(index - len(self._first))


class _OnDisk:
    """Its files have no names, so nothing is left of them however the process ends."""

    def __init__(self) -> None:
        self._texts, self._spans = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        for file in (self._texts, self._spans):
            weakref.finalize(self, file.close)
        self.count = self._end = 0

    def add(self, text: str) -> None:
        size = self._texts.write(text.encode())
        self._spans.write(_SPAN.pack(self._end, size))
        self._end += size
        self.count += 1

    def flush(self) -> None:
        self._texts.flush()
        self._spans.flush()

    def at(self, index: int) -> str:
        start, size = _SPAN.unpack(os.pread(self._spans.fileno(), _SPAN.size, index * _SPAN.size))
        return os.pread(self._texts.fileno(), size, start).decode()


class _Items(Handler):
    """Joins the runs of rich text, and leaves out the phonetic hints (rPh) that Japanese text carries."""

    def __init__(self) -> None:
        super().__init__()
        self.done: list[str] = []
        self._text = ""
        self._taking = self._phonetic = False

    def start(self, tag: str, attributes: Attributes) -> None:
        self.depth += 1
        tag = self.local[tag]
        if tag == "t":
            self._taking = not self._phonetic
        elif tag == "rPh":
            self._phonetic = True

    def end(self, tag: str) -> None:
        self.depth -= 1
        self._taking = False
        tag = self.local[tag]
        if tag == "si":
            self.done.append(unescaped(self._text))
            self._text = ""
        elif tag == "rPh":
            self._phonetic = False

    def text(self, piece: str) -> None:
        if self._taking:
            self._text += piece
            if len(self._text) > CELL_CHARACTERS:
                raise too_long()
