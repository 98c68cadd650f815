"""A job as the dispatcher's policy sees it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jetfarm.dispatcher.measure import Size
from jetfarm.protocol.bounds import Extent
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.subjects import PRIORITIES, Lane

if TYPE_CHECKING:
    from jetfarm.dispatcher.fairness import Charge
    from jetfarm.dispatcher.pool import Tier

INTERACTIVE, STANDARD, BULK = range(len(PRIORITIES))


@dataclass(slots=True, eq=False)
class Entry:
    ticket: Ticket
    lane: Lane
    size: Size
    features: frozenset[str] = frozenset()
    session: str = ""
    local_only: bool = False
    extent: Extent | None = None  # only if its tenant has a budget
    redelivered: bool = False  # it has had its turn once, so it goes to the front
    stays_inside: bool = False  # by its own wish or its tenant's
    urgency: int = field(init=False)
    context_tokens: int = field(init=False)  # that it needs; raised when a worker finds it too long
    rank: tuple[float, tuple[int, ...]] | None = None  # its place among its tenant's jobs
    tiers: "tuple[Tier, ...]" = ()  # the workers that can run it, cheapest first
    reach: int = 1  # how many of those tiers it may use for now
    longest_tokens: int = 0  # the longest context among them
    charge: "Charge | None" = None
    sent_s: float | None = None
    found: tuple[str, int] | None = None  # the decode worker that it last chose, and its tokens cached there by then

    def __post_init__(self) -> None:
        self.urgency = PRIORITIES.index(self.lane.priority)
        self.context_tokens = self.size.context_tokens
