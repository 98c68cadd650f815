"""Reads back what `run` and `score` wrote: which kind of output a file is, and each row's answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk import jsonl
from jetfarm.ingest.bulk.jsonl import Row
from jetfarm.ingest.bulk.shapes import GENERATED_COLUMNS, SCORED_COLUMNS
from jetfarm.ingest.compare.tally import Answer, Kind

KIND_NAMES: Mapping[Kind, str] = {"run": "a table from `run`", "score": "a table from `score`", "batch": "Batch output"}
_TABLES: Mapping[Kind, Sequence[str]] = {"run": GENERATED_COLUMNS, "score": SCORED_COLUMNS}
_BATCH_COLUMNS = ("custom_id", "response")

_Cells = TypeVar("_Cells", bound=Struct)


class _Generated(Struct):
    output: str


class _Scored(Struct):
    # Bounded, so that no sum of them overflows.
    logprobs: Annotated[tuple[Annotated[float, Meta(ge=-1e100, le=1e100)], ...], Meta(min_length=1)]
    best: Annotated[int, Meta(ge=0)]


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
    path: Path
    row: Row
    answer: Answer
    custom_id: str | None = None  # in Batch output

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.row.line:,}"


class Output:
    """One file. Its first row says what it is."""

    def __init__(self, path: Path, prefix: str | None) -> None:
        """With no `prefix`, it takes the last set of new columns, which the latest command added."""
        jsonl.check_extension(path)
        self.path = path
        first = next(self._rows(), None)
        if first is None:
            raise BadInput(f"{path} has no rows, so there is nothing to compare.")
        tables = _tables_in(first)
        self.new_columns = {each + name for kind, each in tables for name in _TABLES[kind]}
        self.kind: Kind
        if wanted := [table for table in tables if prefix in (None, table[1])]:
            self.kind, self._prefix = wanted[-1]
        elif tables:
            known = ", ".join(repr(each) for _, each in tables)
            raise BadInput(f"{path} has no new columns with the prefix {prefix!r}. Pass one of: {known}.")
        elif not all(name in first.cells for name in _BATCH_COLUMNS):
            raise BadInput(
                f"{path}, line {first.line:,}: the row lacks the columns that `run` or `score` adds. "
                "Compare their outputs, not their input."
            )
        elif prefix:
            raise BadInput(f"{path} is Batch output, so --output-prefix does not apply.")
        else:
            self.kind, self._prefix = "batch", ""

    def records(self) -> Iterator[Record]:
        for row in self._rows():
            try:
                record = self._batch_record(row) if self.kind == "batch" else Record(self.path, row, self._answer(row))
            except BadInput as error:
                raise BadInput(f"{self.path}, line {row.line:,}: {error}") from None
            yield record

    def _rows(self) -> Iterator[Row]:
        for row in jsonl.read_rows(self.path):
            if row.fault:
                raise BadInput(f"{self.path}, line {row.line:,}: {row.fault}")
            yield row

    def _answer(self, row: Row) -> Answer:
        if error := row.get(self._prefix + "error"):
            return Answer(error=str(error))
        if self.kind == "run":
            return Answer(texts=(self._cells(row, _Generated).output,))
        scored = self._cells(row, _Scored)
        if scored.best >= len(scored.logprobs):
            raise BadInput(f"The best choice is number {scored.best}, and there are {len(scored.logprobs)} scores.")
        return Answer(scores=scored.logprobs, best=scored.best)

    def _batch_record(self, row: Row) -> Record:
        error, response = row.get("error"), row.get("response")
        if isinstance(response, dict) and (status := response.get("status_code", 200)) != 200:
            body = response.get("body")
            error = error or (isinstance(body, dict) and body.get("error")) or f"HTTP status {status}"
        if error:
            answer = Answer(error=str(error.get("message", error) if isinstance(error, dict) else error))
        else:
            choices = sorted(self._cells(row, _Answered).response.body.choices, key=lambda choice: choice.index)
            answer = Answer(texts=tuple(choice.text or choice.message.text for choice in choices))
        custom_id = row.get("custom_id")
        return Record(self.path, row, answer, custom_id if isinstance(custom_id, str) else None)

    def _cells(self, row: Row, shape: type[_Cells]) -> _Cells:
        try:
            return msgspec.convert({name: row.get(self._prefix + name) for name in shape.__struct_fields__}, shape)
        except msgspec.ValidationError as error:
            raise BadInput(f"The row does not fit {KIND_NAMES[self.kind]}, as the first one does: {error}.") from None


def _tables_in(row: Row) -> list[tuple[Kind, str]]:
    """Each set of columns that a command added, with its prefix, in the row's order."""
    prefixes = [name.removesuffix("error") for name in row.cells if name.endswith("error")]
    return [
        (kind, prefix)
        for prefix in prefixes
        for kind, names in _TABLES.items()
        if all(prefix + name in row.cells for name in names)
    ]
