from datetime import UTC, datetime

import msgspec
import pytest

from jetfarm.protocol import budgets
from jetfarm.protocol.budgets import Account, Budget, Charge, Hold, Purse, hold_name
from jetfarm.protocol.subjects import job_key


def at(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp())


def charge(seq, nanos, when="2028-02-29T12:00"):
    return Charge(seq, job_key("t", "", str(seq)), nanos, at(when) * 10**9)


@pytest.mark.parametrize(
    ("period", "spent", "end"),
    [("day", 1, "2028-03-01"), ("week", 11, "2028-03-06"), ("month", 111, "2028-03-01"), (None, 1111, None)],
)
def test_a_period_counts_its_own_days(period, spent, end):
    account = Account(open=True)
    days = {1000: "2028-01-31T23:59:59", 100: "2028-02-27T23:59:59", 10: "2028-02-28", 1: "2028-02-29"}
    account.settle(0, [charge(seq, *each) for seq, each in enumerate(days.items(), 1)])
    standing = account.standing(Budget(5000, period), at("2028-02-29T23:59:59"))
    assert (standing.spent_nanos, standing.period_end_s) == (spent, end and at(end))
    if end:
        assert account.standing(Budget(5000, period), at(end)).spent_nanos == 0


def test_a_result_is_settled_once_and_none_is_skipped():
    account = Account(open=True, holds={hold_name(charge(3, 0).key): Hold(50, 1)})
    assert account.settle(0, [charge(3, 7)])
    assert account.settle(0, [charge(3, 7), charge(5, 1)])
    assert not account.settle(6, [charge(9, 100)])
    assert (account.total_nanos, account.holds, account.cursor) == (8, {}, 5)


def test_jobs_with_one_key_share_the_largest_hold():
    account = Account(open=True)
    purse = Purse(account, Budget(100), 0)
    assert [purse.reserve({b"a": Hold(nanos, 1)}) for nanos in (60, 60, 10, 90, 101)] == [True] * 4 + [False]
    assert not purse.reserve({b"b": Hold(10, 2), b"c": Hold(1, 3)})
    assert account.holds == {b"a": Hold(90, 1)}


def test_the_fullest_account_fits_one_message():
    account = Account(open=True)
    purse = Purse(account, Budget(2**62), 0)
    taken = sum(purse.reserve({n.to_bytes(16): Hold(2**40, 2**60, 2**33)}) for n in range(budgets.MOST_HOLDS + 1))
    assert taken == budgets.MOST_HOLDS
    assert len(msgspec.msgpack.encode(account)) < 1_000_000
