"""A plan's traffic with the farm: send what is due, collect results, and notice jobs that the farm has lost."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jetfarm.broker.results import Cursor
from jetfarm.errors import InvalidJob, RunStopped
from jetfarm.ingest.bulk import pace
from jetfarm.ingest.bulk.answers import CANCELLED, Outcome, outcome_of
from jetfarm.ingest.bulk.journal import Journal, job_id, number_of
from jetfarm.ingest.bulk.line import Line
from jetfarm.ingest.bulk.plan import CHUNK, Due, Plan, Waiting
from jetfarm.ingest.bulk.planned import Order
from jetfarm.ingest.bulk.reuse import Reuse
from jetfarm.ingest.bulk.tally import Tally, charge
from jetfarm.protocol import budgets
from jetfarm.protocol.about import About
from jetfarm.protocol.bodies import parse_body
from jetfarm.protocol.bounds import extent_of
from jetfarm.protocol.money import money_text
from jetfarm.protocol.results import Error
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

LOOK_EVERY_S = 1.0
RECORD_EVERY_S = 0.05
FEW_JOBS = 1024  # a dispatcher has this many in view, and so drops a repeat of one of them at once


@dataclass(frozen=True, kw_only=True)
class Terms:
    this_try: int
    reuse: Reuse
    order: Callable[[bytes], Order]
    judge: Callable[[Outcome], Outcome]  # may fail an answer that its row cannot use
    place: Callable[[int, str], str]  # of a line in a file
    heard: Callable[[Mapping[str, About]], None]  # what the farm says of the models, each time
    all_cancelled: bool  # the jobs of earlier tries, which will be due again once that has ended them
    detach: bool
    keep_going: bool
    max_cost_nanos: int | None


class Exchange:
    def __init__(self, line: Line, journal: Journal, plan: Plan, tally: Tally, terms: Terms) -> None:
        self.sent = 0
        self._line = line
        self._journal = journal
        self._plan = plan
        self._tally = tally
        self._terms = terms
        self._inherited = plan.waiting
        self._arrived: list[tuple[str, Outcome]] = []
        self._place: Cursor | None = None
        self._ended = 0
        self._accepted = journal.last_number()  # every waiting job up to this number has reached the farm, if it will
        self._publishing = False
        self._reserved_nanos = 0
        self._cancelled = False
        self._over_budget = ""  # the farm's words, once it has refused a job for that
        self._first_failure = ""
        self._news = asyncio.Event()
        self._caught_up = asyncio.Event()

    async def run(self) -> None:
        """Returns once every job has ended, or with `detach`, is with the farm. Raises RunStopped."""
        plan = self._plan
        if not (plan.due or plan.waiting):
            return
        await self._reserve_for_earlier_tries()
        if self._terms.detach and plan.waiting and await self._line.is_empty():
            await self._recover(self._accepted)
        try:
            async with Tasks() as tasks:
                for work in (self._collect, self._keep_recording, self._watch):
                    tasks.spawn(work())
                while plan.due or plan.ready or self._cancelled or self._awaited():
                    self._news.clear()
                    advanced = plan.ready
                    if advanced:
                        await plan.advance()
                    if jobs := self._next():
                        await self._publish(jobs)
                    elif not advanced:
                        await self._news.wait()
        finally:
            self._record()

    def _awaited(self) -> int:
        return self._inherited * self._terms.all_cancelled if self._terms.detach else self._plan.waiting

    def _next(self) -> list[tuple[str, Due]]:
        """The jobs to send now, which are in the journal by then. Raises RunStopped if there never will be any."""
        plan, tally = self._plan, self._tally
        if self._cancelled and not plan.waiting:
            raise RunStopped(f"The run {self._line.run} was cancelled. The same command resumes it.")
        if self._over_budget and not plan.waiting:
            raise RunStopped(
                f"Stopped with {tally.done:,} of {tally.rows:,} rows done. {self._over_budget} "
                "The same command resumes the run, once the budget has room."
            )
        if self._cancelled or self._over_budget or not plan.due:
            return []
        succeeded = plan.any_succeeded(tally) or self._terms.keep_going
        room = pace.room(
            sent=self.sent, waiting=plan.waiting, due=plan.pressing, any_succeeded=succeeded, detach=self._terms.detach
        )
        if room.hopeless:
            with self._journal.writing():
                plan.forgive(self._terms.this_try)
            raise RunStopped(
                f"All {self.sent:,} rows that were tried failed, so the run stopped early; --keep-going runs the rest. "
                f"The first: {self._first_failure}"
            )
        due = plan.next_due(room.jobs, spread=room.spread) if room.jobs else []
        limit = self._terms.max_cost_nanos
        bounds = [0] * len(due) if limit is None else list(self._affordable(due, limit))
        if not (due := due[: len(bounds)]):
            return []
        with self._journal.writing(durably=True):  # first, or a job could be billed that no later try knows of
            ids = plan.send(due, bounds, self._terms.this_try)
        self._reserved_nanos += sum(bounds)
        self.sent += len(ids)
        return list(zip(ids, due, strict=True))

    def _affordable(self, jobs: Sequence[Due], limit_nanos: int) -> Iterator[int]:
        """The most that each can cost, for as many as are sure to stay within the limit."""
        left = limit_nanos - self._tally.cost_nanos - self._reserved_nanos
        for due in jobs:
            order = self._terms.order(due.question)
            if (most := self._most_nanos(order)) is None:
                return
            if most > left:
                if due is jobs[0] and not self._plan.waiting:
                    raise RunStopped(_over_the_limit(self._tally, limit_nanos, most, order))
                return
            left -= most
            yield most

    def _most_nanos(self, order: Order) -> int | None:
        about = self._line.about.get(order.model)
        try:
            return None if about is None else extent_of(parse_body(order.kind, order.fields)).most_nanos(about.served)
        except InvalidJob:  # it will fail, free of charge
            return 0

    async def _reserve_for_earlier_tries(self) -> None:
        after = 0
        while self._terms.max_cost_nanos is not None and (jobs := self._plan.waiting_between(after, self._accepted)):
            bounds = [self._most_nanos(self._terms.order(self._plan.question(each.job))) for each in jobs]
            if None in bounds:
                await asyncio.sleep(LOOK_EVERY_S)
                self._terms.heard(await self._line.ask())
                continue
            with self._journal.writing():
                for each, most in zip(jobs, bounds, strict=True):
                    self._plan.set_most(each.number, most or 0)
                    self._reserved_nanos += most or 0
            after = jobs[-1].number
            await asyncio.sleep(0)

    async def _publish(self, jobs: Sequence[tuple[str, Due]]) -> None:
        self._publishing = True
        refused = await self._line.publish((job, self._terms.order(due.question)) for job, due in jobs)
        self._publishing = False
        self._accepted = self._journal.last_number()
        for job, error in refused.items():
            self._arrive(job, Outcome(Error(error.code, str(error))))

    async def _collect(self) -> None:
        async with contextlib.aclosing(self._line.pages(self._journal.note("place", Cursor))) as pages:
            async for page, caught_up in pages:
                for result, self._place in page:
                    self._arrive(result.id, outcome_of(result))
                if caught_up:
                    self._caught_up.set()

    def _arrive(self, job: str, outcome: Outcome) -> None:
        self._arrived.append((job, self._terms.judge(outcome)))
        if len(self._arrived) >= min(CHUNK, self._plan.waiting):
            self._record()

    async def _keep_recording(self) -> None:
        while True:
            await asyncio.sleep(RECORD_EVERY_S)
            self._record()

    def _record(self) -> None:
        """A result that a kill catches before this is still with the broker, after the saved place."""
        arrived, self._arrived = self._arrived, []
        if not arrived:
            return
        plan, outcomes = self._plan, list[tuple[int, Outcome]]()
        finished, again = list[Waiting](), list[Waiting]()
        waiting = plan.waiting_among([number_of(job) for job, _ in arrived])
        for job, outcome in arrived:
            if entry := waiting.pop(job, None):
                outcomes.append((entry.number, outcome))
                (finished if self._settle(entry, outcome) else again).append(entry)
            elif self._journal.was_sent(job):  # such as for a row beyond this try's limit
                outcomes.append((number_of(job), outcome))
        with self._journal.writing():
            self._journal.record(outcomes)
            plan.finish(finished)
            plan.make_due(again, same_id=False)
            if self._place:
                self._journal.set_note("place", self._place)
        self._news.set()

    def _settle(self, entry: Waiting, outcome: Outcome) -> bool:
        """Whether that is the job's end, as far as this try goes."""
        tally, error = self._tally, outcome.answer
        charge(tally, outcome.usage, outcome.cost_nanos)
        self._reserved_nanos -= entry.most_nanos
        self._ended += 1
        self._inherited -= bool(entry.earlier_try)
        if isinstance(error, Error):
            if entry.earlier_try and self._terms.reuse.goes_again(entry.earlier_try, error.code, error.retryable):
                return False
            if error.code == CANCELLED.code:
                self._cancelled = True
                return False
            if error.code == budgets.EXCEEDED:
                self._over_budget = self._over_budget or self._placed(entry, error)
                return False
            tally.failed += entry.rows
            if not self._first_failure:
                self._first_failure = self._placed(entry, error)
        tally.done += entry.rows
        return True

    def _placed(self, entry: Waiting, error: Error) -> str:
        return f"{self._terms.place(*self._plan.first_row(entry.job))}: {error.message}"

    async def _watch(self) -> None:
        """A job is lost if its lane has moved past it and it has no result. Retention or a wiped broker does that."""
        marks: dict[str, int] = {}
        last, ended, quiet_since_s = 0, self._ended, time.monotonic()
        while True:
            accepted = self._accepted
            abouts = await self._line.ask()
            self._terms.heard(abouts)
            self._news.set()
            if ended != (ended := self._ended):
                quiet_since_s = time.monotonic()
            if len(abouts) == len(self._line.models):
                if not marks:
                    last, marks = accepted, {model: about.last_seq for model, about in abouts.items()}
                passed = all(about.is_past(marks[model]) for model, about in abouts.items())
                # Another run's job that no worker can take would keep the lane from ever moving past ours.
                short = sum(about.unfinished for about in abouts.values()) < min(self._plan.waiting, FEW_JOBS)
                quiet = time.monotonic() - quiet_since_s > 5 * LOOK_EVERY_S
                if passed or (short and quiet and not self._publishing):
                    self._caught_up.clear()
                    await self._caught_up.wait()  # or the results that are only unread would be fetched one by one
                    self._record()
                    await self._recover(last)
                    marks, quiet_since_s = {}, time.monotonic()
            await asyncio.sleep(LOOK_EVERY_S)

    async def _recover(self, last: int) -> None:
        """Those that have no result go again under the same ids, so that a mistake here costs no second bill."""
        after = total = 0
        while jobs := self._plan.waiting_between(after, last):
            after, ids = jobs[-1].number, [job_id(each.number, each.key) for each in jobs]
            for job, result in zip(ids, await asyncio.gather(*map(self._line.peek, ids)), strict=True):
                if result:
                    self._arrive(job, outcome_of(result))
            self._record()
            lost = list(self._plan.waiting_among([each.number for each in jobs]).values())
            with self._journal.writing():
                self._plan.make_due(lost, same_id=True)
            self._reserved_nanos -= sum(each.most_nanos for each in lost)
            self._inherited -= sum(bool(each.earlier_try) for each in lost)
            total += len(lost)
            self.sent -= min(len(lost), self.sent)  # they did not fail
        if total:
            log.info("The farm has neither the job nor the result for %s rows, so they are sent again.", f"{total:,}")
            self._news.set()


def _over_the_limit(tally: Tally, limit_nanos: int, most_nanos: int, order: Order) -> str:
    unbounded = order.kind == "chat" and not (
        order.fields.get("max_tokens") or order.fields.get("max_completion_tokens")
    )
    return (
        f"Stopped at --max-cost {money_text(limit_nanos)}, with {tally.done:,} of {tally.rows:,} rows done for "
        f"{money_text(tally.cost_nanos)}: the next row could cost up to {money_text(most_nanos)}"
        f"{', since it has no --max-tokens' * unbounded}. The same command with a higher limit resumes the run."
    )
