"""An Arrow table or record batch, and a Hugging Face Dataset, as frames."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from jetfarm.ingest.tables import arrow_added, arrow_values
from jetfarm.ingest.tables.frames_base import BLOCK_ROWS, ColumnarFrame
from jetfarm.ingest.tables.rows import NewColumn


class ArrowFrame(ColumnarFrame):
    def __init__(self, data: Any) -> None:
        super().__init__(data.column_names)
        self._data = data

    def _blocks(self) -> Iterator[pa.Table]:
        return (self._data.slice(start, BLOCK_ROWS) for start in range(0, len(self._data), BLOCK_ROWS))

    def _cells(self, native: pa.Table, position: int) -> list[object]:
        return arrow_values.values(native.column(position), nan_as_null=True)

    def with_columns(self, added: Sequence[NewColumn], values: Iterable[Sequence[object]]) -> object:
        rows, new = _arrays(added, values)
        kept = self._data.drop_columns(self._replaced(added)).slice(0, rows)
        if isinstance(kept, pa.RecordBatch):
            new = [array.combine_chunks() for array in new]
        return type(kept).from_arrays([*kept.columns, *new], schema=arrow_added.extended(kept.schema, added, rows))

    def _replaced(self, added: Sequence[NewColumn]) -> list[str]:
        return [column.name for column in added if column.name in self._positions]


class DatasetFrame(ArrowFrame):
    """Reads the stored values, whatever format or transform is set. The result has that format too."""

    def _blocks(self) -> Iterator[pa.Table]:
        yield from self._data.with_format("arrow").iter(BLOCK_ROWS)

    def with_columns(self, added: Sequence[NewColumn], values: Iterable[Sequence[object]]) -> object:
        rows, new = _arrays(added, values)
        result = self._data.with_format(None)  # or else its transform would be applied to what is stored
        if rows < len(result):
            result = result.select(range(rows))
        if replaced := self._replaced(added):
            result = result.remove_columns(replaced)
        for column, array in zip(added, new, strict=True):
            result = result.add_column(column.name, array)
        shown = self._data.format
        hidden = set(self._data.column_names) - set(shown["columns"]) - set(replaced)
        columns = [name for name in result.column_names if name not in hidden] if hidden else None
        return result.with_format(shown["type"], columns, shown["output_all_columns"], **shown["format_kwargs"])


def _arrays(added: Sequence[NewColumn], values: Iterable[Sequence[object]]) -> tuple[int, list[pa.ChunkedArray]]:
    """A block at a time: as Python's floats, a vector takes eight times the room."""
    rest, rows = iter(values), 0
    chunks = [[arrow_added.array(column, [])] for column in added]
    while block := list(islice(rest, BLOCK_ROWS)):
        rows += len(block)
        for so_far, column, cells in zip(chunks, added, zip(*block, strict=True), strict=True):
            so_far.append(arrow_added.array(column, cells))
    return rows, [pa.chunked_array(so_far[1:] or so_far) for so_far in chunks]
