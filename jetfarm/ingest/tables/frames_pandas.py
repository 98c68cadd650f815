"""A pandas frame as a frame. It needs no pyarrow."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jetfarm.ingest.tables.frames_base import BLOCK_ROWS, ColumnarFrame
from jetfarm.ingest.tables.frames_dicts import built, column_name, plain
from jetfarm.ingest.tables.rows import NewColumn

_TEXT = "str" if int(pd.__version__.partition(".")[0]) >= 3 else object
_DTYPES = {"text": _TEXT, "integer": "Int64", "number": "float64", "boolean": "boolean"}


class PandasFrame(ColumnarFrame):
    def __init__(self, data: pd.DataFrame) -> None:
        super().__init__([column_name(label) for label in data.columns])
        self._data = data

    def _blocks(self) -> Iterator[pd.DataFrame]:
        return (self._data.iloc[start : start + BLOCK_ROWS] for start in range(0, len(self._data), BLOCK_ROWS))

    def _cells(self, native: pd.DataFrame, position: int) -> list[object]:
        column = native.iloc[:, position]
        held_as = getattr(column.dtype, "numpy_dtype", column.dtype)
        if held_as in (np.float32, np.float16):  # `tolist` would widen them, and add digits
            return [plain(cell) for cell in column.to_numpy(held_as, na_value=np.nan)]
        return [plain(cell) for cell in column.tolist()]

    def with_columns(self, added: Sequence[NewColumn], values: Iterable[Sequence[object]]) -> object:
        rows = [[_held(column, cell) for column, cell in zip(added, new, strict=True)] for new in values]
        result = self._data.iloc[: len(rows)].copy()
        levels = result.columns.nlevels
        for position, column in enumerate(added):
            dtype = _DTYPES.get(column.kind, object)
            label = (column.name, *[""] * (levels - 1)) if levels > 1 else column.name
            # As an array, so that nothing is aligned with an index that may repeat.
            result[label] = pd.Series([row[position] for row in rows], dtype=dtype).array
        return result


def _held(column: NewColumn, cell: Any) -> object:
    return np.array(cell, np.float32) if column.kind == "vector" and cell is not None else built(column, cell)
