"""Attention over the paged cache, tile by tile (see tiles.py). One kernel serves prefill, decode and sharing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from jetfarm.workers.engines.torch.attention import Shape
from jetfarm.workers.engines.torch.gpu import step as layout
from jetfarm.workers.engines.torch.gpu.step import Step
from jetfarm.workers.engines.torch.gpu.tiles import NARROW, WIDE
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_ROW_FIELDS = tl.constexpr(layout.ROW_FIELDS)
_POSITION = tl.constexpr(layout.HEADER + layout.POSITION)
_FIRST_PART = tl.constexpr(layout.HEADER + layout.FIRST_PART)
_PARTS = tl.constexpr(layout.HEADER + layout.PARTS)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)  # the top score so far. From minus infinity, a tile that sees nothing would give NaN
_FAR = tl.constexpr(1 << 30)

_MOST_PROGRAMS = 65535  # CUDA's limit on a grid's second axis
_MERGED = 8


def attend(
    step: Step, shape: Shape, queries: Tensor, cache: Tensor, parts: Tensor, weights: Tensor, scale: float, window: int
) -> Tensor:
    """`parts` [part, head, head_dim] and `weights` [part, head, (top score, total)] are float32 working space."""
    output = torch.empty_like(queries)
    padded, single = max(16, 1 << (shape.head_dim - 1).bit_length()), queries.dtype == torch.float32
    for programs, entry, height in ((step.wide, layout.WIDE_LIST, WIDE), (step.narrow, layout.NARROW_LIST, NARROW)):
        if programs:
            tokens, warps, stages = _blocks(height, padded, single)
            _attend[(shape.kv_heads, min(programs, _MOST_PROGRAMS))](
                step.numbers,
                queries,
                cache[0],
                cache[1],
                output,
                parts,
                weights,
                float(scale),
                window or _FAR.value,
                LIST=entry,
                KV_HEADS=shape.kv_heads,
                GROUP=shape.heads // shape.kv_heads,
                DIM=shape.head_dim,
                PADDED=padded,
                CAP=float(shape.score_cap),
                QUERIES=height,
                TOKENS=tokens,
                num_warps=warps,
                num_stages=stages,
            )
    if step.merging:
        count = step.rows * shape.heads
        _merge[(-(-count // _MERGED),)](
            step.numbers,
            parts,
            weights,
            output,
            count,
            HEADS=shape.heads,
            DIM=shape.head_dim,
            PADDED=padded,
            BLOCK=_MERGED,
        )
    return output


def _blocks(height: int, padded: int, single: bool) -> tuple[int, int, int]:
    """The tokens read at a time, the warps, and the pipeline's stages: within any card's shared memory."""
    if single:  # true float32 products run outside the matrix units, and need many more registers
        return 16, 8 if height == WIDE else 4, 1
    if height == NARROW:  # all reading. Looking up the pages takes stages too, so two blocks in flight need five
        return min(64, 4096 // padded), 4, 5
    return min(64, 8192 // padded), 8 if padded > 128 else 4, 3


@triton.jit(do_not_specialize=["window"])
def _attend(
    step,
    queries,
    keys,
    values,
    output,
    parts,
    weights,
    scale,
    window,
    LIST: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    CAP: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
):
    kv_head, dims = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    tiles = step + tl.load(step + LIST)
    for number in range(tl.program_id(1), tl.load(step + LIST + 1), tl.num_programs(1)):
        tile = tiles + 6 * number
        live = tl.arange(0, QUERIES) < tl.load(tile + 1)
        own = tl.load(tile) + tl.where(live, tl.arange(0, QUERIES), 0)  # spare places repeat the first query
        rows, heads = own // GROUP, kv_head * GROUP + own % GROUP
        positions = tl.load(step + _POSITION + rows * _ROW_FIELDS)
        places = (rows * (KV_HEADS * GROUP) + heads)[:, None] * DIM + dims
        query = tl.load(queries + places, mask=dims < DIM, other=0.0)
        table = step + tl.load(tile + 2)
        start = tl.maximum(tl.load(tile + 3), tl.min(positions, 0) - window + 1) // _PAGE * _PAGE
        stop = tl.minimum(tl.load(tile + 4), tl.max(positions, 0) + 1)
        newest, oldest = tl.minimum(positions, stop - 1)[:, None], (positions - window + 1)[:, None]

        top = tl.full([QUERIES], _LOWEST, tl.float32)
        total = tl.full([QUERIES], 0.0, tl.float32)
        mixed = tl.full([QUERIES, PADDED], 0.0, tl.float32)
        for first in range(start, stop, TOKENS):
            tokens = first + tl.arange(0, TOKENS)
            pages = tl.load(table + tokens // _PAGE, mask=tokens < stop, other=0).to(tl.int64)
            cached = ((pages * _PAGE + tokens % _PAGE) * KV_HEADS + kv_head)[:, None] * DIM + dims
            present = (tokens < stop)[:, None] & (dims < DIM)
            key = tl.load(keys + cached, mask=present, other=0.0)
            value = tl.load(values + cached, mask=present, other=0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if CAP > 0:
                scores = (CAP * _LOG2_E) * (
                    1.0 - 2.0 / (tl.exp2(scores * (scale * (2.0 * _LOG2_E / CAP))) + 1.0)
                )  # tanh
            else:
                scores *= scale * _LOG2_E
            scores = tl.where((tokens[None, :] <= newest) & (tokens[None, :] >= oldest), scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            shares, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            total = total * fading + tl.sum(shares, 1)
            mixed = tl.dot(shares.to(value.dtype), value, mixed * fading[:, None], input_precision="ieee")
            top = new_top

        alone = tl.load(step + _PARTS + rows * _ROW_FIELDS) == 1
        whole = mixed / tl.where(alone, total, 1.0)[:, None]
        tl.store(output + places, whole.to(output.dtype.element_ty), mask=(live & alone)[:, None] & (dims < DIM))
        partial = live & ~alone
        part = (tl.load(step + _FIRST_PART + rows * _ROW_FIELDS) + tl.load(tile + 5)) * (KV_HEADS * GROUP) + heads
        tl.store(parts + part[:, None] * DIM + dims, whole, mask=partial[:, None] & (dims < DIM))
        tl.store(weights + 2 * part, top, mask=partial)
        tl.store(weights + 2 * part + 1, total, mask=partial)


@triton.jit(do_not_specialize=["count"])
def _merge(
    step,
    parts,
    weights,
    output,
    count,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Joins the parts of BLOCK queries by log-sum-exp, BLOCK parts at a time. Padding rows become 0."""
    own, dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PADDED)
    records = step + own // HEADS * _ROW_FIELDS
    counts = tl.load(records + _PARTS, mask=own < count, other=1)
    first_parts = tl.load(records + _FIRST_PART, mask=own < count, other=0)
    wanted = tl.where(counts > 1, counts, 0)

    top = tl.full([BLOCK], _LOWEST, tl.float32)
    total = tl.full([BLOCK], 0.0, tl.float32)
    mixed = tl.full([BLOCK, PADDED], 0.0, tl.float32)
    for first in range(0, tl.max(wanted, 0), BLOCK):
        numbers = first + tl.arange(0, BLOCK)[None, :]
        present = numbers < wanted[:, None]
        part = (first_parts[:, None] + numbers) * HEADS + (own % HEADS)[:, None]
        tops = tl.load(weights + 2 * part, mask=present, other=_LOWEST)
        totals = tl.load(weights + 2 * part + 1, mask=present, other=0.0)
        places = part[:, :, None] * DIM + dims[None, None, :]
        pieces = tl.load(parts + places, mask=present[:, :, None] & (dims < DIM)[None, None, :], other=0.0)
        new_top = tl.maximum(top, tl.max(tops, 1))
        shares, fading = tl.exp2(tops - new_top[:, None]), tl.exp2(top - new_top)
        total = total * fading + tl.sum(shares * totals, 1)
        mixed = mixed * fading[:, None] + tl.sum(shares[:, :, None] * pieces, 1)
        top = new_top
    whole = (mixed / tl.where(counts > 1, total, 1.0)[:, None]).to(output.dtype.element_ty)
    tl.store(output + own[:, None] * DIM + dims[None, :], whole, mask=(counts != 1)[:, None] & (dims < DIM)[None, :])
