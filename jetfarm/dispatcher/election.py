"""Which dispatcher serves which model. Policy only: no I/O and no clock.

Every dispatcher ranks the live ones by a hash of model and name, so all agree without a vote. While their
views differ, two may serve one model, which costs efficiency and never a promise.
"""

from jetfarm.protocol.fleet import Heartbeat
from jetfarm.protocol.subjects import short_hash

TTL_S = 2.5


class Election:
    def __init__(self, me: str) -> None:
        self.me = me
        self._heard_s: dict[str, float] = {}

    @property
    def members(self) -> list[str]:
        return sorted([self.me, *self._heard_s])

    def hear(self, heartbeat: Heartbeat, now_s: float) -> None:
        if heartbeat.leaving:
            self._heard_s.pop(heartbeat.dispatcher, None)
        elif heartbeat.dispatcher != self.me:
            self._heard_s[heartbeat.dispatcher] = now_s

    def expire(self, now_s: float) -> None:
        self._heard_s = {name: heard_s for name, heard_s in self._heard_s.items() if now_s - heard_s < TTL_S}

    def leads(self, model: str) -> bool:
        return not self._heard_s or self.me == max(self.members, key=lambda name: short_hash(model, name))
