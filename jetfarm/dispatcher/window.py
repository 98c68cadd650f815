"""The jobs of one model that wait in the dispatcher, and their order. Policy only: no I/O and no clock."""

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from jetfarm.dispatcher.measure import Size
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.subjects import PRIORITIES, Lane


@dataclass(slots=True, eq=False)
class Entry:
    ticket: Ticket
    lane: Lane
    size: Size

    @property
    def urgency(self) -> int:
        """0 is the most urgent."""
        return PRIORITIES.index(self.lane.priority)

    def __lt__(self, other: "Entry") -> bool:
        return self._rank() < other._rank()

    def _rank(self) -> tuple[float, int]:
        return (math.inf if self.ticket.deadline is None else self.ticket.deadline, self.ticket.seq)


class Window:
    """By priority, then the tenant with the least weighted service, then deadline, then arrival."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._weights = weights
        self._lanes: dict[Lane, list[Entry]] = {}
        self._service: dict[str, float] = {}
        self._level = 0.0  # the service of the tenant last served
        self.bytes = 0

    def __iter__(self) -> Iterator[Entry]:
        return (entry for heap in self._lanes.values() for entry in heap)

    @property
    def lanes(self) -> int:
        return len(self._lanes)

    def count(self, lane: Lane) -> int:
        return len(self._lanes.get(lane, ()))

    def add(self, entry: Entry) -> None:
        if entry.lane not in self._lanes:
            # A tenant earns no credit by staying away.
            self._service[entry.lane.tenant] = max(self._service.get(entry.lane.tenant, 0.0), self._level)
        heapq.heappush(self._lanes.setdefault(entry.lane, []), entry)
        self.bytes += len(entry.ticket.body)

    def peek(self, skipping: Collection[Lane]) -> Entry | None:
        lane = min((lane for lane in self._lanes if lane not in skipping), key=self._turn, default=None)
        return None if lane is None else self._lanes[lane][0]

    def pop(self, lane: Lane, tokens: int) -> None:
        """Take the lane's first job, and count its tokens as service."""
        self.bytes -= len(heapq.heappop(self._lanes[lane]).ticket.body)
        if not self._lanes[lane]:
            del self._lanes[lane]
        self._level = self._service[lane.tenant]
        self._service[lane.tenant] += tokens / self._weights.get(lane.tenant, 1.0)
        if not self._lanes:
            self._service, self._level = {}, 0.0

    def remove(self, wanted: Callable[[Ticket], bool]) -> list[Entry]:
        removed = [entry for entry in self if wanted(entry.ticket)]
        gone = set(removed)
        for lane in dict.fromkeys(entry.lane for entry in removed):
            self._lanes[lane] = sorted(entry for entry in self._lanes[lane] if entry not in gone)
            if not self._lanes[lane]:
                del self._lanes[lane]
        self.bytes -= sum(len(entry.ticket.body) for entry in removed)
        return removed

    def _turn(self, lane: Lane) -> tuple[int, float]:
        return (PRIORITIES.index(lane.priority), self._service[lane.tenant])
