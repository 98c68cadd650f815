"""A decode worker's side of hand-overs. However one ends, its job goes on with the pages that have come."""

import asyncio
import logging
import secrets
from collections.abc import Callable

from jetfarm.broker.connection import Connection, NotPermitted
from jetfarm.broker.handovers import Ask, Broken, Caller
from jetfarm.config.settings import WorkerSettings
from jetfarm.workers.engines.interface import Missing
from jetfarm.workers.engines.splitting import PIECE_BYTES, HandOverFailed, Piece, SplittingEngine
from jetfarm.workers.figures import Traffic
from jetfarm.workers.job import HeldJob

log = logging.getLogger(__name__)

PIECES_AT_ONCE = 4  # in this worker's memory, of all its hand-overs


class Fetcher:
    def __init__(
        self,
        connection: Connection,
        settings: WorkerSettings,
        engine: SplittingEngine,
        fingerprint: str,
        traffic: Traffic,
    ) -> None:
        self._connection = connection
        self._settings = settings
        self._engine = engine
        self._fingerprint = fingerprint
        self._traffic = traffic
        self._room = asyncio.Semaphore(PIECES_AT_ONCE)
        self._complaint = ""

    async def fetch(self, job: HeldJob, missing: Missing, ended: Callable[[], None]) -> None:
        """Cancel it when the job ends."""
        peer, outcome = job.ticket.prefill, "cancelled"
        ask = Ask(
            secrets.token_hex(8),
            self._fingerprint,
            job.ticket.tenant,
            job.priority,
            list(missing.tokens),
            missing.held,
            missing.parameters,
        )
        caller = Caller(self._connection, peer, ask.id, self._settings.lease_s)
        try:
            await caller.ask(ask)
            while await self._take_piece(job, caller):
                pass
            outcome = "complete"
        except (Broken, HandOverFailed, NotPermitted) as error:
            outcome = error.cause if isinstance(error, Broken) else "failed"
            if self._complaint != (complaint := f"The hand-over from the worker {peer} ended early. {error}"):
                self._complaint = complaint
                log.warning("%s This worker computes the rest of the prompt.", complaint)
        finally:
            self._traffic.outcomes[outcome] += 1
            self._engine.proceed(job.request_id)
            ended()
            await caller.leave()

    async def _take_piece(self, job: HeldJob, caller: Caller) -> bool:
        if (offer := await caller.next_offer()) is None:
            return False
        if offer.size > PIECE_BYTES:
            raise Broken("failed", f"A piece has {offer.size:,} bytes, and the limit is {PIECE_BYTES:,}.")
        async with self._room:
            piece = Piece(offer.start, offer.stop, await caller.read(offer))
            try:
                # A hung engine is noticed only once no job waits for a hand-over.
                async with asyncio.timeout(self._settings.stall_s):
                    await self._engine.store(job.request_id, piece)
            except TimeoutError:
                raise HandOverFailed("This worker's engine did not take a piece.") from None
        job.watch.prefill_s = offer.busy_s
        self._traffic.note("received", piece)
        return True
