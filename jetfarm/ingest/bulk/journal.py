"""A run's journal: every job that was sent, written before it goes, and every result. docs/bulk.md has the format."""

import contextlib
import secrets
import sqlite3
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from jetfarm.errors import BadInput, JetfarmError
from jetfarm.ingest.bulk.answers import Answer, Outcome
from jetfarm.ingest.bulk.reuse import Try
from jetfarm.protocol.money import Usage
from jetfarm.protocol.results import Error

T = TypeVar("T")

SUFFIX = ".jetfarm"
FORMAT = 1
APPLICATION_ID = int.from_bytes(b"jetf")
CACHE_KIB = 16 * 1024  # for the journal, for the plan, and for each sort
OUTCOME_COLUMNS = (
    "code, retryable, served_model, edition, prompt_tokens, cached_tokens, completion_tokens, cost_nanos, data"
)

# Both large tables only ever grow at their ends, so a row costs the same in a run of any size.
_SCHEMA = f"""
BEGIN;
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE tries (try INTEGER PRIMARY KEY, settings TEXT NOT NULL);
CREATE TABLE sent (number INTEGER PRIMARY KEY, key BLOB NOT NULL, try INTEGER NOT NULL);
CREATE TABLE outcomes (
    number INTEGER PRIMARY KEY, code TEXT, retryable INTEGER NOT NULL, served_model TEXT NOT NULL,
    edition TEXT NOT NULL, prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL, cost_nanos INTEGER NOT NULL, data BLOB NOT NULL
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Answer).decode


def job_id(number: int, key: bytes) -> str:
    """With the key in it, a copy of a journal that goes its own way cannot take the original's results."""
    return f"{number}-{key[:8].hex()}"


def number_of(job: str) -> int:
    """0, which no job has, for an id that `job_id` did not make."""
    digits = job.partition("-")[0]
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 18 else 0


def stored(number: int, outcome: Outcome) -> tuple[object, ...]:
    answer, usage = outcome.answer, outcome.usage
    charge = (outcome.served_model, outcome.edition, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
    if isinstance(answer, Error):
        return number, answer.code, answer.retryable, *charge, outcome.cost_nanos, answer.message.encode()
    return number, None, False, *charge, outcome.cost_nanos, _encode(answer)


def restored(columns: Sequence[Any]) -> Outcome:
    """From `OUTCOME_COLUMNS`."""
    code, retryable, served_model, edition, *tokens, cost_nanos, data = columns
    answer = _decode(data) if code is None else Error(code, data.decode(), bool(retryable))
    return Outcome(answer, Usage(*tokens), cost_nanos, served_model, edition)


class Journal:
    """For one thread at a time. The plan keeps its temporary tables on the same connection, to join them with these."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()

    def reading(self, query: str, *parameters: object) -> sqlite3.Cursor:
        """For a query that may be left half read, which would hold the lock for as long as a traceback keeps it."""
        self._cursors.add(cursor := self.db.execute(query, parameters))
        return cursor

    def stop_reading(self) -> None:
        for cursor in list(self._cursors):
            cursor.close()

    @contextlib.contextmanager
    def writing(self, *, durably: bool = False) -> Iterator[None]:
        """One transaction. Any outlasts a kill, and a durable one a power cut too."""
        self.db.execute(f"PRAGMA main.synchronous = {'FULL' if durably else 'NORMAL'}")
        self.db.execute("BEGIN")
        with self.db:
            yield

    def note(self, name: str, kind: type[T]) -> T | None:
        found = self.db.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return found and msgspec.json.decode(found[0], type=kind)

    def set_note(self, name: str, value: object) -> None:
        self.db.execute("REPLACE INTO notes VALUES (?, ?)", (name, msgspec.json.encode(value).decode()))

    def run_name(self, stem: str) -> str:
        """Made once for each journal, so that no other run's result is taken for one of this run's."""
        name = self.note("run", str)
        if name is None:
            name = f"{''.join(filter(str.isprintable, stem))[:40]}-{secrets.token_hex(6)}"
            self.set_note("run", name)
        return name

    def tries(self) -> dict[int, Try]:
        found = self.db.execute("SELECT try, settings FROM tries ORDER BY try")
        return {number: msgspec.json.decode(settings, type=Try) for number, settings in found}

    def set_try(self, number: int, settings: Try) -> None:
        self.db.execute("REPLACE INTO tries VALUES (?, ?)", (number, msgspec.json.encode(settings).decode()))

    def last_number(self) -> int:
        return int(self.db.execute("SELECT ifnull(max(number), 0) FROM sent").fetchone()[0])

    def has_unanswered(self) -> bool:
        return bool(
            self.db.execute("SELECT (SELECT count(*) FROM outcomes) < (SELECT count(*) FROM sent)").fetchone()[0]
        )

    def record(self, outcomes: Sequence[tuple[int, Outcome]]) -> None:
        """The first outcome of a job stands."""
        self.db.executemany(
            f"INSERT OR IGNORE INTO outcomes VALUES ({'?,' * 9}?)", [stored(*each) for each in outcomes]
        )

    def was_sent(self, job: str) -> bool:
        found = self.db.execute("SELECT key FROM sent WHERE number = ?", (number_of(job),)).fetchone()
        return bool(found) and job_id(number_of(job), found[0]) == job

    def forget_jobs(self) -> None:
        """What it knows of the output stays."""
        with self.writing(durably=True):
            for table in ("tries", "sent", "outcomes", "notes WHERE name IN ('run', 'place')"):
                self.db.execute(f"DELETE FROM {table}")


@contextlib.contextmanager
def open_journal(path: Path | None) -> Iterator[Journal]:
    """Locked until the block ends. With no path it is temporary, and one that is never used leaves no file."""
    name = "the run's journal" if path is None else str(path)
    try:
        with contextlib.closing(sqlite3.connect(path or "", 0, isolation_level=None, check_same_thread=False)) as db:
            _prepare(db, name)
            journal = Journal(db)
            try:
                yield journal
            finally:
                journal.stop_reading()
                with contextlib.suppress(sqlite3.Error):
                    if path and not db.execute("SELECT 1 FROM notes").fetchone():
                        path.unlink(missing_ok=True)
                        path.with_name(f"{path.name}-wal").unlink(missing_ok=True)
    except sqlite3.DatabaseError as error:
        raise _explained(error, name) from None


def _prepare(db: sqlite3.Connection, name: str) -> None:
    # The exclusive lock also spares the write-ahead log its shared memory, which a network folder cannot give.
    db.executescript("PRAGMA main.locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
    [(owner,)], [(version,)] = db.execute("PRAGMA application_id"), db.execute("PRAGMA user_version")
    is_new = not db.execute("SELECT 1 FROM sqlite_master").fetchone()
    if not is_new and owner != APPLICATION_ID:
        raise BadInput(f"{name} is in the place of this run's journal, and is none. Move it, or name another output.")
    if version > FORMAT:
        raise BadInput(f"{name} is a journal of format {version}, and this jetfarm reads {FORMAT}. Upgrade jetfarm.")
    db.executescript(
        f"""
        PRAGMA main.journal_mode = WAL; PRAGMA main.cache_size = -{CACHE_KIB};
        PRAGMA temp_store = FILE; PRAGMA temp.journal_mode = OFF; PRAGMA temp.cache_size = -{CACHE_KIB};
        """
    )
    if is_new:
        db.executescript(_SCHEMA)


def _explained(error: sqlite3.DatabaseError, name: str) -> Exception:
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_BUSY:
            return JetfarmError(f"Another command is using {name}. Let it end, or name another output.")
        case sqlite3.SQLITE_NOTADB | sqlite3.SQLITE_CORRUPT:
            return BadInput(f"{name} is damaged, or is no journal. Move it away to run every row again.")
        case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR | sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
            return JetfarmError(
                f"Cannot write {name}, or the plan in the temporary folder (TMPDIR): {error}. "
                "Make room, and run the same command again."
            )
    return error
