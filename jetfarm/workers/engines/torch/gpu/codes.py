"""Weights rounded to 8 or 4 bits, as the card's products read them."""

from dataclasses import dataclass

import torch
from torch import Tensor

GROUP = 64  # neighbouring weights that share a scale and a low
BITS = {"int8": 8, "int4": 4}
_QUANTISED_ROWS = 4096  # of a weight at a time, which bounds the temporaries


@dataclass(frozen=True, slots=True)
class Codes:
    """A weight is `level * scale + low`. Groups come in pairs: in int4, a byte has a level of each."""

    codes: Tensor  # uint8 [output, bytes]
    scales: Tensor  # [output, group], in the model's dtype
    lows: Tensor
    inputs: int
    bits: int

    @classmethod
    def of(cls, weight: Tensor, bits: int) -> "Codes":
        pieces = [_quantise(piece, bits) for piece in torch.split(weight, _QUANTISED_ROWS)]
        codes, scales, lows = (torch.cat(each) for each in zip(*pieces, strict=True))
        return cls(codes, scales, lows, weight.shape[1], bits)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.lows.nbytes

    def __getitem__(self, outputs: slice) -> "Codes":
        return Codes(self.codes[outputs], self.scales[outputs], self.lows[outputs], self.inputs, self.bits)

    def expanded(self) -> Tensor:
        """The float32 weights that these stand for: the kernels' reference."""
        levels = self.codes.view(len(self.codes), -1, GROUP)
        if self.bits == 4:
            levels = torch.stack((levels & 15, levels >> 4), dim=2).flatten(1, 2)
        return (levels * self.scales[..., None].float() + self.lows[..., None]).flatten(1)[:, : self.inputs]


def _quantise(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    padding = weight[:, -1:].expand(-1, -weight.shape[1] % (2 * GROUP))  # widens no group's range
    groups, top = torch.cat((weight, padding), dim=1).contiguous().float().view(len(weight), -1, GROUP), 2**bits - 1
    lows = groups.amin(-1)
    scales = ((groups.amax(-1) - lows) / top).to(weight.dtype)
    levels = (groups - lows[..., None]) / scales[..., None].float().clamp_min(1e-30)
    codes = levels.round().clamp(0, top).to(torch.uint8)
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return codes.flatten(1), scales, lows.to(weight.dtype)
