"""The NATS client, made to survive a socket that closes at an awkward moment."""

import contextlib
from typing import Any

import nats.aio.client


class Client(nats.aio.client.Client):
    """Writing to a closed socket raises in whichever caller came next, and under uvloop it raises RuntimeError,
    which also ends the client's reconnecting for good. The read loop notices the loss by itself.
    """

    @property
    def clustered(self) -> bool:
        return bool(self._server_info.get("cluster"))

    async def _flush_pending(self, force_flush: bool = False) -> Any:
        with contextlib.suppress(RuntimeError, OSError):
            return await super()._flush_pending(force_flush)

    async def _attempt_reconnect(self) -> None:
        while not self.is_closed:
            try:
                return await super()._attempt_reconnect()
            except RuntimeError:
                self._status = self.RECONNECTING
        return None
