"""The chores: finding batches that no live gateway holds, taking each to its end, and sweeping up."""

import asyncio
import contextlib
import logging
import time
from typing import NoReturn

from msgspec.structs import replace

from jetfarm.broker import cancels, shelf
from jetfarm.config import MIB
from jetfarm.errors import JetfarmError
from jetfarm.ingest.gateway.batches.exchange import Exchange
from jetfarm.ingest.gateway.batches.hold import Hold, Replaced
from jetfarm.ingest.gateway.batches.lines import Survey, lines_of
from jetfarm.ingest.gateway.batches.records import Fault, made_s
from jetfarm.ingest.gateway.batches.roster import Roster
from jetfarm.ingest.gateway.batches.rows import model_refusal
from jetfarm.ingest.gateway.services import Services
from jetfarm.protocol.subjects import run_hash
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

MOST_HELD = 256
WINDOW_BYTES = 32 * MIB  # of one batch's queued rows
ALL_WINDOWS_BYTES = 256 * MIB
SURVEYS_AT_ONCE = 2
SWEEP_EVERY_S = 60.0
ORPHAN_S = 300.0  # far longer than a request may take between a batch's mark and its record


class Runner:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store
        self._roster = Roster(services.connection)
        self._held: set[tuple[str, str]] = set()
        self._seen: dict[tuple[str, str], tuple[int, float]] = {}  # each other batch's last write, and when it was seen
        self._surveys = asyncio.Semaphore(SURVEYS_AT_ONCE)

    @property
    def _lease_s(self) -> float:
        return self._services.config.gateway.batch_lease_s

    async def keep_running(self) -> NoReturn:
        async with Tasks() as tasks:
            while True:
                self._store.news.clear()
                try:
                    await self._roster.note(lease.model for lease in self._services.lookout.fleet.workers)
                    await self._look(tasks)
                except JetfarmError as error:
                    log.warning("The gateway will look for batches again: %s", error)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._lease_s / 5):
                        await self._store.news.wait()
        raise AssertionError

    async def _look(self, tasks: Tasks) -> None:
        """A hold lapses by this gateway's own clock, so clocks need not agree."""
        others = [each for each in await self._store.unfinished.names() if each not in self._held]
        self._seen = {each: self._seen[each] for each in others if each in self._seen}
        for each in sorted(others, key=lambda each: each[1]):
            if len(self._held) >= MOST_HELD:
                return
            if not (kept := await self._store.batches.get(*each)):
                if made_s(each[1]) + ORPHAN_S < time.time():
                    await self._store.unfinished.remove(*each)
                continue
            if each not in self._seen or self._seen[each][0] != kept.seq:
                self._seen[each] = kept.seq, time.monotonic()
            free = not kept.record.holder or time.monotonic() - self._seen[each][1] > self._lease_s
            if free and (hold := await Hold.take(self._store, kept)):
                self._held.add(each)
                tasks.spawn(self._run(hold, inherited=bool(kept.record.progress.begun)))

    async def _run(self, hold: Hold, *, inherited: bool) -> None:
        try:
            async with Tasks() as tasks:
                tasks.spawn(self._keep_hold(hold))
                await self._work(hold)
                await self._finish(hold, inherited=inherited)
        except Replaced:
            log.info("Another gateway has taken over %s.", hold.batch.id)
        except asyncio.CancelledError:
            with contextlib.suppress(Replaced, JetfarmError):  # spares the next gateway its wait
                await hold.release()
            raise
        except Exception:  # one batch must not end the gateway, and then the next one
            log.exception("%s stopped, and is tried again once its hold lapses.", hold.batch.id)
        finally:
            self._held.discard((hold.batch.tenant, hold.batch.id))

    async def _keep_hold(self, hold: Hold) -> None:
        while True:
            await asyncio.sleep(self._lease_s / 5)
            await hold.write()

    async def _work(self, hold: Hold) -> None:
        try:
            if not (hold.batch.started_s or hold.batch.faults):
                async with self._surveys:
                    await self._survey(hold)
            if not (hold.batch.finalizing_s or hold.batch.faults):
                await Exchange(self._services, hold, self._window_bytes).run()
        except shelf.ContentGone as error:
            faults = [Fault("input_file_lost", str(error), "input_file_id")]
            await hold.write(lambda batch: replace(batch, faults=faults))

    def _window_bytes(self) -> int:
        return min(WINDOW_BYTES, ALL_WINDOWS_BYTES // len(self._held))

    async def _survey(self, hold: Hold) -> None:
        """The models are settled here, once: a later holder may not have seen a worker of each."""
        services, batch = self._services, hold.batch
        await services.lookout.look()
        known = services.lookout.models(services.config).keys() | await self._roster.models()
        survey = Survey(batch.endpoint, lambda model: model_refusal(model, batch.allowed, known))
        async with contextlib.aclosing(lines_of(shelf.read(services.connection, batch.tenant, batch.input))) as lines:
            async for line in lines:
                if not survey.add(line):
                    break
                if not survey.rows % 256:
                    await asyncio.sleep(0)
        if faults := survey.faults():
            await hold.write(lambda batch: replace(batch, faults=faults))
        else:
            models, now_s = sorted(survey.models), int(time.time())
            await hold.write(lambda batch: replace(batch, rows=survey.rows, models=models, started_s=now_s))

    async def _finish(self, hold: Hold, *, inherited: bool) -> None:
        """Each step is safe to repeat."""
        connection, tenant = self._services.connection, hold.batch.tenant
        if not hold.batch.ended_s:
            await hold.write(lambda batch: batch.finalizing(time.time()))
            if inherited or (hold.batch.faults and hold.batch.started_s):
                # A job that is still queued, such as a second copy, could outlast its result and be run again.
                await cancels.cancel(connection, tenant, run_hash(tenant, hold.batch.id))
            for file in hold.batch.files():
                await self._store.files.put(tenant, file.id, file)
            await hold.write(
                lambda batch: replace(batch, ended_s=int(time.time()), progress=replace(batch.progress, done=b""))
            )
        for content in (hold.batch.progress.output, hold.batch.progress.errors):
            if inherited and not content.size:  # no file will own what an earlier holder left unfinished
                await shelf.discard(connection, tenant, content.name)
        await self._store.unfinished.remove(tenant, hold.batch.id)
        await self._store.clear_away(tenant, hold.batch.input_file)


async def keep_sweeping(services: Services) -> NoReturn:
    while True:
        try:
            await services.store.sweep()
        except JetfarmError as error:
            log.warning("The gateway will sweep old files again: %s", error)
        await asyncio.sleep(SWEEP_EVERY_S)
