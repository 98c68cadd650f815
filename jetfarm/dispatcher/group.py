"""The waiting jobs and the workers of models that are planned together. Policy only: no I/O and no clock."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator

from jetfarm.config import Config
from jetfarm.dispatcher import routing, tiers
from jetfarm.dispatcher.aliases import Aliases
from jetfarm.dispatcher.entry import BULK, INTERACTIVE, STANDARD, Entry
from jetfarm.dispatcher.pool import Offer, Pool
from jetfarm.dispatcher.prefills import Prefills
from jetfarm.dispatcher.seat import Pace, Seat
from jetfarm.dispatcher.suspects import Suspects
from jetfarm.dispatcher.window import Window
from jetfarm.protocol.fleet import Unserved

ABSENT_S = 300.0  # how long jobs that only they could run wait for workers that have gone
STALE_PACE_S = 60.0  # an idle worker's pace is forgotten, or one judged too slow would never be tried again
MOST_SLOWNESS = 8.0


class Group:
    def __init__(self, config: Config, aliases: Aliases, prefills: Prefills) -> None:
        self.window = Window(config)
        self.suspects = Suspects()
        self.pools: dict[Offer, Pool] = {}
        self.hungry = False  # a worker has room that none of the waiting jobs can use
        self._config = config
        self._aliases = aliases
        self._prefills = prefills
        self._routed_for: list[tuple[Pool, int]] = []
        self._dearer_tiers = False
        self._bulk_in_lines = False
        self._unix_s = 0.0

    def configure(self, config: Config, aliases: Aliases) -> None:
        self._config, self._aliases, self._routed_for = config, aliases, []
        self.suspects.release()
        self.window.fairness.configure(config.tenants, config.dispatcher.bulk_floor)

    def waiting(self) -> Iterator[Entry]:
        return itertools.chain(self.window, self.suspects.waiting, self._lined())

    def add(self, entry: Entry, *, suspect: bool = False) -> None:
        self.window.fairness.settle(entry, 0)
        self._route(entry)
        if suspect:
            self.suspects.waiting.append(entry)
        else:
            self.window.add(entry)

    def remove(self, wanted: Callable[[Entry], bool]) -> list[Entry]:
        suspects = dict.fromkeys(filter(wanted, self.suspects.waiting))
        self.suspects.waiting = [entry for entry in self.suspects.waiting if entry not in suspects]
        return [*self._unline(wanted), *self.window.remove(wanted), *suspects]

    def unserved(self) -> Iterator[Unserved]:
        for entry in self.window.unservable():
            yield Unserved(entry.lane.model, entry.lane.tenant, self.lacking(entry))

    def lacking(self, entry: Entry) -> str:
        return tiers.lacking(entry, (pool for model in self._models(entry) for pool in self._pools_of(model)))

    def tick(self, now_s: float, unix_s: float) -> None:
        self._unix_s = unix_s
        self.window.fairness.tick(bulk_waits=self.window.bulk_waits)
        for offer, pool in list(self.pools.items()):
            if pool.seats:
                pool.served_s = now_s
            elif not pool.members and now_s - pool.served_s > ABSENT_S:
                del self.pools[offer]
        self._compare_speeds(now_s)
        self._follow_pools()
        if self._dearer_tiers:
            self._spill()

    def stage(self, now_s: float) -> None:
        """Bind as many jobs to workers as there is room for."""
        self._follow_pools()
        seats = (seat for pool in self.pools.values() for seat in pool.seats)
        # A suspect gets no prefill worker: it is to crash one worker at most, and be blamed for that.
        self.suspects.stage(seats, self.window.urgency, lambda seat, entry: self._stage(seat, entry, now_s), now_s)
        if self._bulk_in_lines and self.window.urgency in (INTERACTIVE, STANDARD):
            self._bulk_in_lines = False
            for entry in self._unline(lambda entry: entry.urgency == BULK and not entry.ticket.promoted):
                self.add(entry)
        self._move_lines(now_s)
        # A job that finds no room closes its pools to those behind it, or smaller jobs would starve it.
        closed: set[Pool] = set()
        closed_to_urgent: set[Pool] = set()
        open_pools = sum(bool(pool.seats) for pool in self.pools.values())
        for entry in self.window.turns():
            if entry.urgency == INTERACTIVE:
                if not self._place_urgent(entry, closed_to_urgent, now_s):
                    closed_to_urgent.update(*entry.tiers[: entry.reach])
            elif not self._place(entry, closed, now_s):
                closed.update(*entry.tiers[: entry.reach])
            if len(closed) == open_pools and (self.window.urgency != INTERACTIVE or closed == closed_to_urgent):
                break
        spare = [pool for pool in self.pools.values() if pool not in closed and pool.least_loaded.first()]
        self.hungry = bool(spare and self.window.counts)
        if spare:
            self._share_lines(closed, now_s)

    def _place_urgent(self, entry: Entry, closed: set[Pool], now_s: float) -> bool:
        owing = self.window.fairness.bulk_is_owed and self.window.bulk_waits
        for tier in entry.tiers[: entry.reach]:
            if seat := routing.quickest(entry, [pool for pool in tier if pool not in closed], owing=owing):
                self._send(seat, entry, now_s)
                self.window.take(entry, entry.ticket.tokens)
                return True
        return False

    def _place(self, entry: Entry, closed: set[Pool], now_s: float) -> bool:
        for tier in entry.tiers[: entry.reach]:
            pools = [pool for pool in tier if pool not in closed]
            seat, fits = routing.vacancy(entry, pools)
            if seat is None:
                continue
            if found := routing.home(entry, pools, seat):
                if not found[0].line and found[0].fits(entry):
                    seat, fits = found[0], True
                elif entry.reach == 1 and entry.ticket.deadline is None and routing.has_short_line(found[0]):
                    seat, fits = found[0], False
            if fits:
                if not self._waits_for_prefill(seat, entry):  # else its queue alone sits out the round
                    self._send(seat, entry, now_s)
                    self.window.take(entry, entry.ticket.tokens)
                return True
            if entry.reach == 1:  # it waits for this worker, and the others go on
                self.window.take(entry, seat.cost(entry)[1])
                self._bulk_in_lines |= entry.urgency == BULK and not entry.ticket.promoted
                seat.line_up(entry)
                self._move_line(seat, now_s)
                return True
        return False

    def _waits_for_prefill(self, seat: Seat, entry: Entry) -> bool:
        """As long as it would wait for a cheaper worker. After that, the decoder computes its prompt."""
        return (
            seat.lease.role == "decode"
            and self._prefills.is_worth_a_wait(seat, entry)
            and self._unix_s < tiers.latest_start(entry, (seat.pool,), self._config.dispatcher.wait_limit_s)
        )

    def _send(self, seat: Seat, entry: Entry, now_s: float) -> None:
        self._stage(seat, entry, now_s)
        if seat.lease.role == "decode":
            self._prefills.bind(seat, entry)

    def _stage(self, seat: Seat, entry: Entry, now_s: float) -> None:
        entry.ticket.price = self._aliases.price(entry.lane.model, seat.lease.model, entry.lane.priority)
        seat.stage(entry, now_s)

    def _move_lines(self, now_s: float) -> None:
        for pool in self.pools.values():
            freed, pool.freed = pool.freed, {}
            for seat in freed:
                self._move_line(seat, now_s)

    def _move_line(self, seat: Seat, now_s: float) -> None:
        while seat.line_can_move():
            if self._waits_for_prefill(seat, seat.line[0]):
                seat.pool.freed[seat] = None  # to be looked at again, though nothing of its own may change
                break
            self._send(seat, seat.line.popleft(), now_s)

    def _share_lines(self, closed: set[Pool], now_s: float) -> None:
        """No worker goes without while a job that it could run waits for another."""
        for pool in self.pools.values():
            for waited_for in list(pool.lined) if pool not in closed else ():
                while waited_for.line:
                    entry = waited_for.line[-1]
                    seat, fits = routing.vacancy(entry, [each for each in entry.tiers[0] if each not in closed])
                    if not (seat and fits) or self._waits_for_prefill(seat, entry):
                        break
                    waited_for.line.pop()
                    pool.touch(waited_for)
                    self._send(seat, entry, now_s)

    def _lined(self) -> Iterator[Entry]:
        return (entry for pool in self.pools.values() for seat in pool.lined for entry in seat.line)

    def _unline(self, wanted: Callable[[Entry], bool]) -> list[Entry]:
        removed = dict.fromkeys(filter(wanted, self._lined()))
        for pool in self.pools.values() if removed else ():
            for seat in list(pool.lined):
                seat.line = deque(entry for entry in seat.line if entry not in removed)
                pool.freed[seat] = None
                pool.touch(seat)
        for entry in removed:
            self.window.fairness.settle(entry, 0)
        return list(removed)

    def _pools_of(self, model: str) -> list[Pool]:
        return [pool for offer, pool in self.pools.items() if offer.model == model]

    def _models(self, entry: Entry) -> list[str]:
        return self._aliases.models(
            entry, lambda model: any(pool.seats and tiers.serves(pool, entry) for pool in self._pools_of(model))
        )

    def _route(self, entry: Entry) -> None:
        tenant = self._config.tenants.get(entry.lane.tenant)
        entry.stays_inside = entry.local_only or bool(tenant and tenant.local_only)
        tiers.assign_tiers(entry, [self._pools_of(model) for model in self._models(entry)], self._unix_s)
        self._dearer_tiers |= len(entry.tiers) > 1

    def _follow_pools(self) -> None:
        """Route the waiting jobs afresh when a kind of worker has come or gone."""
        present = [(pool, pool.turnovers) for pool in self.pools.values()]
        if present != self._routed_for:
            self._routed_for, self._dearer_tiers = present, False
            for entry in self._unline(lambda _: True) + self.window.remove(lambda _: True):
                self.add(entry)
            for entry in self.suspects.waiting:
                self._route(entry)

    def _spill(self) -> None:
        order = itertools.chain(self._lined(), self.window.forecast())
        booked = tiers.reaches(order, self._config.dispatcher.wait_limit_s, self._unix_s)
        changed = {entry: reach for entry, reach in booked if reach != entry.reach}
        for entry in self._unline(changed.__contains__) + self.window.remove(changed.__contains__) if changed else ():
            entry.reach = changed[entry]
            self.window.add(entry)

    def _compare_speeds(self, now_s: float) -> None:
        paces: dict[Seat, float] = {}
        for pool in self.pools.values():
            for seat in pool.seats:
                if seat.held:
                    seat.worked_s = now_s
                elif now_s - seat.worked_s > STALE_PACE_S:
                    seat.pace, seat.worked_s = Pace(), now_s
            own = {seat: pace for seat in pool.seats if (pace := seat.pace.value)}
            pool.pace = sum(own.values()) / len(own) if own else None
            pool.speed = (
                sum(max(len(seat.held), 1) / own.get(seat, pool.pace) for seat in pool.seats) if pool.pace else 0
            )
            paces |= own
        usual = sorted(paces, key=paces.__getitem__)[len(paces) // 2] if paces else None
        some_idle = any(not seat.held for pool in self.pools.values() for seat in pool.seats)
        for pool in self.pools.values():
            for seat in list(pool.seats):
                slowness = paces[seat] / paces[usual] if usual and seat in paces else 1.0
                if usual and some_idle:  # none is to stand idle for a pace that only its last crowd explains
                    slowness = sorted((1.0, slowness, slowness * usual.pace.crowd / seat.pace.crowd))[1]
                slowness = min(max(slowness, 1 / MOST_SLOWNESS), MOST_SLOWNESS)
                if not 0.9 < slowness / seat.slowness < 1.1:
                    seat.slowness = slowness
                    pool.touch(seat)
