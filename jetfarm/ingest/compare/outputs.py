"""Reads back what `run`, `score` and `embed` wrote: which kind of output a file is, and each row's answer."""

import itertools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.shapes import GENERATED_COLUMNS, SCORED_COLUMNS
from jetfarm.ingest.compare.tally import Answer, Kind
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.delimited_output import unguarded
from jetfarm.ingest.tables.parts import FileTable
from jetfarm.ingest.tables.rows import Row, Table

KIND_NAMES: Mapping[Kind, str] = {
    "run": "a table from `run`",
    "score": "a table from `score`",
    "embed": "a table from `embed`",
    "batch": "Batch output",
}
_TABLES: Mapping[Kind, Sequence[str]] = {
    "run": GENERATED_COLUMNS,
    "score": SCORED_COLUMNS,
    "embed": ("embedding", "error"),
}
_OPTIONAL: Mapping[Kind, Sequence[str]] = {"score": ("probabilities", "best_text")}
_BATCH_COLUMNS = ("custom_id", "response")
_NOT_GENERATED = {
    "results": ("a reranking", "Leave such lines out."),
    "data": ("embeddings", "Leave such lines out, or compare two tables from `embed`."),
}

_Cells = TypeVar("_Cells", bound=Struct)


class _Generated(Struct):
    output: str


class _Scored(Struct):
    # Bounded, so that no sum of them overflows.
    logprobs: Annotated[tuple[Annotated[float, Meta(ge=-1e100, le=1e100)], ...], Meta(min_length=1)]
    best: Annotated[int, Meta(ge=0)]


class _Embedded(Struct):
    embedding: Annotated[list[Annotated[float, Meta(ge=-1e38, le=1e38)]], Meta(min_length=1)]


class _Function(Struct):
    name: str = ""
    arguments: str = ""


class _Call(Struct):
    function: _Function = msgspec.field(default_factory=_Function)


class _Message(Struct):
    content: str | None = None
    tool_calls: list[_Call] | None = None

    @property
    def text(self) -> str:
        calls = (f"{call.function.name}({call.function.arguments})" for call in self.tool_calls or ())
        return "\n".join(filter(None, (self.content, *calls)))


class _Choice(Struct):
    index: int = 0
    text: str | None = None
    message: _Message = msgspec.field(default_factory=_Message)


class _Body(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]


class _Response(Struct):
    body: _Body


class _Answered(Struct):
    response: _Response


@dataclass(frozen=True, slots=True)
class Record:
    table: Table
    row: Row
    answer: Answer
    custom_id: str | None = None  # in Batch output

    @property
    def place(self) -> str:
        return self.table.place(self.row)


class Output:
    """One file. Its first row says what it is."""

    def __init__(self, table: FileTable, prefix: str | None) -> None:
        """With no `prefix`, it takes the last set of new columns, which the latest command added."""
        self._table, self.name, self.format = table, table.name, table.format
        self._rest = self._rows()
        if (first := next(self._rest, None)) is None:
            raise BadInput(f"{self.name} has no rows, so there is nothing to compare.")
        self._first = first
        tables = _tables_in(list(first.cells))
        self.new_columns = {each + name for kind, each in tables for name in (*_TABLES[kind], *_OPTIONAL.get(kind, ()))}
        names = list(first.cells)
        for each in (each for kind, each in tables if kind == "run"):  # a schema's fields stand between these two
            self.new_columns.update(names[names.index(f"{each}output") : names.index(f"{each}finish_reason")])
        self.kind: Kind
        if wanted := [found for found in tables if prefix in (None, found[1])]:
            self.kind, self._prefix = wanted[-1]
        elif tables:
            known = ", ".join(repr(each) for _, each in tables)
            raise BadInput(f"{self.name} has no new columns with the prefix {prefix!r}. Pass one of: {known}.")
        elif not all(name in first.cells for name in _BATCH_COLUMNS):
            raise BadInput(
                f"{table.place(first)}: the row lacks the columns that `run`, `score` or `embed` adds. "
                "Compare their outputs, not their input."
            )
        elif prefix:
            raise BadInput(f"{self.name} is Batch output, so --output-prefix does not apply.")
        else:
            self.kind, self._prefix = "batch", ""

    def records(self) -> Iterator[Record]:
        """Once only."""
        for row in itertools.chain([self._first], self._rest):
            try:
                record = (
                    self._batch_record(row) if self.kind == "batch" else Record(self._table, row, self._answer(row))
                )
            except BadInput as error:
                raise BadInput(f"{self._table.place(row)}: {error}") from None
            yield record

    def _rows(self) -> Iterator[Row]:
        for row in self._table.rows():
            if row.fault:
                raise BadInput(f"{self._table.place(row)}: {row.fault}")
            yield row

    def _answer(self, row: Row) -> Answer:
        if error := self._value(row, "error"):
            return Answer(error=self._unguarded(str(error)))
        if self.kind == "run":
            return Answer(texts=(self._unguarded(self._cells(row, _Generated).output),))
        if self.kind == "embed":  # one format spells a float32 in its shortest form, and another widens it
            return Answer(vector=array("f", self._cells(row, _Embedded).embedding))
        scored = self._cells(row, _Scored)
        if scored.best >= len(scored.logprobs):
            raise BadInput(f"The best choice is number {scored.best}, and there are {len(scored.logprobs)} scores.")
        return Answer(scores=scored.logprobs, best=scored.best)

    def _batch_record(self, row: Row) -> Record:
        error, response = self._value(row, "error"), self._value(row, "response")
        if isinstance(response, dict) and (status := response.get("status_code", 200)) != 200:
            body = response.get("body")
            error = error or (isinstance(body, dict) and body.get("error")) or f"HTTP status {status}"
        if error:
            answer = Answer(error=str(error.get("message", error) if isinstance(error, dict) else error))
        else:
            _check_generated(response)
            choices = sorted(self._cells(row, _Answered).response.body.choices, key=lambda choice: choice.index)
            answer = Answer(texts=tuple(choice.text or choice.message.text for choice in choices))
        custom_id = self._value(row, "custom_id")
        return Record(self._table, row, answer, custom_id if isinstance(custom_id, str) else None)

    def _cells(self, row: Row, shape: type[_Cells]) -> _Cells:
        try:
            return msgspec.convert({name: self._value(row, name) for name in shape.__struct_fields__}, shape)
        except msgspec.ValidationError as error:
            raise BadInput(f"The row does not fit {KIND_NAMES[self.kind]}, as the first one does: {error}.") from None

    def _value(self, row: Row, name: str) -> object:
        """As JSON would give it. CSV and xlsx hold lists as text, and a spreadsheet makes the answer 7 a number."""
        cell = row.cells.get(self._prefix + name)
        try:
            if isinstance(cell, msgspec.Raw):
                return cells.value(cell)
            if name in ("output", "custom_id") or (name == "error" and self.kind != "batch"):
                return cells.text(cell)
            return _parsed(cell) if isinstance(cell, str) else cell
        except BadInput as error:
            raise BadInput(f"The column {self._prefix + name!r} holds {error}.") from None

    def _unguarded(self, text: str) -> str:
        return unguarded(text) if self.format in ("csv", "tsv") else text


def _check_generated(response: object) -> None:
    body = response.get("body") if isinstance(response, dict) else None
    for member, (holds, advice) in _NOT_GENERATED.items():
        if isinstance(body, dict) and member in body and "choices" not in body:
            raise BadInput(f"The line holds {holds}, and of Batch output only generated text is compared. {advice}")


def _parsed(text: str) -> object:
    try:
        return msgspec.json.decode(text) if text else None
    except (msgspec.DecodeError, RecursionError):
        return text


def _tables_in(columns: list[str]) -> list[tuple[Kind, str]]:
    """Each set of columns that a command added, with its prefix, in the row's order."""
    places = {name: place for place, name in enumerate(columns)}
    tables: list[tuple[Kind, str]] = []
    for prefix in (name.removesuffix("error") for name in columns if name.endswith("error")):
        # Of two that fit, the earlier is the input's own: it may well have had a column `embedding`.
        fitting = {
            places[prefix + names[0]]: kind
            for kind, names in _TABLES.items()
            if all(prefix + name in places for name in names)
        }
        if fitting:
            tables.append((fitting[max(fitting)], prefix))
    return tables
