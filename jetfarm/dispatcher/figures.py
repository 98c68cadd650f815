"""A dispatcher's metrics. A gauge comes only from whoever leads its model, so standbys add nothing to it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping

from jetfarm.broker import jetstream, overview
from jetfarm.broker.connection import Connection
from jetfarm.dispatcher.planner import Planner
from jetfarm.errors import InvalidJob
from jetfarm.metrics.samples import OTHER, Histogram, Names, Sample, labelled
from jetfarm.protocol.fleet import Batch
from jetfarm.protocol.subjects import NO_MODEL, PRIORITIES, Subjects

STATES = ("serving", "paused", "draining")


class Figures:
    def __init__(self, planner: Planner, is_leader: Callable[[str], bool]) -> None:
        self._planner = planner
        self._is_leader = is_leader
        self._served = Names()  # a model keeps its series after its last worker has gone
        self._fill = Histogram("batch_fill_ratio", "model")
        self._retries: Counter[tuple[str, ...]] = Counter()

    def note_batch(self, model: str, batch: Batch, budget_tokens: int) -> None:
        tokens = sum([ticket.tokens for ticket in batch.tickets])
        self._fill.observe((self._served.label(model),), min(tokens / budget_tokens, 1.0))

    def note_retry(self, model: str, listed: Container[str]) -> None:
        self._retries[(model if model in listed or model in self._served else OTHER,)] += 1

    def samples(self) -> Iterator[Sample]:
        yield from self._fill.samples()
        yield from labelled("retries_total", self._retries, "model")

    def queue_samples(
        self, names: Subjects, stored: Mapping[str, int], listed: set[str], now_ns: int
    ) -> Iterator[Sample]:
        """`stored` is JOBS' count by subject, and `listed` the config's models and aliases."""
        seats = self._planner.seats.values()
        known = {*listed, *self._served, *(self._served.label(seat.lease.model) for seat in seats)} - {OTHER}
        led = sorted(filter(self._is_leader, known))

        def label(model: str) -> str:
            return model if model in known else OTHER

        keys: list[tuple[str, ...]] = [(model, priority) for model in led for priority in PRIORITIES]
        unfinished = Counter(dict.fromkeys(keys, 0))
        for subject, count in stored.items():
            with contextlib.suppress(InvalidJob):
                lane = names.lane(subject)
                if lane.model != NO_MODEL and self._is_leader(lane.model):
                    unfinished[label(lane.model), lane.priority] += count
        running = Counter((label(e.lane.model), e.lane.priority) for seat in seats for e in seat.handed.values())
        waiting = {key: max(count - running[key[0], key[1]], 0) for key, count in unfinished.items()}
        ages = dict.fromkeys(unfinished, 0.0)
        for ticket in self._planner.custody():  # a lane is pulled oldest first
            if (key := (label(ticket.model), ticket.priority)) in ages:
                ages[key] = max(ages[key], (now_ns - ticket.queued_ns) / 1e9)
        workers = Counter[tuple[str, ...]]({(model, state): 0 for model in led for state in STATES})
        workers.update((label(s.lease.model), s.lease.state) for s in seats if self._is_leader(s.lease.model))
        yield from labelled("unfinished_jobs", unfinished, "model", "priority")
        yield from labelled("queue_jobs", waiting, "model", "priority")
        yield from labelled("queue_age_seconds", ages, "model", "priority")
        yield from labelled("workers", workers, "model", "state")
        prefills = (lease for lease in self._planner.prefills.leases if self._is_leader(lease.model))
        counts = Counter[tuple[str, ...]]((self._served.label(lease.model), lease.state) for lease in prefills)
        yield from labelled("prefill_workers", counts, "model", "state")


async def farm_samples(connection: Connection, now_ns: int) -> list[Sample]:
    """The ledger's lag is measured here, since it matters most when no ledger is running."""
    names, lag_s = connection.names, 0.0
    if unbilled := await overview.unbilled(connection):
        info = await jetstream.consumer_info(connection, names.results_stream, overview.LEDGER)
        oldest = await jetstream.next_message(
            connection, names.results_stream, info.ack_floor.stream_seq + 1 if info else 0
        )
        lag_s = max((now_ns - oldest.stored_ns) / 1e9, 0.0) if oldest else 0.0
    dead = await jetstream.stream_info(connection, names.dead_stream)
    samples = [
        Sample("unbilled_results", unbilled),
        Sample("ledger_lag_seconds", lag_s),
        Sample("dead_letters", dead.state.messages),
    ]
    for label, stream in (
        ("jobs", names.jobs_stream),
        ("results", names.results_stream),
        ("tokens", names.tokens_stream),
    ):
        samples.append(
            Sample("stream_fill_ratio", (await jetstream.stream_info(connection, stream)).fill, {"stream": label})
        )
    return samples
