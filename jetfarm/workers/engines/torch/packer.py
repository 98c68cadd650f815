"""Chooses how each of a model's linear layers is kept, and packs it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.linear import LibraryLinear, PackedLinear
from jetfarm.workers.engines.torch.memory import discard
from jetfarm.workers.engines.torch.native import Format
from jetfarm.workers.engines.torch.native_linear import PACKED_NUMBERS, NativeLinear, Store, TiedEmbedding

_SHARED_COPY_BYTES = 128 << 20  # rows cannot be read back from oneDNN's layout, so a packed tied head is a second copy


def _fits_bfloat16(weight: Tensor) -> bool:
    """Most models are published in bfloat16, whatever they were loaded as."""
    pieces = torch.split(weight, max(1, PACKED_NUMBERS // weight.shape[1]))
    return weight.dtype == torch.bfloat16 or all(
        torch.equal(piece.bfloat16().to(piece.dtype), piece) for piece in pieces
    )


class Packer:
    """Turns transformers' layers into packed ones of the hardware's dtype, and frees the originals."""

    def __init__(self, hardware: Hardware) -> None:
        self.weight_bytes = 0  # of the layers so far, but for shared weights that it left in place
        self._hardware = hardware
        self._store = Store()

    def pack(self, layers: Sequence[nn.Module], gated: bool = False, exact: bool = False) -> PackedLinear:
        """One layer whose outputs are those of all the layers. An `exact` one is never quantised."""
        return self._pack(layers, gated, None if exact else self._hardware.quantize, shared=False)

    def pack_linears(self, model: nn.Module) -> None:
        """Swap each of the model's linear layers for a packed one."""
        for parent in list(model.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, nn.Linear | Conv1D):
                    setattr(parent, name, self.pack([child]))

    def pack_head(self, head: nn.Module, tied: bool) -> tuple[PackedLinear, nn.Module | None]:
        """The head, and where it has taken over tied weights, the plain embedding that reads them."""
        quantize = self._hardware.quantize and "int8"  # a head's errors go straight into the logits
        native = self._format(head.get_parameter("weight"), quantize) is not None
        packed = self._pack([head], False, quantize, shared=tied and not native)
        return packed, TiedEmbedding(packed) if tied and isinstance(packed, NativeLinear) else None

    def _pack(self, layers: Sequence[nn.Module], gated: bool, quantize: str | None, shared: bool) -> PackedLinear:
        """`shared` weights have another user, so stay intact."""
        sources: list[Tensor] = [layer.get_parameter("weight").data for layer in layers]
        # GPT-2's Conv1D is a linear layer with its weight transposed.
        parts = sources if isinstance(layers[0], nn.Linear) else [source.T for source in sources]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = None if layers[0].bias is None else torch.cat([layer.get_parameter("bias").data for layer in layers])
        packed: NativeLinear | LibraryLinear
        if (form := self._format(weight, quantize)) is not None:
            assert self._hardware.kernels
            packed = NativeLinear(weight, bias, gated, self._hardware.kernels, self._store, form)
            self.weight_bytes += packed.weight_bytes
        else:
            weight, dtype = weight.to(self._hardware.dtype), self._hardware.dtype
            pack = weight.is_cpu and (not shared or weight.nbytes <= _SHARED_COPY_BYTES)
            packed = LibraryLinear(weight, None if bias is None else bias.to(dtype), gated, pack)
            in_place = not packed.packed and weight is parts[0]
            self.weight_bytes += 0 if in_place and shared else weight.nbytes
            if in_place:
                return packed
        for source in () if shared else sources:
            discard(source)
        if len(parts) > 1 and (isinstance(packed, NativeLinear) or packed.packed):
            discard(weight)  # malloc would keep the joined copy's memory
        return packed

    def _format(self, weight: Tensor, quantize: str | None) -> Format | None:
        """None leaves the product to torch."""
        hardware, odd = self._hardware, weight.shape[1] % 2
        if hardware.kernels and quantize:
            return Format[quantize.upper()]
        if not hardware.native_products or (odd and hardware.dtype == torch.bfloat16):
            return None
        narrow = hardware.dtype == torch.float32 and not odd and _fits_bfloat16(weight)
        return Format.NARROW if narrow else Format.AS_STORED
