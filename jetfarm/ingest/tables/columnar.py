"""Rows over data that is kept by column. A column becomes Python's values only when one of its cells is read."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.rows import Row

INFINITIES = {math.inf: "Infinity", -math.inf: "-Infinity"}  # as floats, JSON would write them as null


class Block(dict[str, Sequence[object]]):
    """Some consecutive rows, by column. `native` is those rows as their own library holds them."""

    __slots__ = ("convert", "native", "positions")

    def __init__(
        self, native: Any, positions: Mapping[str, int], convert: Callable[[Any, int], Sequence[object]]
    ) -> None:
        self.native = native
        self.positions = positions
        self.convert = convert

    def __missing__(self, column: str) -> Sequence[object]:
        self[column] = cells = self.convert(self.native, self.positions[column])
        return cells

    def rows(self, first_line: int) -> Iterator[Row]:
        return (Row(first_line + index, Cells(self, index)) for index in range(len(self.native)))


class Cells(Mapping[str, object]):
    __slots__ = ("block", "index")

    def __init__(self, block: Block, index: int) -> None:
        self.block = block
        self.index = index

    def __getitem__(self, column: str) -> object:
        return self.block[column][self.index]

    def __contains__(self, column: object) -> bool:
        return column in self.block.positions

    def __iter__(self) -> Iterator[str]:
        return iter(self.block.positions)

    def __len__(self) -> int:
        return len(self.block.positions)

    def __repr__(self) -> str:
        return repr(dict(self))


def positions(table: str, columns: Sequence[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for position, column in enumerate(columns):
        if found.setdefault(column, position) != position:
            raise BadInput(f"{table} has two columns named {column!r}. Rename one of them.")
    return found
