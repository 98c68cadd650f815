"""A try at a run with one job for each row: plan the table's jobs, and give the rows back in order."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jetfarm.errors import BadInput, InvalidJob
from jetfarm.ingest.bulk.answers import Outcome
from jetfarm.ingest.bulk.attempt import Attempt, Options
from jetfarm.ingest.bulk.columns import ColumnCheck
from jetfarm.ingest.bulk.extraction import ExtractTable
from jetfarm.ingest.bulk.journal import Journal
from jetfarm.ingest.bulk.plan import Asked, Plan
from jetfarm.ingest.bulk.planned import Order, Planned, Preview
from jetfarm.ingest.bulk.shapes import ScoreTable, Shape
from jetfarm.ingest.bulk.tally import placed
from jetfarm.ingest.tables.rows import NewColumn, Row, Table
from jetfarm.protocol import limits
from jetfarm.protocol.about import About
from jetfarm.protocol.results import Error

MOST_MODELS = 64
ROWS_SHOWN = 3


class BulkRun(Attempt):
    def __init__(self, table: Table, shape: Shape, journal: Journal, options: Options) -> None:
        super().__init__(table, journal, options)
        self.shape = shape
        self._plan = Plan(journal)
        self._unfit = 0
        self._faults: list[str] = []
        self._first: list[Planned] = []

    @property
    def added(self) -> Sequence[NewColumn]:
        return self.shape.added

    @property
    def repeated(self) -> Table:
        return self.shape.repeated(self._table)

    @property
    def has_jobs(self) -> bool:
        return bool(self._plan.jobs)

    def survey(self, note: Callable[[Row], None] = lambda _: None) -> None:
        table, plan, tally = self._table, self._plan, self.tally
        labels, shape = self._options.labels, self.shape
        needs = [*shape.needs, *([labels.name] if labels else [])]
        columns = ColumnCheck(table, needs, [each.name for each in shape.added if shape.repeated(table) is table])
        with self._journal.writing():
            plan.add(self._asked(columns, note))
            columns.finish()
            self.stage = "sorting"
            if repeated := plan.repeated_name():
                name, part, first, second = repeated
                lines = f"{part or table.name}, lines {first:,} and {second:,}"
                raise BadInput(f"{lines}: both have the custom_id {name[:80]!r}. Each must be unique.")
            plan.arrange(shape)
        if tally.rows and not plan.jobs:
            raise BadInput(f"{self._faults[0]}{' No other row can be run either.' * (tally.rows > 1)}")
        tally.done = tally.failed = self._unfit
        tally.duplicates = tally.rows - self._unfit - plan.jobs
        self.stage = "starting"

    def _asked(self, columns: ColumnCheck, note: Callable[[Row], None]) -> Iterator[Asked]:
        shape, tally = self.shape, self.tally
        for number, row in enumerate(self._table_rows()):
            tally.rows += 1
            columns.note(row)
            note(shape.kept(row))
            question, name = self._question(row), shape.unique_name(row)
            if isinstance(question, Error):
                self._unfit += 1
                if len(self._faults) < ROWS_SHOWN:
                    self._faults.append(f"{self._table.place(row)}: {question.message}")
                if name is not None:
                    yield Asked(number, None, row.line, row.part, name)
                continue
            if (model := shape.model(question)) not in self.models:
                self.models.append(model)
                if len(self.models) > MOST_MODELS:
                    raise BadInput(f"{self._table.place(row)}: the file names more than {MOST_MODELS} models.")
            if len(self._first) < ROWS_SHOWN:
                self._first.append(Planned(self._order(question), self._table.place(row), number, 1))
            self._right_choices(row, question)
            yield Asked(number, question, row.line, row.part, name)

    def _question(self, row: Row) -> bytes | Error:
        if row.fault:
            return Error("invalid_row", row.fault)
        try:
            question = self.shape.question(row)
        except BadInput as error:
            return Error(error.code if isinstance(error, InvalidJob) else "invalid_row", str(error))
        if len(question) > 2 * limits.BODY_BYTES + limits.INLINE_BYTES:  # a Batch line's prompt stands in it twice
            return Error("too_large", f"The prompt is over the limit of {limits.BODY_BYTES:,} bytes.")
        return question

    def _bare_order(self, question: bytes) -> Order:
        return self.shape.order(question)

    def _wanted(self) -> Iterable[tuple[str, str, str]]:
        return [(each.order.model, each.order.kind, each.place) for each in self._first]

    def _judged(self, outcome: Outcome) -> Outcome:
        return self.shape.judged(outcome) if isinstance(self.shape, ExtractTable) else outcome

    def _right_choices(self, row: Row, question: bytes) -> frozenset[int] | None:
        if self._options.labels is None or not isinstance(self.shape, ScoreTable):
            return None
        try:
            return self._options.labels.right_choices(row, len(self.shape.choices_of(question)))
        except BadInput as error:
            raise BadInput(f"{self._table.place(row)}: {error}") from None

    def preview(self, tenant: str, abouts: Mapping[str, About]) -> Preview:
        """In place of `through`."""
        with self._journal.writing():
            self._editions.hear(abouts)
            self._inherit(tenant, {} if self._options.restart else self._journal.tries())
        jobs = (
            Planned(self._order(each.question), self._place(each.line, each.part), each.row, each.rows)
            for each in itertools.takewhile(lambda _: not self._halted.is_set(), self._plan.each_due())
        )
        tally = self.tally
        sent = tally.rows - self._unfit - self._plan.due_rows()
        return Preview(tally.rows, self._unfit, self._faults, sent, self._first, self._plan.due, jobs)

    def rows(self) -> Iterator[tuple[Row, Sequence[object]]]:
        self.stage = "writing"
        shape, tally, outcomes = self.shape, self.tally, self._plan.outcomes()
        linked = next(outcomes, None)
        for number, row in enumerate(self._table_rows()):
            question, job = self._question(row), 0
            if linked and linked[0] == number:
                if isinstance(question, Error) or hash(question) != linked[1]:
                    raise self._changed(self._table.place(row))
                (_, _, job, outcome), linked = linked, next(outcomes, None)
            elif isinstance(question, Error) and number < tally.rows:
                outcome = Outcome(question)
                question = b""
            else:
                raise self._changed(self._table.place(row))
            if isinstance(outcome.answer, Error):
                outcome = Outcome(placed(tally, self._table.place(row), outcome.answer))
            values = shape.values(question, outcome, f"{tally.run}-{job}")
            if not isinstance(outcome.answer, Error) and (right := self._right_choices(row, question)):
                tally.labelled += 1
                tally.correct += values[1] in right
            self.rows_written += 1
            yield shape.kept(row), values
        if self.rows_written != tally.rows:
            raise self._changed(self._table.name)

    def editions(self) -> dict[str, list[str]]:
        """Of each model that answered a row."""
        return self._plan.editions()
