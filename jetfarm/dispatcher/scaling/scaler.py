"""Reads the planner and the lanes' lengths, and keeps each model's desired number of workers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from jetfarm.config import AliasSettings, Config, ModelSettings
from jetfarm.config.scaling import scaling_of
from jetfarm.dispatcher.entry import Entry
from jetfarm.dispatcher.planner import Planner
from jetfarm.dispatcher.scaling.arrivals import Arrivals
from jetfarm.dispatcher.scaling.backlog import Backlog, Due
from jetfarm.dispatcher.scaling.sizing import Demand, Sizer, Supply
from jetfarm.dispatcher.scaling.speed import Speed
from jetfarm.protocol.fleet import Lease, Scale
from jetfarm.protocol.subjects import PRIORITIES, Lane

QUIET_S = 3.0  # a new dispatcher first hears from the workers and from its peers
MOST_STRANGERS = 256  # models that only jobs name, which any producer can make up
MOST_LANES = 10_000
FORGET_S = 3600.0
HEARSAY_S = 10.0  # how long another dispatcher's figure stands
OVERDUE_STARTS = 3  # start-up times with no worker, after which an alias' fallback is woken too


class _Model:
    def __init__(self, now_s: float) -> None:
        self.sizer, self.speed = Sizer(), Speed()
        self.arrivals = {priority: Arrivals(now_s) for priority in PRIORITIES}
        self.scale: Scale | None = None
        self.scale_s = self.wanted_s = self.served_s = now_s
        self.led = self.had_worker = self.overdue = False


class Scaler:
    def __init__(self, config: Config, planner: Planner) -> None:
        self.config = config
        self._planner = planner
        self._models: dict[str, _Model] = {}
        self._lanes: dict[Lane, Backlog] = {}
        self._woken: set[str] = set()
        self._began_s: float | None = None
        planner.on_end = lambda entry, tokens, running_s: self.note_end(entry.lane, entry, tokens, running_s)

    def own(self) -> list[Scale]:
        """Of the models that this dispatcher leads."""
        return [model.scale for _, model in sorted(self._models.items()) if model.scale and model.led]

    def known(self) -> list[Scale]:
        """With those that other dispatchers lead."""
        return [model.scale for _, model in sorted(self._models.items()) if model.scale]

    def note_end(self, lane: Lane, entry: Entry | None = None, tokens: int = 0, running_s: float = 0.0) -> None:
        if backlog := self._backlog(lane):
            backlog.note_end(entry, tokens, running_s)

    def wake(self, name: str) -> None:
        """Someone wants this model or alias, though no job of theirs may be stored."""
        if len(self._woken) < MOST_LANES:
            self._woken.add(name)

    def hear(self, scales: Iterable[Scale], now_s: float) -> None:
        """Another dispatcher's figures, from which this one goes on if it takes over."""
        for scale in scales:
            model = self._models.setdefault(scale.model, _Model(now_s))
            if not (model.led and model.scale):
                model.scale, model.scale_s, model.wanted_s, model.led = scale, now_s, now_s, False
                model.speed.tokens_per_s, model.speed.start_s = scale.tokens_per_s, scale.start_s

    def look(
        self, stored: Mapping[Lane, int], leads: Callable[[str], bool], now_s: float, unix_s: float, *, paused: bool
    ) -> None:
        """About once a second. While dispatch is `paused`, more workers would not shorten any queue."""
        self._began_s = now_s if self._began_s is None else self._began_s
        leases: defaultdict[str, list[Lease]] = defaultdict(list)
        for seat in self._planner.seats.values():
            leases[seat.lease.model].append(seat.lease)
        for name in (*leases, *self._listed()):
            own = any(not lease.origin.provider for lease in leases.get(name, ()))
            if own or (self._is_local(name) and (name in self.config.models or name not in leases)):
                model = self._models.setdefault(name, _Model(now_s))
                model.had_worker |= own
                model.wanted_s = now_s
        demands = self._demands(stored, leases, leads, now_s, unix_s, paused)
        for name, model in list(self._models.items()):
            if now_s - model.wanted_s > FORGET_S and not (model.had_worker or model.sizer.desired):
                del self._models[name]
            elif not leads(name):
                if model.led or now_s - model.scale_s > HEARSAY_S:
                    model.scale, model.sizer = None, Sizer()
                model.led = False
            elif now_s - self._began_s >= QUIET_S:
                own_leases = [lease for lease in leases.get(name, ()) if not lease.origin.provider]
                self._decide(name, model, demands[name], own_leases, now_s, unix_s)

    def _decide(
        self, name: str, model: _Model, demand: Demand, leases: Sequence[Lease], now_s: float, unix_s: float
    ) -> None:
        settings, speed, sizer = scaling_of(self.config, name), model.speed, model.sizer
        serving = [lease for lease in leases if lease.state == "serving"]
        if not model.led and (found := model.scale.desired if model.scale else len(serving)):
            sizer.hold(found, now_s)
            sizer.desired, sizer.active_s = found, now_s
        prefills = [lease for lease in self._planner.prefills.leases if lease.model == name]
        speed.observe(leases, settings.tokens_per_s, jobs_wait=demand.queued, prefills=prefills)
        start_s = (settings.start_s if speed.start_s is None else speed.start_s) + settings.provision_s
        supply = Supply(len(serving), speed.tokens_per_s or settings.tokens_per_s, start_s)
        demand.flows = {p: flow for p, each in model.arrivals.items() if (flow := each.flow(now_s, start_s))}
        demand.active |= any(lease.running for lease in leases)
        if latencies := [lease.latency_s for lease in serving if lease.urgent_slots]:
            demand.interactive_wait_s = max(demand.interactive_wait_s, sum(latencies) / len(latencies))
        if not sizer.decide(demand, supply, settings, now_s, unix_s) or serving or not model.led:
            model.served_s = now_s
        model.overdue = now_s - model.served_s > OVERDUE_STARTS * max(start_s, settings.start_s)
        model.led, model.scale_s = True, now_s
        model.scale = Scale(
            model=name,
            desired=sizer.desired,
            workers=len(serving),
            reason=sizer.reason,
            backlog_tokens=round(sum(due.tokens for due in demand.dues)),
            tokens_per_s=speed.tokens_per_s,
            start_s=speed.start_s,
        )

    def _demands(
        self,
        stored: Mapping[Lane, int],
        leases: Mapping[str, list[Lease]],
        leads: Callable[[str], bool],
        now_s: float,
        unix_s: float,
        paused: bool,
    ) -> defaultdict[str, Demand]:
        waiting, running = _by_lane(self._planner.waiting()), _by_lane(self._planner.sent())
        served = {name for name, own in leases.items() if any(lease.state == "serving" for lease in own)}
        own = {name for name in served if any(not lease.origin.provider for lease in leases[name])}
        demands: defaultdict[str, Demand] = defaultdict(Demand)
        for name in filter(leads, self._woken):
            for target in self._shares(name, served, now_s):
                demands[target].active = True
        if self._began_s is not None and now_s - self._began_s >= QUIET_S:
            self._woken.clear()
        for lane in dict.fromkeys((*self._lanes, *stored)):
            backlog, front = self._backlog(lane) if leads(lane.model) else None, waiting[lane]
            came = backlog.count(stored.get(lane, 0), front + running[lane], unix_s) if backlog else 0
            if not backlog or unix_s - backlog.active_s > FORGET_S:
                self._lanes.pop(lane, None)
                continue
            if backlog.active_s != unix_s:
                continue
            # What workers that are there cannot take, for want of a feature or a budget, more of them could not.
            able = [entry for entry in front if entry.tiers]
            behind = max(backlog.stored - len(front) - len(running[lane]), 0)
            for target, share in self._shares(lane.model, served, now_s).items():
                seen = [] if paused else able if target in own else front
                unseen = behind if seen or not (paused or target in own) else 0
                wait_s = scaling_of(self.config, target).wait_s(lane.priority)
                demand, jobs = demands[target], (len(seen) + unseen + len(running[lane])) * share
                demand.active = True
                demand.jobs += jobs
                # One version's queue says nothing of how full another's workers are.
                demand.queued |= any(entry.tiers and entry.tiers[0][0].offer.model == target for entry in seen)
                demand.running_tokens += backlog.running_tokens(running[lane]) * share
                demand.dues += (Due(due.in_s, due.tokens * share) for due in backlog.dues(seen, unseen, wait_s, unix_s))
                if not paused and (seen or not front):
                    tokens = came * backlog.job_tokens * share
                    self._models[target].arrivals[lane.priority].add(tokens, backlog.allowance_s(wait_s))
                if lane.priority == "interactive":
                    oldest_s = min((entry.ticket.queued_ns / 1e9 for entry in seen), default=unix_s)
                    demand.interactive_jobs += jobs
                    demand.interactive_wait_s = max(demand.interactive_wait_s, unix_s - oldest_s)
        return demands

    def _shares(self, name: str, served: set[str], now_s: float) -> dict[str, float]:
        """The models that should grow for a name's jobs. A fallback does only for a version that cannot be had."""
        alias = self.config.aliases.get(name, AliasSettings())
        split = {model: weight for model, weight in (alias.split or {name: 1.0}).items() if weight}
        shares: defaultdict[str, float] = defaultdict(float)
        for version, weight in split.items():
            for target in dict.fromkeys((version, *alias.fallback)):
                model = self._model(target, served, now_s)
                if model:
                    shares[target] += weight / sum(split.values())
                if target in served or (model and not model.overdue and scaling_of(self.config, target).max_workers):
                    break
        return shares

    def _model(self, name: str, served: set[str], now_s: float) -> _Model | None:
        """None for one that the farm's own workers do not serve."""
        if name not in self._models:
            strangers = (each for each in self._models.items() if each[0] not in self.config.models)
            if name in served or not self._is_local(name):
                return None
            if sum(not model.had_worker for _, model in strangers) >= MOST_STRANGERS:
                return None
            self._models[name] = _Model(now_s)
        self._models[name].wanted_s = now_s
        return self._models[name]

    def _listed(self) -> Iterable[str]:
        return (model for name in (*self.config.models, *self.config.aliases) for model in self.config.targets(name))

    def _is_local(self, name: str) -> bool:
        settings = self.config.models.get(name, ModelSettings())
        return not (settings.only_providers or self.config.is_bare(name))

    def _backlog(self, lane: Lane) -> Backlog | None:
        if lane not in self._lanes and len(self._lanes) < MOST_LANES:
            self._lanes[lane] = Backlog()
        return self._lanes.get(lane)


def _by_lane(entries: Iterable[Entry]) -> defaultdict[Lane, list[Entry]]:
    lanes: defaultdict[Lane, list[Entry]] = defaultdict(list)
    for entry in entries:
        lanes[entry.lane].append(entry)
    return lanes
