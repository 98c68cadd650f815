"""Reading JSON Lines. Cells stay as they were typed, so `1e5` and a 20-digit id come back unchanged."""

import codecs
import json
import re
from collections.abc import Iterator

import msgspec

from jetfarm.ingest.tables import limits
from jetfarm.ingest.tables.rows import Row
from jetfarm.ingest.tables.text import Text

STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'

_decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_TOKEN = re.compile(STRING + rb"|[][{}]", re.DOTALL)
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
    if len(data) > limits.ROW_BYTES:
        return Row(number, {}, f"{subject} is longer than the limit of {limits.ROW_BYTES:,} bytes.")
    if len(data) > 2 * limits.NESTING and _too_deep(data):
        return Row(number, {}, f"{subject} is nested deeper than the limit of {limits.NESTING} levels.")
    try:
        if not data.isascii():
            data.decode()
            data = data.removeprefix(codecs.BOM_UTF8)  # files that were joined keep theirs
        cells = _decode(data)
    except UnicodeError:
        return Row(number, {}, text.undecodable.replace("The line", subject))
    except (msgspec.DecodeError, RecursionError) as error:
        if (lenient := _lenient(data.decode())) is None:
            return Row(number, {}, f"{subject} is not a JSON object: {_OFFSET.sub('', str(error))}.")
        cells = lenient
    if len(cells) > limits.COLUMNS:
        return Row(number, {}, f"{subject} has more than the limit of {limits.COLUMNS:,} columns.")
    return Row(number, cells)


def _too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= limits.NESTING:
        return False
    depth = 0
    for token in _TOKEN.finditer(data):
        first = data[token.start()]
        depth += (first in b"[{") - (first in b"]}")
        if depth > limits.NESTING:
            return True
    return False


def _lenient(data: str) -> dict[str, msgspec.Raw] | None:
    """Common writers emit NaN and halves of surrogate pairs, which matter only in a column that the run reads."""
    decoder = json.JSONDecoder(parse_int=str)
    try:
        if not isinstance(decoder.decode(data), dict):
            return None
        cells, at = {}, data.index("{") + 1
        while data[at := _skip(data, at)] != "}":
            column, at = decoder.raw_decode(data, at)
            column.encode()
            start = _skip(data, at)
            _, at = decoder.raw_decode(data, start)
            cells[column] = msgspec.Raw(data[start:at].encode())
    except (ValueError, RecursionError):
        return None
    return cells


def _skip(data: str, at: int) -> int:
    gap = _GAP.match(data, at)
    return gap.end() if gap else at
