"""Weights as small integers, in the words that csrc/integers.h reads.

A few of a layer's inputs are hundreds of times larger than the rest, which would round to nothing beside them. So the
inputs and the weights are both multiplied, block by block, by one orthogonal matrix. That leaves their product as it
was, and spreads each large number over its block. It needs no calibration data.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from jetfarm.workers.engines.torch.native import BLOCK, GROUP

_SIGN_BITS = 0x9E3779B97F4A7C15  # any irregular pattern: without one, a constant block would land on one input


@functools.cache
def signs() -> Tensor:
    """Scaled so that the rotation keeps lengths."""
    return torch.tensor([((_SIGN_BITS >> bit & 1) * 2 - 1) / BLOCK**0.5 for bit in range(BLOCK)])


@functools.cache
def _rotation() -> Tensor:
    hadamard = [[(-1.0) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)]
    return signs()[:, None] * torch.tensor(hadamard)


def blocks(inputs: int) -> int:
    return -(-inputs // BLOCK)


def row_words(inputs: int) -> int:
    """The size of a quantised row of inputs."""
    return blocks(inputs) * (BLOCK // 4 + BLOCK // GROUP) + 2


def int8_words(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[output, word], and each output's scale."""
    rotated = _rotated(weight)
    scales = rotated.abs().amax(-1).clamp_(min=1e-30) / 127
    return rotated.div_(scales[:, None]).add_(128.5).to(torch.uint8).view(torch.int32), scales


def from_int8_words(words: Tensor, scales: Tensor, inputs: int) -> Tensor:
    rotated = (words.view(torch.uint8) - 128.0) * scales[..., None]
    return torch.mm(rotated.view(-1, BLOCK), _rotation().T).view(rotated.shape)[..., :inputs]


def int4_words(weight: Tensor) -> Tensor:
    """[output, word]. A group's largest weight becomes -8, whatever its sign, so that all sixteen levels are used."""
    groups = _rotated(weight).view(len(weight), -1, GROUP)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    steps = torch.where(high > -low, high.clamp(min=1e-30), low.clamp(max=-1e-30)) / -8
    levels = (groups / steps).round_().clamp_(-8, 7)
    # The scale that brings those levels closest to the weights.
    scales = torch.linalg.vecdot(levels, groups) / torch.linalg.vecdot(levels, levels).clamp_(min=1)
    quads = levels.add_(8).to(torch.uint8).view(torch.int32).view(len(weight), -1, BLOCK // 8, 2)
    scale_words = scales.bfloat16().view(torch.int32)[..., None]
    return torch.cat((quads[..., 0] | quads[..., 1] << 4, scale_words), -1).flatten(1)


def _rotated(weight: Tensor) -> Tensor:
    padded = functional.pad(weight, (0, -weight.shape[1] % BLOCK)) if weight.shape[1] % BLOCK else weight
    return (padded.float().reshape(-1, BLOCK) @ _rotation()).view(len(weight), -1)
