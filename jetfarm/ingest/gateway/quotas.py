"""A tenant's limits, as the routes see them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from jetfarm.protocol.bodies import Body
from jetfarm.protocol.subjects import Lane


class Claim(NamedTuple):
    key: str  # the job's
    body: Body


class Quotas(Protocol):
    async def admit(self, lane: Lane, claims: Sequence[Claim]) -> Mapping[str, str]:
        """One request, for all of its jobs or none. Returns headers for the response, or raises Refusal."""

    def release(self, lane: Lane, keys: Sequence[str]) -> None:
        """These jobs were admitted, and may never have been published."""
