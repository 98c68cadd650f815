"""Linear layers on the card: joined where they share an input, and quantised if asked."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from jetfarm.workers.engines.torch.gpu.codes import BITS, Codes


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
        output = self._multiply(states.flatten(0, -2).contiguous(), self.weight).view(*states.shape[:-1], -1)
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
