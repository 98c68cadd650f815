"""The jobs that a table needs, and how far each has come. It lies in temporary tables on disk, whatever its size."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from jetfarm.ingest.bulk.answers import CANCELLED, Outcome
from jetfarm.ingest.bulk.journal import OUTCOME_COLUMNS, Journal, job_id, restored
from jetfarm.ingest.bulk.reuse import Reuse
from jetfarm.ingest.bulk.shapes import Shape
from jetfarm.ingest.bulk.tally import Tally
from jetfarm.protocol.money import Usage

KEY_BYTES = 16
CHUNK = 512  # within the oldest SQLite's limit on a statement's parameters
CHUNK_BYTES = 8 * 1024 * 1024

# A job is numbered by its turn to be sent, and is in one of `due`, `waiting` and `done`. `number` is the journal's.
_TABLES = """
CREATE TEMP TABLE asked (row INTEGER PRIMARY KEY, question BLOB, line INTEGER, part TEXT, name TEXT);
CREATE TEMP TABLE jobs (job INTEGER PRIMARY KEY, key BLOB, rows INTEGER, row INTEGER, line INTEGER, part TEXT,
                        question BLOB);
CREATE TEMP TABLE links (row INTEGER, job INTEGER, mark INTEGER);
CREATE TEMP TABLE due (job INTEGER PRIMARY KEY, number INTEGER);
CREATE TEMP TABLE waiting (number INTEGER PRIMARY KEY, job INTEGER, earlier_try INTEGER, most_nanos INTEGER);
CREATE TEMP TABLE done (job INTEGER PRIMARY KEY, number INTEGER);
"""


class Asked(NamedTuple):
    row: int
    question: bytes | None  # None for a malformed row that has a name
    line: int
    part: str
    name: str | None


class Due(NamedTuple):
    job: int
    number: int | None  # that it was sent under before, if the farm lost it
    key: bytes
    rows: int
    row: int
    line: int
    part: str
    question: bytes


class Waiting(NamedTuple):
    number: int
    job: int
    earlier_try: int | None  # that sent it; None if this one did
    most_nanos: int
    key: bytes
    rows: int


class Inherited(NamedTuple):
    """What earlier tries have done for this table."""

    resumed: int = 0  # rows whose jobs they sent
    done: int = 0
    failed: int = 0
    usage: Usage = Usage()
    cost_nanos: int = 0


class Plan:
    """Every method that writes is called within one of the journal's transactions."""

    def __init__(self, journal: Journal) -> None:
        self.jobs = self.due = self.waiting = 0
        self._journal = journal
        self._db = journal.db
        self._db.executescript(_TABLES)

    @property
    def ready(self) -> bool:
        """Whether `advance` has work. Only where one job's answer leads to another is there ever any."""
        return False

    async def advance(self) -> None:
        """Make the jobs that follow from the latest answers. It opens its own transactions."""

    @property
    def pressing(self) -> int:
        """How many of the due jobs are worth sending without waiting for room for more."""
        return self.due

    def any_succeeded(self, tally: Tally) -> bool:
        return tally.done > tally.failed

    def add(self, rows: Iterable[Asked]) -> None:
        self._db.executemany("INSERT INTO asked VALUES (?, ?, ?, ?, ?)", rows)

    def repeated_name(self) -> tuple[str, str, int, int] | None:
        """A name that two rows of one file have, with the file and both lines."""
        named = self._journal.reading(
            "SELECT name, part, line FROM asked WHERE name IS NOT NULL ORDER BY part, name, row"
        )
        pairs = (pair for pair in itertools.pairwise(named) if pair[0][:2] == pair[1][:2])
        first = min(pairs, key=lambda pair: pair[1][2], default=None)
        return (first[0][0], first[0][1], first[0][2], first[1][2]) if first else None

    def arrange(self, shape: Shape) -> None:
        """Sort the questions, and make one job of those that are sure to get the same answer."""
        db, links = self._db, list[tuple[int, int, int]]()
        setting = hashlib.sha256(msgspec.json.encode(shape.setting, order="sorted")).digest()

        def link(row: int, mark: int) -> None:
            links.append((row, self.jobs, mark))
            if len(links) == 8 * CHUNK:
                db.executemany("INSERT INTO links VALUES (?, ?, ?)", links)
                links.clear()

        def jobs() -> Iterator[tuple[object, ...]]:
            asked = self._journal.reading("SELECT * FROM asked WHERE question IS NOT NULL ORDER BY question, row")
            for question, same in itertools.groupby(asked, lambda each: each[1]):
                sampled, mark = shape.is_sampled(question), hash(question)
                for repeat, (row, _, line, part, _) in enumerate(same):
                    self.jobs += 1
                    link(row, mark)
                    rows = 1
                    for other in () if sampled else same:
                        link(other[0], mark)
                        rows += 1
                    key = hashlib.sha256(b"%b%d %b" % (setting, repeat, question)).digest()[:KEY_BYTES]
                    yield self.jobs, key, rows, row, line, part, question

        db.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", jobs())
        db.executemany("INSERT INTO links VALUES (?, ?, ?)", links)
        db.execute("DELETE FROM asked")
        db.execute("CREATE INDEX links_by_row ON links (row, job, mark)")

    def inherit(self, reuse: Reuse | None) -> Inherited:
        """Give each job the last of its journal's entries that still stands. The rest are due."""
        db, inherited = self._db, Inherited()
        if reuse:
            db.create_function("counts", 3, reuse.counts)
            db.create_function("goes_again", 3, reuse.goes_again)
            db.execute("CREATE INDEX jobs_by_key ON jobs (key, rows)")
            db.execute(
                """CREATE TEMP TABLE earlier AS
                SELECT job, rows, max(CASE WHEN NOT goes_again(try, code, retryable) THEN number END) AS number,
                    sum(prompt_tokens) AS prompt, sum(cached_tokens) AS cached, sum(completion_tokens) AS completion,
                    sum(cost_nanos) AS cost
                FROM sent LEFT JOIN outcomes USING (number) CROSS JOIN jobs INDEXED BY jobs_by_key USING (key)
                WHERE counts(try, served_model, edition) GROUP BY job"""
            )
            db.execute("INSERT INTO done SELECT job, number FROM earlier JOIN outcomes USING (number)")
            self.waiting = db.execute(
                """INSERT INTO waiting SELECT number, job, try, 0 FROM earlier JOIN sent USING (number)
                WHERE job NOT IN (SELECT job FROM done)"""
            ).rowcount
            sums = db.execute(
                """SELECT sum(rows), sum(rows * (data IS NOT NULL)), sum(rows * (code IS NOT NULL)),
                sum(prompt), sum(cached), sum(completion), sum(cost) FROM earlier LEFT JOIN outcomes USING (number)"""
            ).fetchone()
            resumed, done, failed, *tokens, cost_nanos = (each or 0 for each in sums)
            inherited = Inherited(resumed, done, failed, Usage(*tokens), cost_nanos)
            taken = " WHERE job NOT IN (SELECT job FROM earlier WHERE number IS NOT NULL)"
        else:
            taken = ""
        self.due = db.execute(f"INSERT INTO due SELECT job, NULL FROM jobs{taken}").rowcount
        return inherited

    _UNWANTED = "number NOT IN (SELECT number FROM outcomes) AND number NOT IN (SELECT number FROM waiting)"

    def unwanted(self, most: int) -> list[str]:
        """The ids of unanswered jobs that no row needs any more."""
        found = self._db.execute(f"SELECT number, key FROM sent WHERE {self._UNWANTED} LIMIT ?", (most,))
        return [job_id(*each) for each in found]

    def drop_unwanted(self) -> None:
        self._db.execute(
            f"INSERT INTO outcomes SELECT number, ?, 1, '', '', 0, 0, 0, 0, ? FROM sent WHERE {self._UNWANTED}",
            (CANCELLED.code, CANCELLED.message.encode()),
        )

    def each_due(self) -> Iterator[Due]:
        return map(Due._make, self._journal.reading("SELECT * FROM due CROSS JOIN jobs USING (job) ORDER BY job"))

    def due_rows(self) -> int:
        return int(self._db.execute("SELECT ifnull(sum(rows), 0) FROM due CROSS JOIN jobs USING (job)").fetchone()[0])

    def next_due(self, most: int, *, spread: bool = False) -> list[Due]:
        """The first few, or a few from all over the plan."""
        found = self._db.execute(
            "SELECT * FROM due CROSS JOIN jobs USING (job) WHERE (? - job) % ? = 0 ORDER BY job",
            (self.jobs, max(-(-self.due // most), 1) if spread else 1),
        )
        jobs, size = [], 0
        for each in itertools.islice(found, most):
            jobs.append(Due._make(each))
            if (size := size + len(each[-1])) > CHUNK_BYTES:
                break
        found.close()
        return jobs or (self.next_due(most) if spread else [])

    def send(self, jobs: Sequence[Due], most_nanos: Sequence[int], this_try: int) -> list[str]:
        """Note that they are about to go. Returns their ids."""
        fresh = itertools.count(self._journal.last_number() + 1)
        numbers = [each.number or next(fresh) for each in jobs]
        rows = list(zip(numbers, jobs, most_nanos, strict=True))
        self._db.executemany("INSERT OR IGNORE INTO sent VALUES (?, ?, ?)", [(n, d.key, this_try) for n, d, _ in rows])
        self._db.executemany("INSERT INTO waiting VALUES (?, ?, NULL, ?)", [(n, d.job, most) for n, d, most in rows])
        self._db.executemany("DELETE FROM due WHERE job = ?", [(each.job,) for each in jobs])
        self.due, self.waiting = self.due - len(jobs), self.waiting + len(jobs)
        return [job_id(number, each.key) for number, each, _ in rows]

    _WAITING = "SELECT waiting.*, key, rows FROM waiting CROSS JOIN jobs USING (job)"

    def waiting_among(self, numbers: Sequence[int]) -> dict[str, Waiting]:
        """By id. It takes up to CHUNK."""
        found = self._db.execute(f"{self._WAITING} WHERE number IN ({','.join('?' * len(numbers))})", numbers)
        return {job_id(each[0], each[4]): Waiting._make(each) for each in found}

    def waiting_between(self, after: int, last: int) -> list[Waiting]:
        """The first CHUNK of them."""
        query = f"{self._WAITING} WHERE number > ? AND number <= ? ORDER BY number LIMIT {CHUNK}"
        return list(map(Waiting._make, self._db.execute(query, (after, last))))

    def question(self, job: int) -> bytes:
        return bytes(self._db.execute("SELECT question FROM jobs WHERE job = ?", (job,)).fetchone()[0])

    def first_row(self, job: int) -> tuple[int, str]:
        """Its line and its file."""
        line, part = self._db.execute("SELECT line, part FROM jobs WHERE job = ?", (job,)).fetchone()
        return line, part

    def set_most(self, number: int, most_nanos: int) -> None:
        self._db.execute("UPDATE waiting SET most_nanos = ? WHERE number = ?", (most_nanos, number))

    def finish(self, jobs: Sequence[Waiting]) -> None:
        self._leave(jobs, "done", [(each.job, each.number) for each in jobs])

    def make_due(self, jobs: Sequence[Waiting], *, same_id: bool) -> None:
        self._leave(jobs, "due", [(each.job, each.number if same_id else None) for each in jobs])
        self.due += len(jobs)

    def _leave(self, jobs: Sequence[Waiting], table: str, rows: Sequence[tuple[Any, ...]]) -> None:
        if jobs:
            self._db.executemany("DELETE FROM waiting WHERE number = ?", [(each.number,) for each in jobs])
            self._db.executemany(f"INSERT INTO {table} VALUES (?, ?)", rows)
            self.waiting -= len(jobs)

    def forgive(self, this_try: int) -> None:
        """Let this try's failures go again in the next."""
        sent = "SELECT number FROM sent WHERE try = ?"
        self._db.execute(
            f"UPDATE outcomes SET retryable = 1 WHERE code IS NOT NULL AND number IN ({sent})", (this_try,)
        )

    def editions(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        answered = "done CROSS JOIN outcomes USING (number) WHERE code IS NULL"
        for model, edition in self._db.execute(f"SELECT DISTINCT served_model, edition FROM {answered} ORDER BY 1, 2"):
            found.setdefault(model, []).append(edition)
        return found

    def outcomes(self) -> Iterator[tuple[int, int, int, Outcome]]:
        """In the table's order: each row that has a job, the hash of its question, and the job's number and end."""
        found = self._journal.reading(
            f"""SELECT row, mark, number, {OUTCOME_COLUMNS} FROM links INDEXED BY links_by_row
            CROSS JOIN done USING (job) CROSS JOIN outcomes USING (number) ORDER BY row"""
        )
        return ((each[0], each[1], each[2], restored(each[3:])) for each in found)
