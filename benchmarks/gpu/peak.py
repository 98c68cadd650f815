"""The most that this device does, measured: one large matrix product, and one large copy."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

_REPEATS = 10


@dataclass(frozen=True)
class Peak:
    operations_per_s: float
    bytes_per_s: float


def measure_peak(device: torch.device, dtype: torch.dtype) -> Peak:
    side, size = (8192, 1 << 31) if device.type == "cuda" else (256, 1 << 24)
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    source, target = torch.ones(2, size, dtype=torch.uint8, device=device)
    product_s, copy_s = _best_s(lambda: left @ right.T, device), _best_s(lambda: target.copy_(source), device)
    return Peak(2 * side**3 / product_s, 2 * size / copy_s)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _best_s(work: Callable[[], object], device: torch.device) -> float:
    times_s = []
    for _ in range(3):
        wait_for(device)
        started_s = time.perf_counter()
        for _ in range(_REPEATS):
            work()
        wait_for(device)
        times_s.append((time.perf_counter() - started_s) / _REPEATS)
    return min(times_s)
