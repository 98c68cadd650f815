"""The figures that go into a worker's lease. No I/O and no clock."""

from collections.abc import Sequence
from typing import NamedTuple

from jetfarm.protocol.fleet import Ticket
from jetfarm.workers.engines.interface import Capacity

SPARE_SLOTS = 0.25  # jobs held beyond the engine's slots, so that it never waits for a round trip
LATENCY_HALF_LIFE_S = 30.0
LATENCY_SAMPLE_WEIGHT = 0.25


class Claim(NamedTuple):
    """What a prompt takes of a prefill worker."""

    priority: str
    tokens: int
    slots: int = 1
    stream: bool = False


class Load:
    """What the held jobs take. Interactive ones have the whole capacity to themselves, on top of the others."""

    def __init__(self) -> None:
        self.slots = self.tokens = self.urgent_slots = self.urgent_tokens = self.streams = 0

    @staticmethod
    def leased_slots(capacity: Capacity) -> int:
        return capacity.slots + int(capacity.slots * SPARE_SLOTS)

    def count(self, ticket: Ticket | Claim, sign: int) -> None:
        self.slots += sign * ticket.slots
        self.tokens += sign * ticket.tokens
        self.streams += sign * ticket.stream
        if ticket.priority == "interactive":
            self.urgent_slots += sign * ticket.slots
            self.urgent_tokens += sign * ticket.tokens

    def fits(self, tickets: Sequence[Ticket | Claim], capacity: Capacity) -> bool:
        urgent = [ticket for ticket in tickets if ticket.priority == "interactive"]
        others = [ticket for ticket in tickets if ticket.priority != "interactive"]
        return all(
            slots + sum(ticket.slots for ticket in group) <= self.leased_slots(capacity)
            and tokens + sum(ticket.tokens for ticket in group) <= capacity.kv_tokens
            for group, slots, tokens in (
                (urgent, self.urgent_slots, self.urgent_tokens),
                (others, self.slots - self.urgent_slots, self.tokens - self.urgent_tokens),
            )
            if group
        )


class Departures:
    """What became of the jobs let go since the announcement before last."""

    def __init__(self) -> None:
        self._ended: tuple[dict[int, int], dict[int, int]] = ({}, {})
        self._returned: tuple[dict[int, bool], dict[int, bool]] = ({}, {})

    def note_end(self, seq: int, tokens: int) -> None:
        self._ended[1][seq] = tokens

    def note_return(self, seq: int, *, outgrown: bool) -> None:
        self._returned[1][seq] = outgrown

    def forget(self, seq: int) -> None:
        """The job is here again."""
        for returned in self._returned:
            returned.pop(seq, None)

    def age(self) -> None:
        self._ended, self._returned = (self._ended[1], {}), (self._returned[1], {})

    def recent(self) -> tuple[dict[int, int], list[int], list[int]]:
        """A lease's `ended`, `returned` and `outgrown`."""
        returned = self._returned[0] | self._returned[1]
        return self._ended[0] | self._ended[1], list(returned), [seq for seq in returned if returned[seq]]


class Latency:
    """The recent time to an interactive stream's first token. It fades, so that a slow worker is tried again."""

    def __init__(self) -> None:
        self._started_s: dict[int, float] = {}
        self._mean_s = self._sampled_s = 0.0

    def start(self, request_id: int, now_s: float) -> None:
        self._started_s[request_id] = now_s

    def stop(self, request_id: int, now_s: float, *, counts: bool) -> None:
        if (started_s := self._started_s.pop(request_id, None)) is not None and counts:
            sample_s = now_s - started_s
            earlier_s = self.seconds(now_s) or sample_s
            self._mean_s, self._sampled_s = earlier_s + (sample_s - earlier_s) * LATENCY_SAMPLE_WEIGHT, now_s

    def seconds(self, now_s: float) -> float:
        return self._mean_s * float(0.5 ** ((now_s - self._sampled_s) / LATENCY_HALF_LIFE_S))
