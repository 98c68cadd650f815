"""Reading JSON Lines. Cells stay as they were typed, so `1e5` and a 20-digit id come back unchanged."""

import codecs
import json
import re
from collections.abc import Iterator

import msgspec

from jetfarm.ingest.tables import limits
from jetfarm.ingest.tables.encodings import is_utf8
from jetfarm.ingest.tables.rows import Row
from jetfarm.ingest.tables.text import Text

STRING = rb'"[^"\\\r\n]*+(?:\\[^\r\n][^"\\\r\n]*+)*+"'

_decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
TOKEN = re.compile(STRING + rb'|"[^\r\n]*|[][{}]')  # a string ends on its line, closed or not
_TOO_WIDE = f"has more than the limit of {limits.COLUMNS:,} columns"
_QUOTED_BYTES = 200
_GAP = re.compile(r"[\s:,]*")
_OFFSET = re.compile(r" \(byte \d+\)")  # which would make each fault a cause of its own in the summary


class JsonLines:
    columns = None

    def __init__(self, text: Text) -> None:
        self.name = text.name
        self.text = text

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(self.text.lines(), 1):
            if not line.isspace():
                yield parse_row(number, line, self.text)

    def place(self, row: Row) -> str:
        return f"{self.name}, line {row.line:,}"


def parse_row(number: int, data: bytes, text: Text, subject: str = "The line") -> Row:
    if len(data) > 2 * limits.NESTING and (excess := _excess(data)):
        return Row(number, {}, f"{subject} {excess}.")
    if not data.isascii():
        if not is_utf8(data):
            return Row(number, {}, text.undecodable(subject))
        data = data.removeprefix(codecs.BOM_UTF8)  # files that were joined keep theirs
    try:
        cells = _decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        if (lenient := _lenient(data)) is None:
            # The summary groups errors by how they begin, so the row's own text comes last.
            cause = f"{subject} is not a JSON object, so the output has none of its cells. The parser says"
            return Row(number, {}, f"{cause}: {_OFFSET.sub('', str(error))}. Its text is {_quoted(data)}.")
        cells = lenient
    return Row(number, cells) if len(cells) <= limits.COLUMNS else Row(number, {}, f"{subject} {_TOO_WIDE}.")


def _quoted(data: bytes) -> str:
    start = data[:_QUOTED_BYTES].decode(errors="ignore").strip()
    return repr(start) + (" and more" if len(data.rstrip()) > _QUOTED_BYTES else "")


def _excess(data: bytes) -> str | None:
    """What is past a limit, found before parsing spends memory or stack on it."""
    if len(data) > limits.ROW_BYTES:
        return f"is longer than the limit of {limits.ROW_BYTES:,} bytes"
    if data.count(b"[") + data.count(b"{") <= limits.NESTING and len(data) <= limits.FRAME_BYTES:
        return None
    depth = strings = 0
    for token in TOKEN.finditer(data):
        first = data[token.start()]
        depth += (first in b"[{") - (first in b"]}")
        strings += depth == 1 and first == ord('"')
        if depth > limits.NESTING:
            return f"is nested deeper than the limit of {limits.NESTING} levels"
        if strings > 2 * limits.COLUMNS:
            return _TOO_WIDE
    return None


def _lenient(data: bytes) -> dict[str, msgspec.Raw] | None:
    """Common writers emit NaN and halves of surrogate pairs, which matter only in a column that the run reads."""
    decoder = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=lambda _: {})  # only places matter
    source = data.decode("latin-1")  # a character for each byte
    try:
        if not isinstance(decoder.decode(source), dict):
            return None
        cells, at = {}, source.index("{") + 1
        while source[start := _skip(source, at)] != "}":
            _, at = decoder.raw_decode(source, start)
            column = msgspec.json.decode(data[start:at], type=str)
            start = _skip(source, at)
            _, at = decoder.raw_decode(source, start)
            cells[column] = msgspec.Raw(data[start:at])
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return cells


def _skip(data: str, at: int) -> int:
    gap = _GAP.match(data, at)
    return gap.end() if gap else at
