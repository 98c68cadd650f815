"""Filters and picks tokens in plain torch, as csrc/sampling.h does on a CPU. Nothing here waits for the device."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_32_BITS = 2**32 - 1
_DIGIT_BITS = 11
_BINS = 1 << _DIGIT_BITS
_WHOLE_WEIGHT = 2.0**40  # weights are integers, since a GPU adds floats in no fixed order
_PIECE_LOGITS = 1 << 20  # bounds the temporaries
_GPU_PIECE_LOGITS = 1 << 23

Picker = Callable[[Tensor, NDArray[np.float32], NDArray[np.float32], NDArray[np.uint64]], Tensor]  # as `pick`


def send(numbers: NDArray[Any], device: torch.device) -> Tensor:
    """An ordinary copy to a GPU would wait for all the work queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(numbers))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def pick(
    logits: Tensor, temperatures: NDArray[np.float32], filters: NDArray[np.float32], keys: NDArray[np.uint64]
) -> Tensor:
    """Each row's token, or -1. `filters` is [row, (top_k, top_p, min_p)]. Overwrites the logits."""
    device = logits.device
    for rows in _pieces(logits, np.flatnonzero(temperatures)):
        at, scales = send(rows, device), send(temperatures[rows, None], device)
        piece = logits.index_select(0, at)
        if (filters[rows] != (0, 1, 0)).any():
            piece.masked_fill_(piece < _lowest_kept(piece, scales.clamp(min=1e-30), filters[rows]), -torch.inf)
        piece += scales * _gumbel(send(keys[rows, None].view(np.int64), device), logits.shape[1])
        logits.index_copy_(0, at, piece)
    best, tokens = logits.max(-1)
    return tokens.masked_fill(~best.isfinite(), -1)


def keep_only(logits: Tensor, masks: NDArray[np.uint8]) -> None:
    """`masks` has a bit for each logit, the lowest first. They go to the device packed."""
    bits = send(1 << np.arange(8, dtype=np.uint8), logits.device)
    dropped = send(masks, logits.device)[:, :, None] & bits == 0
    logits.masked_fill_(dropped.flatten(1)[:, : logits.shape[1]], -torch.inf)


def floors(logits: Tensor, temperatures: NDArray[np.float32], filters: NDArray[np.float32]) -> Tensor:
    """The lowest logit that each row's filter keeps."""
    lowest = logits.new_full((len(logits),), -torch.inf)
    for rows in _pieces(logits, np.flatnonzero((temperatures > 0) & (filters != (0, 1, 0)).any(1))):
        at, scales = send(rows, logits.device), send(temperatures[rows, None].clip(1e-30), logits.device)
        lowest.index_copy_(0, at, _lowest_kept(logits.index_select(0, at), scales, filters[rows])[:, 0])
    return lowest


def _pieces(logits: Tensor, rows: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    size = max(1, (_PIECE_LOGITS if logits.is_cpu else _GPU_PIECE_LOGITS) // logits.shape[1])
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _lowest_kept(logits: Tensor, temperatures: Tensor, filters: NDArray[np.float32]) -> Tensor:
    """top_k, then top_p among what is left, then min_p. Each keeps the likeliest tokens, so one bound says it all."""
    size, (any_top_k, any_top_p, _) = logits.shape[1], (filters != (0, 1, 0)).any(0)
    top_k, top_p, min_p = send(filters, logits.device).T[:, :, None]
    top = logits.amax(-1, keepdim=True)
    lowest: Tensor = top + temperatures * min_p.log()
    if not (any_top_k or any_top_p):
        return lowest
    ranks = _in_order((logits + 0.0).view(torch.int32)).long() + 2**31  # -0 ranks as 0
    counts = top_k.masked_fill(top_k == 0, size).clamp(max=size).long()
    kth = _edge(ranks, torch.ones_like(ranks), counts) if any_top_k else logits.amin(-1, keepdim=True)
    lowest = lowest.maximum(kth)
    if any_top_p:
        weights, last = ((((these - top) / temperatures).exp() * _WHOLE_WEIGHT).long() for these in (logits, kth))
        above = logits > kth  # further tokens that tie with the kth do not count
        total = (weights * above).sum(-1, keepdim=True) + (counts - above.sum(-1, keepdim=True)) * last
        edge = _edge(ranks, weights, (top_p.double() * total).long().clamp(min=1))
        lowest = torch.where(top_p < 1, lowest.maximum(edge), lowest)
    return lowest


def _edge(ranks: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """The highest logit such that those from it up weigh `wanted`. A histogram finds each digit of its rank."""
    edge = torch.zeros_like(wanted)
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        digits = ranks >> shift & _BINS - 1
        bins = digits if shift or ranks.is_cpu else _spread(digits, weights)
        upto = weights.new_zeros((len(ranks), _BINS)).scatter_add_(1, bins, weights).cumsum(1)
        above = upto[:, -1:] - upto
        digit = (above >= wanted).sum(1, keepdim=True).clamp(max=_BINS - 1)
        edge, wanted = edge * _BINS + digit, wanted - above.gather(1, digit)
        if shift:
            weights = weights * (digits == digit)
    return _in_order((edge - 2**31).int()).view(torch.float32)


def _spread(digits: Tensor, weights: Tensor) -> Tensor:
    """Logits from bfloat16 have one of two last digits, where a GPU's atomic adds would queue. A 0 can go anywhere."""
    return torch.where(weights != 0, digits, torch.arange(digits.shape[1], device=digits.device) & _BINS - 1)


def _in_order(bits: Tensor) -> Tensor:
    """Integers in the order of the floats that have these bits, and back again."""
    return bits ^ (bits >> 31 & 2**31 - 1)


def _gumbel(keys: Tensor, size: int) -> Tensor:
    """[key, token]."""
    low, high = keys & _32_BITS, keys >> 32 & _32_BITS
    bits = _scramble(_scramble((torch.arange(size, device=keys.device) + low) & _32_BITS) ^ high)
    uniform = ((bits >> 1).float() + 0.5) * (0.99999988 / 2**31)
    return -(-(-uniform).log1p()).log()


def _scramble(bits: Tensor) -> Tensor:
    bits = ((bits ^ bits >> 16) * 0x85EBCA6B) & _32_BITS
    bits = ((bits ^ bits >> 13) * 0xC2B2AE35) & _32_BITS
    return bits ^ bits >> 16
