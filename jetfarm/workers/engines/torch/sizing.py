"""How large the KV cache and a step are on this machine."""

import torch

from jetfarm.workers.engines.interface import EngineOptions, Misconfigured
from jetfarm.workers.engines.torch import memory
from jetfarm.workers.engines.torch.checkpoint import Checkpoint
from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.loading import needed_bytes
from jetfarm.workers.engines.torch.pages import pages_for

_GIB = 1 << 30
_WORKING_BYTES = _GIB // 2  # activations, logits and the tokenizer
_CPU_CACHE_BYTES = 4 * _GIB
_FEWEST_PAGES = 8


def cache_pages(
    options: EngineOptions, checkpoint: Checkpoint, hardware: Hardware, parameters: int, draft_bytes: int = 0
) -> int:
    """The size of the KV cache; on a card, its limit. Refuses what does not fit, before anything is loaded."""
    page_bytes = checkpoint.shape.page_bytes(hardware.cache_dtype)
    name = options.model + " with its draft model" * bool(draft_bytes)
    weight_bytes = needed_bytes(checkpoint, hardware, parameters) + draft_bytes
    room = room_beside(name, hardware, weight_bytes, parameters * hardware.dtype.itemsize, _FEWEST_PAGES * page_bytes)
    if options.kv_cache_bytes is None:
        share = min(room // 2, _CPU_CACHE_BYTES) if hardware.device.type == "cpu" else room
        fullest: int = options.slots * pages_for(checkpoint.config.max_position_embeddings) + 1
        return min(share // page_bytes, max(fullest, 4096))
    if not 2 * page_bytes <= options.kv_cache_bytes <= room:
        raise Misconfigured(
            f"A KV cache of {options.kv_cache_bytes:,} bytes does not suit {options.model} on this machine. "
            f"Give between {2 * page_bytes:,} and {room:,} bytes."
        )
    return options.kv_cache_bytes // page_bytes


def room_beside(name: str, hardware: Hardware, weight_bytes: int, loaded_bytes: int, least_bytes: int = 0) -> int:
    """The device's memory that a model will leave. Refuses one that leaves less than `least_bytes`."""
    available = memory.available_bytes(hardware.device)
    room = available - weight_bytes - _WORKING_BYTES
    if room < least_bytes:
        advice = "Use a smaller model" + (", or --dtype bfloat16." if hardware.dtype == torch.float32 else ".")
        raise Misconfigured(
            f"{name} needs {(weight_bytes + _WORKING_BYTES) / _GIB:,.1f} GiB of memory, "
            f"and {available / _GIB:,.1f} GiB is free on the {hardware.device}. {advice}"
        )
    if hardware.device.type != "cpu" and loaded_bytes > (host := memory.available_bytes(torch.device("cpu"))):
        raise Misconfigured(
            f"{name} passes through {loaded_bytes / _GIB:,.1f} GiB of main memory on its way to the GPU, "
            f"and {host / _GIB:,.1f} GiB is free. Use a smaller model."
        )
    return room


def pages_that_fit(pages: int, exact: bool, spare_bytes: int, page_bytes: int) -> int:
    """On a card, once all else is in place and `spare_bytes` are left: `pages`, or fewer unless that is `exact`."""
    most = max(0, spare_bytes) // page_bytes
    if exact and pages <= most:
        return pages
    if most < _FEWEST_PAGES or exact:
        raise Misconfigured(
            f"The weights, working buffers and graphs leave {most * page_bytes:,} bytes of the GPU's memory, "
            f"and the KV cache needs {(pages if exact else _FEWEST_PAGES) * page_bytes:,}. "
            f"Use {'a smaller cache, ' * exact}a smaller model or --quantize, or stop what else runs on the card."
        )
    return min(pages, most * 9 // 10)  # the rest is for the driver, and for gaps between torch's blocks


def step_tokens(hardware: Hardware, parameters: int) -> int:
    """Enough prefill in a step to hide the reading of the weights, and no more, since streams wait for it."""
    if hardware.device.type == "cuda":
        return 2048
    return min(768, max(96, 60_000_000_000 * hardware.threads // parameters))
