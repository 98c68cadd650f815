"""Runs a workload through a farm, by way of the command line alone."""

import json
import math
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.answers import Answers
from benchmarks.resident import PeakMemory, high_water_bytes
from benchmarks.workloads import MODEL, Row, Workload
from jetfarm.config import MIB
from jetfarm.errors import JetfarmError

JETFARM = (sys.executable, "-m", "jetfarm")
START_TIMEOUT_S = 1800
RUN_TIMEOUT_S = 3600
STOP_TIMEOUT_S = 60
STATUS_TRIES = 20
SOME_ROWS_FAILED = 3


@dataclass(frozen=True)
class Effort:
    """How far the engine's counters moved."""

    busy_s: float
    kernel_s: dict[str, float]  # by kind of work
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class FarmRun:
    answers: Answers
    failed_rows: int
    effort: Effort
    dtype: str
    ready_s: float
    weight_bytes: int
    kv_bytes: int
    worker_peak_bytes: int  # resident, since it started
    farm_peak_bytes: int  # resident during this run: every process of the farm, and the client


def new_tenant() -> str:
    """One who sees nothing of an earlier run: no stored result, no cached prefix and no answer to draft from."""
    return f"bench-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class Farm:
    home: Path
    ready_s: float
    pid: int

    def new_stem(self) -> Path:
        """For a run's files, which go when the farm does."""
        return self.home.with_name(secrets.token_hex(4))

    def command(self, *arguments: str | Path) -> float:
        """Run one as a new tenant. Returns for how many seconds it kept the engine busy."""
        before = _idle_worker(self.home)
        _command(*arguments, "--home", self.home, "--tenant", new_tenant())
        return float(_idle_worker(self.home)["busy_s"] - before["busy_s"])

    def run(self, workload: Workload, tenant: str = "") -> FarmRun:
        """All its rows at once, by default as a new tenant."""
        stem = self.new_stem()
        source, output, summary_path = map(stem.with_suffix, (".in.jsonl", ".out.jsonl", ".json"))
        workload.write(source)
        verb = ("score", "--model", workload.model) if workload.is_scoring else ("run",)
        where = ("--home", self.home, "--tenant", tenant or new_tenant())
        before, up = _idle_worker(self.home), psutil.Process(self.pid)
        with PeakMemory([up, *up.children(recursive=True)]) as memory:
            _command(*verb, source, "-o", output, "--summary", summary_path, *where, watch=memory)
        worker = _idle_worker(self.home)
        if worker["pid"] != before["pid"]:
            raise JetfarmError(f"The farm's worker died during {workload.name}.")
        summary = json.loads(summary_path.read_text("utf-8"))
        with output.open(encoding="utf-8") as lines:
            rows = [json.loads(line) for line in lines]
        if len(rows) != len(workload.rows):
            raise JetfarmError(f"The farm wrote {len(rows)} rows for the {len(workload.rows)} of {workload.name}.")
        answers = Answers(
            seconds=summary["seconds"],
            output_tokens=summary["completion_tokens"],
            cached_tokens=summary["cached_tokens"],
            texts=None if workload.is_scoring else [_text(row) for row in rows],
            scores=[row["logprobs"] for row in rows] if workload.is_scoring else None,
        )
        effort = Effort(
            kernel_s={kind: seconds - before["kernel_s"].get(kind, 0) for kind, seconds in worker["kernel_s"].items()},
            **{name: worker[name] - before[name] for name in ("busy_s", "drafted_tokens", "accepted_tokens")},
        )
        return FarmRun(
            answers,
            summary["failed"],
            effort,
            ready_s=self.ready_s,
            worker_peak_bytes=high_water_bytes(worker["pid"]),
            farm_peak_bytes=memory.peak_bytes,
            **{name: worker[name] for name in ("dtype", "weight_bytes", "kv_bytes")},
        )


@contextmanager
def standing_farm(
    *flags: str, model: str = MODEL, python: str = sys.executable, kv_bytes: int | None = None, config: str = ""
) -> Iterator[Farm]:
    """`flags` go to `jetfarm up`, which that Python runs. `config` is TOML."""
    with tempfile.TemporaryDirectory(prefix="jetfarm-bench-") as folder:
        home, config_path = Path(folder, "home"), Path(folder, "farm.toml")
        config += f"[worker]\nkv_cache_mb = {math.ceil(kv_bytes / MIB)}\n" if kv_bytes else ""
        config_path.write_text(config, "utf-8")
        with _up(home, python, ("--model", model, *flags, "--config", str(config_path))) as farm:
            yield farm


@contextmanager
def _up(home: Path, python: str, flags: tuple[str, ...]) -> Iterator[Farm]:
    options = ("--home", str(home), "--port", "0", "--nats-port", "0", *flags)
    command = [python, "-m", "jetfarm", "up", *options]
    log_path = home.with_name("up.log")
    started = time.perf_counter()
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=_environment()) as up,
    ):
        impatience = threading.Timer(START_TIMEOUT_S, up.terminate)
        impatience.start()
        try:
            if not any(line.strip() == b"ready" for line in up.stdout or ()):
                raise JetfarmError(f"The farm did not start:\n{log_path.read_text()[-2000:]}")
            impatience.cancel()
            yield Farm(home, time.perf_counter() - started, up.pid)
        finally:
            impatience.cancel()
            up.send_signal(signal.SIGINT)
            try:
                up.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                for process in psutil.Process(up.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                up.kill()


def _environment() -> dict[str, str]:
    # These would send the benchmark's jobs and bills to somebody's real farm.
    return {name: value for name, value in os.environ.items() if name not in ("JETFARM_NATS", "JETFARM_DB")}


def _command(*arguments: str | Path, watch: PeakMemory | None = None) -> str:
    pipe = subprocess.PIPE
    with subprocess.Popen([*JETFARM, *arguments], stdout=pipe, stderr=pipe, text=True, env=_environment()) as client:
        try:
            if watch:
                watch.add(psutil.Process(client.pid))
            output, errors = client.communicate(timeout=RUN_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise JetfarmError(f"`jetfarm {arguments[0]}` did not end in {RUN_TIMEOUT_S} s.") from None
        finally:
            client.kill()
    if client.returncode not in (0, SOME_ROWS_FAILED):
        raise JetfarmError(f"`jetfarm {arguments[0]}` failed:\n{errors[-2000:]}")
    return output


def _idle_worker(home: Path) -> Row:
    """A lease that still holds jobs may be older than the last result, and so may its counters."""
    for _ in range(STATUS_TRIES):
        workers: list[Row] = json.loads(_command("status", "--json", "--home", home))["workers"]
        if len(workers) == 1 and not workers[0]["running"]:
            return workers[0]
    raise JetfarmError(f"The farm should have one idle worker, and has these: {workers}")


def _text(line: Row) -> str | None:
    choices = ((line.get("response") or {}).get("body") or {}).get("choices")
    return choices[0]["message"]["content"] if choices else None
