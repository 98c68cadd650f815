"""Finding a column by a name that may differ from its own in letter case or stray spaces."""

import difflib
import functools
from collections.abc import Collection, Iterable, Sequence

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.rows import Row, Table, folded

MOST_NAMES_KEPT = 1000
MOST_NAMES_SHOWN = 20

_ABSENT = object()
_folded = functools.lru_cache(maxsize=16_384)(folded)


def cell(row: Row, column: str) -> object:
    """None if the row has no such column."""
    found = row.cells.get(column, _ABSENT)
    if found is not _ABSENT:
        return found
    name = _only_match(column, row.cells)
    return None if name is None else row.cells[name]


def _only_match(column: str, names: Iterable[str]) -> str | None:
    wanted = _folded(column)
    matches = [name for name in names if _folded(name) == wanted]
    if len(matches) > 1:
        raise BadInput(f"The name {column!r} could be {matches[0]!r} or {matches[1]!r}. Spell it as one of them is.")
    return matches[0] if matches else None


class MissingColumn(BadInput):
    def __init__(self, message: str, column: str) -> None:
        super().__init__(message)
        self.column = column


class ColumnCheck:
    """Refuses a table that lacks a column which the run reads, or has one which it adds."""

    def __init__(self, table: Table, needs: Sequence[str], adds: Sequence[str]) -> None:
        self._table = table
        self._missing = list(needs)
        self._adds = set(map(folded, adds))
        self._seen: set[str] = set()
        self._by_row = table.columns is None
        if table.columns:
            self._take(table.columns, table.name)
            self.finish()

    def note(self, row: Row) -> None:
        if self._by_row and not self._seen.issuperset(row.cells):
            self._take(row.cells, self._table.place(row))

    def _take(self, names: Collection[str], place: str) -> None:
        if clash := [name for name in names if _folded(name) in self._adds]:
            raise BadInput(
                f"{place}: the input has a column {clash[0]!r}, and so does the output. "
                "Pass --output-prefix to name the new columns apart."
            )
        try:
            self._missing = [name for name in self._missing if name not in names and not _only_match(name, names)]
        except BadInput as error:
            raise BadInput(f"{place}: {error}") from None
        if len(self._seen) < MOST_NAMES_KEPT:
            self._seen.update(names)

    def finish(self) -> None:
        if not (self._missing and self._seen):
            return
        name, by_folded = self._missing[0], {folded(each): each for each in sorted(self._seen)}
        lack = f"{self._table.name}: no row has the column {name!r}"
        if near := difflib.get_close_matches(folded(name), by_folded, 1):
            raise MissingColumn(f"{lack}. Did you mean {by_folded[near[0]][:80]!r}?", name)
        listed = ", ".join(repr(each[:80]) for each in sorted(self._seen)[:MOST_NAMES_SHOWN])
        how = "In --prompt, name a column as {column}, and write {{ and }} for braces."
        raise MissingColumn(f"{lack}; there are {listed}. {how}", name)
