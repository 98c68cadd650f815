"""From one model's demand to a number of workers."""

import math
from collections import deque
from dataclasses import dataclass, field

from jetfarm.config.scaling import Scaling
from jetfarm.dispatcher.scaling.arrivals import Flow
from jetfarm.dispatcher.scaling.backlog import Due

EAGER_LOAD = 0.8  # of their speed, that workers are planned at for jobs which cannot wait for another to start
LEAST_CATCH_UP_S = 15.0
MOST_STEP = 2.0  # by which a long interactive wait multiplies the fleet at a time
SETTLE_S = 30.0  # for new workers to show in that wait


@dataclass(slots=True)
class Demand:
    dues: list[Due] = field(default_factory=list)  # of the jobs that wait
    flows: dict[str, Flow] = field(default_factory=dict)  # by priority
    running_tokens: float = 0.0
    jobs: float = 0.0  # waiting or running
    interactive_jobs: float = 0.0
    interactive_wait_s: float = 0.0
    queued: bool = False  # some job waits for this very model's workers
    active: bool = False  # a job was there, or was asked for, since the last look


@dataclass(frozen=True, slots=True)
class Supply:
    workers: int  # that are serving
    tokens_per_s: float  # of each
    start_s: float


class Sizer:
    """It rises at once to what is needed, and falls to the most that was needed lately."""

    def __init__(self) -> None:
        self.desired = 0
        self.reason = "idle"
        self.active_s = -math.inf
        self._needs: deque[tuple[float, int]] = deque()  # each higher than all after it
        self._asked: deque[tuple[float, int]] = deque()  # `desired`, through the last start-up time
        self._rose_s = -math.inf

    def hold(self, workers: int, now_s: float) -> None:
        """Take it that so many were needed just now."""
        while self._needs and self._needs[-1][1] <= workers:
            self._needs.pop()
        self._needs.append((now_s, workers))

    def decide(self, demand: Demand, supply: Supply, settings: Scaling, now_s: float, unix_s: float) -> int:
        if demand.active:
            self.active_s = now_s
        while self._asked and now_s - self._asked[0][0] > supply.start_s:
            self._asked.popleft()
        # Whoever is woken for a request that was turned away must still be there when it is tried again.
        stay_s = settings.sleep_after_s + (0 if supply.workers else supply.start_s)
        awake = demand.active or (self.desired > 0 and now_s - self.active_s < stay_s)
        needs = {
            "jobs": int(demand.active),
            "arrivals": _for_arrivals(demand, supply),
            "backlog": min(self._for_backlog(demand, supply), math.ceil(demand.jobs)),
            "interactive wait": self._for_wait(demand, supply, settings, now_s),
        }
        self.hold(min(max(needs.values()), settings.max_workers), now_s)
        while now_s - self._needs[0][0] > max(settings.fall_after_s, supply.start_s):
            self._needs.popleft()
        needs = {
            "idle": 0,
            "minimum": settings.min_workers or 0,
            "schedule": settings.scheduled(unix_s, supply.start_s),
            **needs,
            "recent load": max(self._needs[0][1], int(awake)),
        }
        self.reason = max(needs, key=needs.__getitem__)
        desired = min(needs[self.reason], settings.max_workers)
        if desired < needs[self.reason]:
            self.reason = "maximum"
        if desired > self.desired:
            self._rose_s = now_s
        self.desired = desired
        self._asked.append((now_s, desired))
        return desired

    def _for_backlog(self, demand: Demand, supply: Supply) -> int:
        """The fewest that finish, by each moment, all that is due by then. A new one adds nothing until it is up."""
        start_s = supply.start_s
        dues = demand.dues + [Due(start_s + f.allowance_s, f.coming * start_s) for f in demand.flows.values()]
        # Those that were asked for earlier are taken to be on their way, or they would be asked for twice.
        asked = [max(min(workers, self.desired), supply.workers) for _, workers in self._asked] or [supply.workers]
        meanwhile = sum(asked) / len(asked)
        soonest_s = start_s + max(start_s, LEAST_CATCH_UP_S)  # what is due before that is caught up by then
        work_s, need = demand.running_tokens / supply.tokens_per_s, 0.0
        for in_s, tokens in sorted(dues):
            work_s += tokens / supply.tokens_per_s
            in_s = max(in_s, soonest_s)
            need = max(need, work_s / in_s, (work_s - meanwhile * start_s) / (in_s - start_s))
        return math.ceil(need)

    def _for_wait(self, demand: Demand, supply: Supply, settings: Scaling, now_s: float) -> int:
        """More workers shorten the wait only while jobs share them."""
        excess = demand.interactive_wait_s / settings.interactive_wait_s
        if excess <= 1 or now_s - self._rose_s < supply.start_s + SETTLE_S:
            return 0
        return min(math.ceil(supply.workers * min(excess, MOST_STEP)), math.ceil(demand.interactive_jobs))


def _for_arrivals(demand: Demand, supply: Supply) -> int:
    """Jobs that can wait get whole workers only: the remainder queues, and is then backlog."""
    eager = patient = 0.0
    for priority, flow in demand.flows.items():
        if priority == "interactive" or flow.allowance_s < supply.start_s:
            eager += flow.coming / EAGER_LOAD / supply.tokens_per_s
        else:
            patient += flow.steady / supply.tokens_per_s
    return max(math.ceil(eager), math.floor(eager + patient))
