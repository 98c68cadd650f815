"""Noise and argmax in one pass over the logits, with the noise of picking.py and csrc/sampling.h."""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from jetfarm.workers.engines.torch import picking
from jetfarm.workers.engines.torch.gpu.runner import on

BLOCK_TOKENS = 4096


def pick(
    logits: Tensor, temperatures: NDArray[np.float32], filters: NDArray[np.float32], keys: NDArray[np.uint64]
) -> Tensor:
    """As `picking.pick`, for contiguous logits."""
    if not temperatures.any():
        return picking.pick(logits, temperatures, filters, keys)
    (rows, size), device = logits.shape, logits.device
    tokens = torch.empty(rows, dtype=torch.int64, device=device)
    floors, scales = picking.floors(logits, temperatures, filters), picking.send(temperatures, device)
    halves = picking.send(keys.view(np.int32), device)
    with on(device):
        _pick[(rows,)](logits, floors, scales, halves, tokens, size, BLOCK=BLOCK_TOKENS, num_warps=16)
    return tokens


@triton.jit
def _scramble(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(tokens, low, high):
    bits = _scramble(_scramble(tokens.to(tl.uint32) + low) ^ high)
    u = ((bits >> 1).to(tl.float32) + 0.5) * (0.99999988 / 2147483648.0)
    # The winners are the tokens with tiny u, which 1 - u would round away.
    series = u * (1.0 + u * (0.5 + u * (1.0 / 3 + u * 0.25)))
    return -tl.log(tl.where(u < 1.0 / 32, series, -tl.log(1.0 - u)))


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["logits"])
def _pick(logits, floors, temperatures, key_halves, picked, size, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    floor, temperature = tl.load(floors + row), tl.load(temperatures + row)
    low, high = tl.load(key_halves + 2 * row).to(tl.uint32), tl.load(key_halves + 2 * row + 1).to(tl.uint32)
    source = logits + row.to(tl.int64) * size
    best, winners = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    first = 0
    while first < size:
        tokens = first + lanes
        scores = tl.load(source + tokens, mask=tokens < size, other=float("-inf"))
        scores = tl.where(scores < floor, float("-inf"), scores) + temperature * _gumbel(tokens, low, high)
        scores = tl.where(scores != scores, float("inf"), scores)  # either one fails the row
        winners = tl.where(scores > best, tokens, winners)
        best = tl.maximum(best, scores)
        first += BLOCK
    top = tl.max(best, 0)
    winner = tl.min(tl.where(best == top, winners, size), 0)
    tl.store(picked + row, tl.where(tl.abs(top) < float("inf"), winner, -1).to(tl.int64))
