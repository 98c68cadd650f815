"""A run's progress: a bar on a terminal, and otherwise a plain line now and then."""

import asyncio
import time
from collections import deque
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jetfarm.ingest.bulk.attempt import Attempt
from jetfarm.ingest.bulk.tally import Tally
from jetfarm.protocol.money import money_text

REDRAW_S = 0.25
PLAIN_LINE_S = 5.0
SLOWEST_PLAIN_LINE_S = 60.0  # the gaps grow to this, so that a long run's log stays short
RECENT_S = 60.0


class Speed:
    """Over the last minute, so that earlier tries and a long sleep do not count."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int, int]] = deque()

    def note(self, now_s: float, tally: Tally) -> None:
        self._samples.append((now_s, tally.done, tally.prompt_tokens + tally.completion_tokens))
        while now_s - self._samples[0][0] > RECENT_S:
            self._samples.popleft()

    def describe(self, tally: Tally) -> str:
        seconds, rows, tokens = (last - first for first, last in zip(self._samples[0], self._samples[-1], strict=True))
        left = duration((tally.rows - tally.done) * seconds / rows) if rows else "unknown time"
        failed = f", {tally.failed:,} failed" * bool(tally.failed)
        return (
            f"{tally.done:,}/{tally.rows:,} rows{failed}, {tokens / (seconds or 1):,.0f} tokens/s, "
            f"cost {money_text(tally.cost_nanos)}, {left} left"
        )


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min {rest} s" if minutes else f"{rest} s"


class Display:
    def __init__(self, console: Console, run: Attempt) -> None:
        self._console = console
        self._run = run
        self._speed = Speed()
        self._closed = False
        columns = (BarColumn(20), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns,
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed and not self._bar.disable:
            self._bar.stop()
        self._closed = True

    async def keep_showing(self) -> None:
        task, gap_s = self._bar.add_task("", total=None), PLAIN_LINE_S
        due_s = time.monotonic() + gap_s
        while True:
            await asyncio.sleep(REDRAW_S)
            if self._closed:
                return
            text, done = self._state()
            if not self._bar.disable:
                total = None if done is None else self._run.tally.rows
                # Hidden while a farm starts, whose processes write to the same terminal.
                shown = self._run.stage != "starting"
                self._bar.update(task, description=text, completed=done, total=total, visible=shown, refresh=True)
            elif time.monotonic() >= due_s:
                self._console.print(text)
                gap_s = min(gap_s * 1.2, SLOWEST_PLAIN_LINE_S)
                due_s = time.monotonic() + gap_s

    def _state(self) -> tuple[str, int | None]:
        run, tally = self._run, self._run.tally
        match run.stage:
            case "reading":
                return f"Reading: {tally.rows:,} rows", None
            case "sorting":
                return f"Sorting {tally.rows:,} rows by prefix", None
            case "starting":
                return "Waiting for the farm to start", None
            case "resuming":
                return "Taking in what earlier tries have done", None
            case "running":
                self._speed.note(time.monotonic(), tally)
                return self._speed.describe(tally), tally.done
            case "writing":
                return f"Writing: {run.rows_written:,}/{tally.rows:,} rows", run.rows_written
