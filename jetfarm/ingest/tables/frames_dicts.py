"""A list of dicts as a frame, and any of Python's objects as a cell."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import count
from typing import Any

import msgspec

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.columnar import INFINITIES
from jetfarm.ingest.tables.frames_base import Frame
from jetfarm.ingest.tables.nanoseconds import finer
from jetfarm.ingest.tables.rows import NewColumn, Row

MAX_DEPTH = 100
_AS_THEY_ARE = frozenset({str, int, bool, type(None), bytes, date, datetime, time, timedelta})
_END = object()


class Dicts(Frame):
    """An iterator is drawn from only as far as the run reads, so it may be endless under a limit."""

    def __init__(self, data: Iterable[object]) -> None:
        self._rest = iter(data)
        self._seen: list[Mapping[Any, object]] = []
        self._reach(0)

    def _reach(self, index: int) -> bool:
        if index < len(self._seen):
            return True
        item = next(self._rest, _END)
        if item is _END:
            return False
        if not isinstance(item, Mapping):
            way_out = ', as in [{"text": text} for text in data]' if isinstance(item, str) else ""
            raise BadInput(
                f"Row {index:,} of the data is of type {type(item).__name__}. Make each row a dict{way_out}."
            )
        self._seen.append(dict(item))  # a generator may fill the same dict again
        return True

    def rows(self) -> Iterator[Row]:
        for index in count():
            if not self._reach(index):
                return
            item = self._seen[index]
            if not all(type(key) is str for key in item):
                item = {column_name(key): cell for key, cell in item.items()}
            fault = None if len(item) == len(self._seen[index]) else "Two of its keys are the same as text."
            yield Row(index + 1, _Cells(item), fault)

    def with_columns(self, added: Sequence[NewColumn], values: Iterable[Sequence[object]]) -> object:
        return [
            {**self._seen[index], **{column.name: built(column, cell) for column, cell in zip(added, new, strict=True)}}
            for index, new in enumerate(values)
            if self._reach(index)
        ]


class _Cells(Mapping[str, object]):
    """Lazy, because a column that the run does not read may hold anything, such as an image."""

    __slots__ = ("_item",)

    def __init__(self, item: Mapping[str, object]) -> None:
        self._item = item

    def __getitem__(self, column: str) -> object:
        return plain(self._item[column])

    def __iter__(self) -> Iterator[str]:
        return iter(self._item)

    def __len__(self) -> int:
        return len(self._item)


def column_name(label: object) -> str:
    """The levels of a name such as ("review", "text") are joined with a space."""
    if isinstance(label, tuple):
        return " ".join(str(level) for level in label if level != "")
    return str(label)


def built(column: NewColumn, cell: object) -> object:
    """A new column's value in Python's built-in types."""
    if column.kind == "json":
        return msgspec.to_builtins(cells.value(cell))
    return list(cell) if column.kind != "text" and isinstance(cell, Iterable) else cell


def plain(cell: Any, depth: int = 0) -> object:
    """A value that `cells.text` can spell. An object of any other class stands as its `str`."""
    kind = type(cell)
    if kind in _AS_THEY_ARE:
        return cell
    if depth > MAX_DEPTH:
        raise BadInput(f"A cell of the data is nested more than {MAX_DEPTH} deep, or holds itself. Flatten it.")
    if isinstance(cell, Enum):
        return plain(cell.value, depth + 1)
    if isinstance(cell, float):
        return INFINITIES.get(cell, float(cell)) if cell == cell else None
    if isinstance(cell, Decimal):
        return None if cell.is_nan() else cell
    if isinstance(cell, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [plain(item, depth + 1) for item in cell]
    if isinstance(cell, Set):  # in an order that the next process will repeat
        return sorted((plain(item, depth + 1) for item in cell), key=repr)
    if isinstance(cell, bytearray | memoryview):
        return bytes(cell)
    library = kind.__module__.partition(".")[0]
    if library == "pandas":
        return _from_pandas(cell)
    if library == "numpy":
        return _from_numpy(cell, depth)
    return plain(cell.tolist(), depth + 1) if hasattr(cell, "tolist") else str(cell)


def _from_pandas(cell: Any) -> object:
    pandas = sys.modules["pandas"]
    if cell is pandas.NA or cell is pandas.NaT:
        return None
    try:
        if isinstance(cell, pandas.Timestamp):
            return finer(cell.to_pydatetime(warn=False), cell.nanosecond)
        if isinstance(cell, pandas.Timedelta):
            return finer(timedelta(cell.days, cell.seconds, cell.microseconds), cell.nanoseconds)
    except (ValueError, OverflowError):  # out of Python's range
        return cell.isoformat()
    return str(cell)


def _from_numpy(cell: Any, depth: int) -> object:
    if not hasattr(cell, "dtype"):
        return str(cell)
    if cell.ndim:
        return [plain(item, depth + 1) for item in cell]
    if cell.dtype.kind == "f":
        return plain(float(str(cell)))  # a float32's own digits
    if cell.dtype.kind in "mM" and cell.dtype.name.endswith("[ns]") and cell == cell:
        micros, nanos = divmod(cell.item(), 1000)
        since = timedelta(microseconds=micros)
        return finer(since if cell.dtype.kind == "m" else datetime(1970, 1, 1) + since, nanos)
    return plain(cell.item(), depth + 1)
