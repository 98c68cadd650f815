"""The NATS client, made faster, and to survive a socket that closes at an awkward moment."""

import asyncio
import contextlib

import nats.aio.client
from nats.aio.subscription import Subscription

from jetfarm.broker import wire


class Client(nats.aio.client.Client):
    """Writing to a closed socket raises in whichever caller came next, and under uvloop it raises RuntimeError,
    which also ends the client's reconnecting for good. The read loop notices the loss by itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self._ps = self._parser = wire.Parser(self)

    @property
    def clustered(self) -> bool:
        return bool(self._server_info.get("cluster"))

    @property
    def standalone(self) -> bool:
        """Whether the server holds the only copy of each stream. A leaf of a cluster has no JetStream of its own."""
        return bool(self._server_info.get("jetstream")) and not self.clustered

    @property
    def version(self) -> str:
        return str(self._server_info.get("version"))

    @property
    def listeners(self) -> int:
        return len(self._parser.handlers)

    async def publish(
        self, subject: str, payload: bytes = b"", reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        usual = self._status == self.CONNECTED and len(payload) + self._pending_data_size < self._max_payload
        frame = wire.frame(subject, payload, reply, headers) if usual else None
        if frame is None or self._flush_queue is None:
            await super().publish(subject, payload, reply, headers)
            return
        self._pending.append(frame)
        self._pending_data_size += len(frame)
        if self._flush_queue.empty():
            await self._flush_pending()

    async def listen(self, subject: str, handler: wire.Handler) -> Subscription:
        """The handler runs in the read loop. `unlisten` ends that."""
        sid = str(self._sid + 1)  # the id that `subscribe` is about to give
        self._parser.handlers[sid] = handler
        try:
            return await self.subscribe(subject)
        except BaseException:
            del self._parser.handlers[sid]
            raise

    async def unlisten(self, subscription: Subscription) -> None:
        del self._parser.handlers[str(subscription._id)]
        await subscription.unsubscribe()

    async def _flush_pending(self, force_flush: bool = False) -> None:
        task = asyncio.current_task()
        cancels = task.cancelling() if task else 0
        with contextlib.suppress(RuntimeError, OSError):
            await super()._flush_pending(force_flush)
        if task and task.cancelling() > cancels:  # the client swallows it
            raise asyncio.CancelledError

    async def _attempt_reconnect(self) -> None:
        while not self.is_closed:
            try:
                return await super()._attempt_reconnect()
            except RuntimeError:
                self._status = self.RECONNECTING
        return None
