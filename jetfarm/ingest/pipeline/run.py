"""A try at a pipeline: check the table against it, and give the rows back in order with each step's outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.attempt import Attempt, Options
from jetfarm.ingest.bulk.columns import ColumnCheck, MissingColumn, cell
from jetfarm.ingest.bulk.journal import Journal
from jetfarm.ingest.bulk.planned import Order
from jetfarm.ingest.bulk.shapes import utf8
from jetfarm.ingest.bulk.tally import placed
from jetfarm.ingest.pipeline.journey import Journey
from jetfarm.ingest.pipeline.plan import PipelinePlan, mark_of
from jetfarm.ingest.pipeline.reading import Pipeline, located
from jetfarm.ingest.pipeline.source import hint
from jetfarm.ingest.pipeline.steps import ModelStep, Retrieve
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.rows import NewColumn, Row, Table
from jetfarm.protocol import limits
from jetfarm.protocol.about import About
from jetfarm.protocol.results import Error
from jetfarm.protocol.subjects import check_name


class PipelineRun(Attempt):
    _plan: PipelinePlan

    def __init__(self, table: Table, pipeline: Pipeline, journal: Journal, options: Options, prefix: str = "") -> None:
        super().__init__(table, journal, options)
        self._pipeline = pipeline
        self._prefix = check_name("output prefix", prefix, limits.NAME_BYTES, may_be_empty=True)
        self._steps = [step for step in pipeline.steps.values() if isinstance(step, ModelStep)]
        self._plan = PipelinePlan(
            journal, pipeline, self.tally, self._place, self._halted, keep_going=options.keep_going
        )
        self.models.extend(dict.fromkeys(step.model for step in self._steps))

    @property
    def has_jobs(self) -> bool:
        return bool(self.tally.rows)

    @property
    def added(self) -> Sequence[NewColumn]:
        steps = self._pipeline.steps.values()
        own = [NewColumn(f"{self._prefix}{step.name}.{each.name}", each.kind) for step in steps for each in step.fields]
        return [*own, NewColumn(f"{self._prefix}error", "text")]

    def survey(self, note: Callable[[Row], None] = lambda _: None) -> None:
        try:
            self._admit(note)
        except MissingColumn as error:
            self._refuse(error)
        for step in self._steps:
            if isinstance(step, Retrieve):
                self._load(step)
        self.stage = "starting"

    def _admit(self, note: Callable[[Row], None]) -> None:
        tally, first_fault = self.tally, ""
        columns = ColumnCheck(self._table, self._pipeline.columns, [each.name for each in self.added])
        with self._journal.writing():
            for number, row in enumerate(self._table_rows()):
                tally.rows += 1
                columns.note(row)
                note(row)
                if isinstance(texts := self._cells(row), Error):
                    first_fault = first_fault or f"{self._table.place(row)}: {texts.message}"
                    self._plan.refuse(number, texts)
                else:
                    self._plan.admit(Journey(number, row.line, row.part, texts))
        if tally.rows and tally.failed == tally.rows:
            raise BadInput(f"{first_fault}{' No other row can be run either.' * (tally.rows > 1)}")
        columns.finish()

    def _cells(self, row: Row) -> dict[str, str | None] | Error:
        if row.fault:
            return Error("invalid_row", row.fault)
        texts = {}
        try:
            for column in self._pipeline.columns:
                found = cell(row, column)
                try:
                    texts[column] = cells.text(found)
                except BadInput as error:
                    raise BadInput(f"The column {column!r} holds {error}.") from None
            utf8([text or "" for text in texts.values()])
        except BadInput as error:
            return Error("invalid_row", str(error))
        return {column: text if text is None else str.__str__(text) for column, text in texts.items()}

    def _refuse(self, missing: MissingColumn) -> None:
        name, steps = missing.column, self._pipeline.steps
        reader = next(step for step in steps.values() if name in step.reads)
        owner, dot, _ = name.partition(".")
        cause = str(missing)
        if name in steps:
            example = f"{name}.{steps[name].fields[0].name}"
            cause = f"{name!r} is a step, and no column. Name one of its outputs, as in {example}."
        elif dot and owner.replace("-", "_").isidentifier():
            cause = f"No step is named {owner!r}, and no row has the column {name[:80]!r}. {hint(owner, steps)}"
        with located(self._pipeline.source, reader.name, reader.reads[name], name):
            raise BadInput(cause)

    def _load(self, step: Retrieve) -> None:
        try:
            step.corpus.load(self._halted)
        except BadInput as error:
            key = "corpus"
            if isinstance(error, MissingColumn):
                key = "id_column" if error.column == step.corpus.id_column else "document"
            cause = str(error).replace("--prompt", "`document`")
            raise BadInput(f"{self._pipeline.place(step.name, key)}: {cause}") from None

    def _bare_order(self, question: bytes) -> Order:
        return self._plan.order(question)

    def _wanted(self) -> Iterable[tuple[str, str, str]]:
        return [(step.model, step.job_kind, self._pipeline.place(step.name, "model")) for step in self._steps]

    def _heard(self, abouts: Mapping[str, About]) -> None:
        super()._heard(abouts)
        for step in self._steps:
            if isinstance(step, Retrieve) and step.model in abouts:
                with located(self._pipeline.source, step.name, "corpus"):
                    for served in abouts[step.model].served:
                        for edition in served.editions:
                            step.corpus.check(served.model, edition)

    def rows(self) -> Iterator[tuple[Row, Sequence[object]]]:
        self.stage = "writing"
        endings = self._plan.endings()
        for row in self._table_rows():
            texts, ended = self._cells(row), next(endings, None)
            if ended is None or ended[0] != (None if isinstance(texts, Error) else mark_of(texts)):
                raise self._changed(self._table.place(row))
            values, error = ended[1]
            self.rows_written += 1
            yield row, [*values, error and str(placed(self.tally, self._table.place(row), error))]
        if self.rows_written != self.tally.rows:
            raise self._changed(self._table.name)
