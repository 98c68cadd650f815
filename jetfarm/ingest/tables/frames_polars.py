"""A Polars frame as a frame. It needs no pyarrow."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import msgspec
import polars as pl

from jetfarm.ingest.tables.frames_base import BLOCK_ROWS, ColumnarFrame
from jetfarm.ingest.tables.frames_dicts import built, plain
from jetfarm.ingest.tables.nanoseconds import finer
from jetfarm.ingest.tables.rows import Kind, NewColumn

_TYPES: dict[Kind, pl.DataType] = {
    "text": pl.String(),
    "integer": pl.Int64(),
    "number": pl.Float64(),
    "boolean": pl.Boolean(),
    "texts": pl.List(pl.String),
    "floats": pl.List(pl.Float64),
    "vector": pl.List(pl.Float32),
    "json": pl.String(),
}


class PolarsFrame(ColumnarFrame):
    def __init__(self, data: Any) -> None:
        self._lazy = isinstance(data, pl.LazyFrame)
        # Collected once: a query need not give the same rows, or the same order, twice.
        self._data: pl.DataFrame = data.collect() if self._lazy else data
        super().__init__(self._data.columns)

    def _blocks(self) -> Iterator[pl.DataFrame]:
        yield from self._data.iter_slices(BLOCK_ROWS)

    def _cells(self, native: pl.DataFrame, position: int) -> list[object]:
        return _values(native.to_series(position))

    def with_columns(self, added: Sequence[NewColumn], values: Iterable[Sequence[object]]) -> object:
        rest, rows = iter(values), 0
        new = [_series(column, []) for column in added]
        while block := list(islice(rest, BLOCK_ROWS)):
            rows += len(block)
            for series, column, cells in zip(new, added, zip(*block, strict=True), strict=True):
                series.append(_series(column, cells))
        result = self._data.head(rows).with_columns(series.rechunk() for series in new)
        return result.lazy() if self._lazy else result


def _series(column: NewColumn, cells: Sequence[object]) -> pl.Series:
    if column.kind == "json":
        held: list[object] = [None if cell is None else msgspec.json.encode(cell).decode() for cell in cells]
    else:
        held = [built(column, cell) for cell in cells]
    return pl.Series(column.name, held, _TYPES[column.kind])


def _values(series: pl.Series) -> list[object]:
    """`to_list` alone would drop nanoseconds and add digits to a float32, at any depth."""
    kind = series.dtype
    if isinstance(kind, pl.Array):
        return _values(series.arr.to_list())
    if isinstance(kind, pl.List):
        lengths = series.list.len().fill_null(0)
        flat = _values(series.filter(lengths > 0).explode())
        return _or_null(series, [flat[start:end] for start, end in pairwise(accumulate(lengths, initial=0))])
    if isinstance(kind, pl.Struct) and kind.fields:
        names = series.struct.fields
        fields = [_values(field) for field in series.struct.unnest()]
        return _or_null(series, [dict(zip(names, cells, strict=True)) for cells in zip(*fields, strict=True)])
    if kind == pl.Float32:
        series = series.cast(pl.String).cast(pl.Float64)
    elif kind == pl.Time or getattr(kind, "time_unit", None) == "ns":
        counts = series.to_physical()
        nanos = counts % 1000
        coarse = (counts - nanos).cast(kind).to_list()
        return [None if cell is None else finer(cell, more) for cell, more in zip(coarse, nanos, strict=True)]
    return [plain(cell) for cell in series.to_list()]


def _or_null(series: pl.Series, cells: Sequence[object]) -> list[object]:
    return [None if null else cell for cell, null in zip(cells, series.is_null(), strict=True)]
