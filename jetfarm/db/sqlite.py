"""SQLite connections that several processes can share."""

import sqlite3
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Engine, QueuePool, create_engine


def create_file(path: Path, timeout_s: float) -> None:
    """Create the database if it is missing, with a write-ahead log so that readers never block the ledger."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # When two processes change the journal mode at once, SQLite fails one of them instead of waiting.
    with FileLock(f"{path}.lock", timeout=timeout_s), closing(sqlite3.connect(path, timeout=timeout_s)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")


def sqlite_engine(path: Path, timeout_s: float) -> Engine:
    def connect() -> sqlite3.Connection:
        # mode=rw never creates the file, so a mistyped path leaves nothing behind.
        connection = sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=timeout_s, check_same_thread=False)
        # The ledger acks after commit, so a commit must outlast a power cut.
        connection.execute("PRAGMA synchronous = FULL")
        # Keys are random, so each batch of bills changes about a page for each. By default every one would be
        # copied from the log to the file at once, and so written twice.
        connection.execute("PRAGMA wal_autocheckpoint = 16384")
        return connection

    return create_engine("sqlite://", creator=connect, poolclass=QueuePool)
