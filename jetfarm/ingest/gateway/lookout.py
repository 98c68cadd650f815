"""The gateway's picture of the fleet: which models there are, and whether one has room for an interactive job."""

import asyncio
import contextlib
import time
from collections import Counter
from typing import NoReturn

from jetfarm.broker import overview
from jetfarm.broker.connection import Connection
from jetfarm.config import Config
from jetfarm.ingest.gateway import prospects
from jetfarm.ingest.gateway.callers import Caller
from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.ingest.openai_requests import Asked
from jetfarm.protocol.fleet import Fleet
from jetfarm.protocol.subjects import Lane

LOOK_EVERY_S = 0.5
FRESH_S = 0.02  # a request is refused only on a picture as new as this
MOST_MODELS_KEPT = 10_000


class Lookout:
    def __init__(self, connection: Connection) -> None:
        self.fleet = Fleet([], [])
        self._connection = connection
        self._seen: dict[str, int] = {}  # every model that has had a worker, with when it was first seen
        self._asked_s = 0.0
        self._has_looked = False
        self._asking = asyncio.Lock()
        self._running: Counter[str] = Counter()  # this gateway's interactive sequences, by model
        self._running_then: Counter[str] = Counter()

    async def keep_looking(self) -> NoReturn:
        while True:
            await self.look()
            await asyncio.sleep(LOOK_EVERY_S)

    async def look(self) -> None:
        wanted_s = time.monotonic()
        async with self._asking:
            if self._asked_s < wanted_s - FRESH_S:
                self._asked_s = time.monotonic()
                self.fleet = await overview.fleet(self._connection)
                self._running_then, self._has_looked = +self._running, True
                for lease in self.fleet.workers:
                    if len(self._seen) < MOST_MODELS_KEPT:
                        self._seen.setdefault(lease.model, int(time.time()))

    def models(self, config: Config) -> dict[str, int]:
        """With the Unix time at which this gateway first saw a worker of each, or else 0."""
        return dict.fromkeys((*config.models, *config.aliases, *self.fleet.aliases), 0) | self._seen

    def expect(self, model: str) -> None:
        """Take it for one of the farm's, though it may have no worker yet."""
        self._seen.setdefault(model, int(time.time()))

    def count(self, model: str, sequences: int) -> None:
        self._running[model] += sequences
        if not self._running[model]:
            del self._running[model]

    async def priority_for(self, asked: Asked, caller: Caller, config: Config) -> tuple[str, Refusal | None]:
        """With the refusal for overload, which is due only if the request needs a worker. Raises any other."""
        with contextlib.suppress(Refusal):
            priority, overload = self._priority_for(asked, caller, config)
            if not overload and self._has_looked:
                return priority, None
        await self.look()
        priority, overload = self._priority_for(asked, caller, config)
        if overload and not prospects.serving(self.fleet, asked.model):
            # A request that is turned away leaves no job behind to wake a model that sleeps.
            await self._connection.send(self._connection.names.wake(Lane(priority, asked.model, caller.tenant)))
        return priority, overload

    def _priority_for(self, asked: Asked, caller: Caller, config: Config) -> tuple[str, Refusal | None]:
        model, leases = asked.model, prospects.serving(self.fleet, asked.model)
        if not (leases or asked.background or model in self.models(config)):
            raise Refusal(404, "model_not_found", f"There is no model {model!r}. /v1/models lists them.", param="model")
        leases = prospects.able(leases, asked)
        wanted = asked.priority or caller.highest_priority
        if wanted != "interactive" or (asked.background and not asked.priority):
            return "standard" if wanted == "interactive" else wanted, None
        # Leases know nothing yet of a burst that came since they were read. Below 0 is no room: those may be queued.
        room = prospects.interactive_room(leases, config.gateway.first_token_s)
        room -= max(self._running[model] - self._running_then[model], 0)
        room = min(room, sum(lease.slots for lease in leases) - self._running[model])
        if room >= min(len(asked.parts) * asked.choices, max((lease.slots for lease in leases), default=1)):
            return wanted, None
        if not asked.priority:
            return "standard", None
        why = "is overloaded" if leases else "has no worker"
        message = f"The model {model!r} {why}, so it cannot answer at once. With another `service_tier` it would wait."
        return wanted, Refusal(503, "overloaded", message, retry_after_s=1)
