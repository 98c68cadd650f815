"""A SQLite or Postgres database: its URL, its transactions, its schema's revision and its failures."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, column, exc, func, inspect, make_url, select, table

from jetfarm.db import sqlite
from jetfarm.db.tables import REVISION, REVISION_TABLE
from jetfarm.errors import BadInput, JetfarmError

TIMEOUT_S = 30.0
MIGRATION_TIMEOUT_S = 3600.0  # indexing years of bills is slow
MIGRATION_LOCK = int.from_bytes(b"jetfarm")  # names a Postgres advisory lock

POSTGRES_SCHEMES = ("postgres", "postgresql", "postgresql+psycopg")
SQLITE_SCHEMES = ("sqlite", "sqlite+pysqlite")
UNDEFINED_TABLE = "42P01"
READ_ONLY = "25006"


class DatabaseUnavailable(JetfarmError):
    """The database cannot be reached, or did not answer in time. The same call may succeed later."""


class Database:
    """Connects on first use, and again after a failure. Threads may share one.

    `timeout_s` bounds each wait for the server or for a lock.
    """

    def __init__(self, url: str, *, timeout_s: float = TIMEOUT_S) -> None:
        self._url_text = url
        self._url = _parse(url)
        self._path: Path | None = None
        if self._url.drivername in SQLITE_SCHEMES:
            self._path = Path(self._url.database or "").expanduser().absolute()
            self._engine = sqlite.sqlite_engine(self._path, timeout_s)
        else:
            # psycopg is slow to import, and the default farm never needs it.
            from jetfarm.db.postgres import postgres_engine

            self._engine = postgres_engine(self._url, timeout_s)

    def __str__(self) -> str:
        # The query goes too, since it may hold a password of its own.
        return str(self._path or self._url.set(query={}).render_as_string(hide_password=True))

    @property
    def is_sqlite(self) -> bool:
        return self._path is not None

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        """Commits when the block ends, and turns the driver's errors into ours."""
        if self._path and not self._path.exists():
            raise self._needs_migration("does not exist")
        try:
            with self._engine.begin() as connection:
                if write and self.is_sqlite:
                    # Waits for the write lock now. A transaction that asks for it midway fails without waiting.
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
        except exc.DBAPIError as error:
            # Not chained: the driver's error quotes the statement and all of its rows.
            raise self._explain(error) from None
        except exc.TimeoutError:
            raise DatabaseUnavailable(f"The database {self} is unavailable: every connection is busy.") from None

    def migrate(self) -> None:
        """Bring the schema up to date. Of several processes that try at once, one does the work."""
        if self._path:
            try:
                sqlite.create_file(self._path, TIMEOUT_S)
            except (OSError, sqlite3.Error) as error:
                raise JetfarmError(f"Cannot open the database {self}: {error}") from None
        if self._revision() == REVISION:
            return

        from jetfarm.db.migrations import upgrade

        patient = Database(self._url_text, timeout_s=MIGRATION_TIMEOUT_S)
        try:
            with patient.transaction(write=True) as connection:
                if not self.is_sqlite:
                    connection.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
                upgrade(connection)
        finally:
            patient.close()

    def check(self) -> None:
        """Raise unless the schema is the one that this jetfarm expects."""
        revision = self._revision()
        if revision is None:
            raise self._needs_migration("has no jetfarm tables")
        if revision != REVISION:
            raise self._needs_migration(f"is at revision {revision}, and this jetfarm needs {REVISION}")

    def close(self) -> None:
        self._engine.dispose()

    def _revision(self) -> str | None:
        """The schema's revision, if it has one. Raises if it is newer than ours."""
        with self.transaction() as connection:
            if not inspect(connection).has_table(REVISION_TABLE):
                return None
            revision: str | None = connection.scalar(select(table(REVISION_TABLE, column("version_num"))))
        if revision is not None and revision > REVISION:
            raise JetfarmError(
                f"This jetfarm is too old for the database {self}: it knows revision {REVISION}, "
                f"and the database is at {revision}. Upgrade jetfarm."
            )
        return revision

    def _needs_migration(self, state: str) -> JetfarmError:
        return JetfarmError(f"The database {self} {state}. Run `jetfarm migrate`.")

    def _explain(self, error: exc.DBAPIError) -> JetfarmError:
        cause = " ".join(str(error.orig).partition("\n")[0].split()).rstrip(".")
        if self._url.password:
            cause = cause.replace(self._url.password, "***")
        sqlstate = getattr(error.orig, "sqlstate", None)
        if sqlstate == UNDEFINED_TABLE or cause.startswith("no such table"):
            return self._needs_migration("has no jetfarm tables")
        # A server turns read-only in a failover, and a new connection may find its successor.
        lost = error.connection_invalidated or sqlstate == READ_ONLY
        if lost or isinstance(error, exc.OperationalError | exc.InterfaceError):
            self._engine.dispose()
            return DatabaseUnavailable(f"The database {self} is unavailable: {cause}.")
        return JetfarmError(f"Cannot use the database {self}: {cause}.")


def _parse(text: str) -> URL:
    # No message repeats the URL: one that does not parse cannot have its password hidden.
    forms = "Use sqlite:///PATH or postgresql://USER:PASSWORD@HOST:PORT/NAME."
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        raise BadInput(f"The database URL is malformed. {forms}") from None
    if url.drivername in SQLITE_SCHEMES:
        if url.database in (None, "", ":memory:") or url.host or url.query:
            raise BadInput(f"A SQLite URL names a file and nothing else. {forms}")
    elif url.drivername not in POSTGRES_SCHEMES:
        raise BadInput(f"The database URL's scheme, {url.drivername}, is not supported. {forms}")
    elif "@" in f"{url.host}{url.database}":
        raise BadInput("The database URL is malformed. Write an @ in the password as %40.")
    return url
