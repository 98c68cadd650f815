"""The bills table in memory, with the real rows and the real unique key."""

import asyncio
import itertools

from jetfarm.db import bills, tables
from jetfarm.db.database import DatabaseUnavailable

UNIQUE = [column.name for column in tables.bills.primary_key]


class Database:
    is_sqlite = False

    def __init__(self, loop, rng, counts):
        self.rows = {}
        self.back_s = 0.0  # when an outage ends
        self.lost_commits = 0.0  # the chance that a commit succeeds and its answer is lost
        self._loop, self._rng, self._counts = loop, rng, counts

    def check(self):
        if self._loop.now_s < self.back_s:
            self._counts["calls to an absent database"] += 1
            raise DatabaseUnavailable("The database is away.")

    def record(self, results):
        """Stands in for `bills.record_new`, as which it gets itself for a first argument."""
        self.check()
        before = len(self.rows)
        for key, result in results:
            bill = bills._stored_bill(key, result)
            self.rows.setdefault(tuple(getattr(bill, column) for column in UNIQUE), bill)
        new = list(itertools.islice(self.rows.values(), before, None))
        self._counts["bills tried again"] += len(results) - len(new)
        if self._rng.random() < self.lost_commits:
            raise DatabaseUnavailable("The connection broke during the commit.")
        return new

    async def to_thread(self, call, *args):
        """The caller may die before the commit or after it."""
        await asyncio.sleep(self._rng.uniform(0.001, 0.1))
        value = call(*args)
        await asyncio.sleep(self._rng.uniform(0.001, 0.02))
        return value
