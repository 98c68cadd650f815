"""Figures over any number of values, in bounded memory."""

import bisect
import itertools
import math
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Spread:
    mean: float
    smallest: float
    p10: float
    p50: float
    p90: float
    p99: float
    largest: float


class Histogram:
    """Counts values to three significant digits, which is 900 counters for each power of ten that they span."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()
        self._total = 0.0
        self._smallest, self._largest = math.inf, -math.inf

    def add(self, value: float) -> None:
        self._counts[float(f"{value:.3g}")] += 1
        self._total += value
        self._smallest, self._largest = min(self._smallest, value), max(self._largest, value)

    def spread(self) -> Spread | None:
        """A percentile is the least value that so many in a hundred do not exceed."""
        if not self._counts:
            return None
        values = sorted(self._counts)
        ranks = list(itertools.accumulate(self._counts[value] for value in values))
        rounded = (values[bisect.bisect_left(ranks, ranks[-1] * percent / 100)] for percent in (10, 50, 90, 99))
        p10, p50, p90, p99 = (min(max(value, self._smallest), self._largest) for value in rounded)
        return Spread(self._total / ranks[-1], self._smallest, p10, p50, p90, p99, self._largest)


def chance_of_split(wins: int, losses: int) -> float:
    """How likely a fair coin is to split at least this unevenly, either way: McNemar's exact test."""
    tosses, fewer = wins + losses, min(wins, losses)
    ways = math.lgamma(tosses + 1) - math.lgamma(fewer + 1) - math.lgamma(tosses - fewer + 1)
    term, tail = math.exp(ways - tosses * math.log(2)), 0.0
    for heads in range(fewer, -1, -1):
        tail += term
        term *= heads / (tosses - heads + 1)
    return min(1.0, 2 * tail)
