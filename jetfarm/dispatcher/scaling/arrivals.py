"""The rate at which one model's work comes at one priority, and where that is heading."""

from collections import deque
from statistics import median
from typing import NamedTuple

PERIOD_S = 10.0
RECENT = 5  # periods. Their median follows a change within three, and takes no single large submission for a rate
KEPT = 60
MOST_GROWTH = 0.5  # that the trend may add to the rate
LEAST_ALLOWANCE_S = 0.01


class Flow(NamedTuple):
    """In tokens a second."""

    steady: float  # what has kept up, both lately and for two thirds of the last ten minutes
    coming: float  # what is expected while a new worker starts
    allowance_s: float  # how long its jobs can wait


class Arrivals:
    def __init__(self, now_s: float) -> None:
        self._since_s = now_s
        self._tokens = self._haste = 0.0
        self._periods: deque[tuple[float, float]] = deque(maxlen=KEPT)  # tokens a second, and those over allowance

    def add(self, tokens: float, allowance_s: float) -> None:
        self._tokens += tokens
        self._haste += tokens / max(allowance_s, LEAST_ALLOWANCE_S)

    def flow(self, now_s: float, ahead_s: float) -> Flow | None:
        if (passed_s := now_s - self._since_s) >= PERIOD_S:
            self._periods.append((self._tokens / passed_s, self._haste / passed_s))
            self._since_s, self._tokens, self._haste = now_s, 0.0, 0.0
        rates = [0.0] * (RECENT - len(self._periods)) + [rate for rate, _ in self._periods]
        if not (rate := median(rates[-RECENT:])):
            return None
        before = median(rates[-2 * RECENT : -RECENT] or [rate])
        growth = min(max(rate - before, 0) * ahead_s / 2 / (RECENT * PERIOD_S), rate * MOST_GROWTH)
        haste = sum(each for _, each in list(self._periods)[-RECENT:])
        return Flow(min(rate, sorted(rates)[len(rates) // 3]), rate + growth, sum(rates[-RECENT:]) / haste)
