"""The dispatcher's shell: it feeds messages and the time to the planner, and carries out its answers."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import Coroutine

from jetfarm.broker import consumers, custody, jetstream, jobs, objects, signals, streams
from jetfarm.broker.cancels import Cancels
from jetfarm.broker.connection import Connection, NoResponders
from jetfarm.broker.jetstream import Stored
from jetfarm.config import Config
from jetfarm.dispatcher.admission import Admission, Refusal
from jetfarm.dispatcher.budgets import Budgets, Stalled
from jetfarm.dispatcher.election import Election
from jetfarm.dispatcher.feed import Feed
from jetfarm.dispatcher.figures import Figures, farm_samples
from jetfarm.dispatcher.planner import CRASHES_ALONE, Planner
from jetfarm.dispatcher.scaling.scaler import Scaler
from jetfarm.errors import BrokerUnavailable, InvalidJob, JetfarmError
from jetfarm.metrics.samples import Sample
from jetfarm.protocol.about import About, Served
from jetfarm.protocol.fleet import Batch, Fleet, Heartbeat, Holdings, Lease, Receipt, Ticket, summary
from jetfarm.protocol.subjects import NO_MODEL, Lane, tenant_of
from jetfarm.protocol.transcript import EXPIRED, Ending, failure
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

TICK_S = 0.25
SURVEY_S = 1.0
IDLE_LANE_S = 300.0
MOST_LANES = 10_000
RESULTS_FULL = 0.95  # the rest is for the jobs that workers hold
TWIN_WAIT_S = 2.0
HOLDINGS_AT_ONCE = 384  # tickets that are sure to fit one message
LEASES_AT_ONCE = 256  # likewise
MOST_UNSERVED = 256
SCALES_AT_ONCE = 512  # models whose figures are sure to fit one message, beside the leases
MOST_QUESTIONS = 64  # of one tenant, being answered

POISON = failure("worker_crashed", f"The job crashed or hung {CRASHES_ALONE} workers while it ran alone on them.")


class Dispatcher:
    def __init__(self, connection: Connection, config: Config, *, fixed_fleet: bool = False) -> None:
        """With a `fixed_fleet`, no other kind of worker will come, so new jobs that need one fail."""
        self._fixed_since_ns = time.time_ns() if fixed_fleet else None
        self.name = secrets.token_hex(6)
        self.started = asyncio.Event()
        self.counts: Counter[str] = Counter()
        self.config_error = ""  # set by whoever finds that new settings cannot be read
        self._connection = connection
        self._config = config
        self._cancels = Cancels(connection)
        self._election = Election(self.name)
        self._planner = Planner(config, self.name)
        self.scaler = Scaler(config, self._planner)
        self.figures = Figures(self._planner, self._leads)
        self._feeds: dict[Lane, Feed] = {}
        self._busy: dict[Lane, set[str]] = {}  # the ack subjects of deliveries being admitted or ended
        self._buckets: set[str] = set()
        self._questions: Counter[str] = Counter()
        self._failures: deque[Lease] = deque(maxlen=16)
        self._results_full = False
        self._leaving = False
        self._sweep_due = False
        self._changed = asyncio.Event()
        self._tasks = Tasks()
        self._budgets = Budgets(connection, config, self._served, self._tasks)
        self._admission = Admission(connection, self._budgets.binds)

    async def run(self, stop: asyncio.Event, at_once: asyncio.Event | None = None) -> None:
        """Serve until `stop`. Unless `at_once` is set by then, it first lets its open pulls run out."""
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._tasks)
            self._tasks.spawn(self._start(stack))
            await stop.wait()
            await self._leave(patiently=not (at_once and at_once.is_set()))

    def reconfigure(self, config: Config) -> None:
        """Apply new aliases, prices, tenants and `[dispatcher]` settings."""
        self.config_error = ""
        self._planner.configure(config)
        self.scaler.config = config
        self._budgets.configure(config)
        self._changed.set()

    def fleet(self, after: str = "", most: int | None = None) -> Fleet:
        """With its workers in the order of their names."""
        planner = self._planner
        leases = {name: seat.lease for name, seat in planner.seats.items()}
        leases |= {lease.worker: lease for lease in planner.prefills.leases}
        names = sorted(name for name in leases if name > after)
        return Fleet(
            dispatchers=self._election.members,
            workers=[summary(leases[name]) for name in names[:most]],
            failures=list(self._failures),
            results_full=self._results_full,
            aliases=planner.aliases.described(),
            targets=planner.aliases.targets,
            unserved=list(itertools.islice(planner.unserved(), MOST_UNSERVED)),
            unopened=self._budgets.unopened()[:MOST_UNSERVED],
            scaling=[] if after else self.scaler.known()[:SCALES_AT_ONCE],
            config_error=self.config_error,
            more=most is not None and len(names) > most,
        )

    async def gauges(self) -> list[Sample]:
        """Of what this dispatcher leads. They are read from the broker, so it waits while that is away."""
        connection, listed = self._connection, {*self._config.models, *self._config.aliases}
        stored = await jobs.subjects_in_use(connection)
        queues = list(self.figures.queue_samples(connection.names, stored, listed, time.time_ns()))
        return queues + (await farm_samples(connection, time.time_ns()) if self._leads(NO_MODEL) else [])

    async def _start(self, stack: contextlib.AsyncExitStack) -> None:
        connection, names = self._connection, self._connection.names
        await streams.declare_streams(connection, self._config.streams)
        for stream in await objects.bucket_streams(connection):
            await objects.declare_bucket(connection, stream, self._config.streams)
        if connection.old_cluster:
            log.warning("This NATS cluster is older than 2.11, and can lose jobs when a node fails. Upgrade it.")
        self._budgets.start()
        self._tasks.spawn(self._cancels.follow(self._sweep))
        await self._cancels.loaded.wait()
        for listener in (
            signals.hearing(connection, names.leases, Lease, self._on_lease),
            signals.hearing(connection, names.dispatchers, Heartbeat, self._on_heartbeat),
            signals.noticing(connection, names.under("wake.*.*.*"), self._on_wake),
            signals.noticing(connection, names.under("why.*.*.*"), self._on_why),
            signals.noticing(connection, names.under("about.*.*.*"), self._on_about),
            signals.noticing(connection, names.under("bucket.*"), self._on_bucket_request),
            signals.hearing(connection, names.status, object, self._on_status),
        ):
            await stack.enter_async_context(listener)
        await signals.announce(connection, names.roll_call)
        await signals.announce(connection, names.dispatchers, Heartbeat(self.name))
        await asyncio.sleep(0.05)  # for the answers, so that a standby does not begin by taking the leader's jobs
        for loop in (self._tick, self._survey, self._inherit, self._dispatch):
            self._tasks.spawn(loop())
        self.started.set()

    async def _leave(self, *, patiently: bool) -> None:
        """Hand everything back at once, so that a standby need not wait for timeouts."""
        self._leaving = True
        await signals.announce(self._connection, self._connection.names.dispatchers, Heartbeat(self.name, leaving=True))
        for feed in self._feeds.values():
            feed.stop()
        deadline_s = time.monotonic() + 2 * consumers.PULL_S
        while patiently and self._feeds and time.monotonic() < deadline_s:
            await asyncio.sleep(0.02)
        held = self._custody()
        await self._tasks.stop()  # first, or our own pulls would catch the jobs again
        await consumers.nak(self._connection, held)

    def _custody(self) -> list[str]:
        waiting = [ticket.ack_subject for ticket in self._planner.custody()]
        return waiting + [subject for busy in self._busy.values() for subject in busy]

    def _on_status(self, after: object, reply: str) -> None:
        self._reply(reply, self.fleet(after if isinstance(after, str) else "", LEASES_AT_ONCE))

    def _on_lease(self, lease: Lease, _: str) -> None:
        if lease.state == "failed":
            log.info("The worker %s stopped: %s", lease.worker, lease.reason)
            self._failures.append(summary(lease))
        self._planner.hear(lease, time.monotonic())
        self._changed.set()

    def _on_heartbeat(self, heartbeat: Heartbeat, _: str) -> None:
        if not (self._leaving or heartbeat.leaving or heartbeat.dispatcher in self._election.members):
            self._reply(self._connection.names.dispatchers, Heartbeat(self.name))
        self._election.hear(heartbeat, time.monotonic())
        if heartbeat.dispatcher != self.name:
            self.scaler.hear(heartbeat.scales, time.monotonic())

    def _on_wake(self, subject: str, _: str) -> None:
        with contextlib.suppress(InvalidJob):
            self._feed(lane := Lane.of_subject(subject))
            self.scaler.wake(lane.model)

    def _on_why(self, subject: str, reply: str) -> None:
        with contextlib.suppress(InvalidJob):
            lane = Lane.of_subject(subject)
            if self._is_tenants(lane, reply):
                self.scaler.wake(lane.model)  # a run with a cost limit may publish nothing until it has seen a worker
                self._reply(reply, self.fleet().why_waiting(lane.model, lane.tenant))

    def _on_about(self, subject: str, reply: str) -> None:
        with contextlib.suppress(InvalidJob):
            lane = Lane.of_subject(subject)
            from_role = reply.startswith(f"{self._connection.names.inbox(None)}.")
            if (from_role or self._is_tenants(lane, reply)) and self._questions[lane.tenant] < MOST_QUESTIONS:
                self._questions[lane.tenant] += 1
                self._tasks.spawn(self._tell_about(lane, reply))

    async def _tell_about(self, lane: Lane, reply: str) -> None:
        try:
            backlog = await jobs.backlog(self._connection, lane)
            await signals.announce(self._connection, reply, About(self._served(lane), *backlog))
        except JetfarmError as error:  # the producer asks again
            log.debug("Cannot tell about the lane %s: %s", lane.tokens, error)
        finally:
            self._questions -= Counter([lane.tenant])

    def _served(self, lane: Lane) -> list[Served]:
        leases = [seat.lease for seat in self._planner.seats.values()]
        return self._planner.aliases.served(lane.model, lane.priority, leases)

    def _is_tenants(self, lane: Lane, reply: str) -> bool:
        """Never publish just anywhere that a tenant says. `_R_` is the server's own way back to another account."""
        return reply.startswith((f"{self._connection.names.inbox(lane.tenant)}.", "_R_."))

    def _on_bucket_request(self, subject: str, _: str) -> None:
        with contextlib.suppress(InvalidJob):
            tenant = tenant_of(subject)
            if tenant not in self._buckets:
                self._buckets.add(tenant)
                self._tasks.spawn(self._declare_bucket(tenant))

    async def _declare_bucket(self, tenant: str) -> None:
        try:
            await objects.declare_bucket(
                self._connection, objects.bucket_stream(self._connection, tenant), self._config.streams
            )
        except JetfarmError as error:  # no room for one tenant's bucket must not stop the others
            log.error("%s", error)
            await asyncio.sleep(5)
        finally:
            self._buckets.remove(tenant)

    def _reply(self, subject: str, message: object) -> None:
        if subject:
            self._tasks.spawn(signals.announce(self._connection, subject, message))

    def _feed(self, lane: Lane) -> None:
        if lane not in self._feeds and len(self._feeds) < MOST_LANES and self._leads(lane.model):
            feed = Feed(self._connection, lane, self._config.streams.ack_wait_s, self._room, self._on_delivery)
            self._feeds[lane] = feed
            self._tasks.spawn(self._run_feed(feed))

    async def _run_feed(self, feed: Feed) -> None:
        try:
            await feed.run()
        except jetstream.ApiError as error:  # the next survey starts it again
            log.warning("Cannot read the lane %s: %s", feed.lane.tokens, error)
        finally:
            del self._feeds[feed.lane]

    def _leads(self, model: str) -> bool:
        return not self._leaving and self._election.leads(self._planner.aliases.group(model))

    def _room(self, lane: Lane) -> int:
        return self._planner.room(lane, len(self._busy.get(lane, ())))

    def _on_delivery(self, lane: Lane, delivery: Stored) -> None:
        self._hold(lane, delivery.ack_subject, self._admit(lane, delivery))

    def _hold(self, lane: Lane, ack_subject: str, work: Coroutine[None, None, None]) -> None:
        """Keep a delivery alive, and counted against the window, while `work` sees to it."""

        async def holding() -> None:
            try:
                await work
            finally:
                busy.discard(ack_subject)
                if not busy and self._busy.get(lane) is busy:
                    del self._busy[lane]
                self._changed.set()

        busy = self._busy.setdefault(lane, set())
        busy.add(ack_subject)
        self._tasks.spawn(holding())

    async def _admit(self, lane: Lane, delivery: Stored) -> None:
        self.counts["deliveries"] += 1
        if delivery.deliveries > 1:
            self.figures.note_retry(lane.model, self._config.models)
        entry = await self._admission.admit(lane, delivery)
        if entry is None:
            return
        try:
            if not isinstance(entry, Refusal) and entry.extent and (ending := await self._budgets.reserve(entry)):
                entry = Refusal(entry.ticket, ending)
        except Stalled:
            await consumers.nak(self._connection, [delivery.ack_subject])
            return
        planner = self._planner
        if planner.has_twin(entry.ticket):
            await consumers.nak(self._connection, [delivery.ack_subject], TWIN_WAIT_S)
        elif isinstance(entry, Refusal):
            await self._end(entry.ticket, entry.ending)
        elif planner.is_poison(entry.ticket):
            await self._end(entry.ticket, POISON)
        else:
            entry.redelivered = delivery.deliveries > 1
            planner.add(entry)
            self._sweep_due |= self._cancels.verdict(entry.ticket) is not None

    def _sweep(self) -> None:
        """End the waiting jobs that are cancelled or past their deadline."""
        self._sweep_due = False
        self._budgets.sweep(self._cancels.verdict)
        for entry in self._planner.remove(lambda ticket: self._cancels.verdict(ticket) is not None):
            ending = self._cancels.verdict(entry.ticket) or EXPIRED
            self._hold(entry.lane, entry.ticket.ack_subject, self._end(entry.ticket, ending))

    def _refuse_unservable(self, since_ns: int) -> None:
        for entry, needs in self._planner.remove_unservable(since_ns):
            ending = failure("unsupported_feature", f"No worker of {entry.lane.model!r} offers {needs}.")
            self._hold(entry.lane, entry.ticket.ack_subject, self._end(entry.ticket, ending))

    async def _end(self, ticket: Ticket, ending: Ending) -> None:
        await custody.end_early(self._connection, ticket, ending)
        self._planner.forget(ticket)
        self.scaler.note_end(Lane(ticket.priority, ticket.model, ticket.tenant))

    async def _dispatch(self) -> None:
        while True:
            self._changed.clear()
            if self._sweep_due:
                self._sweep()
            planner, now_s, due_s = self._planner, time.monotonic(), None
            planner.resign(self._leads)
            if not self._results_full and self._connection.connected:
                for worker, batch in planner.plan(now_s):
                    self.figures.note_batch(
                        planner.seats[worker].lease.model, batch, self._config.dispatcher.batch_tokens
                    )
                    self._tasks.spawn(self._send(worker, batch))
                due_s = planner.next_due_s()
            await self._give_back()
            for feed in self._feeds.values():
                feed.nudge()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if due_s is None else max(due_s - now_s, 0.001)):
                    await self._changed.wait()

    async def _give_back(self) -> None:
        entries, self._planner.returned = self._planner.returned, []
        for entry in entries:
            if feed := self._feeds.get(entry.lane):
                feed.recall([entry.ticket.seq])
        await consumers.nak(self._connection, (entry.ticket.ack_subject for entry in entries))

    async def _send(self, worker: str, batch: Batch) -> None:
        """Repeat the batch until the worker answers or lapses. It knows a repeat by its id."""
        self.counts["batches"] += 1
        planner, first = self._planner, True
        while planner.in_flight(worker, batch):
            try:
                receipt = await signals.ask(self._connection, self._connection.names.batches(worker), batch, Receipt)
                planner.answered(worker, batch, receipt, time.monotonic())
            except BrokerUnavailable as error:
                if first and isinstance(error, NoResponders):
                    planner.unheard(worker, batch)
                else:
                    await asyncio.sleep(TICK_S)
            first = False
        self._changed.set()

    async def _tick(self) -> None:
        connection = self._connection
        ticked_s = kept_s = time.monotonic()
        while True:
            now_s = time.monotonic()
            deaf = not connection.connected or now_s - ticked_s > 4 * TICK_S
            ticked_s = now_s
            self._expire(now_s, deaf=deaf)
            self._planner.tick(now_s, time.time())
            if self._fixed_since_ns is not None:
                self._refuse_unservable(self._fixed_since_ns)
            self._sweep()
            self._budgets.tick()
            self._budgets.unblock(lambda lane: not self._room(lane))
            for feed in self._feeds.values():
                feed.tick()
            self._changed.set()
            await signals.announce(connection, connection.names.dispatchers, Heartbeat(self.name, self._leaving))
            if now_s - kept_s >= self._config.streams.ack_wait_s / 4:
                kept_s = now_s
                await consumers.keep_alive(connection, self._custody())
            await asyncio.sleep(TICK_S)

    def _expire(self, now_s: float, *, deaf: bool) -> None:
        if deaf:
            self._planner.excuse(now_s)
        else:
            self._election.expire(now_s)
        for lease in self._planner.expire(now_s):
            self.counts["lapses"] += 1
            outcome = "others compute its prompts" if lease.role == "prefill" else "its jobs go back to the queue"
            log.warning("The lease of the worker %s lapsed; %s.", lease.worker, outcome)
        for feed in self._feeds.values():
            if not self._leads(feed.lane.model) or (not feed.stored and now_s - feed.active_s > IDLE_LANE_S):
                feed.stop()

    async def _inherit(self) -> None:
        """Learn the tickets that workers took from other dispatchers, so that a lapse need not await the ack wait."""

        async def ask(worker: str, seqs: list[int]) -> None:
            with contextlib.suppress(BrokerUnavailable):
                subject = self._connection.names.holdings(worker)
                self._planner.inherit(await signals.ask(self._connection, subject, seqs, Holdings), time.monotonic())

        while True:
            await asyncio.gather(
                *(
                    ask(worker, seqs[:HOLDINGS_AT_ONCE])
                    for worker, seat in self._planner.seats.items()
                    if (seqs := seat.strangers()) and self._leads(seat.lease.model)
                )
            )
            await asyncio.sleep(TICK_S)

    async def _survey(self) -> None:
        """Find the lanes that have jobs, and see whether RESULTS has room for theirs."""
        while True:
            fill = (await jetstream.stream_info(self._connection, self._connection.names.results_stream)).fill
            self._results_full = fill >= RESULTS_FULL
            stored = await jobs.subjects_in_use(self._connection)
            busy, group = self._planner.busy_groups(), self._planner.aliases.group
            for feed in self._feeds.values():
                feed.stored = stored.get(self._connection.names.job(feed.lane), 0)
                feed.model_busy = group(feed.lane.model) in busy or feed.lane in self._busy
            lanes: dict[Lane, int] = {}
            for subject, count in stored.items():
                try:
                    self._feed(lane := self._connection.names.lane(subject))
                    lanes[lane] = count
                except InvalidJob as error:
                    await self._admission.clear_misaddressed(subject, error)
            await self._scale(lanes)
            await asyncio.sleep(SURVEY_S)

    async def _scale(self, lanes: dict[Lane, int]) -> None:
        """Peers are told first, so that one which has just taken a model over still gets its last figure."""
        if len(self._election.members) > 1 and (scales := self.scaler.own()[:SCALES_AT_ONCE]):
            heartbeat = Heartbeat(self.name, self._leaving, scales)
            await signals.announce(self._connection, self._connection.names.dispatchers, heartbeat)
        self.scaler.look(lanes, self._leads, time.monotonic(), time.time(), paused=self._results_full)
