"""A command's process: its event loop, its signals, its log and its exit status."""

import asyncio
import contextlib
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

from jetfarm.errors import BadInput, JetfarmError
from jetfarm.telemetry import logs, spans

T = TypeVar("T")

BAD_INPUT = 2  # the exit status
TRACING = ("gateway", "dispatcher", "worker", "submit", "run", "score", "embed")  # the commands that make spans


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


class _UnawaitedThreads(ThreadPoolExecutor):
    """A call that hangs on a frozen database must not hold up the exit."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


def exit_after(command: Callable[[], object], role: str = "jetfarm") -> NoReturn:
    """An error that a user can act on becomes one message and an exit status, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = 0
    try:
        try:
            logs.start(role)
            if role in TRACING:
                spans.start(role)
            command()
        finally:
            spans.stop()
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.flush()
    except SystemExit as exiting:
        status = exiting.code if isinstance(exiting.code, int) else int(exiting.code is not None)
    except Interrupted as interrupted:
        status = interrupted.exit_status
    except JetfarmError as error:
        logs.last_words(str(error))
        status = BAD_INPUT if isinstance(error, BadInput) else 1
    except OSError as error:  # such as a full disk under the output
        logs.last_words(f"{error.filename or 'Cannot write'}: {error.strerror or error}.")
        os._exit(1)  # an orderly exit would try the write again
    if threading.active_count() > 1:
        # An engine's thread may be hung, or deep in native code that would abort at an orderly exit.
        os._exit(status)
    sys.exit(status)


def run(work: Coroutine[object, None, T]) -> T:
    """SIGINT, SIGTERM or a hang-up cancels `work`, so that it cleans up, and then raises Interrupted."""
    factory: Callable[[], asyncio.AbstractEventLoop] | None = None
    with contextlib.suppress(ImportError):  # a producer's install does without
        import uvloop

        factory = uvloop.new_event_loop
    gc.set_threshold(25_000)  # at the default, every batch of jobs sets off collections that find nothing
    with asyncio.Runner(loop_factory=factory) as runner:
        runner.get_loop().set_default_executor(_UnawaitedThreads())
        return runner.run(_interruptible(work))


async def _interruptible(work: Coroutine[object, None, T]) -> T:
    task, received = asyncio.ensure_future(work), []

    def on_signal(number: int) -> None:
        received.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    try:
        return await task
    except asyncio.CancelledError:
        raise Interrupted(received[0] if received else signal.SIGINT) from None


class Stop:
    """For a service: SIGTERM asks it to drain; SIGINT, or a second signal, to stop at once."""

    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self.at_once = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT or self.asked.is_set():
            self.at_once.set()
        self.asked.set()
