"""Compiles the kernels for cards that are not there, exactly as their launchers specialise them. Prints JSON.

A process of its own, since Triton either interprets or compiles. With --all it takes more shapes and dtypes.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from jetfarm.workers.engines.torch.attention import Shape
from jetfarm.workers.engines.torch.gpu.codes import Codes
from jetfarm.workers.engines.torch.gpu.kernels import attention, cache, quantised, rows, sampling
from jetfarm.workers.engines.torch.gpu.step import blank

LLAMA, GEMMA = Shape(32, 8, 128, (0,)), Shape(8, 4, 256, (0,), score_cap=50.0)


class AbsentCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def launch_attention(shape, dtype):
    step, pages = blank(1, torch.device("cpu")), torch.empty(2, 64, dtype=dtype)
    queries = torch.empty(1, shape.heads, shape.head_dim, dtype=dtype)
    attention.attend(step, shape, queries, pages, torch.empty(4), torch.empty(4), 0.1, 0)


def launch_layer(shape, dtype, products):
    states, angles = torch.empty(1, 4096, dtype=dtype), torch.empty(shape.head_dim)
    rotation = cache.Rotation(angles, angles, states, states, 1e-6)
    cache.store(blank(1, states.device), shape, states, torch.empty(2, 64, dtype=dtype), rotation)
    rows.add_and_norm(states.float(), states, states[0], 1e-6)
    rows.gate(states)
    for bits, count in products:
        quantised.multiply(states.expand(count, -1), Codes.of(torch.ones(64, 4096, dtype=dtype), bits))


def main():
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        ptx = kernel.asm["ptx"]
        compiled[kernel.hash] = {
            "name": kernel.name,
            "capability": kernel.metadata.target.arch,
            "half": any(getattr(each, "dtype", None) in (torch.bfloat16, torch.float16) for each in arguments),
            "shared_bytes": kernel.metadata.shared,
            "matrix_units": "mma.sync" in ptx or "wgmma.mma" in ptx,
            "tf32": ".tf32" in ptx,
        }

    triton.JITFunction.run = compile_only
    for capability in (80, 90):
        triton.runtime.driver.set_active(AbsentCard(capability))
        launch_attention(LLAMA, torch.bfloat16)
        launch_layer(LLAMA, torch.bfloat16, [(8, 1), (4, 64), (4, 65)])
        sampling.pick(torch.empty(1, 128256), np.ones(1, "f"), np.array([[0, 1, 0]], "f"), np.zeros(1, np.uint64))
        if "--all" in sys.argv:
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                for shape in (LLAMA, GEMMA, Shape(9, 3, 64, (0,)), Shape(32, 32, 96, (0,)), Shape(6, 2, 10, (0,))):
                    launch_attention(shape, dtype)
                    launch_layer(shape, dtype, [(bits, count) for bits in (8, 4) for count in (1, 64, 65)])
    launch_attention(Shape(2, 1, 16, (0,), score_cap=50.0), torch.float32)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main()
