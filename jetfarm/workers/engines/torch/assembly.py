"""Start-up: size the engine for this machine, load the model, and warm it up."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from jetfarm.workers.engines.interface import Capacity, EngineOptions, Misconfigured
from jetfarm.workers.engines.prompts import Bounds
from jetfarm.workers.engines.torch import memory, sizing
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.checkpoint import Checkpoint
from jetfarm.workers.engines.torch.core import Core
from jetfarm.workers.engines.torch.hardware import Hardware, choose_hardware
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, PagePool, pages_for
from jetfarm.workers.engines.torch.runner import Runner
from jetfarm.workers.engines.torch.sampling import Sampler
from jetfarm.workers.engines.torch.scheduler import Scheduler, Sequence, Span
from jetfarm.workers.engines.torch.speculation import Controller
from jetfarm.workers.engines.torch.speculator import Speculator

_WARM_UP_ROWS = 48
_TOUCHING_S = 1.5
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


def assemble(options: EngineOptions) -> Parts:
    _check(options)
    hardware = choose_hardware(options)
    torch.set_num_threads(hardware.threads)
    checkpoint = Checkpoint(options.model)
    parameters = checkpoint.count_parameters()
    pages = sizing.cache_pages(options, checkpoint, hardware, parameters)
    tokenizer, model = checkpoint.load_tokenizer(), checkpoint.load_model(hardware.dtype)
    step_tokens = sizing.step_tokens(hardware, parameters)
    with torch.inference_mode():
        runner = Runner(model, checkpoint.shape, hardware, pages, step_tokens + options.slots)
        kv_tokens = (pages - 1) * PAGE_TOKENS  # a lone sequence needs one more page, for the source of a copy
        bounds = Bounds(model.config.vocab_size, model.config.max_position_embeddings, options.model)
        if kv_tokens < bounds.context_tokens:
            bounds = Bounds(bounds.vocabulary_size, kv_tokens, "this worker's KV cache")
        memory.return_freed()
        _touch_cache(runner, pages)
        controller = _warm_up(runner, min(_WARM_UP_ROWS, bounds.context_tokens), hardware)
    # Bounded, since a busy machine can spoil the warm-up's measure.
    short_rows = max(_FEWEST_SHORT_ROWS, min(round(_PACE * controller.rows_per_step), step_tokens // 3))
    scheduler: Scheduler[Sequence] = Scheduler(PagePool(pages), options.slots, step_tokens, short_rows)
    speculator = Speculator(scheduler, controller) if options.speculation == "auto" else None
    core = Core(scheduler, runner, Sampler(hardware.kernels, runner.alarm), speculator, _PACE * controller.step_s)
    capacity = Capacity(
        kinds=("chat", "completion", "score"),
        context_tokens=bounds.context_tokens,
        slots=options.slots,
        kv_tokens=kv_tokens,
        dtype=str(hardware.dtype).removeprefix("torch."),
        weight_bytes=hardware.weight_bytes(parameters),
        kv_bytes=pages * checkpoint.shape.page_bytes(hardware.cache_dtype),
    )
    ends = checkpoint.end_tokens(model, tokenizer)
    end_tokens = frozenset(token for token in ends if 0 <= token < bounds.vocabulary_size)
    return Parts(core, tokenizer, bounds, end_tokens, capacity, hardware.threads)


def _check(options: EngineOptions) -> None:
    if options.speculation not in ("auto", "off"):
        raise Misconfigured(f"The speculation {options.speculation!r} is not one of: auto, off.")
    if options.slots < 1:
        raise Misconfigured(f"The number of slots is {options.slots}. Give 1 or more.")
    for given, lack in (
        (options.quantize, f"cannot quantise (--quantize {options.quantize})"),
        (options.draft_model, f"takes no draft model (--draft-model {options.draft_model})"),
        (options.arguments, f"takes no engine arguments ({', '.join(options.arguments)})"),
    ):
        if given:
            raise Misconfigured(f"The torch engine {lack}. Leave that out, or use --engine vllm.")


def _touch_cache(runner: Runner, pages: int) -> None:
    """Claim up to a fifth of the cache's memory: in a virtual machine, its first use slows jobs by a tenth."""
    deadline_s, piece = time.perf_counter() + _TOUCHING_S, pages // 80
    for number in range(16):
        if time.perf_counter() < deadline_s:
            runner.attention.touch(slice(number * piece, (number + 1) * piece))


def _warm_up(runner: Runner, rows: int, hardware: Hardware) -> Controller:
    """Run the model, and take the first measure of what a step and a row cost."""

    def seconds(count: int) -> float:
        sequence = Sequence("", 0, [0] * count, logits_from=0)
        sequence.table.pages = list(range(pages_for(count)))
        started_s = time.perf_counter()
        for _, logits in runner.logits(runner.forward(Batch.of([Span(sequence, 0, count)], []))):
            logits[0, 0].item()  # waits for a GPU
        return time.perf_counter() - started_s

    many_s, one_s = seconds(rows), seconds(1)
    if many_s < 1:  # a first run is slow for reasons of its own, which a large model's arithmetic drowns
        many_s, one_s = min(many_s, seconds(rows)), min(one_s, seconds(1))
    row_s = max(many_s - one_s, many_s / 16) / rows
    return Controller(one_s, row_s, free_rows=256 if hardware.device.type == "cuda" else 32)
