"""The models that have lately had a worker. A batch waits for one of those, and fails on a name that is a typo."""

import time
from collections.abc import Iterable

import msgspec

from jetfarm.broker.connection import Connection
from jetfarm.broker.shelf import Records

KEPT_S = 30 * 86_400
RENEW_S = 3600
MOST_MODELS = 1024  # so that they fit one message

_NAME = ("farm", "models")  # one record for all tenants


class _Seen(msgspec.Struct, frozen=True):
    last_s: dict[str, int] = {}


class Roster:
    def __init__(self, connection: Connection) -> None:
        self._records = Records(connection, "roster", _Seen)
        self._noted_s: dict[str, int] = {}

    async def note(self, models: Iterable[str]) -> None:
        """These have a worker now. A write that loses to another gateway's is made at the next call."""
        now_s = int(time.time())
        if due := {model: now_s for model in models if self._noted_s.get(model, 0) + RENEW_S < now_s}:
            seen, seq = await self._records.get(*_NAME) or (_Seen(), 0)
            newest = sorted((seen.last_s | due).items(), key=lambda each: -each[1])[:MOST_MODELS]
            if await self._records.put(*_NAME, _Seen(dict(newest)), seq):
                self._noted_s = dict(newest)

    async def models(self) -> set[str]:
        seen, _ = await self._records.get(*_NAME) or (_Seen(), 0)
        return {model for model, last_s in seen.last_s.items() if last_s + KEPT_S > time.time()}
