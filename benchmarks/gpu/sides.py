"""Each engine's seconds for each case. All get the same token ids and temperatures, and do not speculate."""

import asyncio
import contextlib
import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.cases import SLOTS, WARM_UP, Case, Llama
from benchmarks.gpu.peak import wait_for
from jetfarm.protocol.bodies import parse_body
from jetfarm.workers.engines.interface import EngineFailed, EngineOptions, Request
from jetfarm.workers.engines.torch.engine import TorchEngine

_BATCH_TOKENS = 163_840  # for transformers, at first: 21 GB of keys and values


@dataclass(frozen=True)
class Setting:
    folder: Path
    model: Llama
    cases: Sequence[Case]
    device: torch.device
    dtype: str


def time_jetfarm(setting: Setting, quantize: str | None) -> dict[str, float]:
    """From the submission of a case's jobs to the last of their outputs, text included."""
    options = EngineOptions(
        str(setting.folder),
        setting.dtype,
        str(setting.device),
        speculation="off",
        slots=SLOTS,
        threads=torch.get_num_threads(),
        quantize=quantize,
    )
    engine, ids = TorchEngine(options), itertools.count()

    async def seconds(case: Case) -> float:
        fields = {"temperature": case.temperature, "max_tokens": case.output_tokens}
        bodies = (
            parse_body("completion", {"prompt": each, **fields}) for each in case.prompts(setting.model.vocabulary)
        )
        requests = [Request(next(ids), "bench", 2, body) for body in bodies]
        started_s, done, tokens = time.perf_counter(), 0, 0
        engine.submit(requests)
        while done < case.jobs:
            for output in await engine.outputs():
                if output.error:
                    raise EngineFailed(f"A job of the case {case.name!r} failed: {output.error.message}")
                done += output.done
                tokens += sum(len(chunk.token_ids) for chunk in output.chunks)
        if tokens != case.jobs * case.output_tokens:
            raise EngineFailed(f"The case {case.name!r} gave {tokens:,} tokens, not all that were asked for.")
        return time.perf_counter() - started_s

    async def all_cases() -> dict[str, float]:
        return {case.name: await seconds(case) for case in (WARM_UP, *setting.cases)}

    with contextlib.closing(engine):
        return asyncio.run(all_cases())


def time_transformers(setting: Setting) -> dict[str, float]:
    """`generate` on one batch, as large as fits, scaled to all of the case's jobs. They are equally long."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        setting.folder,
        dtype=getattr(torch, setting.dtype),
        use_kernels=False,  # they come over the network
    )
    model.to(setting.device)

    def seconds(case: Case, jobs: int) -> float:
        prompts = torch.tensor(case.prompts(setting.model.vocabulary)[:jobs], device=setting.device)
        sampling = {"do_sample": True, "temperature": case.temperature, "top_k": 0} if case.temperature else {}
        wait_for(setting.device)
        started_s = time.perf_counter()
        model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=case.output_tokens, **sampling)
        wait_for(setting.device)
        return (time.perf_counter() - started_s) * case.jobs / jobs

    measured: dict[str, float] = {}
    for case in (WARM_UP, *setting.cases):
        jobs = min(case.jobs, _BATCH_TOKENS // (case.prompt_tokens + case.output_tokens))
        while jobs and case.name not in measured:
            with contextlib.suppress(torch.OutOfMemoryError):
                measured[case.name] = seconds(case, jobs)
            jobs //= 2
    return measured


def time_vllm(setting: Setting, python: str, limit_s: float) -> dict[str, float]:
    """The cases that it finished in time."""
    report = setting.folder / "vllm.json"
    command = [python, "-m", "benchmarks.gpu.vllm_run", str(setting.folder), setting.dtype, str(report)]
    quiet = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    process = subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=os.environ | quiet, stdout=sys.stderr, start_new_session=True
    )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(limit_s)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its engine is a further process, which holds the card's memory
        process.wait()
    measured: dict[str, float] = json.loads(report.read_text()) if report.exists() else {}
    return measured


def free_memory() -> None:
    gc.unfreeze()  # the first engine froze what its start-up made, and so its memory on the card
    gc.collect()
    torch.cuda.empty_cache()
