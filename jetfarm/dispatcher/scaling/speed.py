"""What one model's leases say of a worker's speed and start-up time. Both outlast the workers."""

from collections.abc import Sequence

from jetfarm.protocol.fleet import Lease

FULL = 0.75  # of a lease's slots or tokens; a fifth of its slots are spare
LEAST_SAMPLE_S = 5.0  # of busy time
MEMORY_S = 60.0
START_WEIGHT = 0.5


class Speed:
    """A batching engine is busy with one job, yet far from its best. So only a full worker can lower the figure."""

    def __init__(self) -> None:
        self.tokens_per_s: float | None = None
        self.start_s: float | None = None
        self._last: dict[str, tuple[int, float, bool]] = {}  # by worker: its tokens, its busy time, whether full
        self._sums = {True: (0.0, 0.0), False: (0.0, 0.0)}  # tokens and busy time, of full workers and of the others
        self._measured_s = 0.0
        self._prefilled: dict[str, int] = {}  # by prefill worker

    def observe(
        self, leases: Sequence[Lease], guess: float, *, jobs_wait: bool, prefills: Sequence[Lease] = ()
    ) -> None:
        """What `prefills` compute counts as the busy decode workers' own, since the backlog counts it too."""
        last, self._last = self._last, {}
        before, self._prefilled = self._prefilled, {lease.worker: lease.prefill_tokens for lease in prefills}
        handed = sum(tokens - before.get(worker, tokens) for worker, tokens in self._prefilled.items())
        decoders = {lease.worker for lease in leases if lease.role == "decode" and lease.running}
        for lease in leases:
            tokens, full = lease.prefill_tokens + lease.decode_tokens, _is_full(lease, jobs_wait)
            self._last[lease.worker] = (tokens, lease.busy_s, full)
            if lease.worker not in last and lease.start_s:
                earlier_s = self.start_s or lease.start_s
                self.start_s = earlier_s + START_WEIGHT * (lease.start_s - earlier_s)
            tokens_then, busy_then_s, was_full = last.get(lease.worker, (0, 0.0, False))
            sum_tokens, sum_s = self._sums[full and was_full]
            sum_tokens += handed / len(decoders) if lease.worker in decoders else 0
            self._sums[full and was_full] = (sum_tokens + tokens - tokens_then, sum_s + lease.busy_s - busy_then_s)
        for full, (sum_tokens, sum_s) in list(self._sums.items()):
            if sum_s >= LEAST_SAMPLE_S * max(len(leases), 1) and sum_tokens > 0:
                self._sums[full] = (0.0, 0.0)
                self._learn(sum_tokens / sum_s, sum_s / max(len(leases), 1), self.tokens_per_s or guess, full=full)

    def _learn(self, sample: float, seconds: float, known: float, *, full: bool) -> None:
        if full:
            self._measured_s = min(self._measured_s + seconds, MEMORY_S)
        if full or sample > known:
            self.tokens_per_s = known + (sample - known) * seconds / max(self._measured_s, seconds)


def _is_full(lease: Lease, jobs_wait: bool) -> bool:
    if lease.state != "serving" or not lease.running:
        return False
    return (
        jobs_wait or lease.free_slots <= lease.slots * (1 - FULL) or lease.free_tokens <= lease.kv_tokens * (1 - FULL)
    )
