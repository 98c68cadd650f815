"""What jetfarm does first in vLLM's engine-core process: tie its life to the worker's, and note why it fails."""

import contextlib
import copyreg
import logging
import os
import signal
import threading
import time
from pathlib import Path

from jetfarm.telemetry import logs

_WATCH_S = 0.5


def route_logs() -> None:
    """To standard error, since a worker's standard output carries `ready`. Only errors, unless JETFARM_LOG is debug."""
    logger = logging.getLogger("vllm")
    logger.setLevel(logging.INFO if os.environ.get("JETFARM_LOG", "").lower() == "debug" else logging.ERROR)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s vLLM: %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)


def tethered(executor: type, cause_file: Path) -> type:
    """A stand-in for the executor's class, which vLLM pickles for the core.

    vLLM has no hook that runs there before the model loads. Unpickling this does, and yields the real class.
    """
    kind = type("Tether", (type(executor),), {})  # pickle asks a class's own class how to save it
    copyreg.pickle(kind, lambda _: (_settle, (executor, os.getpid(), cause_file)))
    stand_in: type = kind(executor.__name__, (executor,), {})
    return stand_in


def _settle(executor: type, worker_pid: int, cause_file: Path) -> type:
    os.setsid()  # Ctrl-C at the terminal is for the worker, which needs its engine to drain
    os.dup2(2, 1)
    route_logs()
    if logs.wants_json():
        logs.use_json("worker")
    logging.getLogger("vllm").addHandler(_CauseNote(cause_file))
    threading.Thread(target=_follow, args=(worker_pid,), name="jetfarm-tether", daemon=True).start()
    return executor


def _follow(worker_pid: int) -> None:
    """Left alone, the core of a killed worker would hold its GPU for ever."""
    while os.getppid() == worker_pid:
        time.sleep(_WATCH_S)
    os.killpg(0, signal.SIGKILL)  # its own session: the core, and its processes for other GPUs


class _CauseNote(logging.Handler):
    """vLLM tells the worker only that the core has died. This leaves it the exception."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.ERROR)
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]):
            with contextlib.suppress(OSError):
                self._path.write_text(f"{type(error).__name__}: {error}", errors="replace")
