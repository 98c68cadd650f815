"""Carries outputs from an engine's threads to the worker's event loop."""

import asyncio
import contextlib
import threading

from jetfarm.workers.engines.interface import EngineFailed, Output


class Outbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outputs: list[Output] = []
        self._failure: EngineFailed | None = None
        self._waiters: list[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = []

    def put(self, outputs: list[Output]) -> None:
        if outputs:
            with self._lock:
                self._outputs += outputs
                self._wake()

    def fail(self, failure: EngineFailed) -> None:
        """Make `take` raise, once it has handed over what came before."""
        with self._lock:
            self._failure = self._failure or failure
            self._wake()

    async def take(self) -> list[Output]:
        """Wait for outputs and return them all. Cancelling it loses none."""
        while True:
            waiter = (asyncio.get_running_loop(), asyncio.Event())
            with self._lock:
                if self._outputs:
                    outputs, self._outputs = self._outputs, []
                    return outputs
                if self._failure:
                    raise self._failure
                self._waiters.append(waiter)
            try:
                await waiter[1].wait()
            finally:
                with self._lock, contextlib.suppress(ValueError):
                    self._waiters.remove(waiter)

    def _wake(self) -> None:
        for loop, event in self._waiters:
            with contextlib.suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(event.set)
        self._waiters.clear()
