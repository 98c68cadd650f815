"""The picture that is made from the bills, on both databases."""

import io
from contextlib import closing

import pytest
from rich.console import Console, Group

from jetfarm.broker.progress import Progress
from jetfarm.cli.watch import drawn
from jetfarm.db import bills, costs, recent
from jetfarm.db.database import Database
from jetfarm.ingest.glance import history
from jetfarm.ingest.glance.history import History
from jetfarm.ingest.glance.view import view
from jetfarm.protocol.money import Price, Usage, money_text
from jetfarm.protocol.results import Error
from jetfarm.protocol.shifts import Rate, Shift
from tests.db.test_bills import ended

NOW_S = 1_800_000_000


@pytest.fixture
def db(db_url):
    with closing(Database(db_url)) as database:
        database.migrate()
        yield database


def job(number, ago_s, took_ms=100, **changes):
    finished_ns = (NOW_S - ago_s) * 10**9
    own = {"usage": Usage(30, 10, 20), "cost_nanos": 5000, "worker": "w", "worker_us": 36_000}
    return ended(number, finished_ns=finished_ns, queued_ns=finished_ns - took_ms * 10**6, **own | changes)


def glance(past, tenant=None, span="24h", told=()):
    return view(past, None, told, tenant, span, past.read_s)[0]


def test_a_day_is_read_once_and_late_bills_are_not_missed(db, monkeypatch):
    bills.record(db, [job(number, 1 + number * 1700) for number in range(60)])  # 51 of them within a day
    monkeypatch.setattr(history, "BUDGET_S", 0)
    reader, read, sums = History(db), [], recent.sums
    monkeypatch.setattr(recent, "sums", lambda *given: read.append(given[1]) or sums(*given))
    assert "still being read" in glance(reader.refresh(NOW_S, NOW_S)).notices[-1].text
    monkeypatch.setattr(history, "BUDGET_S", 600)
    past = reader.refresh(NOW_S, NOW_S)
    assert [glance(past, span=span).activity.total.jobs for span in ("15m", "1h", "24h")] == [1, 3, 51]
    older = [start_s for start_s in read if start_s < NOW_S - 10]
    assert len(older) == len(set(older))
    read.clear()
    reader.refresh(NOW_S + 1, NOW_S + 1)
    assert read == [NOW_S - 10]

    reader.refresh(NOW_S + 2, NOW_S - 5000)  # a ledger turns out to be behind
    bills.record(db, [job(100, 5000), job(101, 300)])
    assert glance(reader.refresh(NOW_S + 3, NOW_S + 3)).activity.total.jobs == 53
    later_s = NOW_S + 7200
    assert glance(reader.refresh(later_s, later_s)).activity == glance(History(db).refresh(later_s, later_s)).activity


def test_latency_spend_and_time_left_follow_from_the_bills(db):
    costs.record(
        db,
        [
            Shift("w", "tiny", "", Rate(10**9), 0, NOW_S * 10**9),
            Shift("p", "tiny", "x", Rate(0, Price(7, 7, 10**9)), 0, 1),
        ],
    )
    bills.record(db, [job(number, 1 + number % 60, took_ms=number * 10) for number in range(1, 601)])
    bills.record(db, [job(0, 100, tenant="globex", worker="p", priority="interactive")])
    past = History(db).refresh(NOW_S, NOW_S)
    whole = glance(past, span="15m", told=[("acme", Progress("nightly", 1800, 600), NOW_S)])
    assert [each.priority for each in whole.activity.latencies] == ["interactive", "bulk"]
    bulk = whole.activity.latencies[1]
    assert (bulk.p50_s, bulk.p95_s) == pytest.approx((3.0, 5.7), rel=0.01)
    assert whole.activity.completion_tokens_per_s[-7:] == [0] + [200] * 6
    assert [(row.name, row.billed, row.cost) for row in whole.activity.tenants] == [
        (row.usage.group, money_text(row.usage.cost_nanos), money_text(row.work_nanos))
        for row in costs.costs(db, "tenant")
    ]
    assert (whole.activity.paid, whole.activity.hourly) == ("0.25", "1")
    assert (whole.runs[0].state, whole.runs[0].left_s) == ("running", 120)

    own = glance(past, "globex", told=[("acme", Progress("nightly", 1800, 600), NOW_S)])
    assert ([run.tenant for run in own.runs], own.activity.paid) == (["globex"], None)
    assert (own.activity.total.jobs, own.activity.total.cost, own.activity.tenants) == (1, None, [])


def test_the_terminal_shows_text_as_text(db):
    bills.record(db, [job(1, 5, run="[red]x\x1b[2J", status="error", error=Error("engine_error", "")), job(2, 20)])
    console = Console(file=io.StringIO(), width=80)
    console.print(Group(*drawn(glance(History(db).refresh(NOW_S, NOW_S), span="15m"), console)))
    text = console.file.getvalue()
    assert "\x1b" not in text
    assert all(part in text for part in (r"[red]x\x1b[2J", "engine_error", "█", "broker is not answering"))
