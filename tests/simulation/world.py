"""One simulated farm: its settings, its broker and database, and the processes that run the production roles."""

import asyncio
import contextlib
import functools
import itertools
import logging
import random
from collections import Counter
from unittest import mock

import msgspec

from jetfarm.broker.connection import connected
from jetfarm.config import Config
from jetfarm.db.ledger import Ledger
from jetfarm.dispatcher.service import Dispatcher
from jetfarm.protocol.fleet import Origin
from jetfarm.workers.engines.interface import EngineFailed
from jetfarm.workers.worker import Worker
from tests.rig import MODEL, PRICES
from tests.scripted import ScriptedEngine
from tests.simulation.database import Database
from tests.simulation.jetstream import JetStream
from tests.simulation.loop import Loop, Process
from tests.simulation.network import Network
from tests.simulation.trace import Trace

URL = "nats://simulated.invalid"
SPARE_MODEL = "spare"
SHORT_CONTEXT = 42  # a little under the longer prompts, so that the dispatcher cannot tell
ODD_WORKERS = ("provider", "spare", "short")


class WatchedEngine(ScriptedEngine):
    """Notes the most that its worker ever had it hold."""

    def __init__(self, slots, kv_tokens, rng, crash):
        super().__init__(slots, kv_tokens, rng, crash)
        self.most_sequences = self.most_tokens = 0
        self._held = {}

    @property
    def broken(self):
        return self._hung or self._failure is not None

    @property
    def busy(self):
        return bool(self._running)

    def submit(self, requests):
        self._held = {number: request for number, request in self._held.items() if number in self._running}
        self._held |= {request.id: request for request in requests}
        for urgent in (True, False):  # interactive jobs have the capacity once more, on top of the others
            bodies = [request.body for request in self._held.values() if (request.priority == 0) == urgent]
            generating = [body for body in bodies if hasattr(body, "n")]
            if len(bodies) > 1:  # a job of any size may run alone
                sequences = len(bodies) + sum(body.n - 1 for body in generating)
                self.most_sequences = max(self.most_sequences, sequences)
                self.most_tokens = max(self.most_tokens, sum(body.n * body.token_limit for body in generating))
        super().submit(requests)

    def abort(self, request_id):
        self._held.pop(request_id, None)
        super().abort(request_id)


class World:
    def __init__(self, seed, detail=0):
        self.seed = seed
        self.loop = Loop()
        self.counts = Counter()
        self.trace = Trace(self.loop, detail)
        self.network = Network(self.loop, self.rng("network"), self.counts, self.trace)
        self.jetstream = self.network.jetstream = JetStream(self.network, self.rng("replicas"), self.counts, self.trace)
        self.db = Database(self.loop, self.rng("database"), self.counts)
        self.living = {}  # by process: its kind, and its `main` if it is to be restarted
        self.stops = {}  # by process, the event that SIGTERM sets
        self.dispatchers = {}  # by process
        self.workers = {}  # by the worker's name: its process and its engine
        self._rng = self.rng("world")
        self._numbers = itertools.count(1)
        self.config = _draw_config(self._rng)
        self.aliases = self.config.aliases
        fleet = self.rng("fleet")
        self.odd_workers = fleet.sample(ODD_WORKERS, fleet.choice((0, 0, 1, 2)))
        # Retention compares the clocks of different machines, so it has to be longer than they are apart.
        self.most_skew_s = min(self._rng.choice((0.1, 2, 30)), self.config.streams.retention_s / 8)

    def rng(self, purpose):
        """A stream of its own for each purpose, so that a change to the code leaves the workload as it was."""
        return random.Random(f"{self.seed}/{purpose}")

    def stream(self, name):
        return self.jetstream.streams[f"{self.config.prefix}_{name}"]

    @contextlib.contextmanager
    def installed(self):
        """Replace all that production code takes from outside."""
        loop, names, logger = self.loop, self.rng("secrets"), logging.getLogger("jetfarm")
        stand_ins = {
            "time.monotonic": loop.time,
            "time.time": lambda: loop.wall_ns() / 1e9,
            "time.time_ns": loop.wall_ns,
            "secrets.token_hex": lambda size: names.randbytes(size).hex(),
            "os.getpid": lambda: 1,
            "socket.gethostname": lambda: loop.process.name,
            "asyncio.to_thread": self.db.to_thread,
            "jetfarm.db.bills.record_new": Database.record,
            "jetfarm.broker.connection.Client": self.network.new_client,
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(logger, handlers=[self.trace], propagate=False))
            for target, stand_in in stand_ins.items():
                stack.enter_context(mock.patch(target, stand_in))
            yield

    def start_farm(self):
        for kind, main, counts in (
            ("dispatcher", self._dispatcher, (1, 2, 2)),
            ("ledger", self._ledger, (1, 1, 2)),
            ("worker", self._worker, (1, 2, 2, 3)),
        ):
            for _ in range(self._rng.choice(counts)):
                self.start(kind, main)
        for odd in self.odd_workers:
            self.start("worker", functools.partial(self._worker, odd))

    def start(self, kind, main, *, restart=True):
        rng = self._rng
        process = Process(
            f"{kind}-{next(self._numbers)}",
            rate=rng.uniform(0.9, 1.1),
            booted_s=rng.uniform(0, 10_000),
            skew_s=rng.uniform(-self.most_skew_s, self.most_skew_s),
        )
        self.living[process] = (kind, main if restart else None)
        self.trace.note(process.name, f"starts, its clock {process.skew_s:+.2f} s off and {process.rate:.2f}x as fast")
        self.loop.create_task(self._live(process, main), context=process.context.copy())

    def kill(self, process, lingers_s=0.0):
        """No clean-up runs. If the whole machine died, the server keeps its subscriptions for a while."""
        if process.dead:
            return
        process.dead = True
        self.trace.note(process.name, "is gone")
        if client := self.network.clients.get(process):
            client.reachable = False
            self.loop.after(lingers_s, client.mend)
        kind, main = self.living.pop(process)
        if main:
            self.loop.after(self._rng.uniform(0.05, 1.0), self.start, kind, main)

    async def _live(self, process, main):
        try:
            await main()
        except Exception as error:
            self.loop.call_exception_handler({"exception": error})
        self.kill(process)

    def _stop_event(self):
        return self.stops.setdefault(self.loop.process, asyncio.Event())

    async def _dispatcher(self):
        async with connected(URL, self.config, None) as connection:
            dispatcher = Dispatcher(connection, self.config)
            self.dispatchers[self.loop.process] = dispatcher
            await dispatcher.run(self._stop_event())

    async def _ledger(self):
        async with connected(URL, self.config, None) as connection:
            await Ledger(connection, self.config, self.db).run(self._stop_event())

    async def _worker(self, odd=None):
        process = self.loop.process
        kv_tokens = self._rng.choice((150, 1_000_000))
        engine = WatchedEngine(self.config.worker.slots, kv_tokens, self.rng(process.name), lambda: self.kill(process))
        if odd == "short":
            engine.context_tokens = SHORT_CONTEXT
        origin = Origin("cloud", outside=True) if odd == "provider" else Origin()
        async with connected(URL, self.config, None) as connection:
            worker = Worker(connection, self.config, SPARE_MODEL if odd == "spare" else MODEL, engine, origin)
            self.workers[worker.name] = (process, engine)
            self.trace.note(process.name, f"is {worker.name}")
            try:
                await worker.run(self._stop_event())
            except EngineFailed:
                if not engine.broken:
                    raise


def _draw_config(rng):
    """Timeouts are short, so that a few virtual seconds hold many of them."""
    sections = {
        "models": {MODEL: PRICES, SPARE_MODEL: PRICES},
        "aliases": {MODEL: {"fallback": [SPARE_MODEL]}},
        "tenants": {"acme": {"weight": 3}},
        "streams": {
            "ack_wait_s": rng.choice((2, 3, 5)),
            "retention_s": rng.choice((4, 8, *[86_400] * 6)),
            "lane_jobs": rng.choice((3, *[1000] * 5)),
        },
        "dispatcher": {
            "window_jobs": rng.choice((4, 1024)),
            "batch_tokens": rng.choice((40, 16_384)),
            "batch_wait_ms": rng.choice((0, 10, 200)),
            "wait_limit_s": {"interactive": 0.3, "standard": 1, "bulk": 3},
        },
        "worker": {
            "slots": rng.choice((2, 4, 8)),
            "lease_s": rng.choice((1, 1, 2)),
            "stall_s": 1.5,
            "drain_s": rng.choice((0, 0.3, 2)),
        },
    }
    return msgspec.convert(sections, Config)
