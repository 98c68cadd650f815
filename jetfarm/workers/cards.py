"""The use of the NVIDIA GPUs that a worker can see, from NVML, which creates no CUDA context."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from jetfarm.metrics.samples import Sample


def card_samples(worker: str) -> list[Sample]:
    """Empty with no library or no driver. It blocks, and a broken card can make it hang."""
    try:
        import pynvml
    except ImportError:
        return []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return list(_samples(pynvml, worker))
        finally:
            pynvml.nvmlShutdown()
    return []


def _samples(nvml: Any, worker: str) -> Iterator[Sample]:
    # Each reading may fail alone: a card can be lost, and one that is partitioned tells no utilisation.
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):
            card = nvml.nvmlDeviceGetHandleByIndex(index)
            labels = {"gpu": nvml.nvmlDeviceGetUUID(card), "worker": worker}
            if _is_visible(index, labels["gpu"]):
                with contextlib.suppress(nvml.NVMLError):
                    yield Sample("gpu_busy_ratio", nvml.nvmlDeviceGetUtilizationRates(card).gpu / 100, labels)
                memory = nvml.nvmlDeviceGetMemoryInfo(card)
                yield Sample("gpu_memory_used_bytes", memory.used, labels)
                yield Sample("gpu_memory_bytes", memory.total, labels)


def _is_visible(index: int, uuid: str) -> bool:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return True
    names = [name.strip() for name in visible.split(",")]
    return any(name == str(index) or (name.startswith("GPU-") and uuid.startswith(name)) for name in names)
