"""Linear layers on the card: joined where they share an input, and quantised if asked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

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
        pieces = [_quantise(piece, bits) for piece in weight.split(_QUANTISED_ROWS)]
        codes, scales, lows = (torch.cat(each) for each in zip(*pieces, strict=True))
        return cls(codes, scales, lows, weight.shape[1], bits)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.lows.nbytes

    def __getitem__(self, outputs: slice) -> "Codes":
        return Codes(self.codes[outputs], self.scales[outputs], self.lows[outputs], self.inputs, self.bits)

    def expanded(self) -> Tensor:
        """The float32 weights that these stand for: the kernels' reference."""
        levels = self.codes.unflatten(1, (-1, GROUP))
        if self.bits == 4:
            levels = torch.stack((levels & 15, levels >> 4), dim=2).flatten(1, 2)
        return (levels * self.scales[..., None].float() + self.lows[..., None]).flatten(1)[:, : self.inputs]


def _quantise(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    padding = weight[:, -1:].expand(-1, -weight.shape[1] % (2 * GROUP))  # widens no group's range
    groups, top = torch.cat((weight, padding), dim=1).float().unflatten(1, (-1, GROUP)), 2**bits - 1
    lows = groups.amin(-1)
    scales = ((groups.amax(-1) - lows) / top).to(weight.dtype)
    levels = (groups - lows[..., None]) / scales[..., None].float().clamp_min(1e-30)
    codes = levels.round().clamp(0, top).to(torch.uint8)
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return codes.flatten(1), scales, lows.to(weight.dtype)


class Product(nn.Module):
    def __init__(self, weight: Tensor | Codes, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        if isinstance(weight, Codes):
            from jetfarm.workers.engines.torch.gpu.kernels.quantised import multiply

            self._multiply = multiply

    def forward(self, states: Tensor) -> Tensor:
        if isinstance(self.weight, Tensor):
            return functional.linear(states, self.weight, self.bias)
        output = self._multiply(states.flatten(0, -2).contiguous(), self.weight).unflatten(0, states.shape[:-1])
        return output if self.bias is None else output.add_(self.bias)


def join(parent: nn.Module, names: Sequence[str], device: torch.device, quantize: str | None) -> Product:
    """One product for these layers of `parent`. Each becomes a view of it, so the model's own code still runs."""
    layers = [parent.get_submodule(name) for name in names]
    # GPT-2's Conv1D is a linear layer with its weight transposed.
    sources = [layer.weight.data.T if isinstance(layer, Conv1D) else layer.get_parameter("weight") for layer in layers]
    plain = torch.cat([source.data.to(device) for source in sources]).contiguous()
    weight = Codes.of(plain, BITS[quantize]) if quantize else plain
    bias = None
    if layers[0].bias is not None:
        bias = torch.cat([layer.get_parameter("bias").data.to(device) for layer in layers])
    start = 0
    for name, source in zip(names, sources, strict=True):
        own = slice(start, start + len(source))
        setattr(parent, name, Product(weight[own], None if bias is None else bias[own]))
        start = own.stop
    return Product(weight, bias)


def quantise_rest(decoder: nn.Module, device: torch.device, quantize: str) -> list[Product]:
    """Layer by layer, so that the card never holds the whole model unquantised."""
    return [
        join(parent, [name], device, quantize)
        for parent in list(decoder.modules())
        for name, child in list(parent.named_children())
        if isinstance(child, nn.Linear | Conv1D)
    ]
