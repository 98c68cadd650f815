"""The binding to the C kernels in csrc/. The structures mirror csrc/ops.h."""

import ctypes
import enum
import functools
import importlib.util
from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p
from typing import Any

import numpy as np
import torch

from jetfarm.workers.engines.torch.alarm import Alarm

VARIANTS = ("avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon_dot", "neon", "plain")  # fastest first
WITHOUT_BYTE_PRODUCTS = ("neon", "plain")  # where quantised products are slower than float32
TILE_ROWS = 6
MAX_HEAD_DIM = 512
MAX_TASK_QUERIES = 48
BLOCK, GROUP = 64, 32
_COUNTER_BYTES = 64


class Kind(enum.IntEnum):
    NORM = 0
    LINEAR = 1
    LINEAR_ADD = 2
    LINEAR_GATED = 3
    STORE = 4
    COPY = 5
    ATTEND = 6
    PICK = 7
    LOG_TOTAL = 8
    QUANTISE = 9
    LINEAR_GELU = 10
    LAYER_NORM = 11
    SELF_ATTEND = 12


class Format(enum.IntEnum):
    AS_STORED = 0
    NARROW = 1
    INT8 = 2
    INT4 = 3


_WORK = {
    **dict.fromkeys((Kind.LINEAR, Kind.LINEAR_ADD, Kind.LINEAR_GATED, Kind.LINEAR_GELU, Kind.QUANTISE), "products"),
    **dict.fromkeys((Kind.STORE, Kind.COPY, Kind.ATTEND, Kind.SELF_ATTEND), "attention"),
    **dict.fromkeys((Kind.NORM, Kind.LAYER_NORM), "other"),
}  # the rest is sampling


class _Arguments(ctypes.Structure):
    """Takes tensors and arrays for its pointers, and keeps them alive."""

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        self.buffers: dict[str, Any] = {}
        self.set(**fields)

    def set(self, **fields: Any) -> None:
        for name, value in fields.items():
            if isinstance(value, torch.Tensor):
                assert value.is_contiguous(), name
                self.buffers[name], value = value, value.data_ptr()
            elif isinstance(value, np.ndarray):
                assert value.flags.c_contiguous, name
                self.buffers[name], value = value, value.ctypes.data
            setattr(self, name, value)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Op(_Arguments):
    _fields_ = (
        *_fields(c_int64, "kind inputs outputs window format"),
        *_fields(c_void_p, "input output weight bias scales q_norm k_norm cache"),
        *_fields(c_float, "epsilon scale cap"),
    )


class Step(_Arguments):
    _fields_ = (
        *_fields(c_int64, "rows reader_count task_queries copy_count longest heads kv_heads head_dim pages"),
        *_fields(c_void_p, "positions slots tables readers copies cos sin temperatures noise_keys pieces"),
        *_fields(c_int64, "piece_count"),
    )


class OpList:
    """Ops laid out for one call."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.ops = ops
        self.array = (Op * len(ops))(*ops)


@functools.cache
def _library() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("jetfarm.workers.engines.torch._kernels")
    if spec is None or spec.origin is None:
        return None
    try:
        library = ctypes.CDLL(spec.origin)
        run = library.jetfarm_run_ops
    except (OSError, AttributeError):  # built for another system, or from older sources
        return None
    library.jetfarm_kernels.argtypes, library.jetfarm_kernels.restype = (c_char_p, c_int), c_void_p
    library.jetfarm_panel_columns.argtypes = (c_void_p,)
    run.argtypes = (c_void_p, c_void_p, c_int, c_void_p, c_int, c_void_p, c_void_p, c_void_p, c_void_p)
    return library


def variants() -> list[str]:
    """The variants that this CPU can run, fastest first. Empty if the library was not built."""
    library = _library()
    return [name for name in VARIANTS if library and library.jetfarm_kernels(name.encode(), 0)]


def _openmp() -> c_void_p | None:
    """The way into torch's own thread pool. A look-up in a library also searches what it links to."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, c_void_p)
    except (AttributeError, OSError):
        return None


class Kernels:
    """One variant's kernels for weights and caches of one dtype: float32 or bfloat16."""

    def __init__(self, variant: str, dtype: torch.dtype, threads: int, openmp: bool = True) -> None:
        library = _library()
        assert library is not None
        assert variant in variants()
        assert dtype in (torch.float32, torch.bfloat16)
        self.variant = variant
        self.dtype = dtype
        self._table = library.jetfarm_kernels(variant.encode(), dtype == torch.bfloat16)
        self.panel_columns: int = library.jetfarm_panel_columns(self._table)
        self.alarm = Alarm()
        self._run = library.jetfarm_run_ops
        self.threads = threads
        self._spent_ns = (c_int64 * len(Kind))()
        self._parallel = _openmp() if openmp else None

    def seconds(self) -> dict[str, float]:
        """The time so far, by kind of work."""
        spent = dict.fromkeys(("products", "attention", "sampling", "other"), 0.0)
        for kind in Kind:
            spent[_WORK.get(kind, "sampling")] += self._spent_ns[kind] / 1e9
        return spent

    def run(self, ops: OpList | Op, step: Step, threads: int | None = None) -> None:
        """Run ops in order, on the threads, without the GIL. An armed alarm is heard between any two tasks."""
        array, count = (ops.array, len(ops.ops)) if isinstance(ops, OpList) else (ops, 1)
        threads = threads or self.threads
        counters = ctypes.create_string_buffer(count * (threads + 1) * _COUNTER_BYTES)
        signals = ctypes.byref(self.alarm.signals) if self.alarm.armed else None
        while status := self._run(
            self._table,
            ctypes.byref(array),
            count,
            ctypes.byref(step),
            threads,
            self._parallel,
            counters,
            signals,
            self._spent_ns,
        ):
            if status < 0:
                raise MemoryError("no memory for the kernels' scratch space")
            self.alarm.check()
