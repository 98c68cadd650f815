"""Plain figures, cheap enough to keep for every job. Only a scrape turns them into Prometheus's."""

from bisect import bisect_left
from collections.abc import Container, Iterator, Mapping

import msgspec

from jetfarm.metrics.catalogue import CATALOGUE

OTHER = "(other)"
MOST_NAMES = 100


class Sample(msgspec.Struct, frozen=True, array_like=True):
    name: str  # in the catalogue
    value: float  # a histogram's sum
    labels: Mapping[str, str] = {}
    counts: list[int] = []  # of a histogram: in each bucket, and then beyond the last


class Names:
    """Bounds a label that users choose: the listed names, the first others to come, and one for all the rest."""

    def __init__(self, listed: Container[str] = ()) -> None:
        self._listed = listed
        self._seen: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._seen or name in self._listed

    def __iter__(self) -> Iterator[str]:
        """Those that are not listed."""
        return iter(self._seen)

    def label(self, name: str) -> str:
        if name not in self._seen and name not in self._listed:
            if len(self._seen) >= MOST_NAMES:
                return OTHER
            self._seen.add(name)
        return name


class Histogram:
    """It takes no lock, unlike the client library's, since a role records only from its event loop."""

    def __init__(self, name: str, *labels: str) -> None:
        self._name = name
        self._labels = labels
        self._ends = tuple(map(float, CATALOGUE[name].ends))
        self._series: dict[tuple[str, ...], list[float]] = {}  # the counts, and then the sum

    def observe(self, labels: tuple[str, ...], value: float) -> None:
        if (series := self._series.get(labels)) is None:
            series = self._series[labels] = [0] * (len(self._ends) + 2)
        series[bisect_left(self._ends, value)] += 1
        if value > 0:  # two machines' clocks can make a time negative, and a sum must never fall
            series[-1] += value

    def samples(self) -> Iterator[Sample]:
        for labels, (*counts, total) in self._series.items():
            yield Sample(self._name, total, dict(zip(self._labels, labels, strict=True)), list(map(int, counts)))


def labelled(name: str, values: Mapping[tuple[str, ...], float], *labels: str) -> Iterator[Sample]:
    return (Sample(name, value, dict(zip(labels, key, strict=True))) for key, value in values.items())
