"""Matrix products with the quantised weights of codes.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from jetfarm.workers.engines.torch.gpu.codes import GROUP, Codes

_GROUP = tl.constexpr(GROUP)
_OUTPUTS = 64  # of a program
_WANTED_PROGRAMS = 384
_MOST_SPLITS = 8
FEW_ROWS, MOST_ROWS = 16, 64


def multiply(rows: Tensor, weight: Codes) -> Tensor:
    """Few rows wait for the weights, so they read the codes. Many wait for arithmetic, which torch does best."""
    outputs, pairs = weight.scales.shape[0], weight.scales.shape[1] // 2
    blocks, stored = -(-outputs // _OUTPUTS), (weight.codes, weight.scales, weight.lows)
    if len(rows) > MOST_ROWS:
        plain = torch.empty(outputs, weight.inputs, dtype=rows.dtype, device=rows.device)
        _expand[(blocks, pairs)](*stored, plain, outputs, INPUTS=weight.inputs, BITS=weight.bits, OUTPUTS=_OUTPUTS)
        return functional.linear(rows, plain)
    # A narrow matrix has too few blocks to fill the card, so its inputs are shared out too.
    splits = max(1, min(_WANTED_PROGRAMS // blocks, _MOST_SPLITS, pairs))
    dtype = rows.dtype if splits == 1 else torch.float32
    sums = torch.empty(splits, len(rows), outputs, dtype=dtype, device=rows.device)
    _multiply[(blocks, splits)](
        rows,
        *stored,
        sums,
        len(rows),
        outputs,
        INPUTS=weight.inputs,
        BITS=weight.bits,
        ROWS=FEW_ROWS if len(rows) <= FEW_ROWS else MOST_ROWS,
        OUTPUTS=_OUTPUTS,
        num_stages=1 if rows.dtype == torch.float32 else 3,
    )
    return sums[0] if splits == 1 else sums.sum(0).to(rows.dtype)


@triton.jit
def _group(codes, scales, lows, outputs, pair, HALF: tl.constexpr, PAIRS: tl.constexpr, BITS: tl.constexpr):
    """Float32 weights [output, input] of one group: the first or the second of that pair."""
    group, places = (outputs * PAIRS + pair) * 2 + HALF, tl.arange(0, _GROUP)[None, :]
    if BITS == 8:
        levels = tl.load(codes + group[:, None] * _GROUP + places).to(tl.int32)
    else:
        levels = (tl.load(codes + (outputs * PAIRS + pair)[:, None] * _GROUP + places).to(tl.int32) >> (4 * HALF)) & 15
    # As the low bits of 2 ** 23, since a card converts integers at an eighth of the speed at which it adds.
    exact = (levels | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    return exact * tl.load(scales + group).to(tl.float32)[:, None] + tl.load(lows + group).to(tl.float32)[:, None]


@triton.jit(do_not_specialize=["row_count", "output_count"])
def _multiply(
    states,
    codes,
    scales,
    lows,
    sums,
    row_count,
    output_count,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """The weights are the left operand, which the matrix units take straight from registers."""
    PAIRS: tl.constexpr = (INPUTS + 2 * _GROUP - 1) // (2 * _GROUP)
    outputs, rows = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, ROWS)[None, :]
    read = tl.minimum(outputs, output_count - 1)
    total = tl.full([OUTPUTS, ROWS], 0.0, tl.float32)
    for pair in range(tl.program_id(1), PAIRS, tl.num_programs(1)):
        for half in tl.static_range(2):
            inputs = (2 * pair + half) * _GROUP + tl.arange(0, _GROUP)[:, None]
            given = tl.load(states + rows * INPUTS + inputs, mask=(rows < row_count) & (inputs < INPUTS), other=0.0)
            weights = _group(codes, scales, lows, read, pair, half, PAIRS, BITS)
            total = tl.dot(weights.to(given.dtype), given, total, input_precision="ieee")
    places = (tl.program_id(1) * row_count + rows) * output_count + outputs[:, None]
    tl.store(
        sums + places, total.to(sums.dtype.element_ty), mask=(rows < row_count) & (outputs < output_count)[:, None]
    )


@triton.jit(do_not_specialize=["output_count"])
def _expand(codes, scales, lows, plain, output_count, INPUTS: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr):
    PAIRS: tl.constexpr = (INPUTS + 2 * _GROUP - 1) // (2 * _GROUP)
    outputs, pair = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1)
    for half in tl.static_range(2):
        inputs = (2 * pair + half) * _GROUP + tl.arange(0, _GROUP)[None, :]
        weights = _group(codes, scales, lows, tl.minimum(outputs, output_count - 1), pair, half, PAIRS, BITS)
        live = (outputs < output_count)[:, None] & (inputs < INPUTS)
        tl.store(plain + outputs[:, None] * INPUTS + inputs, weights.to(plain.dtype.element_ty), mask=live)
