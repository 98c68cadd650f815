"""Who is asking, and what their key allows."""

from dataclasses import dataclass
from typing import Protocol

from starlette.requests import Request

from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.protocol.subjects import DEFAULT_TENANT, PRIORITIES

TIER_OF_PRIORITY = {"interactive": "priority", "standard": "default", "bulk": "flex"}


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str = DEFAULT_TENANT
    models: frozenset[str] | None = None  # None allows all
    highest_priority: str = PRIORITIES[0]

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def check(self, model: str, priority: str | None) -> None:
        if not self.may_use(model):
            raise Refusal(403, "model_not_allowed", f"This key may not use the model {model!r}.", param="model")
        if priority and PRIORITIES.index(priority) < PRIORITIES.index(self.highest_priority):
            highest = TIER_OF_PRIORITY[self.highest_priority]
            message = f"The highest `service_tier` that this key may use is {highest!r}."
            raise Refusal(403, "tier_not_allowed", message, param="service_tier")


class Door(Protocol):
    async def identify(self, request: Request) -> Caller:
        """Raises Refusal."""
