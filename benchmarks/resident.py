"""The resident memory of other processes."""

import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

SAMPLE_S = 0.2


def high_water_bytes(pid: int) -> int:
    """The most that a process has ever held, as Linux records it. Elsewhere, what it holds now."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return _resident_bytes(psutil.Process(pid))


class PeakMemory:
    """The most that some processes held together during a block."""

    def __init__(self, processes: list[psutil.Process]) -> None:
        self.peak_bytes = 0
        self._processes = processes
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def add(self, process: psutil.Process) -> None:
        self._processes.append(process)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not self._done.is_set():
            self.peak_bytes = max(self.peak_bytes, sum(map(_resident_bytes, self._processes)))
            self._done.wait(SAMPLE_S)


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
