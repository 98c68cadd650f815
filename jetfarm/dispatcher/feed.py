"""One lane's deliveries, pulled as the window has room for them."""

import asyncio
import time
from collections.abc import Callable, Iterable

from jetfarm.broker import consumers, jobs
from jetfarm.broker.connection import Connection
from jetfarm.broker.jetstream import Stored
from jetfarm.protocol.subjects import Lane

MOST_PULL = 256
IDLE_PULL = 16  # an open pull is a claim on the window, so a quiet lane makes a small one
RECHECK_S = 10.0
RECALL_ROUNDS = 4


class Feed:
    def __init__(
        self,
        connection: Connection,
        lane: Lane,
        ack_wait_s: float,
        room: Callable[[Lane], int],
        deliver: Callable[[Lane, Stored], None],
    ) -> None:
        self.lane = lane
        self.active_s = time.monotonic()  # when the lane last had a job
        self.stored = 0  # how many JOBS held at the last look
        self.model_busy = False  # whether any job of its model was under way then
        self._connection = connection
        self._ack_wait_s = ack_wait_s
        self._room = room
        self._deliver = deliver
        self._nudged = asyncio.Event()
        self._stopping = False
        self._checked_s = self.active_s
        self._recalled: set[int] = set()
        self._recall_rounds = 0
        self._extra = 0

    def nudge(self) -> None:
        """There may be room now."""
        self._nudged.set()

    def stop(self) -> None:
        """End after the open pull: one left behind would capture jobs until their ack wait."""
        self._stopping = True
        self.nudge()

    def recall(self, seqs: Iterable[int]) -> None:
        """These were just nak'ed, and should come back even if the window is full."""
        self._recalled.update(seqs)
        self._recall_rounds = RECALL_ROUNDS

    def tick(self) -> None:
        # A pull can overtake the naks before it and bring new jobs instead, hence a few rounds, a tick apart.
        if self._recall_rounds and self._recalled:
            self._recall_rounds -= 1
            self._extra = len(self._recalled)
        else:
            self._recalled.clear()
        self.nudge()

    async def run(self) -> None:
        await jobs.declare_lane(self._connection, self.lane, self._ack_wait_s)
        puller = consumers.Puller(self._connection, self._connection.names.jobs_stream, jobs.consumer_name(self.lane))
        most = MOST_PULL
        async with puller.listening():
            while puller.open or not self._stopping:
                wanted = 0 if puller.open else max(min(self._room(self.lane), most), self._extra)
                if not wanted and not puller.open:
                    self._nudged.clear()
                    await self._nudged.wait()
                    continue
                self._extra = max(self._extra - wanted, 0)
                deliveries = await puller.fetch(wanted)
                for delivery in deliveries:
                    self._recalled.discard(delivery.seq)
                    self._deliver(self.lane, delivery)
                most = MOST_PULL if deliveries else IDLE_PULL
                if deliveries:
                    self.active_s = self._checked_s = time.monotonic()
                elif not self._stopping:
                    await self._recheck(puller.silent)

    async def _recheck(self, silent: bool) -> None:
        """A deleted consumer looks like a quiet one, and after a crash a consumer can overlook stored jobs."""
        if self.stored and time.monotonic() - self._checked_s > RECHECK_S:
            self._checked_s = time.monotonic()
            info = await jobs.lane_info(self._connection, self.lane)
            # A cluster can also go on counting deliveries whose messages are gone.
            stuck = not self.model_busy and self._checked_s - self.active_s > 2 * self._ack_wait_s
            if info and (stuck or not info.num_ack_pending):
                await jobs.forget_lane(self._connection, self.lane)
            silent = True
        if silent:
            await jobs.declare_lane(self._connection, self.lane, self._ack_wait_s)
