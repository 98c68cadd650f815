"""Runs one model's workloads through farms that take turns, so that the host's slow spells fall on all alike."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

import psutil

from benchmarks.answers import Answers
from benchmarks.farm_side import Effort, Farm, FarmRun, new_tenant
from benchmarks.harness import progress
from benchmarks.speed.plan import Trial
from benchmarks.speed.record import Record, label
from benchmarks.workloads import Workload
from jetfarm.errors import JetfarmError


class Farms:
    """Each side's farm starts when it is first needed, and stands idle between its turns."""

    def __init__(self, start: Callable[[str], AbstractContextManager[Farm]]) -> None:
        self._start = start
        self._standing: dict[str, tuple[Farm, ExitStack]] = {}

    def __getitem__(self, side: str) -> Farm:
        if side not in self._standing:
            stack = ExitStack()
            self._standing[side] = stack.enter_context(self._start(side)), stack
        return self._standing[side][0]

    def stop(self, side: str) -> None:
        if standing := self._standing.pop(side, None):
            standing[1].close()

    def keep_only(self, sides: set[str]) -> None:
        for side in self._standing.keys() - sides:
            self.stop(side)


def run_trial(trial: Trial, workload: Workload, farms: Farms, record: Record) -> None:
    """The order is reversed after each piece: A B, B A. A side that fails is left out, and the others go on."""
    pieces = [replace(workload, rows=[row]) for row in workload.rows] if workload.one_at_a_time else [workload]
    order = list(trial.sides)
    for _ in range(trial.rounds):
        tenants = {side: new_tenant() for side in order}
        runs: dict[str, list[FarmRun]] = {side: [] for side in order}
        for piece in pieces:
            for side in order.copy():
                name = label(trial.workload, side)
                try:
                    runs[side].append(farms[side].run(piece, tenants[side]))
                    progress(f"jetfarm, {name}: {runs[side][-1].answers.seconds:.2f} s")
                except (JetfarmError, OSError, psutil.Error) as error:
                    progress(f"jetfarm, {name}: {error}")
                    record.failures[name] = str(error)
                    record.farm.pop(name, None)
                    farms.stop(side)
                    order.remove(side)
            order.reverse()
        for side in order:
            record.farm.setdefault(label(trial.workload, side), []).append(_joined(runs[side]))


def _joined(runs: list[FarmRun]) -> FarmRun:
    if len(runs) == 1:
        return runs[0]
    answers = Answers(
        seconds=sum(run.answers.seconds for run in runs),
        output_tokens=sum(run.answers.output_tokens for run in runs),
        cached_tokens=sum(run.answers.cached_tokens for run in runs),
        texts=[text for run in runs for text in run.answers.texts or ()],
    )
    effort = Effort(
        busy_s=sum(run.effort.busy_s for run in runs),
        kernel_s={kind: sum(run.effort.kernel_s.get(kind, 0) for run in runs) for kind in runs[-1].effort.kernel_s},
        drafted_tokens=sum(run.effort.drafted_tokens for run in runs),
        accepted_tokens=sum(run.effort.accepted_tokens for run in runs),
    )
    failed_rows, peak_bytes = sum(run.failed_rows for run in runs), max(run.farm_peak_bytes for run in runs)
    return replace(runs[-1], answers=answers, effort=effort, failed_rows=failed_rows, farm_peak_bytes=peak_bytes)
