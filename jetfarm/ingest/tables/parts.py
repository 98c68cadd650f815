"""One table out of one file or several."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import limits
from jetfarm.ingest.tables.rows import Row, Table, folded
from jetfarm.ingest.tables.text import Text


class FileTable:
    """`parts` has each file's own table, also where there is only one. `paths` has the local ones among the files.

    The columns are those of all the parts, and a row lacks the ones that its own part lacks. `labels` has each
    part's columns that stand in its folders' names; a column of the file's own outranks them.
    """

    def __init__(
        self,
        name: str,
        parts: Sequence[Table],
        format: str,
        paths: Sequence[Path],
        labels: Sequence[Mapping[str, str | None]],
    ) -> None:
        self.name = name
        self.parts = parts
        self.format = format
        self.paths = paths
        self._by_name = {part.name: part for part in parts}
        self._respelled: dict[str, dict[str, str]] = {}
        self._labels: dict[str, Mapping[str, str | None]] = {}
        for part, cells in zip(parts, labels, strict=True):
            if not (cells := _lacking(cells, part.columns or ())):
                continue
            if hasattr(part, "label"):  # Parquet's cells must be Arrow's arrays
                part.label(cells)
            else:
                self._labels[part.name] = cells
        self._alone = len(parts) == 1 and not self._labels
        self.columns = parts[0].columns if self._alone else self._united()

    @property
    def saved_for_windows(self) -> bool:
        """Whether it is CSV or TSV with a byte order mark, or in another encoding than UTF-8, as Excel saves them."""
        texts = (getattr(part, "text", None) for part in self.parts if self.format in ("csv", "tsv"))
        return any(isinstance(text, Text) and text.saved_for_windows for text in texts)

    def rows(self) -> Iterator[Row]:
        return self.parts[0].rows() if self._alone else self._joined()

    def place(self, row: Row) -> str:
        return self._by_name.get(row.part, self.parts[0]).place(row)

    def _joined(self) -> Iterator[Row]:
        for part in self.parts:
            name = part.name
            respelled = self._respelled.get(name)
            labels = self._labels.get(name)
            for row in part.rows():
                row.part = name
                if labels:
                    row.cells = {**row.cells, **(_lacking(labels, row.cells) if part.columns is None else labels)}
                if respelled:
                    row.cells = {respelled.get(column, column): cell for column, cell in row.cells.items()}
                yield row

    def _united(self) -> Sequence[str] | None:
        columns: dict[str, None] = {}
        spellings: dict[str, str] = {}
        for part in self.parts:
            if part.columns is None:
                return None
            own = [*part.columns, *self._labels.get(part.name, ())]
            taken = set(own)
            for column in own:
                first = spellings.setdefault(folded(column), column)
                # An Arrow schema's names go with its arrays, and cannot be changed here.
                if column in columns or first in taken or hasattr(part, "schema"):
                    columns[column] = None
                else:
                    self._respelled.setdefault(part.name, {})[column] = first
                    taken.add(first)
            if len(columns) > limits.COLUMNS:
                raise BadInput(f"{self.name}: the parts have more than the limit of {limits.COLUMNS:,} columns in all.")
        return tuple(columns)


def _lacking(labels: Mapping[str, str | None], columns: Iterable[str]) -> Mapping[str, str | None]:
    own = set(map(folded, columns)) if labels else ()
    return {column: cell for column, cell in labels.items() if folded(column) not in own}
