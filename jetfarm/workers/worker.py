"""The worker loop: it leases its engine's capacity, takes custody of batches, and sees each job to its end."""

import asyncio
import contextlib
import functools
import itertools
import logging
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import AsyncIterator

import msgspec

from jetfarm.broker import consumers, handovers, signals
from jetfarm.broker.cancels import Cancels
from jetfarm.broker.connection import Connection
from jetfarm.config import Config
from jetfarm.protocol import limits
from jetfarm.protocol.fleet import Batch, Holdings, Lease, LeaseState, Origin, Receipt, Role, Ticket
from jetfarm.protocol.subjects import short_hash
from jetfarm.protocol.transcript import Meter
from jetfarm.tasks import Tasks
from jetfarm.telemetry import trail
from jetfarm.workers.engines.interface import Capacity, Engine, EngineFailed, Misconfigured, Missing, Output, Request
from jetfarm.workers.engines.splitting import splitting
from jetfarm.workers.fetching import Fetcher
from jetfarm.workers.figures import Figures
from jetfarm.workers.job import HeldJob
from jetfarm.workers.prefilling import Prefiller
from jetfarm.workers.tally import Departures, Latency, Load

log = logging.getLogger(__name__)

TICK_S = 0.2
RENEWALS_PER_LEASE = 5
LEASE_GAP_S = 0.005
MOST_ENGINE_ERRORS = 20  # in a row
LOCAL = Origin()


async def announce_failure(
    connection: Connection, model: str, origin: Origin, reason: str, role: Role = "both"
) -> None:
    """Tell the farm why a worker could not start."""
    lease = Lease(
        worker=secrets.token_hex(6),
        model=model,
        origin=origin,
        role=role,
        serial=1,
        epoch=0,
        state="failed",
        reason=reason[: limits.ERROR_CHARS],
        ttl_s=0,
        host=socket.gethostname(),
        pid=os.getpid(),
    )
    await signals.announce(connection, connection.names.leases, lease)


class Worker:
    def __init__(
        self,
        connection: Connection,
        config: Config,
        model: str,
        engine: Engine,
        origin: Origin = LOCAL,
        edition: str = "",
        role: Role = "both",
    ) -> None:
        """Raises Misconfigured if the engine cannot take the role."""
        self.name = secrets.token_hex(6)
        self.started = asyncio.Event()
        self.state: LeaseState = "serving"
        self.start_s = 0.0  # set by whoever loaded the engine
        self.figures = Figures(model, config.tenants)
        self._connection = connection
        self._config = config
        self._model = model
        self._engine = engine
        self._origin = origin
        self._edition = edition
        self._host = socket.gethostname()
        self._cancels = Cancels(connection)
        self._tasks = Tasks()
        self._held: dict[int, tuple[HeldJob, asyncio.Task[None]]] = {}  # by JOBS sequence
        self._by_request: dict[int, HeldJob] = {}
        self._in_engine: set[int] = set()
        self._unsubmitted: list[Request] = []
        self._request_ids = itertools.count()
        self._serials = itertools.count(1)
        self._accepted: deque[str] = deque(maxlen=64)
        self._changed = asyncio.Event()
        self._emptied = asyncio.Event()
        self._alone = False
        self._load = Load()
        self._departures = Departures()
        self._latency = Latency()
        self._epoch = self._jobs = self._engine_errors = 0
        self._awake_s = time.monotonic()
        self._role = role
        self._kv_layout = ""
        self._fetcher: Fetcher | None = None
        self._prefiller: Prefiller | None = None
        self._awaiting: set[int] = set()  # by JOBS sequence
        self._fetches: dict[int, asyncio.Task[None]] = {}  # by request
        if role != "both":
            self._take_role()

    def _take_role(self) -> None:
        connection, engine, traffic = self._connection, splitting(self._engine, self._role), self.figures.traffic
        self._kv_layout = engine.kv_layout()
        fingerprint = short_hash(self._model, self._edition, self._kv_layout)
        if self._role == "decode":
            self._fetcher = Fetcher(connection, self._config.worker, engine, fingerprint, traffic)
        else:
            shared = self._load, self._request_ids, self._tasks, self._note_change
            self._prefiller = Prefiller(connection, engine, fingerprint, traffic, *shared)

    async def run(self, stop: asyncio.Event, at_once: asyncio.Event | None = None) -> None:
        """Serve until `stop`, then drain; `at_once` cuts the grace period short. Raises EngineFailed."""
        connection, names = self._connection, self._connection.names
        try:
            async with (
                self._tasks,
                signals.hearing(connection, names.batches(self.name), Batch, self._on_batch),
                signals.hearing(connection, names.holdings(self.name), list[int], self._on_holdings),
                signals.noticing(connection, names.roll_call, lambda *_: self._changed.set()),
                self._answering_decoders(),
            ):
                self._tasks.spawn(self._start())
                await stop.wait()
                await self._drain(at_once or asyncio.Event())
        except EngineFailed as error:
            # No nak: the dispatcher hands these jobs back, and counts the crash against each that is not excused.
            self.state = "failed"
            for seq in self._held if isinstance(error, Misconfigured) else ():
                self._departures.note_return(seq, outgrown=False)
            await signals.announce(connection, names.leases, self.lease(str(error)))
            raise

    @contextlib.asynccontextmanager
    async def _answering_decoders(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            if (prefiller := self._prefiller) is not None:
                stack.callback(prefiller.drop_all)
                await stack.enter_async_context(handovers.answering(self._connection, self.name, prefiller.on_call))
            yield

    @property
    def _running(self) -> int:
        return len(self._held) + len(self._prefiller or ())

    def lease(self, reason: str = "") -> Lease:
        capacity, load = self._engine.capacity(), self._load
        slots = load.leased_slots(capacity)
        state: LeaseState = "paused" if capacity.paused and self.state == "serving" else self.state
        taking = self._taking(capacity)
        ended, returned, outgrown = self._departures.recent()
        return Lease(
            worker=self.name,
            model=self._model,
            serial=next(self._serials),
            epoch=self._epoch,
            ttl_s=self._config.worker.lease_s,
            state=state,
            reason=(reason or capacity.paused)[: limits.ERROR_CHARS],
            origin=self._origin,
            role=self._role,
            edition=self._edition,
            kv_layout=self._kv_layout,
            kinds=capacity.kinds,
            features=_in_order(capacity.features),
            context_tokens=capacity.context_tokens,
            slots=slots,
            kv_tokens=capacity.kv_tokens,
            free_slots=slots - load.slots if taking else 0,
            free_tokens=capacity.kv_tokens - load.tokens if taking else 0,
            urgent_slots=load.urgent_slots if taking else slots,
            urgent_tokens=load.urgent_tokens,
            held=list(self._held),
            awaiting=list(self._awaiting),
            ended=ended,
            returned=returned,
            outgrown=outgrown,
            running=self._running,
            latency_s=self._latency.seconds(time.monotonic()),
            tokens_per_s=(capacity.prefill_tokens + capacity.decode_tokens) / (capacity.busy_s or 1),
            start_s=self.start_s,
            host=self._host,
            pid=os.getpid(),
            dtype=capacity.dtype,
            weight_bytes=capacity.weight_bytes,
            kv_bytes=capacity.kv_bytes,
            jobs=self._jobs,
            prefill_tokens=capacity.prefill_tokens,
            decode_tokens=capacity.decode_tokens,
            drafted_tokens=capacity.drafted_tokens,
            accepted_tokens=capacity.accepted_tokens,
            preemptions=capacity.preemptions,
            busy_s=capacity.busy_s,
            kernel_s=capacity.kernel_s,
        )

    def _taking(self, capacity: Capacity) -> bool:
        return self.state == "serving" and not capacity.paused and not (self._alone and self._held)

    async def _start(self) -> None:
        self._tasks.spawn(self._cancels.follow(self._judge_all))
        await self._cancels.loaded.wait()
        self._awake_s = time.monotonic()
        for loop in (self._renew, self._tick, self._collect):
            self._tasks.spawn(loop())
        self.started.set()

    async def _drain(self, at_once: asyncio.Event) -> None:
        self.state = "draining"
        self._changed.set()
        if self._prefiller is not None:
            self._prefiller.taking = False
        if self._running:
            self._emptied.clear()
            waits = [self._tasks.spawn(_until(event)) for event in (self._emptied, at_once)]
            await asyncio.wait(waits, timeout=self._config.worker.drain_s, return_when=asyncio.FIRST_COMPLETED)
        self._drop_if_lapsed()
        self.state = "stopped"
        last = self.lease()
        tickets = self._drop_all()
        await signals.announce(self._connection, self._connection.names.leases, last)
        await consumers.nak(self._connection, (ticket.ack_subject for ticket in tickets))

    def _on_batch(self, batch: Batch, reply: str) -> None:
        self._drop_if_lapsed()
        accepted = batch.epoch == self._epoch and (batch.id in self._accepted or self._take(batch))
        self._tasks.spawn(signals.announce(self._connection, reply, Receipt(accepted, self.lease())))

    def _on_holdings(self, seqs: list[int], reply: str) -> None:
        tickets = [msgspec.structs.replace(self._held[seq][0].ticket, body=b"") for seq in seqs if seq in self._held]
        self._tasks.spawn(signals.announce(self._connection, reply, Holdings(tickets, self._alone, self.lease())))

    def _take(self, batch: Batch) -> bool:
        tickets = [ticket for ticket in batch.tickets if ticket.seq not in self._held]
        capacity = self._engine.capacity()
        if (batch.alone and self._held) or (
            tickets and not (self._taking(capacity) and self._load.fits(tickets, capacity))
        ):
            return False
        self._accepted.append(batch.id)
        if tickets:
            self._alone = batch.alone
            self._changed.set()  # the receipt tells only the sender
        source = Meter(served_model=self._model, provider=self._origin.provider, edition=self._edition)
        for ticket in tickets:
            job = HeldJob(self._connection, self.name, source, ticket, next(self._request_ids))
            if ticket.prefill and self._fetcher:
                job.split = True
                self._awaiting.add(ticket.seq)
            self._held[ticket.seq] = (job, self._tasks.spawn(self._see_through(job)))
            self._by_request[job.request_id] = job
            self._load.count(ticket, 1)
            self.figures.note_taken(ticket, job.watch)
            self._departures.forget(ticket.seq)
            self._judge(job)
        return True

    async def _see_through(self, job: HeldJob) -> None:
        await trail.running(job.ticket, self.name, job.run(self._submit, lambda: self._load.streams))
        if job.returned:
            self._departures.note_return(job.ticket.seq, outgrown=job.outgrown)
        else:
            self._departures.note_end(job.ticket.seq, job.tokens)
            self._jobs += 1
        self._release(job)

    def _release(self, job: HeldJob) -> None:
        if self._by_request.pop(job.request_id, None) is None:
            return
        del self._held[job.ticket.seq]
        self._load.count(job.ticket, -1)
        self._awaiting.discard(job.ticket.seq)
        self._abort(job)
        self._note_change()

    def _note_change(self) -> None:
        self._changed.set()
        if not self._running:
            self._emptied.set()

    def _submit(self, request: Request) -> None:
        # A batch reaches the engine in one call, so that it can find the prefixes that its jobs share.
        if not self._unsubmitted:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsubmitted.append(request)
        self._in_engine.add(request.id)
        if request.stream and not request.priority:
            self._latency.start(request.id, time.monotonic())

    def _flush(self) -> None:
        requests, self._unsubmitted = self._unsubmitted, []
        if requests:
            self._engine.submit(requests)

    def _abort(self, job: HeldJob) -> None:
        if job.request_id in self._in_engine:
            self._flush()
            self._engine.abort(job.request_id)

    def _judge_all(self) -> None:
        for job, _ in self._held.values():
            self._judge(job)

    def _judge(self, job: HeldJob) -> None:
        if job.verdict is None:
            job.verdict = self._cancels.verdict(job.ticket)
            if job.verdict:
                self._abort(job)

    def _drop_all(self) -> list[Ticket]:
        held = list(self._held.values())
        for job, task in held:
            task.cancel()
            self._release(job)
        return [job.ticket for job, _ in held]

    def _drop_if_lapsed(self) -> None:
        """After a freeze the jobs belong to others. No nak: it would take one from its new holder."""
        now_s = time.monotonic()
        if now_s - self._awake_s > self._config.worker.lease_s and self.started.is_set():
            log.warning("This worker stood still past its lease, and drops its %d jobs.", len(self._held))
            self._epoch += 1
            self._drop_all()
        self._awake_s = now_s

    async def _collect(self) -> None:
        while True:
            outputs = await self._engine.outputs()
            self._drop_if_lapsed()
            now_s, now_ns = time.monotonic(), time.time_ns()
            for output in outputs:
                if output.missing:
                    self._fetch(output.request_id, output.missing)
                    continue
                self._latency.stop(output.request_id, now_s, counts=bool(output.chunks) and not output.aborted)
                if output.done:
                    self._in_engine.discard(output.request_id)
                    self._watch_errors(output)
                    if fetch := self._fetches.pop(output.request_id, None):
                        fetch.cancel()
                if job := self._by_request.get(output.request_id):
                    if job.split:
                        self._stop_awaiting(job)
                    job.report(output)
                    self.figures.note_output(job.ticket, job.watch, output, now_ns)

    def _fetch(self, request_id: int, missing: Missing) -> None:
        job = self._by_request.get(request_id)
        if job and self._fetcher and missing.tokens:
            work = self._fetcher.fetch(job, missing, lambda: self._stop_awaiting(job))
            self._fetches[request_id] = self._tasks.spawn(work)
        elif job:
            self._stop_awaiting(job)

    def _stop_awaiting(self, job: HeldJob) -> None:
        self._fetches.pop(job.request_id, None)
        if job.request_id in self._by_request and job.ticket.seq in self._awaiting:
            self._awaiting.remove(job.ticket.seq)
            self._changed.set()

    def _watch_errors(self, output: Output) -> None:
        if output.error is None and not (output.aborted or output.returned):
            self._engine_errors = 0
        elif output.error and output.error.code == "engine_error":
            self._engine_errors += 1
            if self._engine_errors >= MOST_ENGINE_ERRORS:
                raise EngineFailed(f"The engine failed {MOST_ENGINE_ERRORS} jobs in a row: {output.error.message}")

    async def _renew(self) -> None:
        while self.state != "stopped":
            self._changed.clear()
            self._drop_if_lapsed()
            lease = self.lease()
            self._departures.age()
            await signals.announce(self._connection, self._connection.names.leases, lease)
            await asyncio.sleep(LEASE_GAP_S)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._config.worker.lease_s / RENEWALS_PER_LEASE):
                    await self._changed.wait()

    async def _tick(self) -> None:
        steps, stalled_s, kept_s, offer = -1, 0.0, time.monotonic(), (0, "")
        while True:
            await asyncio.sleep(TICK_S)
            self._drop_if_lapsed()
            self._judge_all()
            # Counted in ticks, so that a freeze of the whole process is not blamed on the engine.
            capacity = self._engine.capacity()
            if offer != (offer := (capacity.slots, capacity.paused)):
                self._changed.set()
            latest = capacity.steps + self._jobs  # refusing a job takes no step
            owed = bool(self._in_engine) and not self._fetches  # a job may wait behind another's hand-over
            if (prefiller := self._prefiller) is not None:
                prefiller.age(TICK_S, self._config.worker.lease_s)
                latest, owed = latest + prefiller.pieces, owed or prefiller.waits_for_engine
            stalled_s = stalled_s + TICK_S if latest == steps and owed else 0.0
            steps = latest
            if stalled_s >= self._config.worker.stall_s:
                raise EngineFailed(
                    f"The engine took no step for {stalled_s:.0f} s. If that is normal, raise worker.stall_s."
                )
            if time.monotonic() - kept_s >= self._config.streams.ack_wait_s / 4:
                kept_s = time.monotonic()
                await consumers.keep_alive(self._connection, (job.ticket.ack_subject for job, _ in self._held.values()))


@functools.lru_cache(maxsize=8)
def _in_order(features: frozenset[str]) -> tuple[str, ...]:
    return tuple(sorted(features))


async def _until(event: asyncio.Event) -> None:
    await event.wait()
