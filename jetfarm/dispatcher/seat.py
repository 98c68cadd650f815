"""One worker as the dispatcher sees it. Policy only: no I/O and no clock."""

import itertools
from collections import deque
from typing import TYPE_CHECKING

from jetfarm.config import DispatcherSettings
from jetfarm.dispatcher.entry import INTERACTIVE, Entry
from jetfarm.dispatcher.prefixes import PrefixMemory
from jetfarm.protocol import limits
from jetfarm.protocol.fleet import Lease

if TYPE_CHECKING:
    from jetfarm.dispatcher.pool import Pool

TICKET_BYTES = 2336  # the most that a ticket adds to its body
PACE_MEMORY = 0.97
LEAST_LATENCY_S = 0.01
URGENT_SHARE_WHEN_OWING = 0.5
URGENT_PARTS = 4  # an interactive job reserves at most one, or all behind it would wait for the worker to empty
URGENT_CROWD = 8  # interactive jobs that are taken to double a worker's latency


class Pace:
    """The seconds that a job has lately spent on a worker for each unit of its work."""

    def __init__(self) -> None:
        self._seconds = self._work = self._crowd = 0.0

    @property
    def value(self) -> float | None:
        return self._seconds / self._work if self._seconds else None

    @property
    def crowd(self) -> float:
        """How many jobs the worker held meanwhile."""
        return self._crowd / self._work if self._work else 1.0

    def observe(self, seconds: float, work: float, crowd: int) -> None:
        self._crowd = self._crowd * PACE_MEMORY + work * crowd
        self._seconds = self._seconds * PACE_MEMORY + seconds
        self._work = self._work * PACE_MEMORY + work


class Seat:
    """A job bound for this worker may wait in its line; then it is staged, in flight in a batch, and handed over."""

    def __init__(self, lease: Lease, pool: "Pool", now_s: float) -> None:
        self.lease = lease
        self.pool = pool
        self.held: set[int] = set()
        self.heard_s = self.worked_s = now_s
        self.reachable = True
        self.prefixes = PrefixMemory(self, lease.kv_tokens, pool.directory)
        self.pace = Pace()
        self.slowness = 1.0  # its pace over the usual one of its group
        self.line: deque[Entry] = deque()
        self.staged: list[Entry] = []
        self.staged_s = 0.0
        self.flight: list[Entry] = []
        self.flight_id = ""
        self.handed: dict[int, Entry] = {}
        self.alone: Entry | None = None  # the suspect that has the worker to itself
        self.emptying = False  # for a suspect
        self._unleased: set[int] = set()  # staged or in flight, and so not yet in the lease
        self._slots = self._tokens = self._urgent_slots = self._urgent_tokens = 0  # of those

    def __contains__(self, seq: object) -> bool:
        return seq in self._unleased or seq in self.held

    @property
    def open(self) -> bool:
        return self.reachable and self.lease.state == "serving"

    @property
    def taking(self) -> bool:
        return self.open and not (self.alone or self.emptying)

    @property
    def vacant(self) -> bool:
        """Whether a slot is free that no job is waiting for."""
        return self._slots < self.lease.free_slots and not self.line and self.taking

    @property
    def busy_slots(self) -> int:
        return self.lease.slots - self.lease.free_slots + self._slots + len(self.line)

    @property
    def urgent_slots(self) -> int:
        return self.lease.urgent_slots + self._urgent_slots

    @property
    def free_tokens(self) -> int:
        return self.lease.free_tokens - self._tokens

    @property
    def load(self) -> float:
        """Its share of slots in use with one more job, counted higher on a slower worker."""
        return (self.busy_slots + 1) / max(self.lease.slots, 1) * self.slowness

    @property
    def latency_s(self) -> float:
        """A guess at one more interactive job's wait for its first token."""
        measured_s = self.lease.latency_s + LEAST_LATENCY_S * self.slowness
        return measured_s * (1 + self.load + self.urgent_slots / URGENT_CROWD)

    @property
    def streams(self) -> bool:
        """Whether someone is waiting for its next tokens."""
        entries = itertools.chain(self.handed.values(), self.flight, self.staged)
        return self.urgent_slots > 0 or any(entry.ticket.stream for entry in entries)

    def expects(self, seq: int) -> bool:
        """Whether the job is staged or in flight."""
        return seq in self._unleased

    def found_tokens(self, entry: Entry) -> int:
        """How much of a job's prompt is cached here, apart from what choosing this worker put in `prefixes`."""
        if entry.found and entry.found[0] == self.lease.worker:
            return entry.found[1]
        return self.prefixes.cached_tokens(entry.size.blocks)

    def strangers(self) -> list[int]:
        """Jobs that some other dispatcher sent. Without their tickets a lapse cannot return them."""
        return sorted(self.held - self.handed.keys() - self._unleased)

    def cost(self, entry: Entry) -> tuple[int, int]:
        """Slots and KV tokens, capped so that any job fits an empty worker: its engine knows the true limit."""
        size, lease = entry.size, self.lease
        if min(size.context_tokens, size.answer_tokens // size.slots) > lease.context_tokens:
            return min(1, lease.slots), 0  # it will be refused at once
        tokens = size.prompt_tokens - self.prefixes.shared_tokens(size.blocks, self) + size.answer_tokens
        most_tokens = lease.kv_tokens // (URGENT_PARTS if entry.urgency == INTERACTIVE else 1)
        return min(size.slots, lease.slots), min(tokens, most_tokens)

    def fits(self, entry: Entry) -> bool:
        if self.alone or self._slots >= self.lease.free_slots:
            return False
        slots, tokens = self.cost(entry)
        return self._slots + slots <= self.lease.free_slots and tokens <= self.free_tokens

    def line_can_move(self) -> bool:
        """The first in line need not wait for interactive jobs to end, since they may never stop coming."""
        if not (self.line and self.open) or self.alone:
            return False
        return self.busy_slots - len(self.line) == self.urgent_slots < self.lease.slots or self.fits(self.line[0])

    def fits_on_top(self, entry: Entry, *, owing: bool) -> bool:
        """Whether an interactive job may go in over the others.

        While bulk work is short of its floor, interactive jobs must let some room come free for it.
        """
        owing = (owing and not self.vacant) or bool(self.line and self.line[0].ticket.promoted)
        share = URGENT_SHARE_WHEN_OWING if owing else 1.0
        lease, held_slots, held_tokens = self.lease, self.urgent_slots, self.lease.urgent_tokens + self._urgent_tokens
        if not self.taking or held_slots >= lease.slots * share or held_tokens >= lease.kv_tokens * share:
            return False
        slots, tokens = self.cost(entry)
        return held_slots + slots <= lease.slots and held_tokens + tokens <= lease.kv_tokens

    def line_up(self, entry: Entry) -> None:
        self.line.append(entry)
        self._attract(entry, None)

    def stage(self, entry: Entry, now_s: float) -> None:
        entry.ticket.slots, entry.ticket.tokens = self.cost(entry)
        entry.ticket.roomier = self.lease.context_tokens < entry.longest_tokens
        self._count(entry, 1)
        if not self.staged:
            self.staged_s = now_s
        self.staged.append(entry)
        self._attract(entry, entry.ticket.seq)

    def due_s(self, settings: DispatcherSettings) -> float | None:
        """When the staged jobs should go. They wait for company only while the worker is busy anyway."""
        if self.flight or not self.staged or not self.open:
            return None
        full = self._tokens >= settings.batch_tokens or self._slots >= self.lease.slots // 2
        at_once = full or self._urgent_slots or not self.held
        return self.staged_s if at_once else self.staged_s + settings.batch_wait_ms / 1000

    def launch(self, batch_id: str, settings: DispatcherSettings, now_s: float) -> None:
        """Put as many staged jobs in flight as the token budget and a message allow, and at least one."""
        if self._urgent_slots:
            self.staged.sort(key=lambda entry: entry.urgency != INTERACTIVE)
        count = tokens = size = 0
        for entry in self.staged:
            budgeted = entry.ticket.tokens * (entry.urgency != INTERACTIVE)  # or a large job might never get a batch
            size += len(entry.ticket.body) + TICKET_BYTES
            if (tokens and tokens + budgeted > settings.batch_tokens) or (count and size > limits.BATCH_BYTES):
                break
            tokens += budgeted
            count += 1
            entry.sent_s = now_s
        self.flight, self.staged, self.flight_id = self.staged[:count], self.staged[count:], batch_id

    def land(self) -> list[Entry]:
        flight, self.flight, self.flight_id = self.flight, [], ""
        return self._release(flight)

    def unstage(self) -> list[Entry]:
        """Give up the staged jobs, and the line behind them."""
        staged, line, self.staged, self.line = self.staged, self.line, [], deque()
        return [*self._release(staged), *line]

    def _attract(self, entry: Entry, seq: int | None) -> None:
        """Draw later jobs of its prefix or session here."""
        if self.lease.role == "decode":
            entry.found = (self.lease.worker, self.found_tokens(entry))
        self.prefixes.remember(entry.size.blocks, seq)
        if entry.session:
            self.pool.note_session(entry.lane.tenant, entry.session, self)
        self.pool.touch(self)

    def _release(self, entries: list[Entry]) -> list[Entry]:
        for entry in entries:
            self._count(entry, -1)
        self.pool.touch(self)
        return entries

    def _count(self, entry: Entry, sign: int) -> None:
        ticket = entry.ticket
        (self._unleased.add if sign > 0 else self._unleased.discard)(ticket.seq)
        self._slots += sign * ticket.slots
        self._tokens += sign * ticket.tokens
        if entry.urgency == INTERACTIVE:
            self._urgent_slots += sign * ticket.slots
            self._urgent_tokens += sign * ticket.tokens
