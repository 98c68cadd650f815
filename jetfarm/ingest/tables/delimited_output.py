"""Writing CSV and TSV: always UTF-8, with commas or tabs, whatever the input had."""

import codecs
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import msgspec

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells, limits
from jetfarm.ingest.tables.header import heading
from jetfarm.ingest.tables.rows import NewColumn, Row, Table, Write, WriteOptions

_FORMULA = re.compile(r"[\t\r]|[\t\r\n]*[-+@\uff0b\uff0d\uff20]|\s*[=\uff1d]")
_NUMBER = re.compile(r"\s*[-+]?(?:\d+(?:[.,]\d+)*\.?|\.\d+)(?:[eE][-+]?\d+)?%?\s*")


class DelimitedOutput:
    def __init__(self, table: Table, added: Sequence[NewColumn], options: WriteOptions, delimiter: str) -> None:
        self._table = table
        self._added = added
        self._guard = options.formula_guard
        self._delimiter = delimiter
        self._needs_quotes = re.compile(f'["\r\n{delimiter}]').search
        self._columns = dict.fromkeys(table.columns or ())

    def note(self, row: Row) -> None:
        if not row.cells.keys() <= self._columns.keys():
            self._columns.update(dict.fromkeys(row.cells))
            if len(self._columns) > limits.COLUMNS:
                raise BadInput(
                    f"{self._table.place(row)}: by here the rows have named more than the limit of "
                    f"{limits.COLUMNS:,} columns. Write JSON Lines instead."
                )

    @contextlib.contextmanager
    def writing(self, file: BinaryIO) -> Iterator[Write]:
        columns = list(self._columns)
        spellings = [self._spelling(column) for column in self._added]
        join, needs_quotes = self._delimiter.join, self._needs_quotes

        def put(texts: list[str]) -> None:
            line = join(['"' + text.replace('"', '""') + '"' if needs_quotes(text) else text for text in texts])
            file.write(f"{line}\n".encode(errors="backslashreplace"))

        def write(row: Row, values: Sequence[object]) -> None:
            texts = [cell if type(cell) is str else _text(cell) for cell in map(row.cells.get, columns)]
            texts += ["" if new is None else spell(new) for spell, new in zip(spellings, values, strict=True)]
            put(texts)

        # Without the mark Excel reads UTF-8 as Windows-1252; with it, most other programs misname the first column.
        if getattr(self._table, "saved_for_windows", False):
            file.write(codecs.BOM_UTF8)
        put([*map(heading, columns), *(column.name for column in self._added)])
        yield write

    def _spelling(self, column: NewColumn) -> Callable[[object], str]:
        if column.kind == "integer":
            return str
        return guarded if self._guard and column.kind in ("text", "json") else _text


def _text(cell: object) -> str:
    try:
        return cells.text(cell) or ""
    except BadInput:
        return bytes(cell).decode() if isinstance(cell, msgspec.Raw) else str(cell)


def guarded(new: object) -> str:
    text = new if type(new) is str else _text(new)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(text: str) -> str:
    """What the model wrote, unless it wrote such an apostrophe itself."""
    return text[1:] if text.startswith("'") and guarded(text[1:]) == text else text
