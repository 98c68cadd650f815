"""The response cache: a tenant's earlier result for the same deterministic job. A hit is a result like any other."""

import contextlib
import time

import msgspec

from jetfarm.broker import jetstream, results, signals
from jetfarm.broker.connection import Connection
from jetfarm.errors import BrokerUnavailable, JetfarmError
from jetfarm.protocol import limits
from jetfarm.protocol.about import About
from jetfarm.protocol.bodies import Body, Generation
from jetfarm.protocol.money import Price, Usage
from jetfarm.protocol.results import Result
from jetfarm.protocol.subjects import Lane

WORKER = "cache"  # what a hit's result and bill name in a worker's place
ABOUT_KEPT_S = 1.0


def is_deterministic(body: Body) -> bool:
    return not isinstance(body, Generation) or body.temperature == 0 or body.seed is not None


class ResponseCache:
    def __init__(self, connection: Connection) -> None:
        self.lookups = {"hit": 0, "miss": 0}
        self._connection = connection
        self._abouts: dict[Lane, About] = {}
        self._abouts_s = 0.0

    async def find(self, lane: Lane, digest: str, expiry_s: float) -> Result | None:
        """At today's price, with every token priced as cached input. Another edition's answer is none."""
        found = await self._find(lane, digest, expiry_s)
        self.lookups["hit" if found else "miss"] += 1
        return found

    async def _find(self, lane: Lane, digest: str, expiry_s: float) -> Result | None:
        names = self._connection.names
        data = await jetstream.peek(self._connection, names.cache_stream, names.cached(lane.tenant, digest))
        found = results.decode(data) if data else None
        if found is None or time.time_ns() - found.finished_ns > expiry_s * 1e9:
            return None
        about = await self._about(lane)
        for served in about.served if about else ():
            if served.model == found.served_model and found.edition in (served.editions or [found.edition]):
                price = Price(*[served.price.cached_input] * 3)
                usage = Usage(found.usage.prompt_tokens, found.usage.prompt_tokens, found.usage.completion_tokens)
                charge = {"usage": usage, "price": price, "cost_nanos": price.cost_nanos(usage)}
                return msgspec.structs.replace(found, worker=WORKER, worker_us=0, provider="", **charge)
        return None

    async def _about(self, lane: Lane) -> About | None:
        if time.monotonic() - self._abouts_s > ABOUT_KEPT_S:
            self._abouts, self._abouts_s = {}, time.monotonic()
        if lane not in self._abouts:
            with contextlib.suppress(BrokerUnavailable):
                self._abouts[lane] = await signals.ask(
                    self._connection, self._connection.names.about(lane), None, About
                )
        return self._abouts.get(lane)

    async def keep(self, result: Result) -> None:
        """One try: a cache may forget."""
        if result.status == "ok" and result.worker != WORKER:
            data = msgspec.msgpack.encode(result)
            if len(data) <= limits.INLINE_BYTES:
                with contextlib.suppress(JetfarmError):
                    await self._connection.request(self._connection.names.cached(result.tenant, result.digest), data)
