"""A farm whose roles run in the test's own event loop, against a real nats-server and a real database."""

import asyncio
import contextlib
import secrets

import msgspec

import jetfarm
from jetfarm.broker import consumers, overview
from jetfarm.broker.connection import connected
from jetfarm.broker.custody import DeadLetter
from jetfarm.config import Config
from jetfarm.db import bills
from jetfarm.db.database import Database
from jetfarm.db.ledger import Ledger
from jetfarm.dispatcher.service import Dispatcher
from jetfarm.workers.worker import LOCAL, Worker
from tests.scripted import ScriptedEngine
from tests.servers import WAIT_S, until

MODEL = "scripted/model-1.0"
PRICES = {"input_price": "2", "cached_input_price": "0.5", "output_price": "6"}


def cost_nanos(usage):
    """By PRICES."""
    return (
        (usage.prompt_tokens - usage.cached_tokens) * 2000 + usage.cached_tokens * 500 + usage.completion_tokens * 6000
    )


def slow(step_s=0.02, **script):
    return {"step_s": str(step_s), **script}


class Rig:
    def __init__(self, url, db_url, stack):
        self.url = url
        self.db_url = db_url
        self.prefix = f"t{secrets.token_hex(4)}"
        self._stack = stack
        self._roles = {}
        self.configure()

    def configure(self, **sections):
        self.config = msgspec.convert({"prefix": self.prefix, "models": {MODEL: PRICES}, **sections}, Config)

    async def start(self, workers=1, **sections):
        """A dispatcher, a ledger, some workers, and a client, which is returned."""
        self.configure(**sections)
        self.dispatcher = await self.add_dispatcher()
        self.operator = await self.connection()
        self.names = self.operator.names
        self.ledger = await self.add_ledger()
        self.engines = [await self.add_worker() for _ in range(workers)]
        return await self.client(**msgspec.structs.asdict(self.config.nats))

    async def connection(self):
        return await self._stack.enter_async_context(connected(self.url, self.config, None))

    async def client(self, **options):
        return await self._stack.enter_async_context(jetfarm.connect(self.url, prefix=self.prefix, **options))

    async def add_dispatcher(self):
        return await self._run(Dispatcher(await self.connection(), self.config))

    async def add_ledger(self):
        self.db = self._stack.enter_context(contextlib.closing(Database(self.db_url)))
        self.db.migrate()
        return await self._run(Ledger(await self.connection(), self.config, self.db))

    async def add_worker(self, model=MODEL, engine=None, origin=LOCAL, role="both", edition="", **offer):
        """Returns its engine, whose `worker` is the role."""
        if engine is None:
            engine = ScriptedEngine(self.config.worker.slots)
            engine.keep = True
            vars(engine).update(offer)
        worker = Worker(await self.connection(), self.config, model, engine, origin, edition, role)
        engine.worker = await self._run(worker)

        async def leased():
            return engine.worker.name in [lease.worker for lease in (await overview.fleet(self.operator)).workers]

        await until(leased)
        return engine

    async def _run(self, role):
        stop = asyncio.Event()
        task = asyncio.create_task(role.run(stop))
        self._roles[role] = (stop, task)
        self._stack.push_async_callback(self.kill, role)
        await until(lambda: role.started.is_set() or task.done())
        if task.done():
            await self.kill(role)
        return role

    async def stop(self, role):
        """As SIGTERM would."""
        stop, task = self._roles.pop(role)
        stop.set()
        await task

    async def kill(self, role):
        """With no goodbye. Raises whatever had already ended the role."""
        if role in self._roles:
            _, task = self._roles.pop(role)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def publish(self, data, subject=None, headers=None):
        """As a producer in another language would."""
        subject = subject or self.names.under("jobs.standard.scripted_2Fmodel-1_2E0.default")
        return await self.operator.client.jetstream().publish(subject, data, headers=headers)

    async def settled(self):
        """Wait until every job has ended and been billed, and return the bills."""

        async def no_jobs():
            return not (await overview.overview(self.operator)).queues

        await until(no_jobs)
        assert await overview.wait_until_billed(self.operator, WAIT_S)
        return list(bills.bills_since(self.db, 0))

    async def dead_letters(self):
        letters = []
        async with consumers.reading(self.operator, self.names.dead_stream, self.names.under("dead.*")) as reader:
            while not reader.caught_up:
                letters += [msgspec.msgpack.decode(message.data, type=DeadLetter) for message in await reader.read()]
        return letters
