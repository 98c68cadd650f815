"""Writes to the KV cache, in which a layer's keys and its values are each [slot, KV head, head_dim]."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from jetfarm.workers.engines.torch.attention import Shape
from jetfarm.workers.engines.torch.gpu import step as layout
from jetfarm.workers.engines.torch.gpu.step import Step

_ROW_FIELDS, _SLOT = tl.constexpr(layout.ROW_FIELDS), tl.constexpr(layout.HEADER + layout.SLOT)
_MOVE_LIST = tl.constexpr(layout.MOVE_LIST)
_BLOCK_ROWS = 16
_MOVED_NUMBERS = 1024


@dataclass(frozen=True, slots=True)
class Rotation:
    """RoPE, behind an RMS norm of each head if there are weights for one."""

    cos: Tensor  # float32 [row, head_dim]
    sin: Tensor
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0


def store(step: Step, shape: Shape, projected: Tensor, cache: Tensor, rotation: Rotation | None) -> Tensor:
    """From rows of [q | k | v], store the keys and values, make the step's copies, and return the queries."""
    keys, values = cache[0], cache[1]
    queries = torch.empty(step.rows, shape.heads, shape.head_dim, dtype=projected.dtype, device=projected.device)
    turn = (rotation.cos, rotation.sin, rotation.query_norm, rotation.key_norm) if rotation else (None,) * 4
    _store[(-(-step.rows // _BLOCK_ROWS), shape.heads + shape.kv_heads)](
        step.numbers,
        projected,
        queries,
        keys,
        values,
        *turn,
        rotation.epsilon if rotation else 0.0,
        step.rows,
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        DIM=shape.head_dim,
        PADDED=1 << (shape.head_dim - 1).bit_length(),
        BLOCK_ROWS=_BLOCK_ROWS,
    )
    if step.moves:
        width = shape.kv_heads * shape.head_dim
        grid = (step.moves, -(-width // _MOVED_NUMBERS))
        _move[grid](step.numbers, keys, values, WIDTH=width, BLOCK=_MOVED_NUMBERS)
    return queries


@triton.jit(do_not_specialize=["row_count"])
def _store(
    step,
    projected,
    queries,
    keys,
    values,
    cos,
    sin,
    query_norm,
    key_norm,
    epsilon,
    row_count,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """A program takes some rows of one query head, or of one KV head."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    head, dims = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    live = (rows < row_count)[:, None] & (dims < DIM)
    source = projected + (rows[:, None] * (HEADS + 2 * KV_HEADS) + head) * DIM
    states = tl.load(source + dims, mask=live, other=0.0).to(tl.float32)
    if cos is not None:
        partners = tl.where(dims < DIM // 2, dims + DIM // 2, dims - DIM // 2)
        turned = tl.load(source + partners, mask=live, other=0.0).to(tl.float32)
        if query_norm is not None:
            weights = query_norm
            if head >= HEADS:
                weights = key_norm
            factor = 1.0 / tl.sqrt(tl.sum(states * states, 1)[:, None] / DIM + epsilon)
            states *= factor * tl.load(weights + dims, mask=dims < DIM, other=0.0).to(tl.float32)
            turned *= factor * tl.load(weights + partners, mask=dims < DIM, other=0.0).to(tl.float32)
        angles = rows[:, None] * DIM + dims
        states *= tl.load(cos + angles, mask=live, other=0.0)
        states += tl.where(dims < DIM // 2, -turned, turned) * tl.load(sin + angles, mask=live, other=0.0)

    if head < HEADS:
        tl.store(queries + (rows[:, None] * HEADS + head) * DIM + dims, states.to(queries.dtype.element_ty), mask=live)
    else:
        slots = tl.load(step + _SLOT + rows * _ROW_FIELDS, mask=rows < row_count, other=-1)[:, None]
        value = tl.load(source + KV_HEADS * DIM + dims, mask=live, other=0.0).to(tl.float32)
        # A masked value is multiplied by 0, which does not hide a NaN. So a broken value poisons its key instead.
        broken = tl.max(tl.where(tl.abs(value) < float("inf"), 0, 1), 1)[:, None] > 0
        places = (slots.to(tl.int64) * KV_HEADS + (head - HEADS)) * DIM + dims
        kept = live & (slots >= 0)
        tl.store(keys + places, tl.where(broken, float("nan"), states).to(keys.dtype.element_ty), mask=kept)
        tl.store(values + places, tl.where(broken, 0.0, value).to(values.dtype.element_ty), mask=kept)


@triton.jit
def _move(step, keys, values, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    moves = step + tl.load(step + _MOVE_LIST)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    for number in range(tl.program_id(0), tl.load(step + _MOVE_LIST + 1), tl.num_programs(0)):
        source = tl.load(moves + 2 * number).to(tl.int64) * WIDTH + columns
        target = tl.load(moves + 2 * number + 1).to(tl.int64) * WIDTH + columns
        tl.store(keys + target, tl.load(keys + source, mask=live), mask=live)
        tl.store(values + target, tl.load(values + source, mask=live), mask=live)
