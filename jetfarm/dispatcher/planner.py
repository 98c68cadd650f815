"""Where each job is, from its admission until a worker lets it go. Policy only: no I/O and no clock."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jetfarm.config import MIB, Config
from jetfarm.dispatcher.aliases import Aliases
from jetfarm.dispatcher.entry import Entry
from jetfarm.dispatcher.group import Group
from jetfarm.dispatcher.measure import Size
from jetfarm.dispatcher.pool import Offer, Pool
from jetfarm.dispatcher.prefills import Prefills
from jetfarm.dispatcher.seat import Seat
from jetfarm.protocol.fleet import Batch, Holdings, Lease, Receipt, Ticket, Unserved
from jetfarm.protocol.subjects import Lane

CRASHES_BEFORE_ALONE = 2
CRASHES_ALONE = 2
MOST_HISTORIES = 100_000
LEAST_LANE_WINDOW = 4
WINDOW_BYTES = 64 * MIB
HUNGRY_WINDOWS = 8  # how much further to look for a job that some worker can run


@dataclass(slots=True)
class History:
    """What is known of a job that went back to the queue."""

    shared: int = 0  # crashes
    alone: int = 0
    context_tokens: int = 0


class Planner:
    """The shell reads `returned` after any call: those deliveries are to go back to the queue."""

    def __init__(self, config: Config, name: str) -> None:
        self.aliases = Aliases(config)
        self.seats: dict[str, Seat] = {}  # of the workers that take jobs
        self.prefills = Prefills(config.dispatcher)
        self.returned: list[Entry] = []
        self.on_end: Callable[[Entry, int, float], None] = lambda *_: None  # with its tokens and its seconds
        self._config = config
        self._name = name
        self._batches = 0
        self._groups: dict[str, Group] = {}
        self._entries: dict[str, Entry] = {}  # by key: every job that waits here or that a worker holds
        self._holders: dict[int, Seat] = {}  # by JOBS sequence, as the leases tell
        self._histories: dict[int, History] = {}
        self._adopted: set[int] = set()

    def configure(self, config: Config) -> None:
        """Jobs that no worker has yet follow the new settings."""
        self._config, self.aliases, self.prefills.settings = config, Aliases(config), config.dispatcher
        for entry in self._entries.values():
            entry.rank = None  # it may now fall to another window, which counts from elsewhere
        waiting = [entry for seat in self.seats.values() for entry in self._unstage(seat)]
        pools: list[Pool] = []
        for group in self._groups.values():
            waiting += group.remove(lambda _: True)
            pools += group.pools.values()
            group.pools = {}
            group.configure(config, self.aliases)
        for pool in pools:
            self._group(pool.offer.model).pools[pool.offer] = pool
        for entry in sorted(waiting, key=lambda entry: entry.ticket.seq):
            self._queue(entry)

    def busy_groups(self) -> set[str]:
        """Those with any job that waits here or runs on a worker, whoever sent it there."""
        models = {entry.lane.model for entry in self._entries.values()}
        return set(map(self.aliases.group, models | {seat.lease.model for seat in self.seats.values() if seat.held}))

    def custody(self) -> Iterator[Ticket]:
        """The deliveries that the dispatcher must keep alive. Workers see to those that they hold."""
        bound = (entry for seat in self.seats.values() for entry in seat.staged + seat.flight)
        return (entry.ticket for entry in itertools.chain(self.waiting(), bound))

    def waiting(self) -> Iterator[Entry]:
        return (entry for group in self._groups.values() for entry in group.waiting())

    def sent(self) -> Iterator[Entry]:
        """The jobs that workers have, or are about to get."""
        return (entry for seat in self.seats.values() for entry in (*seat.staged, *seat.flight, *seat.handed.values()))

    def unserved(self) -> Iterator[Unserved]:
        return (each for group in self._groups.values() for each in group.unserved())

    def room(self, lane: Lane, admitting: int) -> int:
        """How many jobs to pull. Lanes with backlog share the window equally, and wait until a pull is worth it."""
        group = self._group(lane.model)
        window = group.window
        share = max(self._config.dispatcher.window_jobs // max(len(window.counts), 1), LEAST_LANE_WINDOW)
        held = window.counts[lane] + admitting
        if window.bytes > WINDOW_BYTES:
            share = LEAST_LANE_WINDOW
        elif group.hungry:
            share *= HUNGRY_WINDOWS
        elif any(pool.seats for pool in group.pools.values()):
            held -= min(window.unservable_counts[lane], share * (HUNGRY_WINDOWS - 1))
        return share - held if held <= share * 3 // 4 else 0

    def is_poison(self, ticket: Ticket) -> bool:
        return ticket.seq in self._histories and self._histories[ticket.seq].alone >= CRASHES_ALONE

    def forget(self, ticket: Ticket) -> None:
        """The job has a result."""
        self._histories.pop(ticket.seq, None)

    def has_twin(self, ticket: Ticket) -> bool:
        """Whether another message with the job's key is under way. This one must then wait for its result."""
        return ticket.key in self._entries and self._entries[ticket.key].ticket.seq != ticket.seq

    def add(self, entry: Entry) -> None:
        """Take a job that has no twin."""
        ticket = entry.ticket
        holder = self._holders.get(ticket.seq)
        if known := self._entries.get(ticket.key):
            known.ticket.ack_subject = ticket.ack_subject
            if holder and ticket.seq in holder.handed:
                self._adopted.add(ticket.seq)
            return
        self._entries[ticket.key] = entry
        if holder:  # redelivered while a live worker runs it
            holder.handed[ticket.seq] = entry
            self._adopted.add(ticket.seq)
        else:
            self._queue(entry)

    def remove(self, wanted: Callable[[Ticket], bool]) -> list[Entry]:
        """Take out waiting jobs."""
        return [entry for group in self._groups.values() for entry in self._remove(group, wanted)]

    def remove_unservable(self, since_ns: int) -> Iterator[tuple[Entry, str]]:
        """Take out the later jobs that no worker can run although all are serving, each with what it lacks."""
        for group in self._groups.values():
            if group.window.unservable_counts and group.pools and all(pool.seats for pool in group.pools.values()):
                for entry in group.window.remove(lambda entry: not entry.tiers and entry.ticket.queued_ns >= since_ns):
                    del self._entries[entry.ticket.key]
                    yield entry, group.lacking(entry)

    def hear(self, lease: Lease, now_s: float) -> None:
        if lease.role == "prefill":
            self.prefills.hear(lease, now_s)
            return
        seat = self.seats.get(lease.worker)
        if seat and lease.serial <= seat.lease.serial:
            return
        offer = Offer.of(lease)
        if seat and (lease.epoch != seat.lease.epoch or offer != seat.pool.offer):  # frozen, it has dropped its jobs
            self._vacate(seat, crashed=False)
            seat = None
        gone = lease.state in ("stopped", "failed")
        if seat is None:
            if gone:
                return
            pools = self._group(lease.model).pools
            pool = pools.get(offer) or pools.setdefault(offer, Pool(offer))
            pool.members += 1
            pool.served_s = now_s
            seat = self.seats[lease.worker] = Seat(lease, pool, now_s)
        seat.lease, seat.heard_s, seat.reachable = lease, now_s, True
        self._hold(seat, set(lease.held))
        self._prune(seat, now_s)
        if gone:
            self._vacate(seat, crashed=lease.state == "failed")
        elif not seat.open:
            self._requeue(self._unstage(seat))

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
        seat.pool.touch(seat)

    def expire(self, now_s: float) -> list[Lease]:
        """Take back the jobs of workers that have stopped renewing."""
        lapsed = [seat for seat in self.seats.values() if now_s - seat.heard_s > seat.lease.ttl_s]
        for seat in lapsed:
            self._vacate(seat, crashed=True)
        return [seat.lease for seat in lapsed] + self.prefills.expire(now_s)

    def excuse(self, now_s: float) -> None:
        """The dispatcher itself could not listen, so silence up to now says nothing of the workers."""
        for seat in self.seats.values():
            seat.heard_s = now_s
        self.prefills.excuse(now_s)

    def tick(self, now_s: float, unix_s: float) -> None:
        """A few times a second: compare the workers' speeds, and see which jobs cannot wait for the cheapest."""
        for name, group in list(self._groups.items()):
            group.tick(now_s, unix_s)
            if not group.pools and next(group.waiting(), None) is None:
                del self._groups[name]

    def resign(self, leads: Callable[[str], bool]) -> None:
        """In the groups that another dispatcher leads, give up every job that no worker has."""
        for name, group in list(self._groups.items()):
            if not leads(name):
                for seat in [seat for pool in group.pools.values() for seat in pool.staging]:
                    self._requeue(self._unstage(seat))
                self.returned += self._remove(group, lambda _: True)

    def plan(self, now_s: float) -> list[tuple[str, Batch]]:
        """The batches to send now, by worker. Each must be followed by `answered` or `unheard`, or lapse."""
        for group in self._groups.values():
            group.stage(now_s)
        due = [seat for seat, due_s in self._due() if due_s <= now_s]
        return [(seat.lease.worker, self._launch(seat, now_s)) for seat in due]

    def next_due_s(self) -> float | None:
        return min((due_s for _, due_s in self._due()), default=None)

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
            self._requeue(self._unstage(seat, landing=True))
        if receipt.lease.serial > seat.lease.serial:
            self.hear(receipt.lease, now_s)
        else:  # a newer lease has overtaken the receipt
            self._prune(seat, now_s)

    def unheard(self, worker: str, batch: Batch) -> None:
        """The batch certainly did not reach the worker."""
        if self.in_flight(worker, batch):
            seat = self.seats[worker]
            seat.reachable = False
            self._requeue(self._unstage(seat, landing=True))

    def _group(self, model: str) -> Group:
        name = self.aliases.group(model)
        if name not in self._groups:
            self._groups[name] = Group(self._config, self.aliases, self.prefills)
        return self._groups[name]

    def _due(self) -> Iterator[tuple[Seat, float]]:
        seats = (seat for group in self._groups.values() for pool in group.pools.values() for seat in pool.staging)
        return ((seat, due_s) for seat in seats if (due_s := seat.due_s(self._config.dispatcher)) is not None)

    def _remove(self, group: Group, wanted: Callable[[Ticket], bool]) -> list[Entry]:
        removed = group.remove(lambda entry: wanted(entry.ticket))
        for entry in removed:
            del self._entries[entry.ticket.key]
        return removed

    def _queue(self, entry: Entry) -> None:
        history = self._histories.get(entry.ticket.seq)
        if history:
            entry.context_tokens = max(entry.context_tokens, history.context_tokens)
        self._group(entry.lane.model).add(entry, suspect=bool(history and history.shared >= CRASHES_BEFORE_ALONE))

    def _unstage(self, seat: Seat, *, landing: bool = False) -> list[Entry]:
        entries = (seat.land() if landing else []) + seat.unstage()
        if seat.alone in entries:
            seat.alone = None
        self.prefills.follow(seat)
        return entries

    def _requeue(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._queue(entry)

    def _hold(self, seat: Seat, held: set[int]) -> None:
        for seq in seat.held - held:
            if self._holders.get(seq) is seat:
                del self._holders[seq]
        self._holders.update(dict.fromkeys(held - seat.held, seat))
        seat.held = held

    def _prune(self, seat: Seat, now_s: float) -> None:
        """Forget the jobs that the worker has let go."""
        lease = seat.lease
        for seq in seat.handed.keys() - seat.held:
            entry = seat.handed.pop(seq)
            if entry is seat.alone:
                seat.alone = None
            if seq in lease.outgrown:
                self._history(seq).context_tokens = lease.context_tokens + 1
            if seq in lease.returned:
                self._give_back(entry)
                continue
            self._histories.pop(seq, None)
            if (tokens := lease.ended.get(seq)) is not None:
                self._group(entry.lane.model).window.fairness.settle(entry, max(tokens, 1))
                self.on_end(entry, tokens, 0.0 if entry.sent_s is None else now_s - entry.sent_s)
                if tokens and entry.sent_s is not None:
                    seat.pace.observe(now_s - entry.sent_s, entry.size.work, len(seat.handed) + 1)
            if seq in self._adopted:
                # We swallowed its redelivery. If the worker did not finish it, only a nak brings it back soon.
                self._give_back(entry)
            else:
                del self._entries[entry.ticket.key]
        self.prefills.follow(seat)
        if seat.line:
            seat.pool.freed[seat] = None
        seat.pool.touch(seat)

    def _vacate(self, seat: Seat, *, crashed: bool) -> None:
        del self.seats[seat.lease.worker]
        seat.reachable = False
        seat.pool.members -= 1
        seat.prefixes.clear()
        self.prefills.follow(seat, gone=True)
        self._hold(seat, set())
        self._requeue(self._unstage(seat))
        excused = set(seat.lease.returned)
        for entry in [*seat.handed.values(), *seat.land()]:
            self._give_back(entry)
            if crashed and entry.ticket.seq not in excused:
                history = self._history(entry.ticket.seq)
                history.alone += entry is seat.alone
                history.shared += entry is not seat.alone
        seat.handed.clear()

    def _give_back(self, entry: Entry) -> None:
        del self._entries[entry.ticket.key]
        self._adopted.discard(entry.ticket.seq)
        self._group(entry.lane.model).window.fairness.settle(entry, 0)
        self.returned.append(entry)

    def _history(self, seq: int) -> History:
        if seq not in self._histories and len(self._histories) >= MOST_HISTORIES:
            del self._histories[next(iter(self._histories))]
        return self._histories.setdefault(seq, History())

    def _launch(self, seat: Seat, now_s: float) -> Batch:
        self._batches += 1
        seat.launch(f"{self._name}.{self._batches}", self._config.dispatcher, now_s)
        seat.pool.touch(seat)
        tickets = [entry.ticket for entry in seat.flight]
        return Batch(id=seat.flight_id, epoch=seat.lease.epoch, tickets=tickets, alone=seat.alone is not None)
