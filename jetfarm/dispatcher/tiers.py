"""Which workers can run a job, cheapest first, and when it spills over to dearer ones. Policy only."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from jetfarm.config import WaitLimits
from jetfarm.dispatcher.entry import Entry
from jetfarm.dispatcher.pool import Pool, Tier

REACTION_S = 0.25  # until the next forecast
CAUTION = 1.5  # on a job's running time, when it has a deadline


def assign_tiers(entry: Entry, pools_by_model: Sequence[Iterable[Pool]], unix_s: float) -> None:
    """Pools whose workers have just gone count too, so that a long job waits for them and does not fail on others."""
    able = [(place, pool) for place, pools in enumerate(pools_by_model) for pool in pools if serves(pool, entry)]
    entry.longest_tokens = max((pool.offer.context_tokens for _, pool in able), default=0)
    # A job too long for all of them goes to the longest, whose engine cuts it or names the limit.
    context = min(entry.context_tokens, entry.longest_tokens)
    by_cost: defaultdict[tuple[int, float, bool], list[Pool]] = defaultdict(list)
    for place, pool in able:
        if pool.seats and pool.offer.context_tokens >= context:
            by_cost[place, _cost(pool, entry), pool.offer.origin.outside].append(pool)
    tiers = [tuple(by_cost[key]) for key in sorted(by_cost)]
    if (deadline := entry.ticket.deadline) is not None and len(tiers) > 1:
        tiers.sort(key=lambda tier: unix_s + (_running_s(entry, tier) or 0) > deadline)  # the too slow go last
    entry.tiers, entry.reach = tuple(tiers), 1


def lacking(entry: Entry, pools: Iterable[Pool]) -> str:
    """In words, what a job with no tiers is waiting for."""
    serving = [pool for pool in pools if pool.seats]
    if not (serving := [pool for pool in serving if entry.ticket.kind in pool.offer.kinds]):
        return f"{entry.ticket.kind} jobs"
    if not (serving := [pool for pool in serving if not (entry.stays_inside and pool.offer.origin.outside)]):
        return "an engine of the farm's own, for `local_only` jobs"
    if not any(entry.features <= pool.features for pool in serving):
        missing = min((entry.features - pool.features for pool in serving), key=len)
        return " and ".join(f"`{feature}`" for feature in sorted(missing))
    return f"a context of {min(entry.context_tokens, entry.longest_tokens):,} tokens or more"


def reaches(entries: Iterable[Entry], limits: WaitLimits, unix_s: float) -> Iterator[tuple[Entry, int]]:
    """Book each job, in the order given, on the cheapest tier that would be in time; if none would, it may use all."""
    free_s: defaultdict[Pool, float] = defaultdict(float)
    for entry in entries:
        reach, start_s = 0, 0.0
        for reach, tier in enumerate(entry.tiers, 1):  # noqa: B007
            speed = sum(pool.speed for pool in tier)
            start_s = min(free_s[pool] for pool in tier) + (entry.size.work / speed if speed else 0)
            if unix_s + start_s + REACTION_S <= latest_start(entry, tier, limits):
                break
        for pool in entry.tiers[reach - 1]:
            free_s[pool] = max(free_s[pool], start_s)
        yield entry, reach


def serves(pool: Pool, entry: Entry) -> bool:
    offer = pool.offer
    forbidden = entry.stays_inside and offer.origin.outside
    return entry.ticket.kind in offer.kinds and entry.features <= pool.features and not forbidden


def _cost(pool: Pool, entry: Entry) -> float:
    origin = pool.offer.origin
    cost = entry.size.prompt_tokens * origin.cost.input + entry.size.answer_tokens * origin.cost.output
    return math.inf if origin.outside and not cost else cost  # a provider whose cost is not given is hardly free


def _running_s(entry: Entry, tier: Tier) -> float | None:
    pace = min((pool.pace for pool in tier if pool.pace is not None), default=None)
    return None if pace is None else pace * entry.size.work


def latest_start(entry: Entry, tier: Tier, limits: WaitLimits) -> float:
    queued_s, deadline = entry.ticket.queued_ns / 1e9, entry.ticket.deadline
    if deadline is None:
        return queued_s + float(getattr(limits, entry.lane.priority))
    running_s = _running_s(entry, tier)
    return (queued_s + deadline) / 2 if running_s is None else deadline - CAUTION * running_s
