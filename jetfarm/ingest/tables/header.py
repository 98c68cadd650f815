"""Which of a sheet's first rows names its columns. CSV, TSV and xlsx share this policy."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import limits
from jetfarm.ingest.tables.rows import ReadOptions, folded

FIRST_ROWS = 100  # that `find_header` should see, counted from --header-row if that is given
_ONE_COLUMN_TITLES = 3

_FIGURE = re.compile(r"[-+$€£]?\d[\d\s.,:/%TZ+-]*")
_YEAR = re.compile(r"\b(?:19|20)\d\d\b")


class StandIn(str):
    """The key of a column whose own heading is blank, or is another's too."""

    heading: str

    def __new__(cls, key: str, heading: str = "") -> "StandIn":
        column = super().__new__(cls, key)
        column.heading = heading
        return column


def heading(column: str) -> str:
    """As typed, for a format whose header may hold blanks and repeats. The others write the column's key."""
    return column.heading if isinstance(column, StandIn) else column


@dataclass(frozen=True, slots=True)
class Header:
    index: int
    columns: tuple[str, ...]  # all different, one for each cell from the left


def find_header(
    first_rows: Sequence[tuple[int, Sequence[str]]], name: str, options: ReadOptions, *, width: int = 0
) -> Header:
    """Takes each row with its number, the empty ones too.

    Blank cells at the header's end are columns only if one of these rows fills them, or if `width` says so.
    """
    rows = [cells for _, cells in first_rows]
    index = _given(first_rows, name, options.header_row) if options.header_row else _found(first_rows, name, options)
    used = max((_extent(cells[: len(rows[index])]) for cells in rows[index:]), default=0)
    width = max(used, width)
    if width > limits.COLUMNS:
        raise BadInput(f"{name} has {width:,} columns, and the limit is {limits.COLUMNS:,}. Leave some out.")
    headings = [*rows[index][:width], *[""] * (width - len(rows[index]))]
    return Header(index, _keys(headings, name, options.wanted))


def _given(first_rows: Sequence[tuple[int, Sequence[str]]], name: str, header_row: int) -> int:
    for index, (number, cells) in enumerate(first_rows):
        if number == header_row and _filled(cells):
            return index
    raise BadInput(f"{name}: row {header_row:,} is empty or absent. Give --header-row the row that names the columns.")


def _found(first_rows: Sequence[tuple[int, Sequence[str]]], name: str, options: ReadOptions) -> int:
    rows = {index: cells for index, (_, cells) in enumerate(first_rows) if _filled(cells)}
    if not rows:
        raise BadInput(f"{name} has no header: it is empty, or begins with many empty rows. See --header-row.")
    width = median_high(_extent(cells) for cells in list(rows.values())[len(rows) // 2 :])
    by_shape = next((index for index, cells in rows.items() if not _is_title(cells, width)), min(rows))
    wanted = {folded(column) for column in options.wanted}
    matches = {index: len(wanted.intersection(map(folded, cells))) for index, cells in rows.items()}
    most = max(matches.values())
    if not most:
        return by_shape if _are_names(rows[by_shape]) else min(rows)
    named = [index for index in rows if matches[index] == most]
    if by_shape in named and _are_names(rows[by_shape]):
        return by_shape
    index = named[0]
    if index <= by_shape:
        return index
    # The wanted name may be a mere value down there, and the rows above it would be lost for a typing error.
    if matches[by_shape] or not _are_names(rows[index]):
        return by_shape
    above = [rows[earlier] for earlier in rows if earlier < index]
    set_apart = index - 1 not in rows
    if _filled(rows[index]) == width == 1:
        below = [rows[later] for later in rows if later > index]
        settled = _heads_one_column(above, rows[index], below, set_apart=set_apart)
    else:
        settled = set_apart or not any(_filled(cells) >= _filled(rows[index]) and _are_names(cells) for cells in above)
    if settled:
        return index
    first, second = first_rows[by_shape][0], first_rows[index][0]
    raise BadInput(
        f"{name}: the header may be row {first:,}, which looks like one, or row {second:,}, which has the columns "
        f"that the run reads. Pass --header-row {first} or --header-row {second}."
    )


def _heads_one_column(
    above: Sequence[Sequence[str]], row: Sequence[str], below: Sequence[Sequence[str]], *, set_apart: bool
) -> bool:
    """In one column a title, a name and a value have the same shape, so only their words tell them apart."""
    if len(above) > _ONE_COLUMN_TITLES or row in below:
        return False
    if any(_words(cells) <= _words(row) for cells in above[1:]):
        return False
    if set_apart or _YEAR.search(above[0][0]):
        return True
    return bool(below) and median_high(map(_words, below)) > _words(row)


def _words(cells: Sequence[str]) -> int:
    return sum(len(cell.split()) for cell in cells)


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _extent(cells: Sequence[str]) -> int:
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _is_title(cells: Sequence[str], width: int) -> bool:
    if _extent(cells) * 2 <= width or (_filled(cells) == 1 and width > 2):
        return True
    return _extent(cells) < width and not _are_names(cells)


def _are_names(cells: Sequence[str]) -> bool:
    """Years make fair names, as in `region,2023,2024`, but not in the first cell or as one of only two."""
    texts = [cell.strip() for cell in cells if cell.strip()]
    figures = [text for text in texts if _FIGURE.fullmatch(text)]
    if texts[0].endswith(":") or texts[0] in figures:
        return False
    return not figures or len(texts) > 2


def _keys(headings: Sequence[str], name: str, wanted: Sequence[str]) -> tuple[str, ...]:
    counts, seen, taken = Counter(headings), Counter[str](), set(headings)
    asked = {folded(column) for column in wanted}
    keys: list[str] = []
    for position, typed in enumerate(headings, 1):
        seen[typed] += 1
        key = f"{typed.strip()} ({seen[typed]})" if typed.strip() else f"column {position}"
        if typed.strip() and counts[typed] > 1 and folded(typed) in asked:
            raise BadInput(
                f"{name} has {counts[typed]} columns named {typed!r}. "
                f"Name the one you mean as '{typed.strip()} (1)' or '{typed.strip()} (2)'."
            )
        if typed.strip() and seen[typed] == 1 and (counts[typed] == 1 or folded(key) not in asked):
            keys.append(typed)
            continue
        while key in taken:
            key += "_"
        taken.add(key)
        keys.append(StandIn(key, typed))
    return tuple(keys)
