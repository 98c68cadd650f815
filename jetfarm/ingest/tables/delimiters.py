"""Which character parts the cells of a file, judged by its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.records import NO_DELIMITER, Records
from jetfarm.ingest.tables.rows import ReadOptions, folded

_USUAL = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe"}
_WORDS = {word: mark for mark, word in _USUAL.items()} | {"\\t": "\t", "space": " "}
_DECLARED = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*[\r\n]*', re.IGNORECASE)
_TITLE_ROWS = 10  # that may stand between a title which is also a column's name and the header


class _Fit(NamedTuple):
    matches: int  # wanted columns in the header
    share: float  # of the rows, that have as many cells as the header


def given(delimiter: str) -> str:
    mark = _WORDS.get(delimiter.lower(), delimiter)
    if len(mark) != 1 or mark in '"\r\n' or not (mark.isprintable() or mark.isascii()):
        raise BadInput(f"--delimiter takes one character other than a quote, or a word: {', '.join(_USUAL.values())}.")
    return mark


def declared(first_line: bytes) -> str | None:
    """By Excel's `sep=;`."""
    found = _DECLARED.fullmatch(first_line[:1000].decode(errors="replace"))
    return found[1] if found else None


def detect(lines: Sequence[bytes], name: str, options: ReadOptions, likely: str) -> str:
    """A file of one column has NO_DELIMITER, since whatever saved it had no need to quote another's delimiter."""
    wanted = {folded(column) for column in options.wanted}
    fits = {}
    for mark in _USUAL:
        if any(mark.encode() in line for line in lines):
            rows = [cells for _, cells, _ in Records(lines, mark, name) if any(map(str.strip, cells))]
            if rows and (fit := _fit(rows, wanted, header_is_first=bool(options.header_row))):
                fits[mark] = fit
    if not fits:
        return NO_DELIMITER
    best = max(fits.values())
    if not best.matches and _is_wanted_whole(lines, name, wanted):
        return NO_DELIMITER
    if best.matches == 1 and not options.header_row:
        _check_lone_name(lines, name, wanted, max(fits, key=fits.__getitem__))
    tied = [mark for mark, fit in fits.items() if fit == best]
    if len(tied) == 1:
        return tied[0]
    if likely == "\t" and likely in tied:
        return likely
    first, second = (_USUAL[mark] for mark in tied[:2])
    raise BadInput(
        f"{name}: its cells may be parted by {first}s or {second}s. Pass --delimiter {first} or --delimiter {second}."
    )


def _is_wanted_whole(lines: Sequence[bytes], name: str, wanted: set[str]) -> bool:
    return any(folded(cell) in wanted for _, cells, _ in Records(lines, NO_DELIMITER, name) for cell in cells)


def _check_lone_name(lines: Sequence[bytes], name: str, wanted: set[str], mark: str) -> None:
    """A first line that is the wanted name alone heads one column, unless it is the title of a wider table."""
    rows = [(line, cells) for line, cells, _ in Records(lines, mark, name) if any(map(str.strip, cells))]
    first, top = rows[0]
    if len(top) == 1 and folded(top[0]) in wanted:
        for line, cells in rows[1:]:
            if len(cells) > 1 and not wanted.isdisjoint(map(folded, cells)):
                raise BadInput(
                    f"{name}: the header may be row {first:,}, above one column, or row {line:,}, above several. "
                    f"Pass --header-row {first} or --header-row {line}."
                )


def _fit(rows: Sequence[Sequence[str]], wanted: set[str], *, header_is_first: bool) -> _Fit | None:
    """Of the best header of several cells, if any row could be one."""
    counts = [len(cells) for cells in rows]
    everywhere = Counter(counts)
    lone_name = counts[0] == 1 and folded(rows[0][0]) in wanted
    fits = []
    for index, cells in enumerate(rows[: 1 if header_is_first else _TITLE_ROWS if lone_name else None]):
        below = counts[index + 1 :]
        matches = len(wanted.intersection(map(folded, cells)))
        prose = all(cell.startswith(" ") for cell in cells[1:])
        steady = not prose and below.count(len(cells)) >= 0.8 * len(below) > 0
        if len(cells) > 1 and (index == 0 or steady or (matches and not lone_name)):
            fits.append(_Fit(matches, everywhere[len(cells)] / len(rows)))
    return max(fits, default=None)
