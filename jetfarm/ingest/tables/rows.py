"""What every format gives and takes: a table that is read twice, and an output that sees both passes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import BinaryIO, Literal, Protocol

Kind = Literal["text", "integer", "number", "boolean", "texts", "floats", "vector", "json"]


@dataclass(slots=True)
class Row:
    """A cell is in its format's own type: `cells.text` and `cells.value` read any of them."""

    line: int  # from 1, as an editor or a spreadsheet shows it; where the format has no lines, the row's number
    cells: Mapping[str, object]  # by the column's name as typed
    fault: str | None = None  # why it is malformed, as a sentence; `cells` then holds what could be saved
    part: str = ""  # its file, in a table of several


class Table(Protocol):
    @property
    def name(self) -> str:
        """For messages."""

    @property
    def columns(self) -> Sequence[str] | None:
        """Known without reading the rows, or None where each row names its own, as in JSON."""

    def rows(self) -> Iterator[Row]:
        """From the first, each time, in bounded memory. Raises BadInput for a fault that is not one row's alone."""

    def place(self, row: Row) -> str:
        """Such as `reviews.csv, line 1,204`. It uses only the row's `line` and `part`."""


@dataclass(frozen=True, slots=True)
class NewColumn:
    """Any value may be None. `texts` and `floats` are lists, and `vector` is one that float32 holds exactly."""

    name: str
    kind: Kind


Write = Callable[[Row, Sequence[object]], None]  # a row, and its value for each new column


class Output(Protocol):
    def note(self, row: Row) -> None:
        """Sees each row before any work is paid for. Raises BadInput if the format cannot hold the table."""

    def writing(self, file: BinaryIO) -> AbstractContextManager[Write]:
        """Takes the same rows again, in order. The file is complete once the block ends, and stays open."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadOptions:
    """Each settles what is otherwise found out, and is named after its flag."""

    input_format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None  # from 1
    sheet: str | None = None
    wanted: tuple[str, ...] = ()  # no flag: the columns that the run reads, which tell a header from a title


@dataclass(frozen=True, slots=True, kw_only=True)
class WriteOptions:
    formula_guard: bool = True


def folded(column: str) -> str:
    """Names that differ only in letter case or stray spaces are the same."""
    return " ".join(column.split()).casefold()
