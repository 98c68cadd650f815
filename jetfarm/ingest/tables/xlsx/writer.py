"""A table and its new columns as a workbook of one sheet."""

import contextlib
import gzip
import tempfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.header import heading
from jetfarm.ingest.tables.rows import NewColumn, Output, Row, Table, Write, WriteOptions
from jetfarm.ingest.tables.xlsx import package
from jetfarm.ingest.tables.xlsx.numbers import GENERAL
from jetfarm.ingest.tables.xlsx.sheet import COLUMNS, letters
from jetfarm.ingest.tables.xlsx.storing import CELL_UNITS, pieces, storable, units
from jetfarm.ingest.tables.xlsx.strings import escaped
from jetfarm.ingest.tables.xlsx.table import SheetCells, continuation

ROWS = 1_048_576  # with the header
_OTHER_FORMAT = "Write another format, such as -o out.parquet or -o out.csv."
_ALWAYS_SHORT = (int, float, bool, type(None))
_REREAD_IF_EDITED = frozenset("=+-@'#.0123456789")
_ERRORS = frozenset(("#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A"))  # which every version knows
_SPOOL_CHARACTERS = 1 << 18


def output(name: str, table: Table, added: Sequence[NewColumn], options: WriteOptions) -> Output:
    """`options.formula_guard` does not apply: a cell's type says that it is text, so nothing is added to it."""
    return _SheetOutput(name, table, added)


class _SheetOutput:
    def __init__(self, name: str, table: Table, added: Sequence[NewColumn]) -> None:
        self._name, self._table, self._added = name, table, added
        self._columns: dict[str, None] = {}
        self._rows = 1
        for column in table.columns or ():
            self._add_column(column, table.name)

    def note(self, row: Row) -> None:
        self._rows += 1
        if self._rows > ROWS:
            raise BadInput(
                f"{self._table.place(row)}: {self._name} can hold {ROWS - 1:,} rows, and this is one more. "
                + _OTHER_FORMAT
            )
        for column, cell in row.cells.items():
            if column not in self._columns:
                self._add_column(column, self._table.place(row))
            if type(cell) in _ALWAYS_SHORT or (isinstance(cell, str) and len(cell) <= CELL_UNITS // 2):
                continue
            try:
                held = storable(cell)
            except BadInput as error:
                raise BadInput(f"{self._table.place(row)}: the column {column!r} holds {error}.") from None
            # A workbook's own long value came in several cells, and goes out in them again.
            if isinstance(held, str) and units(held) > CELL_UNITS and not isinstance(row.cells, SheetCells):
                raise BadInput(
                    f"{self._table.place(row)}: the column {column[:80]!r} holds {units(held):,} characters, and a "
                    f"cell of {self._name} can hold {CELL_UNITS:,}. {_OTHER_FORMAT}"
                )

    @contextlib.contextmanager
    def writing(self, file: BinaryIO) -> Iterator[Write]:
        """The header comes first but is known last, as any row may need more columns. So the rows wait on disk."""
        with tempfile.TemporaryFile() as spool:  # it has no name, so no kill leaves it behind
            with gzip.GzipFile(fileobj=spool, mode="wb", compresslevel=1) as body:
                sheet = _Sheet(self._table, list(self._columns), self._added, body)
                yield sheet.write
                sheet.flush()
                size = body.tell()
            spool.seek(0)
            with gzip.GzipFile(fileobj=spool, mode="rb") as body:
                header, width = sheet.header(), len(sheet.keys)
                package.write(file, sheet.styles, header, body, body_bytes=size, rows=sheet.rows, columns=width)

    def _add_column(self, column: str, place: str) -> None:
        self._columns[column] = None
        if len(self._columns) + len(self._added) > COLUMNS:
            raise BadInput(
                f"{place}: with the new ones there are over {COLUMNS:,} columns, which is all that {self._name} can "
                "hold. Write another format, such as -o out.jsonl."
            )
        if units(continuation(column, COLUMNS)) > CELL_UNITS:
            raise BadInput(f"{place}: a column's name is too long for a cell of {self._name}. {_OTHER_FORMAT}")


class _Sheet:
    def __init__(self, table: Table, columns: list[str], added: Sequence[NewColumn], body: gzip.GzipFile) -> None:
        self.keys = [*columns, *(column.name for column in added)]
        self.styles = package.Styles()
        self.rows = 1
        self._table, self._columns, self._body = table, columns, body
        self._letters = [letters(index) for index in range(len(self.keys))]
        self._further: dict[int, list[int]] = {}  # for a column, those that continue it
        self._waiting: list[str] = []
        self._waiting_characters = 0

    def header(self) -> str:
        texts = (_text(f"{letters(at)}1", heading(key), package.HEADING_STYLE) for at, key in enumerate(self.keys))
        return f'<row r="1">{"".join(texts)}</row>'

    def write(self, row: Row, values: Sequence[object]) -> None:
        self.rows += 1
        number = str(self.rows)
        stored = row.cells.stored if isinstance(row.cells, SheetCells) else {}
        held = [storable(row.cells.get(column)) if column not in stored else stored[column] for column in self._columns]
        held += map(storable, values)
        xml = [f'<row r="{number}">']
        rest: dict[int, str] = {}
        for index, value in enumerate(held):
            at = self._letters[index] + number
            if isinstance(value, str):
                if len(value) > CELL_UNITS // 2 and units(value) > CELL_UNITS:
                    value, *others = pieces(value)
                    rest.update(zip(self._continuing(index, len(others), row), others, strict=False))
                xml.append(_text(at, value))
            elif isinstance(value, tuple):
                style = self.styles[value[1]] if value[1] != GENERAL else ""
                xml.append(f'<c r="{at}"{style}><v>{value[0]!r}</v></c>')
            elif value is not None:
                xml.append(f'<c r="{at}" t="b"><v>{value:d}</v></c>')
            elif self.keys[index] in stored:
                xml.append(_error(at, str(row.cells[self.keys[index]])))
        xml += [_text(self._letters[index] + number, rest[index]) for index in sorted(rest)]
        self._waiting.append("".join(xml) + "</row>")
        self._waiting_characters += len(self._waiting[-1])
        if self._waiting_characters > _SPOOL_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        self._body.write("".join(self._waiting).encode())
        self._waiting.clear()
        self._waiting_characters = 0

    def _continuing(self, index: int, count: int, row: Row) -> list[int]:
        further = self._further.setdefault(index, [])
        while len(further) < count:
            if len(self.keys) == COLUMNS:
                raise BadInput(
                    f"{self._table.place(row)}: {self.keys[index]!r} is too long for a cell, and the sheet has no "
                    "column left to continue it in. Write another format, such as -o out.jsonl."
                )
            further.append(len(self.keys))
            self._letters.append(letters(len(self.keys)))
            self.keys.append(continuation(self.keys[index], len(further) + 1))
        return further


def _text(at: str, text: str, style: str = "") -> str:
    if not text:
        return ""
    style = style or (package.QUOTED_STYLE if text[0] in _REREAD_IF_EDITED else "")
    return f'<c r="{at}"{style} t="inlineStr"><is><t xml:space="preserve">{escaped(text)}</t></is></c>'


def _error(at: str, text: str) -> str:
    return f'<c r="{at}" t="e"><v>{text}</v></c>' if text in _ERRORS else _text(at, text)
