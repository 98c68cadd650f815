"""Writing JSON Lines, or a JSON array with a row on each line."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.rows import NewColumn, Row, Table, Write


class JsonOutput:
    def __init__(self, table: Table, added: Sequence[NewColumn], *, array: bool) -> None:
        self._table = table
        self._added = added
        self._array = array
        self._all_encodable = getattr(table, "format", None) in ("jsonl", "json", "csv", "tsv")

    def note(self, row: Row) -> None:
        if not self._all_encodable:
            try:
                cells.as_json(dict(row.cells))
            except BadInput as error:
                raise BadInput(f"{self._table.place(row)}: a cell holds {error}. Leave its column out.") from None

    @contextlib.contextmanager
    def writing(self, file: BinaryIO) -> Iterator[Write]:
        names = [column.name for column in self._added]
        before, between, after = (b"\n", b",\n", b"") if self._array else (b"", b"", b"\n")

        def write(row: Row, values: Sequence[object]) -> None:
            nonlocal before
            whole = dict(row.cells)
            whole.update(zip(names, values, strict=True))
            file.write(before + cells.as_json(whole) + after)
            before = between

        file.write(b"[" if self._array else b"")
        yield write
        file.write(b"\n]\n" if self._array else b"")
