"""A run under a JSON schema, which gives each of the answer's fields a column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.answers import Outcome
from jetfarm.ingest.bulk.fields import Fields
from jetfarm.ingest.bulk.shapes import GENERATED_COLUMNS, GenerateTable
from jetfarm.ingest.tables.rows import NewColumn, folded
from jetfarm.protocol.results import Error


@dataclass(frozen=True, kw_only=True)
class ExtractTable(GenerateTable):
    fields: Fields

    def __post_init__(self) -> None:
        taken = {name: f"the column {name!r} that every run adds" for name in GENERATED_COLUMNS}
        for name in (column.name for column in self.fields.columns):
            if other := taken.get(folded(name)):
                raise BadInput(f"The schema's field {name[:80]!r} clashes with {other}. Rename the field.")
            taken[folded(name)] = f"its field {name[:80]!r}, since letter case and spaces do not tell columns apart"
        super().__post_init__()

    @property
    def added(self) -> Sequence[NewColumn]:
        """The fields stand among the usual columns, which is how `compare` tells them from the input's."""
        output, *rest = super().added
        return [output, *(NewColumn(self.prefix + each.name, each.kind) for each in self.fields.columns), *rest]

    def _job(self, texts: Sequence[str]) -> tuple[str, dict[str, object]]:
        kind, body = super()._job(texts)
        schema = {"name": "row", "schema": self.fields.schema}
        return kind, body | {"response_format": {"type": "json_schema", "json_schema": schema}}

    def judged(self, outcome: Outcome) -> Outcome:
        """An answer that cannot fill the columns fails its row, and keeps its cost."""
        if isinstance(outcome.answer, Error):
            return outcome
        choice = outcome.answer.choices[0]
        try:
            self.fields.cells(choice.text)
        except ValueError as error:
            if choice.finish_reason != "length":
                return replace(outcome, answer=Error("invalid_answer", str(error)))
            message = (
                f"The answer was cut off after {outcome.usage.completion_tokens:,} tokens. "
                "Allow it more, or bound the schema's strings and arrays with maxLength and maxItems."
            )
            return replace(outcome, answer=Error("cut_off", message))
        return outcome

    def values(self, question: bytes, outcome: Outcome, job: str) -> Sequence[object]:
        output, *rest = super().values(question, outcome, job)
        cells = self.fields.cells(output) if isinstance(output, str) else [None] * len(self.fields.columns)
        return output, *cells, *rest


def generating(*, schema: object = None, **settings: Any) -> GenerateTable:
    """The shape of a run over a table, with a schema or without."""
    return GenerateTable(**settings) if schema is None else ExtractTable(fields=Fields.of(schema), **settings)
