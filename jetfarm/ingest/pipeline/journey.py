"""One row's way through the steps. Policy only: whoever calls it looks up the jobs."""

from collections.abc import Callable
from typing import Any

import msgspec

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.answers import Outcome
from jetfarm.ingest.pipeline.reading import Pipeline
from jetfarm.ingest.pipeline.steps import First, ModelStep, Retrieve, Step
from jetfarm.ingest.tables.rows import Row
from jetfarm.protocol import limits
from jetfarm.protocol.results import Error


class Journey(msgspec.Struct):
    row: int
    line: int
    part: str
    cells: dict[str, str | None]  # of the input, as text
    salts: dict[str, bytes] = {}  # by sampled step: what sets this row's job apart from an identical one
    outputs: dict[str, list[Any] | None] = {}  # by step that has ended; None if it was skipped
    errors: dict[str, Error | None] = {}  # by step that failed; None if it was one before it that did
    made_a_job: bool = False
    took_a_job: bool = False  # that another row had made
    resumed: bool = False

    def has_ended(self, step: str) -> bool:
        return step in self.outputs or step in self.errors


Ask = Callable[[Journey, ModelStep, bytes], Outcome | None]  # None while the job has no result
Search = tuple[Retrieve, list[float]]


def go_on(journey: Journey, pipeline: Pipeline, ask: Ask) -> Search | None:
    """Ends each step that can end. Returns a search that the row needs before it can go further."""
    for step in pipeline.order:
        if journey.has_ended(step.name) or not all(map(journey.has_ended, step.after)):
            continue
        if not step.after.isdisjoint(journey.errors):
            journey.errors[step.name] = None
            continue
        values = {name: _value(journey, pipeline, name) for name in step.reads}
        row = Row(journey.line, values)
        try:
            if _is_skipped(step, journey, pipeline, row):
                journey.outputs[step.name] = None
                continue
            if isinstance(step, First):
                journey.outputs[step.name] = step.outputs(values)
                continue
            assert isinstance(step, ModelStep)
            question = step.shape.question(row)
        except BadInput as error:
            journey.errors[step.name] = Error("invalid_row", str(error))
            continue
        if len(question) > limits.BODY_BYTES:
            journey.errors[step.name] = Error("too_large", f"The prompt is over {limits.BODY_BYTES:,} bytes.")
        elif (outcome := ask(journey, step, question)) is None:
            continue
        elif isinstance(outcome.answer, Error):
            journey.errors[step.name] = outcome.answer
        elif isinstance(step, Retrieve):
            step.corpus.check(outcome.served_model, outcome.edition)
            return step, outcome.answer.vector(0)
        else:
            journey.outputs[step.name] = step.outputs(row, question, outcome)
    return None


def _value(journey: Journey, pipeline: Pipeline, name: str) -> object:
    if name not in pipeline.outputs:
        return journey.cells[name]
    step, position = pipeline.outputs[name]
    outputs = journey.outputs.get(step)
    return outputs and outputs[position]


def _is_skipped(step: Step, journey: Journey, pipeline: Pipeline, row: Row) -> bool:
    needed = [pipeline.outputs[name][0] for name in getattr(step, "needs", ()) if name in pipeline.outputs]
    return any(journey.outputs[each] is None for each in needed) or not all(each.holds(row.cells) for each in step.when)


def ending(journey: Journey, pipeline: Pipeline) -> tuple[list[Any], Error | None]:
    """Its new cells, and the first of its steps' errors."""
    cells = [cell for name, step in pipeline.steps.items() for cell in journey.outputs.get(name) or _blank(step)]
    for step in pipeline.order:
        if error := journey.errors.get(step.name):
            return cells, Error(error.code, f"step {step.name!r}: {error.message}")
    return cells, None


def _blank(step: Step) -> list[None]:
    return [None] * len(step.fields)
