"""Blocking calls that must never hold up the process."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Errand(Generic[T]):
    """A call that may hang. All who ask meanwhile share it, so that it takes one thread at most."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = call
        self._under_way: asyncio.Future[T] | None = None

    async def result(self, timeout_s: float) -> T:
        """Raises TimeoutError."""
        if self._under_way is None or self._under_way.done():
            self._under_way = in_daemon_thread(self._call)
            self._under_way.add_done_callback(lambda done: done.exception())  # all may have stopped waiting
        async with asyncio.timeout(timeout_s):
            return await asyncio.shield(self._under_way)


def in_daemon_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike `to_thread`, this lets Ctrl-C end the process in the middle of a long download."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(future)
