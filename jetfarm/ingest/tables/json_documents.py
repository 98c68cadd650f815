"""Reading what people name .json: an array of objects, objects one after another, or an object that holds a table."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import json_frames, limits
from jetfarm.ingest.tables.json_scanner import Scanner, TooLong
from jetfarm.ingest.tables.jsonl import JsonLines, parse_row
from jetfarm.ingest.tables.rows import ReadOptions, Row, Table, folded
from jetfarm.ingest.tables.text import Text

_BREAK = re.compile(rb"[\r\n]\s*")
_TRIED_ROWS = 10  # of which one must be an object


class JsonDocument:
    """Its rows are numbered, since one line may hold them all."""

    columns = None

    def __init__(self, text: Text, rows: Callable[[], Iterator[Row]]) -> None:
        self.name = text.name
        self.text = text
        self._rows = rows

    def rows(self) -> Iterator[Row]:
        return self._rows()

    def place(self, row: Row) -> str:
        return f"{self.name}, row {row.line:,}"


@dataclass(slots=True)
class _Survey:
    """Of a document's first object."""

    columns: set[str] = field(default_factory=set)  # its members that are not arrays of objects, folded
    arrays: dict[str, set[str]] = field(default_factory=dict)  # the others, each with its first row's columns
    size: int = 0
    on_one_line: bool = False
    followed: bool = False


def read(text: Text, options: ReadOptions, *, named_lines: bool) -> Table:
    lines = [line.strip() for line in text.start().splitlines() if line.strip()][:2]
    if not lines or _are_lines(lines, text, named_lines=named_lines):
        return JsonLines(text)
    if lines[0].startswith(b"["):
        tried = list(islice(_values(Scanner(text.blocks(), text.name)), _TRIED_ROWS))
        if tried and not any(value.startswith(b"{") for value in tried):
            raise BadInput(
                f'{text.name}: the array holds no objects. Write each row as one, such as {{"text": "..."}}.'
            )
        return _streamed(text, _values)
    survey = _survey(text)
    if survey.followed:
        return JsonLines(text) if survey.on_one_line else _streamed(text, _values)
    if (member := _choose(survey, text.name, options)) is not None:
        return _streamed(text, lambda scanner: _wrapped(scanner, member))
    if survey.size > limits.FRAME_BYTES:
        raise _not_streamed(text.name)
    whole = _streamed(text, _values)

    def rows() -> Iterator[Row]:
        for row in whole.rows():
            frame = json_frames.rows_of(row.cells, options.wanted)
            yield from [row] if frame is None else (Row(number, cells) for number, cells in enumerate(frame, 1))

    return JsonDocument(text, rows)


def _are_lines(first_lines: list[bytes], text: Text, *, named_lines: bool) -> bool:
    """Even if the first is broken."""
    first, *second = first_lines
    if not first.startswith((b"{", b"[")):
        return True
    if first != b"{" and first.startswith(b"{") and named_lines:
        return True
    if first.endswith((b"[", b",", b":")) or not second:
        return False
    return parse_row(2, second[0], text).fault is None


def _streamed(text: Text, values: Callable[[Scanner], Iterator[bytes]]) -> JsonDocument:
    def rows() -> Iterator[Row]:
        scanner = Scanner(text.blocks(), text.name)
        for number, value in enumerate(values(scanner), 1):
            row = parse_row(number, value, text, "The row")
            if row.fault:
                row.fault += f" It begins on line {scanner.line(of_value=True):,}."
            elif b"\n" in value or b"\r" in value:
                row.cells = _unindented(row.cells, value)
            yield row

    return JsonDocument(text, rows)


def _unindented(cells: Mapping[str, object], value: bytes) -> Mapping[str, object]:
    """A cell must fit a line of JSON Lines. No string holds a bare line break, so none is changed."""
    if b"[" not in value and value.count(b"{") == 1:
        return cells
    return {
        column: msgspec.Raw(_BREAK.sub(b"", bytes(cell))) if isinstance(cell, msgspec.Raw) else cell
        for column, cell in cells.items()
    }


def _values(scanner: Scanner) -> Iterator[bytes]:
    while first := scanner.peek(past_commas=True):
        if first == b"[":
            yield from scanner.elements()
        elif first == b"{":
            yield scanner.value()
        else:
            raise scanner.broken("this is outside any row")


def _members(scanner: Scanner) -> Iterator[str]:
    """Stops before each value, which the caller takes."""
    scanner.take(b"{")
    while scanner.peek(past_commas=True) == b'"':
        try:
            member = msgspec.json.decode(scanner.value(), type=str)
        except (msgspec.DecodeError, UnicodeError):
            raise scanner.broken("a name cannot be read") from None
        scanner.take(b":")
        yield member
    scanner.take(b"}")


def _wrapped(scanner: Scanner, wanted: str) -> Iterator[bytes]:
    for member in _members(scanner):
        if scanner.peek() != b"[":
            scanner.value()
            continue
        for element in scanner.elements():
            if member == wanted:
                yield element


def _survey(text: Text) -> _Survey:
    scanner, survey = Scanner(text.blocks(), text.name), _Survey()
    scanner.peek()
    first_line = scanner.line()
    for count, member in enumerate(_members(scanner)):
        if count > limits.COLUMNS and scanner.offset > limits.FRAME_BYTES:
            raise _not_streamed(text.name)
        if scanner.peek() == b"[":
            elements = scanner.elements()
            if objects := [element for element in islice(elements, _TRIED_ROWS) if element.startswith(b"{")]:
                survey.arrays[member] = {folded(name) for each in objects for name in parse_row(0, each, text).cells}
            for _ in elements:
                pass
        else:
            try:
                scanner.value()
            except TooLong:
                raise _not_streamed(text.name) from None
        if member not in survey.arrays:
            survey.columns.add(folded(member))
    survey.size, last_line = scanner.offset, scanner.line()
    following = scanner.peek()
    survey.followed = bool(following)
    survey.on_one_line = first_line == last_line < scanner.line() and following != b","
    return survey


def _choose(survey: _Survey, name: str, options: ReadOptions) -> str | None:
    """The member that holds the rows; None if the object is itself a row, or a table by columns."""
    names = ", ".join(map(repr, islice(survey.arrays, 20))) or "none"
    if options.sheet is not None:
        if options.sheet not in survey.arrays:
            raise BadInput(f"{name} has no array of objects named {options.sheet!r}; it has {names}. See --sheet.")
        return options.sheet
    wanted = {folded(column) for column in options.wanted}
    matches = {member: len(wanted & columns) for member, columns in survey.arrays.items()}
    most = max(matches.values(), default=0)
    if not matches or len(wanted & (survey.columns | set(map(folded, matches)))) > most:
        return None
    best = [member for member, count in matches.items() if count == most]
    if len(best) > 1:
        raise BadInput(f"{name} holds several arrays of objects: {names}. Name the one to read with --sheet.")
    return best[0]


def _not_streamed(name: str) -> BadInput:
    return BadInput(
        f"{name} is one JSON object with no array of rows, and longer than the limit of {limits.FRAME_BYTES:,} bytes "
        "for that. Save it as JSON Lines; in pandas, to_json(orient='records', lines=True)."
    )
