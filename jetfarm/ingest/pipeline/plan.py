"""A plan whose jobs come to be as the answers do. Like the rest of a plan, the rows lie in temporary tables on disk."""

import asyncio
import hashlib
import itertools
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from jetfarm.errors import RunStopped
from jetfarm.ingest.bulk import pace
from jetfarm.ingest.bulk.answers import Outcome
from jetfarm.ingest.bulk.journal import OUTCOME_COLUMNS, Journal, restored
from jetfarm.ingest.bulk.plan import CHUNK_BYTES, Inherited, Plan, Waiting
from jetfarm.ingest.bulk.planned import Order
from jetfarm.ingest.bulk.reuse import Reuse
from jetfarm.ingest.bulk.tally import StepTally, Tally, charge
from jetfarm.ingest.pipeline.journey import Journey, Search, ending, go_on
from jetfarm.ingest.pipeline.reading import Pipeline
from jetfarm.ingest.pipeline.steps import ModelStep, Retrieve, ranked
from jetfarm.protocol.results import Error

BATCH_ROWS = 128
HOPELESS_JOBS = pace.FIRST_JOBS + pace.SAMPLE_JOBS
_LATER = -(2**60)  # jobs that follow another step are numbered from here, so they go before those of new rows

# A row is in one of `fresh`, `underway` and `ended`. A job's question begins with a byte that gives its step.
_TABLES = """
CREATE TEMP TABLE fresh (turn BLOB, journey BLOB);
CREATE TEMP TABLE underway (row INTEGER PRIMARY KEY, journey BLOB);
CREATE TEMP TABLE ended (row INTEGER PRIMARY KEY, mark INTEGER, ending BLOB);
CREATE TEMP TABLE needs (job INTEGER, row INTEGER, PRIMARY KEY (job, row)) WITHOUT ROWID;
CREATE TEMP TABLE ready (row INTEGER PRIMARY KEY);
CREATE TEMP TABLE repeats (cells BLOB PRIMARY KEY, rows INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE known (key BLOB, number INTEGER, PRIMARY KEY (key, number)) WITHOUT ROWID;
CREATE TEMP TABLE resumed (job INTEGER PRIMARY KEY);
CREATE INDEX jobs_by_key ON jobs (key);
"""

Ending = tuple[list[Any], Error | None]

# Only this process reads these tables, and a model's JSON may hold what msgpack cannot, such as a 30-digit number.
_encode, _decode = pickle.dumps, pickle.loads


def mark_of(cells: dict[str, str | None]) -> int:
    return hash(tuple(cells.values()))


class PipelinePlan(Plan):
    """Its jobs count for no rows: a row is done when its last step is."""

    def __init__(
        self,
        journal: Journal,
        pipeline: Pipeline,
        tally: Tally,
        place: Callable[[int, str], str],
        halted: threading.Event,
        *,
        keep_going: bool,
    ) -> None:
        super().__init__(journal)
        self._db.executescript(_TABLES)
        self._pipeline = pipeline
        self._tally = tally
        self._place = place
        self._halted = halted
        self._keep_going = keep_going
        self._steps = [step for step in pipeline.order if isinstance(step, ModelStep)]
        self._tags = {step.name: bytes([index]) for index, step in enumerate(self._steps)}
        self._sampled = {step.name: pipeline.columns_behind(step) for step in self._steps if step.is_sampled}
        tally.steps = [
            StepTally(name, each.kind, getattr(each, "model", None)) for name, each in pipeline.steps.items()
        ]
        self._tallies = {each.name: each for each in tally.steps}
        self._reuse: Reuse | None = None
        self._succeeded: set[str] = set()  # steps
        self._failures = Counter[str]()  # of this try's jobs, by step
        self._first_failures: dict[str, str] = {}

    def order(self, question: bytes) -> Order:
        return self._steps[question[0]].order(question[1:])

    def admit(self, journey: Journey) -> None:
        """In the table's order."""
        for step, columns in self._sampled.items():
            # By its cells and its count among its likes, so that the row may move, and other steps may change.
            cells = hashlib.sha256(msgspec.json.encode([step, *map(journey.cells.get, columns)])).digest()[:16]
            [(count,)] = self._db.execute("SELECT ifnull(max(rows), 0) FROM repeats WHERE cells = ?", (cells,))
            self._db.execute("REPLACE INTO repeats VALUES (?, ?)", (cells, count + 1))
            journey.salts[step] = b"%b%d" % (cells, count)
        turn = b"\0".join((journey.cells.get(name) or "").encode() for name in self._steps[0].needs)
        self._db.execute("INSERT INTO fresh VALUES (?, ?)", (turn, _encode(journey)))

    def refuse(self, row: int, error: Error) -> None:
        """For a row that can begin no step."""
        self._store(row, None, ([None] * len(self._pipeline.outputs), error))

    def inherit(self, reuse: Reuse | None) -> Inherited:
        """Take each row as far as the journal's answers carry it, and count those in the tally on the way."""
        self._reuse = reuse
        if reuse:
            self._db.execute("INSERT INTO known SELECT key, number FROM sent ORDER BY key")
        fresh = self._journal.reading("SELECT journey FROM fresh ORDER BY turn, rowid")  # which gathers shared prefixes
        while journeys := _batch(fresh):
            while searches := self._go_on(journeys):
                journeys = self._search(searches)
        self._db.execute("DELETE FROM fresh")
        return Inherited()

    @property
    def ready(self) -> bool:
        return bool(self._db.execute("SELECT 1 FROM ready LIMIT 1").fetchone())

    @property
    def pressing(self) -> int:
        later = f"SELECT count(*) FROM (SELECT 1 FROM due WHERE job < 0 LIMIT {pace.CHUNK_JOBS})"
        return int(self._db.execute(later).fetchone()[0]) or self.due

    def any_succeeded(self, tally: Tally) -> bool:
        return bool(self._succeeded)

    async def advance(self) -> None:
        self._stop_if_hopeless()
        with self._journal.writing():
            found = self._db.execute("SELECT journey FROM ready CROSS JOIN underway USING (row) ORDER BY row")
            journeys = _batch(found)
            found.close()
            # Also any row that ended while a second answer was making it ready.
            self._db.execute("DELETE FROM ready WHERE row <= ?", (journeys[-1].row if journeys else 2**62,))
            searches = self._go_on(journeys)
        while searches:
            try:
                journeys = await asyncio.to_thread(self._search, searches)
            except asyncio.CancelledError:
                self._halted.set()
                raise
            with self._journal.writing():
                searches = self._go_on(journeys)
        await asyncio.sleep(0)

    def _stop_if_hopeless(self) -> None:
        for step, count in self._failures.items():
            if count >= HOPELESS_JOBS and self.due and step not in self._succeeded and not self._keep_going:
                with self._journal.writing():
                    self.forgive(max(self._journal.tries()))
                raise RunStopped(
                    f"The step {step!r} failed all {count:,} rows that reached it, so the run stopped early; "
                    f"--keep-going runs the rest. The first: {self._first_failures[step]}"
                )

    def _go_on(self, journeys: Iterable[Journey]) -> list[tuple[Journey, Search]]:
        """Returns the rows that need a search. The others have ended, or are stored until a job of theirs does."""
        searches = []
        for journey in journeys:
            before = {*journey.outputs, *journey.errors}
            search = go_on(journey, self._pipeline, self._ask)
            self._count(journey, {*journey.outputs, *journey.errors} - before)
            if search:
                self._tallies[search[0].name].done += 1
                searches.append((journey, search))
            elif all(map(journey.has_ended, self._pipeline.steps)):
                self._db.execute("DELETE FROM underway WHERE row = ?", (journey.row,))
                self._store(journey.row, mark_of(journey.cells), ending(journey, self._pipeline))
                self._tally.duplicates += journey.took_a_job and not journey.made_a_job
            else:
                self._db.execute("REPLACE INTO underway VALUES (?, ?)", (journey.row, _encode(journey)))
        return searches

    def _count(self, journey: Journey, steps: Iterable[str]) -> None:
        for step in steps:
            tally, failed = self._tallies[step], bool(journey.errors.get(step))
            tally.failed += failed
            tally.done += failed or journey.outputs.get(step) is not None
            tally.skipped += journey.outputs.get(step, ()) is None

    def _search(self, searches: Sequence[tuple[Journey, Search]]) -> list[Journey]:
        """It leaves the journal alone, so the loop may use that meanwhile."""
        for step in self._steps:
            mine = [(journey, vector) for journey, (each, vector) in searches if each is step]
            if mine and isinstance(step, Retrieve):
                rankings = step.corpus.nearest([vector for _, vector in mine], step.top, self._halted)
                for (journey, _), ranking in zip(mine, rankings, strict=True):
                    journey.outputs[step.name] = ranked(*ranking)
        return [journey for journey, _ in searches]

    def _store(self, row: int, mark: int | None, ended: Ending) -> None:
        self._db.execute("INSERT INTO ended VALUES (?, ?, ?)", (row, mark, _encode(ended)))
        self._tally.done += 1
        self._tally.failed += bool(ended[1])

    def _ask(self, journey: Journey, step: ModelStep, question: bytes) -> Outcome | None:
        db, key = self._db, step.key(question, journey.salts.get(step.name, b""))
        if found := db.execute("SELECT job, row FROM jobs WHERE key = ?", (key,)).fetchone():
            job = found[0]
            journey.took_a_job |= found[1] != journey.row
        else:
            self.jobs += 1
            job, journey.made_a_job = self.jobs + (_LATER if step.after else 0), True
            entry = (job, key, journey.row, journey.line, journey.part, self._tags[step.name] + question)
            db.execute("INSERT INTO jobs VALUES (?, ?, 0, ?, ?, ?, ?)", entry)
            self._take_over(job, key, step)
        if self._reuse and not journey.resumed and db.execute("SELECT 1 FROM resumed WHERE job = ?", (job,)).fetchone():
            journey.resumed = True
            self._tally.resumed += 1
        answered = f"SELECT {OUTCOME_COLUMNS} FROM done CROSS JOIN outcomes USING (number) WHERE job = ?"
        if columns := db.execute(answered, (job,)).fetchone():
            return step.judged(restored(columns))
        db.execute("INSERT OR IGNORE INTO needs VALUES (?, ?)", (job, journey.row))
        return None

    def _take_over(self, job: int, key: bytes, step: ModelStep) -> None:
        """Give a new job the last of the journal's entries that still stands, or else make it due."""
        standing: tuple[int, int, Outcome | None] | None = None
        for number, its_try, outcome in self._earlier(key):
            assert self._reuse
            self._db.execute("INSERT OR IGNORE INTO resumed VALUES (?)", (job,))
            if outcome:
                charge(self._tally, outcome.usage, outcome.cost_nanos)
                charge(self._tallies[step.name], outcome.usage, outcome.cost_nanos)
            error = outcome and step.judged(outcome).answer
            if not (isinstance(error, Error) and self._reuse.goes_again(its_try, error.code, error.retryable)):
                standing = number, its_try, outcome
        if standing is None:
            self._db.execute("INSERT INTO due VALUES (?, NULL)", (job,))
            self.due += 1
        elif standing[2] is None:
            self._db.execute("INSERT INTO waiting VALUES (?, ?, ?, 0)", (standing[0], job, standing[1]))
            self.waiting += 1
        else:
            self._db.execute("INSERT INTO done VALUES (?, ?)", (job, standing[0]))
            if not isinstance(step.judged(standing[2]).answer, Error):
                self._succeeded.add(step.name)

    def _earlier(self, key: bytes) -> Iterator[tuple[int, int, Outcome | None]]:
        """The entries under that key that count as this run's, each with its number and its try."""
        if not self._reuse:
            return
        query = f"""SELECT number, try, {OUTCOME_COLUMNS} FROM known CROSS JOIN sent USING (number)
            LEFT JOIN outcomes USING (number) WHERE known.key = ? ORDER BY number"""
        for number, its_try, *columns in self._db.execute(query, (key,)).fetchall():
            outcome = None if columns[-1] is None else restored(columns)
            if self._reuse.counts(its_try, *((outcome.served_model, outcome.edition) if outcome else (None, None))):
                yield number, its_try, outcome

    def finish(self, jobs: Sequence[Waiting]) -> None:
        super().finish(jobs)
        for each in jobs:
            step, outcome = self._charged(each)
            if not isinstance(outcome.answer, Error):
                self._succeeded.add(step)
                continue
            self._failures[step] += 1
            if step not in self._first_failures:
                self._first_failures[step] = f"{self._place(*self.first_row(each.job))}: {outcome.answer.message}"
        numbers = [(each.job,) for each in jobs]
        self._db.executemany("INSERT OR IGNORE INTO ready SELECT row FROM needs WHERE job = ?", numbers)
        self._db.executemany("DELETE FROM needs WHERE job = ?", numbers)
        self._db.executemany("UPDATE jobs SET question = NULL WHERE job = ?", numbers)

    def make_due(self, jobs: Sequence[Waiting], *, same_id: bool) -> None:
        super().make_due(jobs, same_id=same_id)
        for each in () if same_id else jobs:  # a cancelled job has a cost too
            self._charged(each)

    def _charged(self, job: Waiting) -> tuple[str, Outcome]:
        """Adds an ended job's bill to its step's. The exchange adds it to the run's."""
        query = f"SELECT substr(question, 1, 1), {OUTCOME_COLUMNS} FROM jobs, outcomes WHERE job = ? AND number = ?"
        tag, *columns = self._db.execute(query, (job.job, job.number)).fetchone()
        step, outcome = self._steps[tag[0]], restored(columns)
        charge(self._tallies[step.name], outcome.usage, outcome.cost_nanos)
        return step.name, step.judged(outcome)

    def endings(self) -> Iterator[tuple[int | None, Ending]]:
        """In the table's order, each with the mark of its cells, unless it could begin no step."""
        found = self._journal.reading("SELECT mark, ending FROM ended ORDER BY row")
        return ((mark, _decode(data)) for mark, data in found)


def _batch(found: Iterable[tuple[bytes]]) -> list[Journey]:
    journeys, size = [], 0
    for (data,) in itertools.islice(found, BATCH_ROWS):
        journeys.append(_decode(data))
        if (size := size + len(data)) > CHUNK_BYTES:
            break
    return journeys
