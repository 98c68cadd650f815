"""Runs vLLM's offline API, in its own venv, at the best settings that we know."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.answers import Answers
from benchmarks.datasets import CACHE
from benchmarks.workloads import Row, Workload
from jetfarm.errors import JetfarmError
from jetfarm.workers.engines import host

HERE = Path(__file__).resolve().parent
SESSION_TIMEOUT_S = 3600  # for each repeat

SETTINGS = {
    "kv_cache_memory_bytes": 4 * 2**30,  # room for any workload, so nothing is evicted or preempted
    "enable_prefix_caching": True,
    # Only whole blocks are shared, and the default is 128 tokens. 32 is the least that its CPU kernels are
    # tuned for. It matters most in scoring, where every token that is computed again also passes the head.
    "block_size": 32,
    # The rows' own parameters, and no sampling defaults from the model, as in the farm.
    "generation_config": "vllm",
    "max_model_len": -1,  # the model's own, or as much of it as the KV cache holds
    # max_num_batched_tokens and max_num_seqs keep their defaults, 4096 and 256: a smaller budget is no faster.
}
ENVIRONMENT = {
    # In one process vLLM starts in under half the time, and its front end takes no core from its engine.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # No network probe and no telemetry during start-up.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


@dataclass(frozen=True)
class VllmRun:
    settings: Row
    startup_s: float
    answers: dict[str, Answers]  # by workload


class Vllm:
    """Installs what is missing. `handicaps` names whatever vLLM has to do without."""

    def __init__(self) -> None:
        installer = [sys.executable, str(HERE.parent / "scripts" / "install_vllm.py")]
        installed = subprocess.run(installer, stdout=subprocess.PIPE, text=True)
        if installed.returncode:
            raise JetfarmError("There is no vLLM to compare with.")
        self.python = Path(installed.stdout.strip())
        venv = self.python.parents[1]
        self.package = next(venv.glob("lib/*/site-packages/vllm*.dist-info")).stem
        # vLLM's makers recommend both: a faster allocator, and Intel's OpenMP runtime.
        libraries = {name: host.find_library(name, venv) for name in host.FAST_LIBRARIES}
        self.handicaps = [f"vLLM ran without {name}, which may slow it." for name, at in libraries.items() if not at]
        self._environment = {
            **os.environ,
            **ENVIRONMENT,
            # In one process vLLM leaves its threads to OpenMP: one for each core, and none kept idle.
            "OMP_NUM_THREADS": str(host.physical_cores()),
            "LD_PRELOAD": ":".join(filter(None, libraries.values())),
            "PATH": os.pathsep.join([str(self.python.parent), *os.get_exec_path()]),
        }

    def has(self, package: str) -> bool:
        return any(self.python.parents[1].glob(f"lib/*/site-packages/{package}"))

    def run(self, name: str, workloads: list[Workload], dtype: str, repeats: int, **changes: object) -> VllmRun:
        """One process for workloads of one model. `changes` go over SETTINGS, and None leaves vLLM its default."""
        chosen = {"model": workloads[0].model, "dtype": dtype, **SETTINGS, **changes}
        settings = {key: value for key, value in chosen.items() if value is not None}
        log_path = CACHE / f"vllm-{name}.log"
        with tempfile.TemporaryDirectory(prefix="jetfarm-vllm-") as folder, log_path.open("w") as log:
            plan, report = Path(folder, "plan.json"), Path(folder, "report.json")
            steps = {"settings": settings, "workloads": list(map(asdict, workloads)), "repeats": repeats}
            plan.write_text(json.dumps(steps | {"launched_s": time.time()}), "utf-8")
            # -P keeps this folder off the import path, where our datasets.py would hide the package of that name.
            command = [str(self.python), "-P", str(HERE / "vllm_session.py"), str(plan), str(report)]
            with subprocess.Popen(command, env=self._environment, stdout=log, stderr=log, process_group=0) as session:
                try:
                    with suppress(subprocess.TimeoutExpired):
                        session.wait(SESSION_TIMEOUT_S * repeats)
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(session.pid, signal.SIGKILL)
            if not report.exists():
                errors = re.findall(r"\w+Error\b.*", log_path.read_text(errors="replace"))
                cause = errors[-1][:300] if errors else f"status {session.returncode}"
                raise JetfarmError(f"vLLM failed ({cause}). Its log is {log_path}.")
            found = json.loads(report.read_text("utf-8"))
        answers = {name: Answers(**fields) for name, fields in found["workloads"].items()}
        return VllmRun(settings, found["startup_s"], answers)
