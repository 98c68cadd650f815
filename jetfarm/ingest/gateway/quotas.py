"""A tenant's limits, as the routes see them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jetfarm.broker.connection import Connection
from jetfarm.config import Config
from jetfarm.protocol.bodies import Body
from jetfarm.protocol.subjects import Lane


class Claim(NamedTuple):
    key: str  # the job's
    body: Body


class Quotas:
    def __init__(self, connection: Connection, config: Callable[[], Config]) -> None:
        self._connection = connection
        self._config = config

    async def admit(self, lane: Lane, claims: Sequence[Claim]) -> Mapping[str, str]:
        """One request, for all of its jobs or none. Returns headers for the response, or raises Refusal."""
        return {}

    def release(self, lane: Lane, keys: Sequence[str]) -> None:
        """These jobs were admitted, and may never have been published."""
