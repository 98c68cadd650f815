"""Which of a model's jobs go to which worker, and when. Policy only: no I/O and no clock."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from jetfarm.config import DispatcherSettings
from jetfarm.dispatcher.measure import Size
from jetfarm.dispatcher.seat import Seat
from jetfarm.dispatcher.window import Entry, Window
from jetfarm.protocol.fleet import Batch, Holdings, Lease, Receipt, Ticket
from jetfarm.protocol.subjects import Lane

CRASHES_BEFORE_ALONE = 2
CRASHES_ALONE = 2
MOST_SUSPECTS = 100_000
AFFINITY_LOAD = 1.25  # a worker keeps a prefix's jobs up to this share of the mean load


@dataclass(slots=True)
class Crashes:
    shared: int = 0
    alone: int = 0


class Planner:
    """The shell reads `returned` after any call: those deliveries are to go back to the queue."""

    def __init__(self, settings: DispatcherSettings, weights: Mapping[str, float], name: str) -> None:
        self.window = Window(weights)
        self.seats: dict[str, Seat] = {}
        self.returned: list[Entry] = []
        self._settings = settings
        self._name = name
        self._batches = 0
        self._entries: dict[str, Entry] = {}  # by key: every job that waits here or that a worker holds
        self._suspects: list[Entry] = []
        self._turn_s = math.inf  # when a worker began to empty for the present suspect
        self._turn_ran = False
        self._others_until_s = -math.inf
        self._crashes: dict[int, Crashes] = {}
        self._adopted: set[int] = set()

    @property
    def empty(self) -> bool:
        return not (self._entries or self.seats or self._crashes or self.returned)

    @property
    def busy(self) -> bool:
        """Whether any job waits here or runs on a worker, whoever sent it there."""
        return bool(self._entries) or any(seat.held for seat in self.seats.values())

    def custody(self) -> Iterator[Ticket]:
        """The deliveries that the dispatcher must keep alive. Workers see to those that they hold."""
        bound = (entry for seat in self.seats.values() for entry in seat.staged + seat.flight)
        return (entry.ticket for entry in itertools.chain(self.window, self._suspects, bound))

    def is_poison(self, ticket: Ticket) -> bool:
        return ticket.seq in self._crashes and self._crashes[ticket.seq].alone >= CRASHES_ALONE

    def forget(self, ticket: Ticket) -> None:
        """The job has a result."""
        self._crashes.pop(ticket.seq, None)

    def has_twin(self, ticket: Ticket) -> bool:
        """Whether another message with the job's key is under way. This one must then wait for its result."""
        return ticket.key in self._entries and self._entries[ticket.key].ticket.seq != ticket.seq

    def add(self, entry: Entry) -> bool:
        """False if it has a twin."""
        ticket = entry.ticket
        if self.has_twin(ticket):
            return False
        if known := self._entries.get(ticket.key):
            known.ticket.ack_subject = ticket.ack_subject
            if any(ticket.seq in seat.handed for seat in self.seats.values()):
                self._adopted.add(ticket.seq)
            return True
        self._entries[ticket.key] = entry
        for seat in self.seats.values():
            if ticket.seq in seat.held:  # redelivered while a live worker runs it
                seat.handed[ticket.seq] = entry
                self._adopted.add(ticket.seq)
                return True
        self._queue(entry)
        return True

    def remove(self, wanted: Callable[[Ticket], bool]) -> list[Entry]:
        """Take out waiting jobs."""
        suspects = [entry for entry in self._suspects if wanted(entry.ticket)]
        self._suspects = [entry for entry in self._suspects if entry not in suspects]
        removed = self.window.remove(wanted) + suspects
        for entry in removed:
            del self._entries[entry.ticket.key]
        return removed

    def resign(self) -> None:
        """Give up every job that no worker has."""
        for seat in self.seats.values():
            self._requeue(seat, seat.unstage())
        self.returned += self.remove(lambda _: True)

    def hear(self, lease: Lease, now_s: float) -> None:
        seat = self.seats.get(lease.worker)
        if seat and lease.serial <= seat.lease.serial:
            return
        if seat and lease.epoch != seat.lease.epoch:  # it was frozen, and has dropped its jobs
            self._vacate(seat, crashed=False)
            seat = None
        if seat is None:
            seat = self.seats[lease.worker] = Seat(lease, now_s)
        seat.lease, seat.held, seat.heard_s, seat.reachable = lease, set(lease.held), now_s, True
        self._prune(seat)
        if lease.state in ("stopped", "failed"):
            self._vacate(seat, crashed=lease.state == "failed")
        elif lease.state == "draining":
            self._requeue(seat, seat.unstage())

    def inherit(self, holdings: Holdings, now_s: float) -> None:
        """Answer for a worker's strangers from now on."""
        self.hear(holdings.lease, now_s)
        seat = self.seats.get(holdings.lease.worker)
        if seat is None or seat.lease.epoch != holdings.lease.epoch:
            return
        for ticket in holdings.tickets:
            if ticket.seq in seat.held and ticket.key not in self._entries:
                entry = Entry(ticket, Lane(ticket.priority, ticket.model, ticket.tenant), Size((), 0, 0, ticket.slots))
                seat.handed[ticket.seq] = self._entries[ticket.key] = entry
                if holdings.alone:
                    seat.alone = entry

    def expire(self, now_s: float) -> list[Lease]:
        """Take back the jobs of workers that have stopped renewing."""
        lapsed = [seat for seat in self.seats.values() if now_s - seat.heard_s > seat.lease.ttl_s]
        for seat in lapsed:
            self._vacate(seat, crashed=True)
        return [seat.lease for seat in lapsed]

    def excuse(self, now_s: float) -> None:
        """The dispatcher itself could not listen, so silence up to now says nothing of the workers."""
        for seat in self.seats.values():
            seat.heard_s = now_s

    def plan(self, now_s: float) -> list[tuple[str, Batch]]:
        """The batches to send now, by worker. Each must be followed by `answered` or `unheard`, or lapse."""
        seats = [seat for seat in self.seats.values() if seat.open]
        taking = list(seats)  # one that is being emptied for a suspect must still be sent what it has staged
        self._stage_suspects(taking, now_s)
        self._stage(taking, now_s)
        due = [seat for seat in seats if (due_s := seat.due_s(self._settings)) is not None and due_s <= now_s]
        return [(seat.lease.worker, self._launch(seat)) for seat in due]

    def next_due_s(self) -> float | None:
        times = (seat.due_s(self._settings) for seat in self.seats.values() if seat.open)
        return min((due_s for due_s in times if due_s is not None), default=None)

    def in_flight(self, worker: str, batch: Batch) -> bool:
        return worker in self.seats and self.seats[worker].flight_id == batch.id

    def answered(self, worker: str, batch: Batch, receipt: Receipt, now_s: float) -> None:
        if not self.in_flight(worker, batch):
            return
        seat = self.seats[worker]
        if receipt.accepted:
            for entry in seat.land():
                entry.ticket.body = b""
                seat.handed[entry.ticket.seq] = entry
        else:
            self._requeue(seat, seat.land() + seat.unstage())
        self.hear(receipt.lease, now_s)
        self._prune(seat)  # a newer lease may have overtaken the receipt

    def unheard(self, worker: str, batch: Batch) -> None:
        """The batch certainly did not reach the worker."""
        if self.in_flight(worker, batch):
            seat = self.seats[worker]
            seat.reachable = False
            self._requeue(seat, seat.land() + seat.unstage())

    def _queue(self, entry: Entry) -> None:
        crashes = self._crashes.get(entry.ticket.seq)
        if crashes and crashes.shared >= CRASHES_BEFORE_ALONE:
            self._suspects.append(entry)
        else:
            self.window.add(entry)

    def _requeue(self, seat: Seat, entries: list[Entry]) -> None:
        for entry in entries:
            if entry is seat.alone:
                seat.alone = None
            self._queue(entry)

    def _prune(self, seat: Seat) -> None:
        """Forget the jobs that the worker has let go."""
        for seq in seat.handed.keys() - seat.held:
            entry = seat.handed.pop(seq)
            del self._entries[entry.ticket.key]
            self._crashes.pop(seq, None)
            if entry is seat.alone:
                seat.alone = None
            if seq in self._adopted:
                # We swallowed its redelivery. If the worker did not finish it, only a nak brings it back soon.
                self._adopted.remove(seq)
                self.returned.append(entry)

    def _vacate(self, seat: Seat, *, crashed: bool) -> None:
        del self.seats[seat.lease.worker]
        self._requeue(seat, seat.unstage())
        for entry in [*seat.handed.values(), *seat.land()]:
            del self._entries[entry.ticket.key]
            self._adopted.discard(entry.ticket.seq)
            self.returned.append(entry)
            if crashed:
                crashes = self._crashes.setdefault(entry.ticket.seq, Crashes())
                crashes.alone += entry is seat.alone
                crashes.shared += entry is not seat.alone
        seat.handed.clear()
        while len(self._crashes) > MOST_SUSPECTS:
            del self._crashes[next(iter(self._crashes))]

    def _stage_suspects(self, seats: list[Seat], now_s: float) -> None:
        """Give idle workers a suspect each, or take one worker out of `seats` so that it empties for one.

        While other jobs wait, suspects get one worker at most, for half of the time at most, and never pass a more
        urgent job: one bad job makes suspects of all that ran beside it.
        """
        alone = any(seat.alone for seat in self.seats.values())
        if self._turn_ran and not alone:
            self._others_until_s = now_s + (now_s - self._turn_s)
            self._turn_ran, self._turn_s = False, math.inf
        if not self._suspects:
            self._turn_s = self._turn_s if self._turn_ran else math.inf
            return
        other = self.window.peek(())
        for seat in sorted(seats, key=lambda seat: seat.busy_slots):
            suspect = min(self._suspects, key=lambda entry: entry.urgency, default=None)
            if suspect is None or (alone and (other or seat.busy_slots)):
                return
            if other and (other.urgency < suspect.urgency or now_s < self._others_until_s):
                self._turn_s = math.inf
                return
            self._turn_s = min(self._turn_s, now_s)
            if seat.busy_slots:
                seats.remove(seat)
                return
            if seat.fits(suspect):
                self._suspects.remove(suspect)
                seat.stage(suspect, now_s)
                seat.alone, alone, self._turn_ran = suspect, True, True

    def _stage(self, seats: list[Seat], now_s: float) -> None:
        unserved: set[Lane] = set()
        while seats and (entry := self.window.peek(unserved)):
            able = [seat for seat in seats if entry.ticket.kind in seat.lease.kinds]
            if not able:
                unserved.add(entry.lane)
                continue
            seat = _route(entry, able)
            if seat is None:
                return  # smaller jobs may not pass it, or it would starve
            seat.stage(entry, now_s)
            self.window.pop(entry.lane, entry.ticket.tokens)

    def _launch(self, seat: Seat) -> Batch:
        self._batches += 1
        seat.launch(f"{self._name}.{self._batches}", self._settings)
        tickets = [entry.ticket for entry in seat.flight]
        return Batch(id=seat.flight_id, epoch=seat.lease.epoch, tickets=tickets, alone=seat.alone is not None)


def _route(entry: Entry, able: list[Seat]) -> Seat | None:
    """The worker with most of the job's prefix, among those not much busier than the rest; else the least loaded."""
    fitting = [seat for seat in able if seat.fits(entry)]
    if len(fitting) <= 1:
        return fitting[0] if fitting else None
    bound = AFFINITY_LOAD * (sum(seat.busy_slots for seat in able) + 1) / sum(seat.lease.slots for seat in able)
    return min(fitting, key=lambda seat: (-seat.prefixes.shared_tokens(entry.size) * (seat.load <= bound), seat.load))
