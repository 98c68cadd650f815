"""What a row's label says the right answer is."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jetfarm.errors import BadInput
from jetfarm.ingest.compare.outputs import Record

DEFAULT_COLUMN = "label"
_LEAVE_OUT = "or --label-column '' to leave accuracy out"


@dataclass(frozen=True, slots=True)
class Labels:
    column: str | None = None  # None takes the default if it is there, and "" takes none
    choices: Sequence[str] | None = None  # of every row, for labels that give a choice's text
    choices_column: str = "choices"
    reading: Literal["index", "text"] | None = None  # of a score's label; None goes by its type

    @property
    def name(self) -> str:
        return DEFAULT_COLUMN if self.column is None else self.column

    def of(self, record: Record) -> str | frozenset[int] | None:
        """For a row that has its answer and the column."""
        try:
            value = record.row.get(self.name)
            if value is None:
                return None
            if isinstance(value, list | dict):
                raise BadInput(f"The column {self.name!r} holds no text or number. Pass another, {_LEAVE_OUT}.")
            if isinstance(value, float) and value.is_integer():  # as a column with gaps comes out of a data frame
                value = int(value)
            text = value.strip() if isinstance(value, str) else json.dumps(value)
            if not text or not record.answer.scores:
                return text or None
            if self.reading == "index":
                return _choice_at(text, record)
            choices = self._choices(record)
            if self.reading == "text" or isinstance(value, str | bool):
                return _choices_named(text, choices, record, or_index=self.reading is None)
            if text in choices and choices.index(text) != value:
                raise BadInput(
                    f"The label {text} could be an index or a choice's text. Pass --label-is index or --label-is text."
                )
            return _choice_at(text, record)
        except BadInput as error:
            raise BadInput(f"{record.place}: {error}") from None

    def _choices(self, record: Record) -> list[str]:
        listed = self.choices or record.row.get(self.choices_column)
        choices = [str(choice).strip() for choice in listed] if isinstance(listed, list | tuple) else []
        if choices and len(choices) != len(record.answer.scores):
            raise BadInput(
                f"There are {len(choices)} choices for {len(record.answer.scores)} scores. "
                "Pass the --choices or --choices-column that `score` had."
            )
        return choices


def _choices_named(text: str, choices: list[str], record: Record, or_index: bool) -> frozenset[int]:
    if text in choices:
        return frozenset(index for index, choice in enumerate(choices) if choice == text)
    if or_index and text.isdecimal():
        return _choice_at(text, record)
    cause = "is not one of the row's choices" if choices else "is a text, and the row does not list its choices"
    raise BadInput(
        f"The label {text[:80]!r} {cause}. Pass the --choices or --choices-column that `score` had, {_LEAVE_OUT}."
    )


def _choice_at(text: str, record: Record) -> frozenset[int]:
    count = len(record.answer.scores)
    if not (text.isdecimal() and float(text) < count):
        raise BadInput(f"The label {text[:80]} is no index from 0 to {count - 1}. Correct it, or make it null.")
    return frozenset({int(float(text))})
