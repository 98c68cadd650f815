"""Chooses the device, dtype, threads and kernels for this machine."""

import logging
import re
from dataclasses import dataclass, replace

import torch

from jetfarm.workers.engines import host
from jetfarm.workers.engines.interface import EngineOptions, Misconfigured
from jetfarm.workers.engines.torch import native

log = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_BYTES = {"int8": 1.0, "int4": 0.5625}  # for each weight, its share of the scales included


@dataclass(frozen=True, slots=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    threads: int
    kernels: native.Kernels | None  # None runs the torch reference
    native_products: bool  # whether linear layers use the kernels too, and not torch's library
    quantize: str | None = None  # of the linear layers: int8 or int4

    def weight_bytes(self, parameters: int) -> int:
        """At most what a model takes once it is packed. An embedding and a head can be a third of a small one."""
        size = self.dtype.itemsize
        return (
            parameters * size if not self.quantize else round(parameters * (0.8 * _BYTES[self.quantize] + 0.2 * size))
        )

    @property
    def can_quantize(self) -> bool:
        """Whether the CPU's kernels have fast integer products."""
        return self.kernels is not None and self.kernels.variant not in native.WITHOUT_BYTE_PRODUCTS

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.kernels.dtype if self.kernels else self.dtype


def choose_hardware(options: EngineOptions) -> Hardware:
    hardware = replace(_find_hardware(options), quantize=options.quantize)
    if options.quantize is None:
        return hardware
    if options.quantize not in _BYTES:
        raise Misconfigured(
            f"The torch engine cannot quantise to {options.quantize!r}. Use int8 or int4, or else --engine vllm."
        )
    if hardware.device.type == "cpu" and not hardware.can_quantize:
        lack = (
            "this CPU has no fast products of bytes (AVX2, or Arm's dot product). Leave it out"
            if hardware.kernels
            else "jetfarm's CPU kernels are not built. Install a C compiler, then reinstall jetfarm"
        )
        raise Misconfigured(f"Cannot honour --quantize {options.quantize}: {lack}.")
    if hardware.device.type == "cpu" and hardware.dtype == torch.float16:
        raise Misconfigured(f"On a CPU, --quantize {options.quantize} needs --dtype auto, float32 or bfloat16.")
    return hardware


def _find_hardware(options: EngineOptions) -> Hardware:
    if options.threads is not None and options.threads < 1:
        raise Misconfigured(f"The number of threads is {options.threads}. Give 1 or more.")
    device, flags = _device(options.device), host.cpu_flags()
    dtype, threads = _dtype(options.dtype, device, flags), options.threads or host.usable_cores()
    variants = native.variants() if device.type == "cpu" else []
    if not variants:
        if device.type == "cpu":
            log.warning(
                "jetfarm's CPU kernels are not built, so attention runs in plain torch, several times slower. "
                "Install a C compiler (gcc or clang), then reinstall jetfarm."
            )
        return Hardware(device, dtype, threads, None, False)
    kernels = native.Kernels(variants[0], torch.bfloat16 if dtype == torch.bfloat16 else torch.float32, threads)
    # Torch's libraries reach matrix units that the kernels do not: Intel's AMX, Arm's BFMMLA and Apple's.
    amx = dtype == torch.bfloat16 and "amx_bf16" in flags and torch.cpu._init_amx()
    return Hardware(device, dtype, threads, kernels, dtype == kernels.dtype and "avx" in variants[0] and not amx)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise Misconfigured(f"The device {name!r} is not one of: auto, cpu, cuda, cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    number, count = torch.device(name).index or 0, torch.cuda.device_count()
    if number >= count:
        raise Misconfigured(f"There is no device {name}: torch sees {count} CUDA devices. Use --device cpu or auto.")
    return torch.device("cuda", number)


def _dtype(name: str, device: torch.device, cpu_flags: set[str]) -> torch.dtype:
    if name in _DTYPES:
        return _DTYPES[name]
    if name != "auto":
        raise Misconfigured(f"The dtype {name!r} is not one of: auto, {', '.join(_DTYPES)}.")
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if cpu_flags & host.BFLOAT16_FLAGS else torch.float32
