"""What a row's label says the right answer is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.rows import Row, folded

DEFAULT_COLUMN = "label"
_LEAVE_OUT = "or --label-column '' to leave accuracy out"
_WHOLE = re.compile(r"([0-9]{1,18})(?:\.0+)?")  # a data frame saves a column with gaps as 1.0


@dataclass(frozen=True, slots=True)
class Labels:
    """Its errors name the cause, and leave the place to the caller."""

    column: str | None = None  # None takes the default if it is there, and "" takes none
    choices: Sequence[str] | None = None  # of every row, for labels that give a choice's text
    choices_column: str = "choices"
    reading: Literal["index", "text"] | None = None  # of a score's label; None goes by its type

    @property
    def name(self) -> str:
        return DEFAULT_COLUMN if self.column is None else self.column

    def are_in(self, row: Row) -> bool:
        return bool(self.name) and _find(row, self.name) is not None

    def text(self, row: Row) -> str | None:
        """The label, trimmed."""
        value = _value(row, self.name) if self.name else None
        if isinstance(value, list | tuple | dict):
            raise BadInput(f"The column {self.name!r} holds no text or number. Pass another, {_LEAVE_OUT}.")
        if isinstance(value, float) and value != value:  # a data frame's gap
            return None
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return (cells.text(value) or "").strip() or None

    def expected(self, row: Row, choice_count: int) -> int | None:
        """The index of the right choice; of the first, where several have the same text."""
        right = self.right_choices(row, choice_count)
        return min(right) if right else None

    def right_choices(self, row: Row, choice_count: int) -> frozenset[int] | None:
        if (text := self.text(row)) is None:
            return None
        if self.reading == "index":
            return _choice_at(text, choice_count)
        choices = self._choices(row, choice_count)
        named = frozenset(index for index, choice in enumerate(choices) if choice == text)
        whole = _WHOLE.fullmatch(text)
        if whole and not named:
            named = frozenset(index for index, choice in enumerate(choices) if choice == whole[1])
        cell = row.cells[_find(row, self.name) or self.name]
        value = cells.value(cell)
        # Only JSON tells "1" from 1 in a way that survives saving: in CSV every number is text.
        quoted = isinstance(cell, msgspec.Raw) and isinstance(value, str)
        if named and (self.reading == "text" or quoted or not whole or int(whole[1]) in named):
            return named
        if named:
            raise BadInput(
                f"The label {text} could be an index or a choice's text. Pass --label-is index or --label-is text."
            )
        if self.reading is None and (whole or type(value) in (int, float)):
            return _choice_at(text, choice_count)
        cause = "is not one of the row's choices" if choices else "is a text, and the row does not list its choices"
        raise BadInput(
            f"The label {text[:80]!r} {cause}. Pass the --choices or --choices-column that `score` had, {_LEAVE_OUT}."
        )

    def _choices(self, row: Row, count: int) -> list[str]:
        listed = self.choices or _value(row, self.choices_column)
        if isinstance(listed, str):
            try:
                listed = msgspec.json.decode(listed)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                listed = None
        choices = [(cells.text(each) or "").strip() for each in listed] if isinstance(listed, list | tuple) else []
        if choices and len(choices) != count:
            raise BadInput(
                f"There are {len(choices)} choices for {count} scores. "
                "Pass the --choices or --choices-column that `score` had."
            )
        return choices


def _find(row: Row, column: str) -> str | None:
    if column in row.cells:
        return column
    wanted = folded(column)
    return next((name for name in row.cells if folded(name) == wanted), None)


def _value(row: Row, column: str) -> object:
    name = _find(row, column)
    try:
        return None if name is None else cells.value(row.cells[name])
    except BadInput as error:
        raise BadInput(f"The column {name!r} holds {error}.") from None


def _choice_at(text: str, count: int) -> frozenset[int]:
    whole = _WHOLE.fullmatch(text)
    if not whole or int(whole[1]) >= count:
        raise BadInput(f"The label {text[:80]} is no index from 0 to {count - 1}. Correct it, or leave it empty.")
    return frozenset({int(whole[1])})
