"""A batch's traffic with the farm: publish a window of rows, and copy each result into the batch's own files."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterable

import msgspec
from msgspec.structs import replace

from jetfarm.broker import cancels, jobs, results, shelf
from jetfarm.config import MIB
from jetfarm.errors import QueueFull
from jetfarm.ingest.gateway import prospects
from jetfarm.ingest.gateway.batches.hold import Hold
from jetfarm.ingest.gateway.batches.lines import Line, lines_of
from jetfarm.ingest.gateway.batches.rows import CANCELLED, EXPIRED, NO_ROOM, PRIORITY, Row, Rows
from jetfarm.ingest.gateway.batches.upload import tenant_bytes
from jetfarm.ingest.gateway.services import Services
from jetfarm.ingest.openai_requests import KINDS
from jetfarm.ingest.posting import offer, post
from jetfarm.protocol import limits
from jetfarm.protocol.jobs import Job
from jetfarm.protocol.results import Error
from jetfarm.protocol.subjects import Lane, job_key, run_hash
from jetfarm.tasks import Tasks

log = logging.getLogger(__name__)

# Only a window is queued, so that a tenant's batches take turns, and a cancellation has little to clear.
WINDOW_JOBS = 2048  # beyond twice the slots of its models' workers
BURST_JOBS = 256
BURST_BYTES = MIB
UNSAVED_BYTES = MIB
QUEUE_FULL_S = 1.0
OUTPUT_SHARE = 0.9  # of the files' stream. The rest is for the rows that are then under way
STORAGE_CHECKS = 128  # while a batch writes as much as its tenant may keep


class Exchange:
    """`window_bytes` is the batch's share of the gateway's memory."""

    def __init__(self, services: Services, hold: Hold, window_bytes: Callable[[], int]) -> None:
        self._services = services
        self._connection = services.connection
        self._hold = hold
        self._tenant, self._run = hold.batch.tenant, hold.batch.id
        self._window_bytes = window_bytes
        self._rows = Rows(hold.batch)
        self._next = 0  # the first row that has not been read
        self._checked_size = 0  # of its files, when their room was last checked
        self._saving = asyncio.Lock()
        self._news = asyncio.Event()
        self._caught_up = asyncio.Event()
        self._heard_s = time.monotonic()

    @property
    def _stopped(self) -> Error | None:
        batch = self._hold.batch
        return CANCELLED if batch.cancelling_s else EXPIRED if batch.expires_s <= time.time() else None

    async def run(self) -> None:
        """Returns once every row has a stored line. Raises Replaced or ContentGone."""
        pieces = shelf.read(self._connection, self._tenant, self._hold.batch.input)
        async with contextlib.aclosing(lines_of(pieces)) as lines, Tasks() as tasks:
            while self._next < self._rows.progress.begun:  # an earlier holder's rows, before their results are read
                if found := await self._read(lines):
                    self._rows.add(*found)
            tasks.spawn(self._collect())
            tasks.spawn(self._keep_saving())
            await self._caught_up.wait()
            await self._publish(list(self._rows.waiting.values()))  # the dispatcher drops those that it has
            await self._feed(lines)
            if why := self._stopped:
                await self._wind_up(lines, why)
            await self._save()

    async def _read(self, lines: AsyncGenerator[Line, None]) -> tuple[int, Line] | None:
        """None for a row that has ended."""
        index, line = self._next, await anext(lines)
        self._next += 1
        if not index % BURST_JOBS:
            await asyncio.sleep(0)  # pieces that were read ahead come without a pause for the gateway's requests
        await self._save_if_much()
        return None if self._rows.is_done(index) else (index, line)

    async def _feed(self, lines: AsyncGenerator[Line, None]) -> None:
        rows, total = self._rows, self._hold.batch.rows
        while not self._stopped and (rows.waiting or self._next < total):
            self._news.clear()
            if self._next == total or not self._has_room():
                await self._wait()
                await self._publish(await self._lost())
                continue
            if await self._is_storage_full():
                await self._skip_the_rest(lines, NO_ROOM)
                continue
            burst, count, size = list[Row](), 0, 0
            while self._next < total and count < BURST_JOBS and size < BURST_BYTES:
                if (found := await self._read(lines)) and (row := rows.add(*found, self._services.lookout.fleet)):
                    burst.append(row)
                    count, size = count + len(row.bodies), size + sum(map(len, row.bodies))
            rows.progress = replace(rows.progress, begun=self._next)
            if not await self._publish(burst) and (why := self._stopped):
                rows.give_up(burst, why)

    def _has_room(self) -> bool:
        fleet = self._services.lookout.fleet
        slots = sum(lease.slots for model in self._hold.batch.models for lease in prospects.serving(fleet, model))
        return self._rows.waiting_jobs < WINDOW_JOBS + 2 * slots and self._rows.waiting_bytes < self._window_bytes()

    async def _is_storage_full(self) -> bool:
        size, most_bytes = self._hold.batch.progress.size, tenant_bytes(self._services, self._tenant)
        if size - self._checked_size < min(most_bytes, self._services.config.streams.files_mb * MIB) / STORAGE_CHECKS:
            return False
        self._checked_size = size
        farm_size, farm_bytes = await shelf.space(self._connection)
        return farm_size > farm_bytes * OUTPUT_SHARE or (await self._services.store.taken(self._tenant))[1] > most_bytes

    async def _wait(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._services.config.gateway.batch_lease_s / 5):
                await self._news.wait()

    def _is_quiet(self) -> bool:
        """Whether results have stopped for longer than it takes to move a dead worker's jobs."""
        return self._caught_up.is_set() and time.monotonic() - self._heard_s > 2 * self._services.config.worker.lease_s

    async def _lost(self) -> list[Row]:
        """Rows with neither a job nor a result, which takes a broker that lost data, or a very short retention."""
        if not self._is_quiet():
            return []
        lanes = (Lane(PRIORITY, model, self._tenant) for model in self._hold.batch.models)
        empty = {lane.model for lane in lanes if not (await jobs.backlog(self._connection, lane))[2]}
        self._heard_s = time.monotonic()
        self._caught_up.clear()
        await self._caught_up.wait()
        lost = [row for row in self._rows.waiting.values() if row.receipt and row.receipt.model in empty]
        if lost:
            log.warning("The farm has lost %d rows of %s, so they are sent again.", len(lost), self._run)
        return lost

    async def _publish(self, rows: list[Row]) -> bool:
        """False if it did not begin to."""
        if not rows:
            return False
        # First, so that the next holder looks for their results, and that a holder who was replaced stops here.
        await self._save()
        if self._stopped:
            return False
        for model, same in itertools.groupby(rows, key=lambda row: row.receipt.model if row.receipt else ""):
            await self._publish_to(Lane(PRIORITY, model, self._tenant), same)
        self._heard_s = time.monotonic()
        return True

    async def _publish_to(self, lane: Lane, rows: Iterable[Row]) -> None:
        batch, publisher = self._hold.batch, self._services.publisher
        shared = Job(v=limits.VERSION, id="", kind=KINDS[batch.endpoint], run=self._run, deadline=batch.expires_s)
        due = [
            (job_key(self._tenant, self._run, id), replace(shared, id=id, session=row.session), body)
            for row in rows
            for part, body in enumerate(row.bodies)
            if part not in row.results and (id := row.job_id(part))
        ]
        small = [
            (key, replace(job, body=msgspec.Raw(body))) for key, job, body in due if len(body) <= limits.INLINE_BYTES
        ]
        taken = await offer(publisher, lane, small, batch.trace)
        accepted = {key for (key, _), is_taken in zip(small, taken, strict=True) if is_taken}
        for key, job, body in due:
            while key not in accepted and not self._stopped:
                with contextlib.suppress(QueueFull):  # a full queue must not keep it from being cancelled
                    await post(self._connection, publisher, lane, key, job, body, QUEUE_FULL_S, batch.trace)
                    accepted.add(key)

    async def _wind_up(self, lines: AsyncGenerator[Line, None], why: Error) -> None:
        """Running jobs end at once. One that is queued behind other work never will run, so it is not waited for."""
        await cancels.cancel(self._connection, self._tenant, run_hash(self._tenant, self._run))
        self._heard_s = time.monotonic()
        while self._rows.waiting and not self._is_quiet():
            self._news.clear()
            await self._wait()
        self._rows.give_up(list(self._rows.waiting.values()), why)
        await self._skip_the_rest(lines, why)

    async def _skip_the_rest(self, lines: AsyncGenerator[Line, None], why: Error) -> None:
        while self._next < self._hold.batch.rows:
            if found := await self._read(lines):
                self._rows.skip(*found, why)

    async def _collect(self) -> None:
        async with contextlib.aclosing(
            results.pages(self._connection, self._tenant, self._run, results.Cursor())
        ) as pages:
            async for page, caught_up in pages:
                for result, _ in page:
                    self._rows.hear(result, self._stopped)
                    self._heard_s = time.monotonic()
                    await self._save_if_much()
                (self._caught_up.set if caught_up else self._caught_up.clear)()
                self._news.set()

    async def _save_if_much(self) -> None:
        if len(self._rows.output) + len(self._rows.errors) > UNSAVED_BYTES:
            await self._save()

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(self._services.config.gateway.batch_lease_s / 5)
            if self._rows.output or self._rows.errors:
                await self._save()

    async def _save(self) -> None:
        """A result that a kill catches before this is still in RESULTS, for the next holder."""
        async with self._saving:
            stored, writer = self._hold.batch.progress, self._hold.name
            progress, output, errors = self._rows.take()
            progress = replace(
                progress,
                output=await shelf.extend(self._connection, self._tenant, stored.output, writer, output),
                errors=await shelf.extend(self._connection, self._tenant, stored.errors, writer, errors),
            )
            await self._hold.write(lambda batch: replace(batch, progress=progress))
