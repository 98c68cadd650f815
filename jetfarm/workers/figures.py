"""A worker's metrics. No I/O and no clock."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass

from jetfarm.metrics.samples import Histogram, Names, Sample
from jetfarm.protocol.fleet import Lease, Ticket
from jetfarm.protocol.money import NANOS, Usage
from jetfarm.protocol.shifts import Rate
from jetfarm.workers.engines.interface import Capacity, Output
from jetfarm.workers.engines.splitting import Piece

COUNTERS = ("jobs", "prefill_tokens", "decode_tokens", "drafted_tokens", "accepted_tokens", "preemptions")


@dataclass(slots=True)
class Stopwatch:
    """One job's progress since it was taken, or since its first streamed tokens."""

    since_ns: int
    begun: bool = False
    earlier_tokens: int = 0  # of its longest choice, by then
    longest_tokens: int = 0
    tokens: int = 0  # of all its choices
    prefill_s: float = 0.0  # what a prefill worker has spent on it


@dataclass(slots=True)
class _Work:
    busy_s: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class Traffic:
    """Hand-overs by outcome, and their tokens and bytes by direction."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.tokens: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def note(self, direction: str, piece: Piece) -> None:
        self.tokens[direction] += piece.stop - piece.start
        self.bytes[direction] += len(piece.data)

    def samples(self, labels: dict[str, str]) -> Iterator[Sample]:
        for outcome, count in self.outcomes.items():
            yield Sample("worker_handovers_total", count, labels | {"outcome": outcome})
        for direction, tokens in self.tokens.items():
            yield Sample("worker_handover_tokens_total", tokens, labels | {"direction": direction})
            yield Sample("worker_handover_bytes_total", self.bytes[direction], labels | {"direction": direction})


class Figures:
    def __init__(self, model: str, tenants: Container[str]) -> None:
        self.traffic = Traffic()
        self._model = model
        self._tenants = Names(tenants)
        self._work: dict[str, _Work] = {}
        self._wait = Histogram("queue_wait_seconds", "model", "priority")
        self._first_token = Histogram("time_to_first_token_seconds", "model", "priority")
        self._token = Histogram("time_per_output_token_seconds", "model", "priority")

    def note_taken(self, ticket: Ticket, watch: Stopwatch) -> None:
        self._wait.observe((self._model, ticket.priority), (watch.since_ns - ticket.queued_ns) / 1e9)

    def note_output(self, ticket: Ticket, watch: Stopwatch, output: Output, now_ns: int) -> None:
        for chunk in output.chunks:
            watch.tokens += (count := len(chunk.token_ids))
            if chunk.offset + count > watch.longest_tokens:
                watch.longest_tokens = chunk.offset + count
        if ticket.stream and not watch.begun and output.chunks and not output.aborted:
            watch.begun, watch.since_ns, watch.earlier_tokens = True, now_ns, watch.longest_tokens or 1
            if not output.chunks[0].offset:  # or an earlier worker has counted it
                self._first_token.observe((self._model, ticket.priority), (now_ns - ticket.queued_ns) / 1e9)
        if not output.done:
            return
        work = self._work.get(ticket.tenant) or self._work.setdefault(self._tenants.label(ticket.tenant), _Work())
        work.busy_s += output.busy_s + watch.prefill_s
        if output.error or output.returned:
            return
        work.prompt_tokens += output.prompt_tokens
        work.cached_tokens += output.cached_tokens
        work.completion_tokens += output.completion_tokens or watch.tokens
        tokens = (watch.longest_tokens or output.completion_tokens) - watch.earlier_tokens
        if tokens > 0 and not output.aborted:
            self._token.observe((self._model, ticket.priority), (now_ns - watch.since_ns) / 1e9 / tokens)

    def samples(self, lease: Lease, capacity: Capacity, rate: Rate, up_s: float) -> Iterator[Sample]:
        costs = {
            tenant: rate.work_nanos(round(work.busy_s * 1e6), Usage(work.prompt_tokens, 0, work.completion_tokens))
            for tenant, work in self._work.items()
        }
        values = {
            "running_jobs": lease.running,
            "slots": lease.slots,
            "kv_used_ratio": capacity.kv_used_tokens / (capacity.kv_tokens or 1),
            "busy_seconds_total": capacity.busy_s,
            "prompt_tokens_total": sum(work.prompt_tokens for work in self._work.values()),
            "cached_tokens_total": sum(work.cached_tokens for work in self._work.values()),
            "cost_total": (rate.time_nanos(round(up_s * 1e6)) if rate.hourly_nanos else sum(costs.values())) / NANOS,
            **{f"{name}_total": getattr(lease, name) for name in COUNTERS},
        }
        for name, value in values.items():
            yield Sample(f"worker_{name}", value, {"model": self._model, "worker": lease.worker})
        yield from self.traffic.samples({"model": self._model, "worker": lease.worker})
        for tenant, nanos in costs.items():
            yield Sample("work_cost_total", nanos / NANOS, {"model": self._model, "tenant": tenant})
        for histogram in (self._wait, self._first_token, self._token):
            yield from histogram.samples()
