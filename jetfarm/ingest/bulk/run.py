"""One try at a run: plan the table's jobs, see them through a farm, and give the rows back in order."""

import asyncio
import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Literal, TypeVar

from jetfarm.broker.progress import Progress, telling
from jetfarm.broker.results import Cursor
from jetfarm.errors import BadInput, InvalidJob, JetfarmError, RunStopped
from jetfarm.ingest.bulk.answers import Outcome, outcome_of
from jetfarm.ingest.bulk.columns import ColumnCheck
from jetfarm.ingest.bulk.exchange import Exchange, Terms
from jetfarm.ingest.bulk.extraction import ExtractTable
from jetfarm.ingest.bulk.journal import Journal, number_of
from jetfarm.ingest.bulk.line import Line
from jetfarm.ingest.bulk.plan import Asked, Plan
from jetfarm.ingest.bulk.planned import Order, Planned, Preview
from jetfarm.ingest.bulk.reuse import Editions, Reuse, Try
from jetfarm.ingest.bulk.shapes import ScoreTable, Shape
from jetfarm.ingest.bulk.tally import Tally, charge, placed
from jetfarm.ingest.compare.labels import Labels
from jetfarm.ingest.tables.rows import Row, Table
from jetfarm.protocol import limits
from jetfarm.protocol.about import About
from jetfarm.protocol.money import Price
from jetfarm.protocol.results import Error

if TYPE_CHECKING:
    from jetfarm.ingest.client import Farm

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_MODELS = 64
ROWS_SHOWN = 3
CANCELLED_BY_ID = 64  # for more, the whole run is cancelled, and the jobs that are still wanted go again
CANCEL_S = 2.0


@dataclass(frozen=True, kw_only=True)
class Options:
    truncate: bool = False
    local_only: bool = False
    limit: int | None = None
    max_cost_nanos: int | None = None
    retry_failed: bool = False
    restart: bool = False
    keep_going: bool = False
    detach: bool = False
    labels: Labels | None = None

    def __post_init__(self) -> None:
        if self.limit is not None and not (isinstance(self.limit, Integral) and self.limit > 0):
            raise BadInput(f"--limit takes a whole number above 0, not {self.limit!r}.")


class BulkRun:
    """Call `survey`, then `through`, then `rows`. The first and the last block, and `aside` runs them in a thread."""

    def __init__(self, table: Table, shape: Shape, journal: Journal, options: Options) -> None:
        self.tally = Tally()
        self.stage: Literal["reading", "sorting", "starting", "resuming", "running", "writing"] = "reading"
        self.rows_written = 0
        self.models: list[str] = []
        self._table = table
        self._shape = shape
        self._journal = journal
        self._options = options
        self._plan = Plan(journal, shape)
        self._unfit = 0
        self._faults: list[str] = []
        self._first: list[Planned] = []
        self._editions = Editions(self.models, journal.note("editions", dict[str, list[str]]) or {})
        self._halted = threading.Event()

    @property
    def has_jobs(self) -> bool:
        return bool(self._plan.jobs)

    async def aside(self, work: Callable[[], T]) -> T:
        """If this is cancelled, the thread has let go of the journal before it raises."""
        thread = asyncio.ensure_future(asyncio.to_thread(work))
        try:
            return await asyncio.shield(thread)
        except asyncio.CancelledError:
            self._halted.set()
            while not thread.done():
                self._journal.db.interrupt()
                await asyncio.wait([thread], timeout=0.02)
            thread.exception()
            raise

    def survey(self, note: Callable[[Row], None] = lambda _: None) -> None:
        """Read the table once, and refuse a mistake in the whole of it before any row is paid for."""
        table, plan, tally = self._table, self._plan, self.tally
        labels, shape = self._options.labels, self._shape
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
            plan.arrange()
        if tally.rows and not plan.jobs:
            raise BadInput(f"{self._faults[0]}{' No other row can be run either.' * (tally.rows > 1)}")
        tally.done = tally.failed = self._unfit
        tally.duplicates = tally.rows - self._unfit - plan.jobs
        self.stage = "starting"

    def _table_rows(self) -> Iterator[Row]:
        for row in itertools.islice(self._table.rows(), self._options.limit):
            if self._halted.is_set():
                raise RunStopped("The run was interrupted.")
            yield row

    def _asked(self, columns: ColumnCheck, note: Callable[[Row], None]) -> Iterator[Asked]:
        shape, tally = self._shape, self.tally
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
            question = self._shape.question(row)
        except BadInput as error:
            return Error(error.code if isinstance(error, InvalidJob) else "invalid_row", str(error))
        if len(question) > 2 * limits.BODY_BYTES + limits.INLINE_BYTES:  # a Batch line's prompt stands in it twice
            return Error("too_large", f"The prompt is over the limit of {limits.BODY_BYTES:,} bytes.")
        return question

    def _order(self, question: bytes) -> Order:
        order = self._shape.order(question)
        if self._options.truncate:
            order.fields["truncate"] = True
        return order

    def _judged(self, outcome: Outcome) -> Outcome:
        return self._shape.judged(outcome) if isinstance(self._shape, ExtractTable) else outcome

    def _right_choices(self, row: Row, question: bytes) -> frozenset[int] | None:
        if self._options.labels is None or not isinstance(self._shape, ScoreTable):
            return None
        try:
            return self._options.labels.right_choices(row, len(self._shape.choices_of(question)))
        except BadInput as error:
            raise BadInput(f"{self._table.place(row)}: {error}") from None

    def _place(self, line: int, part: str) -> str:
        return self._table.place(Row(line, {}, None, part))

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

    def _inherit(self, tenant: str, earlier: Mapping[int, Try]) -> Reuse:
        options, tally = self._options, self.tally
        reuse = Reuse(earlier, Try(tenant, options.truncate), self._editions, retry_failed=options.retry_failed)
        inherited = self._plan.inherit(reuse if earlier else None)
        tally.resumed = inherited.resumed
        tally.done += inherited.done
        tally.failed += inherited.failed
        charge(tally, inherited.usage, inherited.cost_nanos)
        if self._editions.refused and self._plan.due:
            model = min(self._editions.refused)
            log.warning("The model %s is not as it was in an earlier try, whose answers are not reused.", model)
        return reuse

    async def through(self, farm: "Farm", stem: str) -> bool:
        """Whether the rows are ready, which with `detach` they are only if earlier tries had sent them all.

        If it is interrupted or fails, it cancels the run's jobs, unless a try has left them to the farm.
        """
        journal, plan, options = self._journal, self._plan, self._options
        self.stage = "resuming"
        if options.restart:
            if journal.has_unanswered():
                await farm.cancel(run=journal.run_name(stem))
            await self.aside(journal.forget_jobs)
        line = Line(farm, journal.run_name(stem), self.models, local_only=options.local_only)
        self.tally.run, earlier = line.run, journal.tries()
        number = max(earlier, default=0) + 1
        await self._catch_up(line)
        self._heard(await line.ask())

        def begin() -> Reuse:
            with journal.writing():
                journal.set_try(number, Try(farm.tenant, options.truncate, options.detach))
                return self._inherit(farm.tenant, earlier)

        terms = Terms(
            this_try=number,
            reuse=await self.aside(begin),
            order=self._order,
            judge=self._judged,
            place=self._place,
            heard=self._heard,
            all_cancelled=bool(earlier) and options.limit is None and await self._cancel_unwanted(line),
            detach=options.detach,
            keep_going=options.keep_going,
            max_cost_nanos=options.max_cost_nanos,
        )
        exchange = Exchange(line, journal, plan, self.tally, terms)
        left_to_farm = options.detach or (plan.waiting and any(each.detached for each in earlier.values()))
        self.stage = "running"
        try:
            async with telling(farm._connection, farm.tenant, lambda: self._progress(line.run)):
                await exchange.run()
        except BaseException:
            if plan.waiting and not left_to_farm:
                with contextlib.suppress(JetfarmError, TimeoutError):
                    async with asyncio.timeout(CANCEL_S):
                        await line.cancel()
            raise
        return not (options.detach and (exchange.sent or plan.waiting))

    def _progress(self, run: str) -> Progress:
        return Progress(run, self.tally.rows, self.tally.done, self.tally.failed, next(iter(self.models), ""))

    def _heard(self, abouts: Mapping[str, About]) -> None:
        self._check_prices(abouts)
        before = dict(self._editions.known)
        mistaken = self._editions.hear(abouts)
        if self._editions.known != before:
            self._journal.set_note("editions", self._editions.known)
        if mistaken:
            raise RunStopped(f"The model {min(mistaken)} has changed since the last try. Run the command again.")
        self._check_kinds(abouts)

    def _check_prices(self, abouts: Mapping[str, About]) -> None:
        prices = [each.price for about in abouts.values() for each in about.served]
        if self._options.max_cost_nanos is not None and len(abouts) == len(self.models) and set(prices) == {Price()}:
            raise BadInput(f"--max-cost would limit nothing, since {self.models[0]} has no price in the farm's config.")

    def _check_kinds(self, abouts: Mapping[str, About]) -> None:
        """Such jobs would wait for ever, and keep their model awake."""
        for order, place, *_ in self._first:
            if order.model in abouts and abouts[order.model].is_wrong_sort(order.kind):
                models = {"embed": "an embedding model", "rerank": "a cross-encoder"}
                wanted = models.get(order.kind, "a model that generates text")
                raise BadInput(f"{place}: no worker of {order.model!r} offers {order.kind} jobs. Name {wanted}.")

    async def _catch_up(self, line: Line) -> None:
        """Take in the results that came while no command was there to collect them."""
        journal = self._journal
        if not await self.aside(journal.has_unanswered):
            return
        async with contextlib.aclosing(line.pages(journal.note("place", Cursor))) as pages:
            async for page, caught_up in pages:
                with journal.writing():
                    ours = [result for result, _ in page if journal.was_sent(result.id)]
                    journal.record([(number_of(result.id), self._judged(outcome_of(result))) for result in ours])
                    if page:
                        journal.set_note("place", page[-1][1])
                if caught_up:
                    return

    async def _cancel_unwanted(self, line: Line) -> bool:
        """The jobs of an earlier input or template would be billed for nothing. Returns whether it cancelled all."""
        unwanted = await self.aside(lambda: self._plan.unwanted(CANCELLED_BY_ID + 1))
        whole = len(unwanted) > CANCELLED_BY_ID
        if unwanted:
            await (line.cancel() if whole else asyncio.gather(*map(line.cancel, unwanted)))
            await self.aside(self._plan.drop_unwanted)
        return whole

    def rows(self) -> Iterator[tuple[Row, Sequence[object]]]:
        """Read the table again, and give each row with its new cells."""
        self.stage = "writing"
        shape, tally, outcomes = self._shape, self.tally, self._plan.outcomes()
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

    def _changed(self, place: str) -> RunStopped:
        return RunStopped(f"{place}: the input has changed during the run. Run it again: only changed rows will run.")
