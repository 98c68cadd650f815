"""One try at a run, whatever makes its jobs: see them through a farm, and take over what earlier tries have done."""

import asyncio
import contextlib
import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Literal, TypeVar

from jetfarm.broker.progress import Progress, telling
from jetfarm.broker.results import Cursor
from jetfarm.errors import BadInput, JetfarmError, RunStopped
from jetfarm.ingest.bulk.answers import Outcome, outcome_of
from jetfarm.ingest.bulk.exchange import Exchange, Terms
from jetfarm.ingest.bulk.journal import Journal, number_of
from jetfarm.ingest.bulk.line import Line
from jetfarm.ingest.bulk.plan import Plan
from jetfarm.ingest.bulk.planned import Order
from jetfarm.ingest.bulk.reuse import Editions, Reuse, Try
from jetfarm.ingest.bulk.tally import Tally, charge
from jetfarm.ingest.compare.labels import Labels
from jetfarm.ingest.tables.rows import NewColumn, Row, Table
from jetfarm.protocol.about import About
from jetfarm.protocol.money import Price

if TYPE_CHECKING:
    from jetfarm.ingest.client import Farm

log = logging.getLogger(__name__)

T = TypeVar("T")

CANCELLED_BY_ID = 64  # for more, the whole run is cancelled, and the jobs that are still wanted go again
CANCEL_S = 2.0

_SORTS = {"embed": "an embedding model", "rerank": "a cross-encoder"}


def wrong_sort(model: str, kind: str, place: str) -> BadInput:
    wanted = _SORTS.get(kind, "a model that generates text")
    return BadInput(f"{place}: no worker of {model!r} offers {kind} jobs. Name {wanted}.")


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


class Attempt(ABC):
    """Call `survey`, then `through`, then `rows`. The first and the last block, and `aside` runs them in a thread."""

    _plan: Plan

    def __init__(self, table: Table, journal: Journal, options: Options) -> None:
        self.tally = Tally()
        self.stage: Literal["reading", "sorting", "starting", "resuming", "running", "writing"] = "reading"
        self.rows_written = 0
        self.models: list[str] = []
        self._table = table
        self._journal = journal
        self._options = options
        self._editions = Editions(self.models, journal.note("editions", dict[str, list[str]]) or {})
        self._halted = threading.Event()

    @property
    @abstractmethod
    def has_jobs(self) -> bool: ...

    @property
    @abstractmethod
    def added(self) -> Sequence[NewColumn]: ...

    @property
    def repeated(self) -> Table:
        """The part of the table that the output repeats."""
        return self._table

    @abstractmethod
    def survey(self, note: Callable[[Row], None] = lambda _: None) -> None:
        """Read the table once, and refuse a mistake in the whole of it before any row is paid for."""

    @abstractmethod
    def rows(self) -> Iterator[tuple[Row, Sequence[object]]]:
        """Read the table again, and give each row with its new cells."""

    @abstractmethod
    def _bare_order(self, question: bytes) -> Order: ...

    @abstractmethod
    def _wanted(self) -> Iterable[tuple[str, str, str]]:
        """Models, each with a kind of job that it must serve and the place that asks for that."""

    def _order(self, question: bytes) -> Order:
        order = self._bare_order(question)
        if self._options.truncate:
            order.fields["truncate"] = True
        return order

    def _judged(self, outcome: Outcome) -> Outcome:
        return outcome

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

    def _table_rows(self) -> Iterator[Row]:
        for row in itertools.islice(self._table.rows(), self._options.limit):
            if self._halted.is_set():
                raise RunStopped("The run was interrupted.")
            yield row

    def _place(self, line: int, part: str) -> str:
        return self._table.place(Row(line, {}, None, part))

    def _inherit(self, tenant: str, earlier: Mapping[int, Try]) -> Reuse:
        options, tally = self._options, self.tally
        reuse = Reuse(earlier, Try(tenant, options.truncate), self._editions, retry_failed=options.retry_failed)
        inherited = self._plan.inherit(reuse if earlier else None)
        tally.resumed += inherited.resumed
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
        self.check_kinds(abouts)

    def _check_prices(self, abouts: Mapping[str, About]) -> None:
        prices = [each.price for about in abouts.values() for each in about.served]
        if self._options.max_cost_nanos is not None and len(abouts) == len(self.models) and set(prices) == {Price()}:
            raise BadInput(f"--max-cost would limit nothing, since {self.models[0]} has no price in the farm's config.")

    def check_kinds(self, abouts: Mapping[str, About]) -> None:
        """Such jobs would wait for ever, and keep their model awake."""
        for model, kind, place in self._wanted():
            if model in abouts and abouts[model].is_wrong_sort(kind):
                raise wrong_sort(model, kind, place)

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

    def _changed(self, place: str) -> RunStopped:
        return RunStopped(f"{place}: the input has changed during the run. Run it again: only changed rows will run.")
