"""One `jetfarm run` on a fresh farm, timed from its start to its exit, and then checked."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bulk import files
from benchmarks.load.jobs import MODEL
from benchmarks.load.overhead import Timing
from benchmarks.load.processes import MEASURE_S, ROOT, Failed, deployment
from jetfarm.broker import overview
from jetfarm.db import bills

SLOWEST_ROWS_PER_S = 500  # beyond which a large run is given up


@dataclass(frozen=True)
class Metered:
    seconds: float
    cpu_s: float
    peak_bytes: int


@dataclass(frozen=True)
class Measured:
    timing: Timing
    peak_bytes: int


async def metered(command: Sequence[str]) -> Metered:
    # A developer's own settings must not reach the run.
    env = {key: value for key, value in os.environ.items() if not key.startswith("JETFARM_")}
    meter = await asyncio.create_subprocess_exec(
        *(sys.executable, "-I", "-S", str(Path(__file__).with_name("meter.py")), *command),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        cwd=ROOT,
        env=env,
        start_new_session=True,
    )
    try:
        figures, log = await meter.communicate()
    finally:
        if meter.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(meter.pid, signal.SIGKILL)
    status, *rest = json.loads(figures) if figures else [meter.returncode]
    if status:
        raise Failed(f"The command ended with status {status}:\n{log.decode(errors='replace')[-2000:]}")
    return Metered(*rest)


async def measure(source: Path, rows: int) -> Measured:
    async with deployment() as farm:
        await farm.add_worker()
        processes = farm.processes
        output, summary = processes.folder / f"out{source.suffix}", processes.folder / "summary.json"
        command = [sys.executable, "-m", "jetfarm", "run", str(source), "-o", str(output), f"--summary={summary}"]
        command += [f"--model={MODEL}", f"--prompt={files.PROMPT}", f"--max-tokens={files.SHAPE.answer}"]
        command += [f"--nats={processes.url}", f"--home={processes.folder / 'home'}"]

        before = processes.cpu_s()
        run = await processes.watching(metered(command), "the command", max(MEASURE_S, rows / SLOWEST_ROWS_PER_S))
        await processes.watching(overview.wait_until_billed(farm.operator, MEASURE_S), "the billing")
        cpu_s = {name: now - before[name] for name, now in processes.cpu_s().items()} | {"client": run.cpu_s}

        expected = (rows, rows * files.SHAPE.answer)
        (billed,) = bills.usage(farm.db, None)
        if (billed.jobs, billed.completion_tokens) != expected:
            raise Failed(f"{rows:,} rows of {files.SHAPE.answer} tokens each were billed as {billed}.")
        summed = json.loads(summary.read_text())
        if (summed["rows"], summed["completion_tokens"]) != expected:
            raise Failed(f"{rows:,} rows of {files.SHAPE.answer} tokens each were summed up as {summed}.")
        await asyncio.to_thread(files.check_output, output, rows)
    cpu_us = {name: spent / rows * 1e6 for name, spent in cpu_s.items()}
    return Measured(Timing(rows / run.seconds, cpu_us), run.peak_bytes)
