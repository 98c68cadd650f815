"""How far a run has come, as its producer says. A run over a file queues only a window, so nobody else knows."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal

import msgspec

from jetfarm.broker import signals
from jetfarm.broker.connection import Connection
from jetfarm.broker.wire import Message
from jetfarm.errors import InvalidJob
from jetfarm.protocol import limits
from jetfarm.protocol.subjects import escape, tenant_of
from jetfarm.tasks import Tasks

TELL_EVERY_S = 2.0
SILENT_S = 10.0
MOST_RUNS = 100  # of a tenant
MOST_TENANTS = 1000

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
State = Literal["running", "done", "stopped", "detached"]


class Progress(msgspec.Struct, frozen=True):
    run: Annotated[str, msgspec.Meta(min_length=1, max_length=limits.NAME_BYTES)]
    total: _Count
    done: _Count  # failed ones included
    failed: _Count = 0
    model: Annotated[str, msgspec.Meta(max_length=limits.MODEL_BYTES)] = ""
    state: State = "running"


@contextlib.asynccontextmanager
async def telling(connection: Connection, tenant: str, now: Callable[[], Progress]) -> AsyncIterator[None]:
    """Nothing is stored, and a lost message does no harm."""
    subject = connection.names.under("progress", escape(tenant))

    async def keep_telling() -> None:
        # Under older permissions each message would be refused, and each refusal logged.
        while subject.lower() not in str(connection.client.last_error).lower():
            await signals.announce(connection, subject, now())
            await asyncio.sleep(TELL_EVERY_S)

    state: State = "stopped"
    try:
        async with Tasks() as tasks:
            tasks.spawn(keep_telling())
            yield
        state = "done" if now().done >= now().total else "detached"
    finally:
        await signals.announce(connection, subject, msgspec.structs.replace(now(), state=state))


class Told:
    """The last word on each run. The tenant is the subject's, so permissions keep one from speaking for another."""

    def __init__(self) -> None:
        self._heard: dict[str, dict[str, tuple[Progress, float]]] = {}

    def listening(self, connection: Connection) -> contextlib.AbstractAsyncContextManager[None]:
        return connection.listen(connection.names.under("progress", "*"), self._hear)

    def _hear(self, message: Message) -> None:
        with contextlib.suppress(InvalidJob, msgspec.DecodeError, UnicodeError, RecursionError):
            tenant, progress = tenant_of(message.subject), msgspec.msgpack.decode(message.data, type=Progress)
            runs = self._heard[tenant] = self._heard.pop(tenant, {})
            runs.pop(progress.run, None)
            runs[progress.run] = progress, time.time()
            if len(runs) > MOST_RUNS:
                del runs[next(iter(runs))]
            if len(self._heard) > MOST_TENANTS:
                del self._heard[next(iter(self._heard))]

    def runs(self, now_s: float) -> list[tuple[str, Progress, float]]:
        """Each with its tenant and when it was heard, but for those whose producer has left its jobs behind."""
        return [
            (tenant, progress, heard_s)
            for tenant, runs in self._heard.items()
            for progress, heard_s in runs.values()
            if progress.state in ("done", "stopped") or (progress.state == "running" and now_s - heard_s < SILENT_S)
        ]
