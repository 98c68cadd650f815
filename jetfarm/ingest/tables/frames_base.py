"""What every frame does, whichever library holds its data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jetfarm.ingest.tables.columnar import Block, positions
from jetfarm.ingest.tables.rows import NewColumn, Row

BLOCK_ROWS = 1024


class Frame(ABC):
    """A Table over data in memory. NaN, NA and NaT are read as null."""

    name = "The data"
    columns: Sequence[str] | None = None

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def place(self, row: Row) -> str:
        return f"row {row.line - 1:,}"

    @abstractmethod
    def with_columns(self, added: Sequence[NewColumn], values: Iterable[Sequence[object]]) -> object:
        """The data's own kind of thing, with as many of its first rows as `values` has. The data stays as it was.

        A column of the data that has a new column's name gives way to it.
        """


class ColumnarFrame(Frame):
    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns
        self._positions = positions(self.name, columns)

    def rows(self) -> Iterator[Row]:
        line = 1
        for native in self._blocks():
            yield from Block(native, self._positions, self._cells).rows(line)
            line += len(native)

    @abstractmethod
    def _blocks(self) -> Iterable[Any]: ...

    @abstractmethod
    def _cells(self, native: Any, position: int) -> Sequence[object]: ...
