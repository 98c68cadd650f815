"""Start-up: size the engine for this machine, load the model, and warm it up."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from jetfarm.workers.engines.interface import Capacity, EngineOptions, Misconfigured
from jetfarm.workers.engines.prompts import Bounds
from jetfarm.workers.engines.torch import memory, sizing, warm_up
from jetfarm.workers.engines.torch.checkpoint import Checkpoint
from jetfarm.workers.engines.torch.core import Core
from jetfarm.workers.engines.torch.gpu.start import make_runner, picker_of
from jetfarm.workers.engines.torch.hardware import choose_hardware
from jetfarm.workers.engines.torch.loading import loading_dtype, needed_bytes
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, PagePool
from jetfarm.workers.engines.torch.runner import Runner
from jetfarm.workers.engines.torch.sampling import Sampler
from jetfarm.workers.engines.torch.scheduler import Scheduler, Sequence
from jetfarm.workers.engines.torch.speculation.controller import Controller
from jetfarm.workers.engines.torch.speculation.costs import CostCurve
from jetfarm.workers.engines.torch.speculation.draft_model import PASS_ROWS, DraftModel
from jetfarm.workers.engines.torch.speculation.loading import DraftCheckpoint
from jetfarm.workers.engines.torch.speculation.speculator import Speculator

_TOUCHING_S, _DECODER_TOUCHING_S = 1.5, 15.0
# Between two tokens of an interactive stream, other work runs for this many times the fixed cost of a step.
_PACE = 8
_FEWEST_SHORT_ROWS = 144


@dataclass(frozen=True, slots=True)
class Parts:
    core: Core
    tokenizer: Any
    bounds: Bounds
    end_tokens: frozenset[int]
    capacity: Capacity
    threads: int
    kernel_seconds: Callable[[], dict[str, float]]  # by kind of work, the warm-up included


def assemble(options: EngineOptions) -> Parts:
    check_options(options)
    hardware = choose_hardware(options)
    torch.set_num_threads(hardware.threads)
    checkpoint = Checkpoint(options.model)
    parameters, tokenizer = checkpoint.count_parameters(), checkpoint.load_tokenizer()
    weight_bytes, small = needed_bytes(checkpoint, hardware, parameters), None
    if options.draft_model is not None:
        small = DraftCheckpoint.of(options, hardware, checkpoint, tokenizer, weight_bytes)
    draft_weight_bytes, draft_kv_bytes = (small.weight_bytes, small.kv_bytes) if small else (0, 0)
    pages = sizing.cache_pages(options, checkpoint, hardware, parameters, draft_weight_bytes + draft_kv_bytes)
    draft = small.load(checkpoint.config.vocab_size) if small else None  # first, since it is quick to fail
    model = checkpoint.load_model(loading_dtype(checkpoint, hardware))
    speculating, on_gpu = options.speculation == "auto", hardware.device.type == "cuda"
    step_tokens = sizing.step_tokens(hardware, parameters)
    with torch.inference_mode():
        max_rows, exact = step_tokens + options.slots, options.kv_cache_bytes is not None
        runner, pages = make_runner(model, checkpoint.shape, hardware, pages, max_rows, exact)
        kv_tokens = (pages - 1) * PAGE_TOKENS  # a lone sequence needs one more page, for the source of a copy
        bounds = Bounds(model.config.vocab_size, model.config.max_position_embeddings, options.model)
        if kv_tokens < bounds.context_tokens:
            bounds = Bounds(bounds.vocabulary_size, kv_tokens, "this worker's KV cache")
        memory.return_freed()
        _touch_cache(runner, pages, whole=options.role == "decode")
        measured_s = warm_up.measure(runner, min(step_tokens, bounds.context_tokens), on_gpu, detailed=speculating)
        controller = _control(measured_s, draft, on_gpu) if speculating else None
    short_rows = _short_rows(measured_s, step_tokens)
    scheduler: Scheduler[Sequence] = Scheduler(PagePool(pages), options.slots, step_tokens, short_rows)
    speculator = Speculator(scheduler, controller, runner.alarm, draft) if controller else None
    sampler = Sampler(hardware.kernels, runner.alarm, picker_of(runner))
    core = Core(scheduler, runner, sampler, speculator, _PACE * measured_s[1])
    capacity = Capacity(
        kinds=("chat", "completion", "score"),
        context_tokens=bounds.context_tokens,
        slots=options.slots,
        kv_tokens=kv_tokens,
        dtype=str(hardware.dtype).removeprefix("torch."),
        weight_bytes=runner.weight_bytes + (draft.runner.weight_bytes if draft else 0),
        kv_bytes=pages * checkpoint.shape.page_bytes(hardware.cache_dtype) + draft_kv_bytes,
    )
    ends = checkpoint.end_tokens(model, tokenizer)
    end_tokens = frozenset(token for token in ends if 0 <= token < bounds.vocabulary_size)
    kernel_seconds = hardware.kernels.seconds if hardware.kernels else dict[str, float]
    return Parts(core, tokenizer, bounds, end_tokens, capacity, hardware.threads, kernel_seconds)


def check_options(options: EngineOptions) -> None:
    if options.speculation not in ("auto", "off"):
        raise Misconfigured(f"The speculation {options.speculation!r} is not one of: auto, off.")
    if options.slots < 1:
        raise Misconfigured(f"The number of slots is {options.slots}. Give 1 or more.")
    if options.draft_model is not None and options.speculation == "off":
        raise Misconfigured(f"--draft-model {options.draft_model} would go unused with --speculation off. Drop one.")
    if options.arguments:
        raise Misconfigured(
            f"The torch engine takes no engine arguments ({', '.join(options.arguments)}). "
            "Leave that out, or use --engine vllm."
        )


def _touch_cache(runner: Runner, pages: int, whole: bool) -> None:
    """Claim up to a fifth of the cache's memory: in a virtual machine, its first use slows jobs by a tenth.

    A decoder claims it all. Each hand-over would otherwise move its streams on to fresh memory, and stall them.
    """
    deadline_s, piece = time.perf_counter() + (_DECODER_TOUCHING_S if whole else _TOUCHING_S), pages // 80
    for number in range(81 if whole else 16):
        if time.perf_counter() < deadline_s:
            runner.attention.touch(slice(number * piece, (number + 1) * piece))


def _control(measured_s: dict[int, float], draft: DraftModel | None, on_gpu: bool) -> Controller:
    if draft is None:
        return Controller(CostCurve(measured_s))
    passes_s = warm_up.measure(draft.runner, min(PASS_ROWS, draft.context_tokens), on_gpu, detailed=True)
    return Controller(CostCurve(measured_s), CostCurve(passes_s))


def _short_rows(measured_s: dict[int, float], step_tokens: int) -> int:
    """Bounded, since a busy machine can spoil the warm-up's measure."""
    rows = max(measured_s)
    row_s = max(measured_s[rows] - measured_s[1], measured_s[rows] / 16) / rows
    return max(_FEWEST_SHORT_ROWS, min(round(_PACE * measured_s[1] / row_s), step_tokens // 3))
