"""Start-up on a card: give a runner each stage that passes its check, and size the cache from what is left."""

import contextlib
import importlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch

from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.torch import memory, sizing
from jetfarm.workers.engines.torch.alarm import DEPTHS
from jetfarm.workers.engines.torch.attention import Shape
from jetfarm.workers.engines.torch.families import WITH_EXPERTS
from jetfarm.workers.engines.torch.gpu.runner import GpuRunner, on
from jetfarm.workers.engines.torch.gpu.step import blank
from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.picking import Picker
from jetfarm.workers.engines.torch.runner import Runner

log = logging.getLogger(__name__)

_SKIP = "JETFARM_GPU_SKIP"
# What each stage is called, and what happens without it.
_STAGES = {
    "kernels": ("Triton kernels", "attention runs in plain torch, several times slower"),
    "fused": ("fused layers", "the model runs in transformers' own, which are slower"),
    "graphs": ("CUDA graphs", "each kernel is launched on its own, which slows small steps"),
    "sampling": ("sampling kernels", "noise is drawn in plain torch, which slows steps above temperature 0"),
}
_TRIAL_PAGES = 64
_SAMPLING_PIECES = 6  # the sampler's temporaries, in pieces of logits
_REFERENCE_BYTES = 3 << 30  # the reference attention's
_TRITON_ADVICE = "They need Triton, a C compiler and Python's headers, and a card of compute capability 8 or more."


def make_runner(
    model: Any, shape: Shape, hardware: Hardware, pages: int, max_rows: int, exact: bool
) -> tuple[Runner, int]:
    """The runner for this hardware, and the pages of its cache.

    On a card those may be fewer than `pages`, unless that size is `exact`. So of several models, load the large last.
    """
    if not _takes_gpu_path(hardware):
        return Runner(model, shape, hardware, pages, max_rows), pages
    skipped = _skipped()
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # its default until 3.10, of which 3.9 warns
    if hardware.dtype == torch.float32:
        torch.set_float32_matmul_precision("highest")  # no TF32
    with on(hardware.device):
        runner = _build(model, shape, hardware, max_rows, skipped)
        pages = sizing.pages_that_fit(pages, exact, _spare_bytes(runner), shape.page_bytes(hardware.dtype))
        captured = runner.graphs is not None
        runner.resize(pages)
        torch.cuda.empty_cache()  # of the trial's graphs, since nothing can be freed during a capture
        if captured:
            with _stage("graphs"):
                runner.graphs = runner.capture()
    log.info("GPU stages in use: %s.", ", ".join(stages_of(runner)) or "none")
    return runner, pages


def stages_of(runner: Runner) -> list[str]:
    """Those that are in use."""
    used = (runner.kernels, runner.fused, runner.graphs, runner.picker) if isinstance(runner, GpuRunner) else ()
    return [name for name, stage in zip(_STAGES, used, strict=False) if stage]


def picker_of(runner: Runner) -> Picker | None:
    """The sampling stage, if it is in use."""
    return runner.picker if isinstance(runner, GpuRunner) else None


def _takes_gpu_path(hardware: Hardware) -> bool:
    return hardware.device.type == "cuda"


def _skipped() -> set[str]:
    skipped = {name.strip() for name in os.environ.get(_SKIP, "").split(",")} - {""}
    if unknown := sorted(skipped - set(_STAGES)):
        raise Misconfigured(f"{_SKIP} names {unknown[0]!r}, which is not one of: {', '.join(_STAGES)}.")
    return skipped


def _build(model: Any, shape: Shape, hardware: Hardware, max_rows: int, skipped: set[str]) -> GpuRunner:
    """A runner with a small cache. Its graphs serve to be checked and to take the memory that the final ones will."""
    if hardware.quantize:
        runner = _quantised(model, shape, hardware, max_rows)
    else:
        runner = GpuRunner(model, shape, hardware, _TRIAL_PAGES, max_rows)
    if "kernels" not in skipped:
        with _stage("kernels"):
            from jetfarm.workers.engines.torch.gpu import checks
            from jetfarm.workers.engines.torch.gpu.attention import TritonAttention

            checks.check_attention(shape, hardware.dtype, hardware.device)
            runner.kernels = TritonAttention(shape, runner.attention.cache, max_rows)
    if runner.kernels and runner.joined and "fused" not in skipped:
        with _stage("fused"):
            checks.check_fused(runner)
            runner.fused = True
    if runner.kernels and "graphs" not in skipped:
        with _stage("graphs"):
            graphs = runner.capture()
            checks.check_graphs(runner, graphs)
            runner.graphs = graphs
    if runner.kernels and "sampling" not in skipped:
        with _stage("sampling"):
            from jetfarm.workers.engines.torch.gpu.kernels.sampling import pick

            checks.check_sampling(hardware.device)
            runner.picker = pick
    return runner


def _quantised(model: Any, shape: Shape, hardware: Hardware, max_rows: int) -> GpuRunner:
    """There is nothing to fall back on: the memory was counted for quantised weights."""
    refusal, way_out = f"--quantize {hardware.quantize} cannot run on {hardware.device}", "Leave --quantize out"
    if model.config.model_type in WITH_EXPERTS:
        raise Misconfigured(f"{refusal}: a mixture of experts is quantised only on a CPU. {way_out}.")
    try:
        checks = importlib.import_module("jetfarm.workers.engines.torch.gpu.checks")
    except ImportError as error:
        raise Misconfigured(f"{refusal}: {_cause(error)}. {way_out}, or install Triton.") from error
    runner = GpuRunner(model, shape, hardware, _TRIAL_PAGES, max_rows)
    try:
        checks.check_products(runner)
    except Exception as error:  # Triton's compiler, the C compiler and the driver each have their own kinds
        raise Misconfigured(f"{refusal}: its kernels failed: {_cause(error)}. {_TRITON_ADVICE} {way_out}.") from error
    return runner


@contextlib.contextmanager
def _stage(name: str) -> Iterator[None]:
    """Turns a stage's failure into a warning."""
    title, loss = _STAGES[name]
    try:
        yield
    except Exception as error:  # Triton's compiler, the C compiler and the driver each have their own kinds
        log.debug("The %s failed", title, exc_info=True)
        try:
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()
        except RuntimeError:  # after a bad access, the card takes no more work from this process
            raise Misconfigured(
                f"The {title} crashed on this card: {_cause(error)}. Start again with {_SKIP}={name}."
            ) from error
        advice = f" {_TRITON_ADVICE}" if name == "kernels" else ""
        log.warning("The %s failed their start-up check (%s), so %s.%s", title, _cause(error), loss, advice)


def _cause(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:200].rstrip('.')}"


def _spare_bytes(runner: GpuRunner) -> int:
    """What is free beside the weights, buffers and graphs, less what the largest steps will take."""
    working = _step_bytes(runner) + _SAMPLING_PIECES * runner.logit_bytes
    torch.cuda.empty_cache()
    return memory.available_bytes(runner.device) - DEPTHS * working


def _step_bytes(runner: GpuRunner) -> int:
    """The temporaries of a full step, measured by running one."""
    device = runner.device
    if device.type != "cuda":
        return 0
    if not runner.kernels:
        widest: int = getattr(runner.config, "intermediate_size", None) or 4 * runner.config.hidden_size
        return _REFERENCE_BYTES + 8 * runner.max_rows * widest * runner.dtype.itemsize
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    runner.run(blank(runner.max_rows, device))
    return 2 * (torch.cuda.max_memory_allocated(device) - before)  # the allocator leaves gaps
