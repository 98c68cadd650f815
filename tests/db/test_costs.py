from contextlib import closing
from datetime import date

import pytest

from jetfarm.db import bills, costs
from jetfarm.db.bills import DAY_NS
from jetfarm.db.database import Database
from jetfarm.protocol.money import NANOS, Price, Usage
from jetfarm.protocol.shifts import HOUR_US, Rate, Shift
from tests.db.test_bills import ended

HOUR_NS = HOUR_US * 1000


@pytest.fixture
def db(db_url):
    with closing(Database(db_url)) as database:
        database.migrate()
        yield database


def test_work_and_idle_time_add_up_to_what_the_workers_cost(db):
    def job(number, worker, model, **changes):
        fields = {"usage": Usage(400_000, 0, 100_000), "cost_nanos": NANOS, "worker_us": HOUR_US // 2}
        return ended(number, worker=worker, served_model=model, finished_ns=DAY_NS + 1, **fields | changes)

    bills.record(db, [job(1, "gpu", "big"), job(2, "gpu", "big", tenant="zed"), job(3, "api", "far", provider="p")])
    bills.record(db, [job(4, "unpriced", "tiny")])
    gpu = ("gpu", "big", "", Rate(4 * NANOS, Price(9, 9, 9)), DAY_NS - HOUR_NS)
    api = Shift("api", "far", "p", Rate(0, Price(NANOS, NANOS, 2 * NANOS)), 0, 9 * DAY_NS)
    costs.record(db, [Shift(*gpu, DAY_NS), api, Shift("spare", "idle\0", "", Rate(NANOS), 0, HOUR_NS)])
    costs.record(db, [Shift(*gpu, DAY_NS + 2 * HOUR_NS)])
    costs.record(db, [Shift(*gpu, DAY_NS + HOUR_NS)])  # from a slower ledger

    def report(by, **only):
        rows = costs.costs(db, by, **only)
        return {row.usage.group: (row.work_nanos / NANOS, row.idle_nanos and row.idle_nanos / NANOS) for row in rows}

    assert report("served_model") == {"big": (4, 8), "far": (0.6, 0), "idle\0": (0, 1), "tiny": (0, 0)}
    assert report(None) == {None: (4.6, 9)}
    assert report("provider") == {"": (4, 9), "p": (0.6, 0)}
    assert report("day") == {"1970-01-01": (0, 5), "1970-01-02": (4.6, 4)}
    assert report(None, first=date(1970, 1, 2)) == {None: (4.6, 4)}
    assert report("tenant") == {"acme": (2.6, None), "zed": (2, None)}
    [zed] = costs.costs(db, "served_model", tenant="zed")
    assert (zed.billed_per_million, zed.work_per_million, zed.idle_nanos) == (2 * NANOS, 4 * NANOS, None)


def test_only_the_first_to_try_a_bill_gets_it_as_new(db):
    def new(*numbers):
        return sorted(bill.job_id for bill in bills.record_new(db, [ended(number) for number in numbers]))

    assert new(5, 3) == ["job-3", "job-5"]
    assert new(1, 3, 4, 4, 5) == ["job-1", "job-4"]
    assert new(1, 5) == []
