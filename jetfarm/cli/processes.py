"""Child processes that are restarted when they die, and never outlive this one."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Self

log = logging.getLogger(__name__)

POLL_S = 0.02
FIRST_RESTART_S = 0.5
SLOWEST_RESTART_S = 30.0
STEADY_S = 60.0  # a child that lived this long starts its back-off afresh


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        group: int,
        final_status: int | None,
        fds: Sequence[int] = (),
    ) -> None:
        self.name = name
        self._final_status = final_status
        self._command, self._env, self._group, self._fds = command, env, group, fds
        self._pause_s = FIRST_RESTART_S
        self._restart_s: float | None = None
        self._start()

    def _start(self) -> None:
        self._started_s = time.monotonic()
        self.process = subprocess.Popen(
            self._command,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            process_group=self._group,
            pass_fds=self._fds,
        )

    @property
    def fate(self) -> str | None:
        """How it ended, if it has."""
        status = self.process.poll()
        if status is None or status >= 0:
            return None if status is None else f"exited with status {status}"
        hint = ", which the system sends when memory runs out" if status == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{hint}"

    @property
    def retired(self) -> bool:
        """Whether it ended with the status which says that starting again would not help."""
        return self._final_status is not None and self.process.poll() == self._final_status

    def revive(self) -> None:
        """Restart it if it is dead and has waited out its back-off."""
        now_s = time.monotonic()
        if self._restart_s is None and self.fate:
            if now_s - self._started_s > STEADY_S:
                self._pause_s = FIRST_RESTART_S
            log.warning("The %s %s. It restarts in %g s.", self.name, self.fate, self._pause_s)
            self._restart_s = now_s + self._pause_s
            self._pause_s = min(self._pause_s * 2, SLOWEST_RESTART_S)
        elif self._restart_s is not None and now_s >= self._restart_s:
            self._restart_s = None
            self._start()


class Family:
    """The children share a process group of their own, so that the terminal's Ctrl-C reaches only the parent.

    A shell in that group waits on a pipe from the parent, and kills the group when the pipe closes. That holds
    even if the parent gets SIGKILL, on Linux and macOS alike.
    """

    def __enter__(self) -> Self:
        self.children: list[Child] = []
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._reaper.pid, signal.SIGKILL)
        self._reaper.communicate()
        for child in self.children:
            child.process.wait()

    def start(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        final_status: int | None = None,
        fds: Sequence[int] = (),
    ) -> Child:
        """It inherits the open files `fds`, each time that it starts."""
        self.children.append(Child(name, command, env, self._reaper.pid, final_status, fds))
        return self.children[-1]

    async def supervise(self) -> None:
        while True:
            await asyncio.sleep(0.2)
            for child in list(self.children):
                fate = child.fate  # asked once, or a child that ends just now could slip past `retired`
                if child.retired:
                    log.warning("The %s is not restarted, since its settings are wrong.", child.name)
                    self.children.remove(child)
                elif fate:
                    child.revive()


async def stop(children: Sequence[Child], number: int, wait_s: float, hurry: asyncio.Event | None = None) -> None:
    """Signal them and wait a while. Whatever is left dies with its family."""
    for child in children:
        child.process.send_signal(number)
    await wait(children, wait_s, hurry)


async def wait(children: Sequence[Child], wait_s: float, hurry: asyncio.Event | None = None) -> None:
    deadline_s = time.monotonic() + wait_s
    while (
        not all(child.fate for child in children) and time.monotonic() < deadline_s and not (hurry and hurry.is_set())
    ):
        await asyncio.sleep(POLL_S)
