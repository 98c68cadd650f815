"""Writes the model, and times each side in turn."""

import importlib.util
import logging
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from benchmarks.gpu import cases, sides
from benchmarks.gpu.model import write_model
from benchmarks.gpu.peak import measure_peak
from benchmarks.gpu.report import Side, print_report
from jetfarm.workers.engines.interface import EngineFailed

_VLLM_LIMIT_S = 240  # which leaves the others six minutes of ten
_QUANTISED_BYTES = {"int8": 8.5 / 8, "int4": 4.5 / 8}
_CARD_BYTES = 22 * 10**9


def run(tiny: bool, quantizations: Sequence[str], vllm_python: str | None, scratch: Path) -> None:
    model, chosen = (cases.TINY_LLAMA, cases.TINY_CASES) if tiny else (cases.LLAMA_8B, cases.CASES)
    device, dtype_name = torch.device("cpu" if tiny else "cuda:0"), "float32" if tiny else "bfloat16"
    dtype, started_s = getattr(torch, dtype_name), time.monotonic()
    needed = (model.layer_weights + 2 * model.head_weights) * dtype.itemsize
    if not scratch.is_dir() or shutil.disk_usage(scratch).free < needed * 1.05:
        sys.exit(
            f"{scratch} is no folder with room for the model's {needed / 1e9:.1f} GB. Name another with --scratch."
        )
    if not tiny and (free := torch.cuda.mem_get_info(device)[0]) < _CARD_BYTES:
        sys.exit(
            f"The GPU has {free / 1e9:.0f} GB free, and an 8B model needs {_CARD_BYTES / 1e9:.0f}. Use a larger one."
        )
    if not tiny and not vllm_python and importlib.util.find_spec("vllm"):
        vllm_python = sys.executable
    if tiny:
        torch.set_num_threads(1)  # more would only wait for each other
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jetfarm.workers.engines.torch.gpu").setLevel(logging.INFO)  # says which stages are in use

    def announce(stage: str) -> None:
        sides.free_memory()
        print(f"{time.monotonic() - started_s:4.0f} s  {stage}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory(dir=scratch, prefix="jetfarm-bench-") as folder:
        setting, ours, others = sides.Setting(Path(folder), model, chosen, device, dtype_name), [], []
        announce("Measuring the peak, and writing the model")
        peak = measure_peak(device, dtype)
        write_model(setting.folder, model, dtype, device)
        if vllm_python:
            announce("vLLM")
            others.append(Side("vLLM", sides.time_vllm(setting, vllm_python, _VLLM_LIMIT_S), dtype.itemsize))
        announce("transformers")
        others.append(Side("transformers", sides.time_transformers(setting), dtype.itemsize))
        for quantize in (None, *quantizations):
            name = f"jetfarm {quantize}" if quantize else "jetfarm"
            announce(name)
            try:
                seconds = sides.time_jetfarm(setting, quantize)
            except EngineFailed as error:
                sys.exit(str(error))
            ours.append(Side(name, seconds, _QUANTISED_BYTES[quantize] if quantize else dtype.itemsize))
        announce("Done")
    where = "A tiny Llama on the CPU" if tiny else f"An 8B Llama on one {torch.cuda.get_device_name(device)}"
    print(f"{where}, {dtype_name}, torch {torch.__version__}, transformers {transformers.__version__}.")
    print_report(setting, peak, dtype.itemsize, ours[0], [*ours[1:], *others])
    if not tiny and not vllm_python:
        print("vLLM is not installed here. --vllm-python names a Python that has it.")
