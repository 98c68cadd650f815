"""What a Llama-shaped layer does to each row between its matrix products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_NUMBERS = 2048


def add_and_norm(residual: Tensor, change: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Add `change` to the float32 residual stream in place, and return the stream's RMS norm."""
    rows, width = residual.shape
    output, padded = torch.empty_like(change), 1 << (width - 1).bit_length()
    height = max(1, _BLOCK_NUMBERS // padded)
    _add_and_norm[(-(-rows // height),)](
        residual,
        change,
        weight,
        output,
        epsilon,
        rows,
        WIDTH=width,
        PADDED=padded,
        HEIGHT=height,
        num_warps=4 if padded <= _BLOCK_NUMBERS else 8,
    )
    return output


def gate(projected: Tensor) -> Tensor:
    """silu(gate) * up, from rows of [gate | up]."""
    rows, width = len(projected), projected.shape[1] // 2
    output = torch.empty(rows, width, dtype=projected.dtype, device=projected.device)
    columns = min(_BLOCK_NUMBERS, 1 << (width - 1).bit_length())
    height = _BLOCK_NUMBERS // columns
    _gate[(-(-rows // height), -(-width // columns))](
        projected, output, rows, WIDTH=width, COLUMNS=columns, HEIGHT=height
    )
    return output


@triton.jit(do_not_specialize=["row_count"])
def _add_and_norm(
    residual,
    change,
    weight,
    output,
    epsilon,
    row_count,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEIGHT: tl.constexpr,
):
    rows, columns = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, PADDED)[None, :]
    live, places = (rows < row_count) & (columns < WIDTH), rows * WIDTH + columns
    states = tl.load(residual + places, mask=live, other=0.0)
    states += tl.load(change + places, mask=live, other=0.0).to(tl.float32)
    tl.store(residual + places, states, mask=live)
    states *= 1.0 / tl.sqrt(tl.sum(states * states, 1)[:, None] / WIDTH + epsilon)
    states *= tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(output + places, states.to(output.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["row_count"])
def _gate(projected, output, row_count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, HEIGHT: tl.constexpr):
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, source = (rows < row_count) & (columns < WIDTH), projected + rows * (2 * WIDTH) + columns
    gates = tl.load(source, mask=live, other=0.0).to(tl.float32)
    states = gates / (1.0 + tl.exp(-gates)) * tl.load(source + WIDTH, mask=live, other=0.0).to(tl.float32)
    tl.store(output + rows * WIDTH + columns, states.to(output.dtype.element_ty), mask=live)
