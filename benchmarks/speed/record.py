"""All that a run measured. It holds no verdict: those, the tables and the chart are derived from it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from benchmarks.answers import Answers
from benchmarks.farm_side import FarmRun
from benchmarks.floor import Floor
from benchmarks.vllm_side import VllmRun
from jetfarm.errors import JetfarmError


@dataclass(frozen=True)
class Setup:
    cpu: str
    cores: int
    vnni: bool
    best_dtype: str
    dtype: str
    seed: int
    quick: bool = False


@dataclass
class Record:
    setup: Setup
    parts: list[str]
    flops_per_s: float = 0.0
    large_parameters: int = 0
    vllm_package: str = ""
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # vLLM's sessions, on request
    # Why something was not measured, under a session's name or `label(workload, side)`.
    failures: dict[str, str] = field(default_factory=dict)
    floors: dict[str, Floor] = field(default_factory=dict)  # by workload
    scored_tokens: dict[str, int] = field(default_factory=dict)  # by workload
    farm: dict[str, list[FarmRun]] = field(default_factory=dict)  # a run for each round, by `label(workload, side)`
    vllm: dict[str, VllmRun] = field(default_factory=dict)  # by session

    def runs(self, workload: str, side: str) -> list[FarmRun]:
        return self.farm.get(label(workload, side), [])

    def median(self, workload: str, side: str = "default") -> FarmRun | None:
        """Of an even number, the slower."""
        runs = sorted(self.runs(workload, side), key=lambda run: run.answers.seconds)
        return runs[len(runs) // 2] if runs else None

    def fastest(self, workload: str, side: str) -> FarmRun | None:
        return min(self.runs(workload, side), key=lambda run: run.answers.seconds, default=None)

    def peers(self, workload: str) -> dict[str, Answers]:
        """By session."""
        return {name: run.answers[workload] for name, run in self.vllm.items() if workload in run.answers}


def label(workload: str, side: str) -> str:
    return f"{workload}, {side}"


def load(paths: list[Path]) -> Record:
    """Later records replace what they measured again, so that one failed part need not cost a whole run."""
    whole, *later = map(_read, paths)
    for path, record in zip(paths[1:], later, strict=True):
        if record.setup != whole.setup:
            raise JetfarmError(f"{path} and {paths[0]} differ in machine, dtype, seed or size. Show them one by one.")
        whole.parts = list(dict.fromkeys(whole.parts + record.parts))
        whole.notes.append(f"From a later run: {', '.join(record.parts)}.")
        whole.large_parameters = whole.large_parameters or record.large_parameters
        whole.skipped = [name for name in whole.skipped if name not in record.vllm]
        measured = record.farm.keys() | record.vllm.keys()
        whole.failures = {name: why for name, why in whole.failures.items() if name not in measured} | record.failures
        whole.floors = record.floors | whole.floors  # the heading gives the first run's matrix speed
        whole.scored_tokens |= record.scored_tokens
        whole.farm |= record.farm
        for name, run in record.vllm.items():
            whole.vllm[name] = replace(run, answers=whole.vllm.get(name, run).answers | run.answers)
    return whole


def _read(path: Path) -> Record:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError) as error:
        raise JetfarmError(f"Cannot read {path}: {error}. Give a record that `make bench` wrote.") from error
