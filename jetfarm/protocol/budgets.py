"""A tenant's account: what it has spent, and what its unfinished jobs may yet. Policy only: no I/O and no clock."""

from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Literal, NamedTuple

import msgspec

from jetfarm.protocol.money import money_text
from jetfarm.protocol.results import Error
from jetfarm.protocol.subjects import RUN_HASH_CHARS

Period = Literal["day", "week", "month"]

EXCEEDED = "budget_exceeded"
MOST_HOLDS = 16_384  # so that an account fits one message
DAY_S = 86_400
DAYS_KEPT = 40
_MOST_NANOS = 2**63 - 1
_EPOCH = date(1970, 1, 1)


class Budget(NamedTuple):
    nanos: int
    period: Period | None = None

    def days(self, now_s: float) -> range | None:
        """The present period, in days since the Unix epoch. Weeks begin on Monday, and all days in UTC."""
        if self.period is None:
            return None
        day = int(now_s // DAY_S)
        today = _EPOCH + timedelta(days=day)
        if self.period == "day":
            return range(day, day + 1)
        if self.period == "week":
            return range(day - today.weekday(), day - today.weekday() + 7)
        following = (today.replace(day=28) + timedelta(days=4)).replace(day=1)
        return range(day - today.day + 1, (following - _EPOCH).days)


class Standing(NamedTuple):
    budget_nanos: int
    spent_nanos: int  # in the present period
    reserved_nanos: int
    period: Period | None
    period_end_s: int | None  # Unix seconds

    @property
    def left_nanos(self) -> int:
        """Once the reservations have settled, no more than this is left."""
        return max(self.budget_nanos - self.spent_nanos, 0)

    def refusal(self, most_nanos: int, *, open_ended: bool) -> Error:
        text = (
            f"The tenant's budget of {money_text(self.budget_nanos)}{f' a {self.period}' * bool(self.period)} has "
            f"{money_text(self.left_nanos)} left, and this could cost up to {money_text(most_nanos)}"
            f"{', since it has no `max_tokens`' * open_ended}."
        )
        if self.period_end_s is not None and most_nanos <= self.budget_nanos:
            text += f" It starts afresh on {datetime.fromtimestamp(self.period_end_s, UTC):%Y-%m-%d at %H:%M} UTC."
        return Error(EXCEEDED, text, retryable=True)


class Hold(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A reservation. It lasts until its job's result, or until that is sure never to come."""

    nanos: int
    seq: int  # the job's, in JOBS
    until_s: int = 0  # for a cache hit instead, which is never in JOBS


class Charge(NamedTuple):
    seq: int  # the result's, in RESULTS
    key: str
    cost_nanos: int
    finished_ns: int


def hold_name(key: str) -> bytes:
    return bytes.fromhex(key[RUN_HASH_CHARS:])


class Account(msgspec.Struct):
    """Stored, so a field may be added, but never changed. Every change is safe to repeat."""

    open: bool = False  # whether the sums are known
    cursor: int = 0  # in RESULTS: the sums hold the tenant's results up to here, and no others
    total_nanos: int = 0
    day_nanos: dict[int, int] = {}
    holds: dict[bytes, Hold] = {}

    def standing(self, budget: Budget, now_s: float) -> Standing:
        reserved = sum(hold.nanos for hold in self.holds.values())
        if (days := budget.days(now_s)) is None:
            return Standing(budget.nanos, self.total_nanos, reserved, None, None)
        spent = sum(nanos for day, nanos in self.day_nanos.items() if day >= days.start)
        return Standing(budget.nanos, spent, reserved, budget.period, days.stop * DAY_S)

    def begin(self, cursor: int, day_nanos: Mapping[int, int]) -> None:
        """Take the sums from the bills."""
        if not self.open:
            self.open, self.cursor, self.total_nanos, self.day_nanos = True, cursor, 0, {}
            for day, nanos in day_nanos.items():
                self._spend(day, nanos)

    def settle(self, after: int, charges: Iterable[Charge]) -> bool:
        """`charges` are the tenant's next results from `after` on. False if some before them are missing here."""
        if not self.open or self.cursor < after:
            return False
        for charge in charges:
            if charge.seq > self.cursor:
                self.cursor = charge.seq
                self.holds.pop(hold_name(charge.key), None)
                self._spend(charge.finished_ns // 10**9 // DAY_S, charge.cost_nanos)
        return True

    def _spend(self, day: int, nanos: int) -> None:
        self.total_nanos = min(self.total_nanos + nanos, _MOST_NANOS)
        self.day_nanos[day] = min(self.day_nanos.get(day, 0) + nanos, _MOST_NANOS)
        if len(self.day_nanos) > DAYS_KEPT:
            del self.day_nanos[min(self.day_nanos)]


class Purse:
    """Reserves for many jobs in a row, having added the account up once."""

    def __init__(self, account: Account, budget: Budget, now_s: float) -> None:
        self.standing = account.standing(budget, now_s)
        self._holds = account.holds
        self._free_nanos = self.standing.left_nanos - self.standing.reserved_nanos

    def has(self, name: bytes, seq: int) -> bool:
        """Whether that very job has reserved already, so that this is a redelivery."""
        return name in self._holds and self._holds[name].seq == seq

    def reserve(self, holds: Mapping[bytes, Hold]) -> bool:
        """For all or none. Jobs with one key have one result between them, so they share the largest hold."""
        earlier = {name: self._holds[name] for name in holds if name in self._holds}
        larger = {name: hold for name, hold in holds.items() if name not in earlier or hold.nanos > earlier[name].nanos}
        more_nanos = sum(hold.nanos - (earlier[name].nanos if name in earlier else 0) for name, hold in larger.items())
        if larger and (more_nanos > self._free_nanos or len(self._holds) + len(holds) - len(earlier) > MOST_HOLDS):
            return False
        self._free_nanos -= more_nanos
        self._holds.update(larger)
        return True
