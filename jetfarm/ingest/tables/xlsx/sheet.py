"""A sheet's XML as rows of typed cells, one chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time

from jetfarm.ingest.tables.xlsx import numbers, strings
from jetfarm.ingest.tables.xlsx.archive import Archive, Attributes, Handler, damaged, past_limit
from jetfarm.ingest.tables.xlsx.workbook import Sheet, Workbook

COLUMNS = 16_384
ROW_CHARACTERS = 1 << 25
_EXACT_INTEGERS = 2**53

# How a cell was stored, where its value does not tell: a number and its format, or None for an error such as #N/A.
Stored = tuple[numbers.Number, numbers.Code] | None
_Found = tuple[int, Attributes, str, str | None]  # a cell's column, attributes, text and formula


@dataclass(slots=True)
class SheetRow:
    """Columns count from 0, and empty cells are left out."""

    number: int
    values: dict[int, object]
    stored: dict[int, Stored]
    fault: str | None = None


def letters(column: int) -> str:
    return (letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


class _Columns(dict[str, int]):
    def __missing__(self, name: str) -> int:
        if not (0 < len(name) <= 3 and name.isascii() and name.isalpha()):
            raise damaged(f"a cell is in the column {name!r}")
        column = self[name] = sum((ord(each) - 64) * 26**place for place, each in enumerate(name.upper()[::-1])) - 1
        return column


class SheetReader(Handler):
    def __init__(self, archive: Archive, workbook: Workbook, sheet: Sheet) -> None:
        super().__init__()
        self.claimed_width = 0  # by the dimension record, which some writers get wrong, so it is only a hint
        self._archive, self._workbook, self._sheet = archive, workbook, sheet
        self._columns = _Columns()
        self._done: list[tuple[int, list[_Found]]] = []
        self._row: list[_Found] = []
        self._number, self._column, self._characters = 0, -1, 0
        self._attributes: Attributes = {}
        self._text = ""
        self._formula: str | None = None
        self._inside = ""
        self._phonetic = False

    def rows(self) -> Iterator[SheetRow]:
        """Those that hold anything. Shared strings are fetched a row at a time, as a chunk can point to many."""
        for _ in self._archive.parse(self._sheet.part, self):
            for number, found in self._done:
                row = self._typed(number, found)
                if row.values:
                    yield row
            self._done.clear()

    def start(self, tag: str, attributes: Attributes) -> None:
        self.depth += 1
        tag = self._inside = self.local[tag]
        if tag == "c":
            place = attributes.get("r")
            self._column = self._columns[place.rstrip("0123456789")] if place else self._column + 1
            self._attributes, self._text, self._formula = attributes, "", None
        elif tag == "row":
            self._number = int(attributes["r"]) if "r" in attributes else self._number + 1
            self._column, self._characters = -1, 0
        elif tag == "f":
            self._formula = ""
        elif tag == "is":
            self._text = ""  # some writers give it in <v> as well
        elif tag == "rPh":
            self._phonetic = True
        elif tag == "dimension":
            last = attributes.get("ref", "").rpartition(":")[2].rstrip("0123456789")
            self.claimed_width = self._columns[last] + 1 if last.isascii() and last.isalpha() and len(last) < 4 else 0

    def end(self, tag: str) -> None:
        self.depth -= 1
        self._inside = ""
        tag = self.local[tag]
        if tag == "c":
            if self._text or self._formula is not None:
                if self._column >= COLUMNS or len(self._row) >= COLUMNS:
                    raise damaged(f"row {self._number:,} has over {COLUMNS:,} columns")
                kept = self._attributes
                if len(kept) > 3 or len(self._row) > 255:  # a wide row must not hold on to attributes of any size
                    kept = {name: kept[name][:16] for name in ("s", "t") if name in kept}
                self._row.append((self._column, kept, self._text, self._formula))
        elif tag == "row":
            if self._row:
                self._done.append((self._number, self._row))
                self._row = []
        elif tag == "rPh":
            self._phonetic = False

    def text(self, piece: str) -> None:
        inside = self._inside
        if inside == "v" or (inside == "t" and not self._phonetic):
            self._text += piece
            if len(self._text) > strings.CELL_CHARACTERS:
                raise strings.too_long()
        elif inside == "f" and len(self._formula or "") < strings.CELL_CHARACTERS:
            self._formula = (self._formula or "") + piece
        else:
            return
        self._characters += len(piece)
        if self._characters > ROW_CHARACTERS:
            raise _row_too_long(self._number)

    def _typed(self, number: int, found: list[_Found]) -> SheetRow:
        row, characters = SheetRow(number, {}, {}), 0
        values = row.values
        for column, attributes, text, formula in found:
            kind = attributes.get("t", "n")
            try:
                if formula is not None and kind != "str" and self._is_unsaved(text):
                    values[column] = "=" + formula
                    row.fault = row.fault or (
                        f"The formula in {letters(column)}{number} has no saved value. "
                        "Open the workbook in a spreadsheet, recalculate it and save it."
                    )
                elif kind == "s":
                    if text := self._workbook.strings.at(int(text)):
                        values[column] = text
                        characters += len(text)
                        if characters > ROW_CHARACTERS:
                            raise _row_too_long(number)
                elif kind == "n":
                    self._put_number(row, column, _number(text), attributes.get("s", "0"))
                elif kind == "b":
                    values[column] = text.strip() in ("1", "true")
                elif kind == "d":
                    values[column] = _iso(text)
                elif text:
                    values[column] = strings.unescaped(text)
                    if kind == "e":
                        row.stored[column] = None
            except ValueError:
                values[column] = text
                row.fault = row.fault or f"The cell {letters(column)}{number} is damaged. Type it again."
        return row

    def _is_unsaved(self, result: str) -> bool:
        """XlsxWriter, and so pandas, saves 0 for every formula."""
        return not result or (result == "0" and self._workbook.uncalculated)

    def _put_number(self, row: SheetRow, column: int, number: numbers.Number, style: str) -> None:
        shown = self._workbook.formats.get(style, numbers.PLAIN)
        value = row.values[column] = shown.typed(number) if shown.typed else number
        if shown.code != numbers.GENERAL or abs(number) >= 1e15:
            row.stored[column] = (number + shown.offset_days if isinstance(value, date) else number, shown.code)


def _number(text: str) -> numbers.Number:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    if abs(number) < _EXACT_INTEGERS:
        return int(number) if number.is_integer() else number
    return int(text) if text.lstrip("-").isdecimal() else number


def _iso(text: str) -> date | time:
    if "-" not in text[:5]:
        return time.fromisoformat(text)
    return datetime.fromisoformat(text) if "T" in text else date.fromisoformat(text)


def _row_too_long(number: int) -> Exception:
    return past_limit(f"row {number:,} is longer than the limit of {ROW_CHARACTERS:,} characters")
