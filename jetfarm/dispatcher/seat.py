"""One worker as the dispatcher sees it. Policy only: no I/O and no clock."""

from jetfarm.config import DispatcherSettings
from jetfarm.dispatcher.measure import PrefixMemory
from jetfarm.dispatcher.window import Entry
from jetfarm.protocol import limits
from jetfarm.protocol.fleet import Lease

TICKET_BYTES = 2048  # the most that a ticket adds to its body


class Seat:
    """A job bound for this worker is first staged, then in flight in a batch, then handed over."""

    def __init__(self, lease: Lease, now_s: float) -> None:
        self.lease = lease
        self.held = set(lease.held)
        self.heard_s = now_s
        self.reachable = True
        self.prefixes = PrefixMemory(lease.kv_tokens)
        self.staged: list[Entry] = []
        self.staged_s = 0.0
        self.flight: list[Entry] = []
        self.flight_id = ""
        self.handed: dict[int, Entry] = {}
        self.alone: Entry | None = None  # the suspect that has the worker to itself
        self._slots = self._tokens = 0  # staged or in flight, and so not yet in the lease

    @property
    def open(self) -> bool:
        return self.reachable and self.lease.state == "serving"

    @property
    def busy_slots(self) -> int:
        return self.lease.slots - self.lease.free_slots + self._slots

    @property
    def load(self) -> float:
        return self.busy_slots / self.lease.slots

    def strangers(self) -> list[int]:
        """Jobs that some other dispatcher sent. Without their tickets a lapse cannot return them."""
        return sorted(self.held - self.handed.keys() - {entry.ticket.seq for entry in self.flight})

    def cost(self, entry: Entry) -> tuple[int, int]:
        """Slots and KV tokens, capped so that any job fits an empty worker: its engine knows the true limit."""
        size = entry.size
        tokens = size.prompt_tokens - self.prefixes.shared_tokens(size) + size.answer_tokens
        return min(size.slots, self.lease.slots), min(tokens, self.lease.kv_tokens)

    def fits(self, entry: Entry) -> bool:
        if self.alone or self._slots >= self.lease.free_slots:
            return False
        slots, tokens = self.cost(entry)
        return self._slots + slots <= self.lease.free_slots and self._tokens + tokens <= self.lease.free_tokens

    def stage(self, entry: Entry, now_s: float) -> None:
        entry.ticket.slots, entry.ticket.tokens = self.cost(entry)
        self._slots += entry.ticket.slots
        self._tokens += entry.ticket.tokens
        self.prefixes.remember(entry.size)
        if not self.staged:
            self.staged_s = now_s
        self.staged.append(entry)

    def due_s(self, settings: DispatcherSettings) -> float | None:
        """When the staged jobs should go. They wait for company only while the worker is busy anyway."""
        if self.flight or not self.staged:
            return None
        full = self._tokens >= settings.batch_tokens or self._slots >= self.lease.slots // 2
        urgent = any(entry.ticket.priority == "interactive" for entry in self.staged)
        return self.staged_s if full or urgent or not self.held else self.staged_s + settings.batch_wait_ms / 1000

    def launch(self, batch_id: str, settings: DispatcherSettings) -> None:
        """Put as many staged jobs in flight as the token budget and a message allow, and at least one."""
        count = tokens = size = 0
        for entry in self.staged:
            tokens += entry.ticket.tokens
            size += len(entry.ticket.body) + TICKET_BYTES
            if count and (tokens > settings.batch_tokens or size > limits.BATCH_BYTES):
                break
            count += 1
        self.flight, self.staged, self.flight_id = self.staged[:count], self.staged[count:], batch_id

    def land(self) -> list[Entry]:
        flight, self.flight, self.flight_id = self.flight, [], ""
        return self._release(flight)

    def unstage(self) -> list[Entry]:
        staged, self.staged = self.staged, []
        return self._release(staged)

    def _release(self, entries: list[Entry]) -> list[Entry]:
        self._slots -= sum(entry.ticket.slots for entry in entries)
        self._tokens -= sum(entry.ticket.tokens for entry in entries)
        return entries
