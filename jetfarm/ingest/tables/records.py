"""Cutting lines of CSV or TSV into cells, so that a quote left open costs one row and not the rest of the file."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import limits

NO_DELIMITER = "\ud800"  # no decoded text holds it

UNCLOSED = "A quote opens a cell and never closes it."
UNDECODABLE = "undecodable"

_LONG_ROW = f"The row is longer than the limit of {limits.ROW_BYTES:,} bytes."
_LONG_CELL = f"A cell is longer than the limit of {limits.CELL_BYTES:,} bytes."
_SHORT_BYTES = 100_000  # the csv module takes cells up to 131,072, by a setting that is the whole process's

_REST_OF_CELL = re.compile(rb'(?:[^"]++|"")*+"')
_NUMBERED = re.compile(rb'([^\d"]{0,40})(\d{1,20})')

Record = tuple[int, list[str], str | None]  # its first line, its cells, its fault


class _Quoted(NamedTuple):
    end: int  # of the closing quote in the last line taken; -1 if there is none
    lines: list[bytes]  # taken beyond the one in which it opens


class Records:
    """Empty lines are records too. `width` is how many cells a row should have, or 0 if that is not yet known."""

    def __init__(self, lines: Iterable[bytes], delimiter: str, name: str, *, first: int = 1, width: int = 0) -> None:
        self._lines = iter(lines)
        self._returned: deque[bytes] = deque()
        self._delimiter = delimiter
        self._mark = delimiter.encode(errors="surrogatepass") if delimiter != NO_DELIMITER else b"\r\r"
        self._name = name
        self._first = first
        self._width = width

    def __iter__(self) -> Iterator[Record]:
        delimiter, returned, lines, number = self._delimiter, self._returned, self._lines, self._first
        dialect = csv.reader((), delimiter=delimiter, strict=True).dialect
        while line := returned.popleft() if returned else next(lines, b""):
            cells = None
            if len(line) < _SHORT_BYTES:
                try:
                    text = line.decode().rstrip("\r\n")
                    cells = next(csv.reader((text,), dialect)) if '"' in text else text.split(delimiter)
                except (UnicodeError, csv.Error):
                    pass
            if cells is not None:
                yield number, cells, None
                number += 1
            else:
                record, more = self._record(number, line)
                yield record
                number += 1 + more

    def _record(self, number: int, line: bytes) -> tuple[Record, int]:
        """With how many further lines it took."""
        if len(line) > limits.ROW_BYTES:
            return (number, [], _LONG_ROW), 0
        cells, taken, fault = self._cut(number, line, look_ahead=True)
        if (
            taken
            and self._width
            and (self._count_on([line, *taken]) if len(cells) == self._width else self._are_rows(taken))
        ):
            # Two stray quotes happened to pair up.
            self._returned.extendleft(reversed(taken))
            cells, taken, fault = self._cut(number, line, look_ahead=False)
        if fault and self._delimiter == "\t" and len(cells) == self._width:
            fault = None  # much TSV knows no quoting, and there a quote is a character like any other
        if any(len(cell) > limits.CELL_BYTES for cell in cells):
            cells, fault = [cell if len(cell) <= limits.CELL_BYTES else b"" for cell in cells], _LONG_CELL
        try:
            return (number, [cell.decode() for cell in cells], fault), len(taken)
        except UnicodeError:
            return (number, [cell.decode(errors="replace") for cell in cells], UNDECODABLE), len(taken)

    def _cut(self, number: int, line: bytes, *, look_ahead: bool) -> tuple[list[bytes], list[bytes], str | None]:
        cells: list[bytes] = []
        taken: list[bytes] = []
        fault, at, row_bytes = None, 0, len(line)
        while len(cells) <= limits.COLUMNS:
            plain_from = at
            cell = None
            if line.startswith(b'"', at):
                end = _closing(line, at + 1)
                if end < 0 and look_ahead and (quoted := self._follow(number + len(taken))).end >= 0:
                    *middle, last = quoted.lines
                    cell = b"".join([line[at + 1 :], *middle, last[: quoted.end]]).replace(b'""', b'"')
                    taken += quoted.lines
                    row_bytes += len(cell)
                    if row_bytes > limits.ROW_BYTES:
                        raise BadInput(f"{self._name}, line {number:,}: {_LONG_ROW} Shorten or remove it.")
                    line, at, end = last, 0, quoted.end
                elif end < 0:
                    fault = UNCLOSED
                elif self._ends_cell(line, end + 1):
                    cell = line[at + 1 : end].replace(b'""', b'"')
                plain_from = max(at, end)
            stop = line.find(self._mark, plain_from)
            # A cell such as `"Great" value` was never quoted, and stays as typed.
            cells.append(cell if cell is not None else line[at:stop] if stop >= 0 else line[at:].rstrip(b"\r\n"))
            if stop < 0:
                return cells, taken, fault
            at = stop + len(self._mark)
        return [*cells, line[at:].rstrip(b"\r\n")], taken, fault

    def _follow(self, number: int) -> _Quoted:
        """A quote that is open at a line's end. If it does not close properly, the lines go back to be rows."""
        lines: list[bytes] = []
        size = 0
        while line := self._returned.popleft() if self._returned else next(self._lines, b""):
            lines.append(line)
            if (end := _closing(line, 0)) >= 0:
                if self._ends_cell(line, end + 1):
                    return _Quoted(end, lines)
                break
            size += len(line)
            if size > limits.CELL_BYTES or len(lines) > limits.CELL_LINES:
                if self._width and not self._are_rows(lines):
                    raise BadInput(
                        f"{self._name}, line {number:,}: a quoted cell runs past the limit of {limits.CELL_BYTES:,} "
                        f"bytes or {limits.CELL_LINES:,} lines. Close its quote, or shorten it."
                    )
                break
        self._returned.extendleft(reversed(lines))
        return _Quoted(-1, [])

    def _ends_cell(self, line: bytes, at: int) -> bool:
        while line.startswith(b" ", at) and self._mark != b" ":
            at += 1
        return at == len(line) or line.startswith((self._mark, b"\r", b"\n"), at)

    def _are_rows(self, lines: Sequence[bytes]) -> bool:
        counts = [line.count(self._mark) + 1 for line in lines[:100] if not line.isspace()]
        return 2 * counts.count(self._width) > len(counts)

    def _count_on(self, lines: Sequence[bytes]) -> bool:
        """Whether each is a whole row whose id is one more than the last. Two lines of CSV may be so by chance."""
        if self._width < 2 or len(lines) < (2 if self._delimiter == "\t" else 3):
            return False
        expected = None
        for line in lines:
            found = _NUMBERED.fullmatch(line.partition(self._mark)[0])
            if not found or line.count(self._mark) + 1 != self._width:
                return False
            if expected not in (None, (found[1], int(found[2]))):
                return False
            expected = found[1], int(found[2]) + 1
        return True


def _closing(line: bytes, at: int) -> int:
    found = _REST_OF_CELL.match(line, at)
    return found.end() - 1 if found else -1
