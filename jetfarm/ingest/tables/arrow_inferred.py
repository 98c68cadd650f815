"""Another format's columns on their way to Parquet, in types that are inferred from all the rows."""

import json
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time
from operator import length_hint

import msgspec
import pyarrow as pa

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells, limits
from jetfarm.ingest.tables.arrow_shapes import Inexact, Shape, exact_float
from jetfarm.ingest.tables.rows import Row, Table

_WAITING_BYTES = 8 * 1024 * 1024
_CELL_BYTES = 64  # Python's own, for each

_decode = msgspec.json.Decoder(float_hook=exact_float).decode


class Inferred:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._shapes = {column: Shape() for column in table.columns or ()}
        self._from_json: set[str] = set()
        self._types: dict[str, pa.DataType | None] = {}
        self._waiting: list[Mapping[str, object]] = []
        self._bytes = 0

    def note(self, row: Row) -> None:
        for column, cell in row.cells.items():
            if (shape := self._shapes.get(column)) is None:
                if len(self._shapes) >= limits.COLUMNS:
                    raise BadInput(
                        f"{self._table.place(row)}: the rows so far name more than the limit of {limits.COLUMNS:,} "
                        "columns. Write JSON Lines."
                    )
                shape = self._shapes[column] = Shape()
            if type(cell) is msgspec.Raw:
                self._from_json.add(column)
                shape.see(_value(cell))
            elif cell is not cells.BLANK:
                shape.see(cell)

    def schema(self) -> pa.Schema:
        self._types = {column: shape.arrow_type() for column, shape in self._shapes.items()}
        return pa.schema((column, pa.string() if kind is None else kind) for column, kind in self._types.items())

    def add(self, row: Row) -> bool:
        self._waiting.append(row.cells)
        self._bytes += sum(map(length_hint, row.cells.values())) + _CELL_BYTES * len(self._types)
        return self._bytes >= _WAITING_BYTES

    def take(self) -> tuple[list[pa.Array], bool]:
        rows, self._waiting, self._bytes = self._waiting, [], 0
        return [self._array(column, [row.get(column) for row in rows]) for column in self._types], False

    def _array(self, column: str, found: Sequence[object]) -> pa.Array:
        kind = self._types[column]
        if kind is None:
            spell = _as_json if column in self._from_json else cells.text
            return pa.array([spell(cell) for cell in found], pa.string())
        if column in self._from_json:
            found = [_value(cell) if type(cell) is msgspec.Raw else cell for cell in found]
        if kind != pa.string():
            found = [None if cell is cells.BLANK else cell for cell in found]
        if pa.types.is_timestamp(kind):
            found = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in found]
        return pa.array(found, kind)


def _value(cell: msgspec.Raw) -> object:
    try:
        return _decode(cell)
    except (msgspec.DecodeError, RecursionError):
        pass
    try:  # Python's own writer emits NaN and Infinity
        value = json.loads(bytes(cell), parse_float=exact_float)
        msgspec.json.encode(value)  # which refuses half a surrogate pair, as Parquet does
    except (ValueError, TypeError, RecursionError):
        return Inexact()
    return value


def _as_json(cell: object) -> bytes | None:
    """With its quotes, so that "1" and 1 stay apart."""
    spelled = cells.as_json(cell)
    return None if spelled == b"null" else spelled
