"""A day of bills in slices of time. Each is read once, newest first; only the last seconds are read again."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import Connection

from jetfarm.db import recent
from jetfarm.db.database import Database
from jetfarm.db.recent import Outcome, Paid, Work

FINE_S = 10
COARSE_S = 900
OLD_READ_S = 60  # of older bills in one query
FINE_FOR_S = 3600 + 60
KEPT_S = 86_400 + COARSE_S
SLACK_S = 15  # between a job's end, by its worker's clock, and the storing of its result
BUDGET_S = 0.5  # for older bills in one refresh
MOST_OUTCOMES = 1000  # in a slice; the smallest are dropped


class Slice(NamedTuple):
    work: list[Work]
    outcomes: list[Outcome]


class Past(NamedTuple):
    """Never changed, so it can be read while the next one is made."""

    slices: dict[int, Slice]  # by their start
    read_s: float
    whole_since_s: int  # earlier bills are still to be read
    paid: list[Paid]


def merged_work(rows: Iterable[Work]) -> list[Work]:
    found: dict[tuple[str, ...], Work] = {}
    for row in rows:
        if old := found.get(group := row[:5]):
            row = Work(
                *group,
                old.jobs + row.jobs,
                old.prompt_tokens + row.prompt_tokens,
                old.cached_tokens + row.cached_tokens,
                old.completion_tokens + row.completion_tokens,
                old.billed_nanos + row.billed_nanos,
                old.cost_nanos + row.cost_nanos,
                min(old.least_ms, row.least_ms),
                max(old.most_ms, row.most_ms),
            )
        found[group] = row
    return list(found.values())


def merged_outcomes(rows: Iterable[Outcome]) -> list[Outcome]:
    found: dict[tuple[str | None, ...], Outcome] = {}
    for row in rows:
        if old := found.get(row[:4]):
            row = max(old, row, key=lambda each: each.last_ns)._replace(
                jobs=old.jobs + row.jobs,
                billed_nanos=old.billed_nanos + row.billed_nanos,
                first_ns=min(old.first_ns, row.first_ns),
            )
        found[row[:4]] = row
    return list(found.values())


def floor(seconds: float, step_s: int) -> int:
    return int(seconds // step_s * step_s)


class History:
    """One thread at a time may refresh it."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._closed: dict[int, Slice] = {}
        self._settled_s = 0  # no more bills are expected from before this
        self._unread: list[tuple[int, int]] = []  # settled times, oldest first

    def refresh(self, now_s: float, billed_until_s: float) -> Past:
        """`billed_until_s` is when the oldest result that has no bill yet was stored."""
        first_s, fine_s = floor(now_s - KEPT_S, COARSE_S), floor(now_s - FINE_FOR_S, COARSE_S)
        edge_s = max(min(now_s, billed_until_s) - SLACK_S, first_s)
        if edge_s + SLACK_S < self._settled_s:
            self._reopen(floor(edge_s, FINE_S if edge_s >= fine_s else COARSE_S))
        if (edge_s := floor(edge_s, FINE_S)) > self._settled_s:
            self._unread.append((self._settled_s, edge_s))
            self._settled_s = edge_s
        self._unread = [(max(start_s, first_s), end_s) for start_s, end_s in self._unread if end_s > first_s]
        for start_s in [each for each in self._closed if each < first_s or (each < fine_s and each % COARSE_S)]:
            aged = self._closed.pop(start_s)
            if start_s >= first_s:
                _add(self._closed, floor(start_s, COARSE_S), aged)

        with self._db.transaction() as connection:
            latest = list(_read(connection, self._settled_s, floor(now_s + SLACK_S, FINE_S), fine_s))
            self._read_older(connection, fine_s)
            paid = recent.paid_since(connection, first_s)
        slices = dict(self._closed)
        for start_s, found in latest:
            _add(slices, start_s if start_s >= fine_s else floor(start_s, COARSE_S), found)
        return Past(slices, now_s, self._unread[-1][1] if self._unread else first_s, paid)

    def _reopen(self, from_s: int) -> None:
        """A ledger is further behind than we knew."""
        self._closed = {start_s: each for start_s, each in self._closed.items() if start_s < from_s}
        self._unread = [(start_s, min(end_s, from_s)) for start_s, end_s in self._unread if start_s < from_s]
        self._settled_s = from_s

    def _read_older(self, connection: Connection, fine_s: int) -> None:
        until_s = time.monotonic() + BUDGET_S
        while self._unread:
            first_s, end_s = self._unread[-1]
            for start_s, found in _read(connection, first_s, end_s, fine_s):
                _add(self._closed, start_s if start_s >= fine_s else floor(start_s, COARSE_S), found)
                self._unread[-1] = first_s, start_s
                if time.monotonic() > until_s:
                    return
            self._unread.pop()


def _read(connection: Connection, first_s: int, end_s: int, fine_s: int) -> Iterator[tuple[int, Slice]]:
    while (newest_s := recent.newest_s(connection, first_s, end_s)) is not None:
        start_s = max(floor(newest_s, FINE_S if newest_s >= fine_s else OLD_READ_S), first_s)
        yield start_s, Slice(*recent.sums(connection, start_s, end_s))
        end_s = start_s


def _add(slices: dict[int, Slice], start_s: int, more: Slice) -> None:
    if old := slices.get(start_s):
        more = Slice(merged_work(old.work + more.work), merged_outcomes(old.outcomes + more.outcomes))
    slices[start_s] = Slice(more.work, sorted(more.outcomes, key=lambda each: -each.jobs)[:MOST_OUTCOMES])
