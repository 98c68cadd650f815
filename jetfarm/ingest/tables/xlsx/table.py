"""A workbook as a table: which sheet, under which header."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.header import FIRST_ROWS, Header, find_header
from jetfarm.ingest.tables.rows import ReadOptions, Row, Table, folded
from jetfarm.ingest.tables.xlsx import workbook
from jetfarm.ingest.tables.xlsx.archive import Archive, Refused, opened
from jetfarm.ingest.tables.xlsx.sheet import ROW_CHARACTERS, SheetReader, SheetRow, Stored, letters
from jetfarm.ingest.tables.xlsx.workbook import Sheet, Workbook

_SHEETS_LISTED = 20
_CONTINUED = re.compile(r"(.*) \(continued ([0-9]{1,5})\)", re.DOTALL)


class SheetCells(dict[str, object]):
    """Plain values for every other format, and beside them what only another workbook can keep."""

    __slots__ = ("stored",)
    stored: dict[str, Stored]


@dataclass(frozen=True, slots=True)
class _Top:
    rows: list[tuple[int, Sequence[str]]]  # as text, all equally wide
    may_widen: bool  # further down, by the sheet's own account


def continuation(column: str, part: int) -> str:
    """The heading under which a value that is too long for one cell goes on. Reading joins the parts again."""
    return f"{column} (continued {part})"


def read(open_file: Callable[[], BinaryIO], name: str, options: ReadOptions) -> Table:
    with opened(open_file, name) as archive:
        book = workbook.load(archive)
        sheet = _named(book.sheets, options.sheet) if options.sheet is not None else _only(archive, book, options)
        title = f"{name}, sheet {sheet.name!r}" if len(book.sheets) > 1 else name
        top = _top(archive, book, sheet, options.header_row or 1)
        width = max(max(row.values) + 1 for row in SheetReader(archive, book, sheet).rows()) if top.may_widen else 0
        header = find_header(top.rows, title, options, width=width)
        return _SheetTable(open_file, name, title, archive.fingerprint, book, sheet, header, top.rows[header.index][0])


class _SheetTable:
    def __init__(
        self,
        open_file: Callable[[], BinaryIO],
        name: str,
        title: str,
        fingerprint: int,
        book: Workbook,
        sheet: Sheet,
        header: Header,
        header_row: int,
    ) -> None:
        self.name = name
        self._open_file, self._title, self._fingerprint = open_file, title, fingerprint
        self._book, self._sheet, self._header_row = book, sheet, header_row
        self._keys = header.columns
        self._continued = _continued(header.columns)
        self.columns = [key for key in header.columns if key not in self._continued]
        self._blanks = dict.fromkeys(header.columns, cells.BLANK)

    def rows(self) -> Iterator[Row]:
        with opened(self._open_file, self.name) as archive:
            if archive.fingerprint != self._fingerprint:  # its cells would point into the old one's strings
                raise Refused("the workbook changed while it was being read. Run the command again.")
            for row in SheetReader(archive, self._book, self._sheet).rows():
                if row.number > self._header_row:
                    yield self._row(row)

    def place(self, row: Row) -> str:
        return f"{self._title}, row {row.line:,}"

    def _row(self, row: SheetRow) -> Row:
        keys, found, fault = self._keys, SheetCells(self._blanks), row.fault
        for column, value in row.values.items():
            if column < len(keys):
                found[keys[column]] = value
            elif not fault and str(value).strip():
                fault = f"The cell {letters(column)}{row.number} is under no heading. Name its column, or empty it."
        found.stored = {keys[column]: stored for column, stored in row.stored.items() if column < len(keys)}
        for key, first in self._continued.items():
            if (rest := found.pop(key)) is not cells.BLANK:
                found[first] = f"{cells.text(found[first])}{cells.text(rest)}"
                found.stored.pop(first, None)
        return Row(row.number, found, fault)


def _continued(keys: Sequence[str]) -> dict[str, str]:
    """Each column that continues an earlier one, in order, with that one."""
    parts: dict[str, int] = {}
    continued = {}
    for key in keys:
        if (match := _CONTINUED.fullmatch(key)) and parts.get(match[1]) == int(match[2]) - 1:
            parts[match[1]] += 1
            continued[key] = match[1]
        else:
            parts[key] = 1
    return continued


def _top(archive: Archive, book: Workbook, sheet: Sheet, first_row: int) -> _Top:
    reader, characters, cut_short = SheetReader(archive, book, sheet), 0, False
    found: dict[int, dict[int, str]] = {}
    for row in reader.rows():
        if row.number >= first_row:
            found.setdefault(row.number - 1, {})  # one empty row stands for a gap of any height
            found[row.number] = {column: cells.text(value) or "" for column, value in row.values.items()}
            characters += sum(map(len, found[row.number].values()))
            if cut_short := len(found) > FIRST_ROWS or characters > ROW_CHARACTERS:
                break
    width = max((max(texts) + 1 for texts in found.values() if texts), default=0)
    rows: list[tuple[int, Sequence[str]]] = [
        (number, [texts.get(column, "") for column in range(width)]) for number, texts in found.items() if number
    ]
    return _Top(rows, cut_short and reader.claimed_width > width)


def _named(sheets: list[Sheet], name: str) -> Sheet:
    named = [sheet for sheet in sheets if sheet.name == name]
    named += [sheet for sheet in sheets if folded(sheet.name) == folded(name)]
    named += [sheet for number, sheet in enumerate(sheets, 1) if str(number) == name]
    if not named:
        raise Refused(f"no sheet is named {name!r}. Pass --sheet with one of: {_listed(sheets)}.")
    return named[0]


def _only(archive: Archive, book: Workbook, options: ReadOptions) -> Sheet:
    filled = [sheet for sheet in book.sheets if not sheet.hidden and _has_data(archive, book, sheet)]
    if len(filled) == 1:
        return filled[0]
    if not filled:
        if hidden := [sheet for sheet in book.sheets if sheet.hidden and _has_data(archive, book, sheet)]:
            raise Refused(f"only hidden sheets hold data. Pass --sheet with one of: {_listed(hidden)}.")
        raise Refused("the workbook is empty.")
    fitting = [sheet for sheet in filled if _has_wanted(archive, book, sheet, options)]
    if len(fitting) == 1:
        return fitting[0]
    wanted = ", ".join(map(repr, options.wanted))
    cause = "hold data" if fitting else f"hold data, and none has the columns that the run reads ({wanted})"
    raise Refused(f"several sheets {cause}. Pass --sheet with one of: {_listed(fitting or filled)}.")


def _has_data(archive: Archive, book: Workbook, sheet: Sheet) -> bool:
    return any(SheetReader(archive, book, sheet).rows())


def _has_wanted(archive: Archive, book: Workbook, sheet: Sheet, options: ReadOptions) -> bool:
    rows = _top(archive, book, sheet, options.header_row or 1).rows
    names: Sequence[str]
    try:
        names = find_header(rows, sheet.name, options).columns
    except BadInput:  # which is raised again, with the file's name, if this sheet is chosen
        names = [text for _, texts in rows for text in texts]
    return set(map(folded, options.wanted)) <= set(map(folded, names))


def _listed(sheets: list[Sheet]) -> str:
    names = [f"{sheet.name[:80]!r}{' (hidden)' if sheet.hidden else ''}" for sheet in sheets[:_SHEETS_LISTED]]
    return ", ".join(names) + (", ..." if len(sheets) > _SHEETS_LISTED else "")
