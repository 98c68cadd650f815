"""Postgres connections on which every wait is bounded."""

import math
import time
from collections.abc import Generator
from typing import Any, TypeVar

import psycopg
from sqlalchemy import URL, Engine, create_engine, event

from jetfarm.errors import JetfarmError

T = TypeVar("T")

CONNECT_TIMEOUT_S = 5
# Lets a healthy server cancel a slow statement itself before we give up on the connection.
GRACE_S = 1


class BoundedConnection(psycopg.Connection[Any]):
    """Gives up on a silent server.

    A frozen server enforces no statement_timeout, and its kernel still answers TCP keepalives, so only
    a deadline on our side ends the wait.
    """

    patience_s = math.inf

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._bounded(gen), *args, **kwargs)
        except TimeoutError:
            self.close()
            raise psycopg.OperationalError(f"no answer in {self.patience_s:g} s") from None

    def _bounded(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        # psycopg resumes the generator several times a second, also while the socket is silent.
        deadline_s = time.monotonic() + self.patience_s
        try:
            wanted = next(steps)
            while time.monotonic() < deadline_s:
                wanted = steps.send((yield wanted))
        except StopIteration as finished:
            value: T = finished.value
            return value
        raise TimeoutError


def postgres_engine(url: URL, timeout_s: float) -> Engine:
    engine = create_engine(url.set(drivername="postgresql+psycopg"), isolation_level="READ COMMITTED")
    connect_timeout_s = math.ceil(min(timeout_s, CONNECT_TIMEOUT_S))

    @event.listens_for(engine, "do_connect")
    def connect(dialect: object, record: object, args: list[Any], params: dict[str, Any]) -> BoundedConnection:
        params.setdefault("connect_timeout", connect_timeout_s)
        params.setdefault("application_name", "jetfarm")
        params["client_encoding"] = "utf8"
        connection = BoundedConnection.connect(*args, **params)
        connection.patience_s = timeout_s + GRACE_S
        encoding = connection.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            connection.close()
            raise JetfarmError(f"The database is encoded in {encoding}, which cannot hold every name. Use UTF8.")
        # The second limit frees the rows that a frozen ledger holds, so that another ledger can go on.
        timeout_ms = math.ceil(timeout_s * 1000)
        connection.execute(
            f"SET statement_timeout = {timeout_ms}; SET idle_in_transaction_session_timeout = {timeout_ms}"
        )
        connection.commit()
        return connection

    return engine
