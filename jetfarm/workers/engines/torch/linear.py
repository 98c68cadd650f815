"""Linear layers whose weights are laid out once for the CPU's matrix product."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.memory import Arena, discard
from jetfarm.workers.engines.torch.native import Kernels, Kind, Op, OpList, Step

Stage = Op | Callable[[int], None]  # native work, or torch's on that many rows
_PACKED_ROWS = 4096  # of a weight at a time, which bounds the temporaries
_SHARED_COPY_BYTES = 128 << 20  # rows cannot be read back from oneDNN's layout, so a packed tied head is a second copy


class PackedLinear(nn.Module, ABC):
    """A `gated` one has a gate's weights and then as many more, and gives silu(gate) * up."""

    outputs: int

    @abstractmethod
    def stages(self, source: Tensor, target: Tensor, add: bool = False) -> Sequence[Stage]:
        """Work that projects rows of `source` into `target`, which is float32 unless the layer is gated."""

    @abstractmethod
    def project(self, rows: Tensor, target: Tensor) -> None:
        """Do that work now."""


class NativeLinear(PackedLinear):
    def __init__(self, weight: Tensor, bias: Tensor | None, gated: bool, kernels: Kernels, arena: Arena) -> None:
        super().__init__()
        self._kernels = kernels
        self._gated = gated
        halves, columns, per_word = 1 + gated, kernels.panel_columns // (1 + gated), 4 // kernels.dtype.itemsize
        self.outputs, self.inputs = len(weight) // halves, weight.shape[1]
        panels, words = -(-self.outputs // columns), self.inputs // per_word
        self._packed = arena.zeros((panels, words, halves, columns), torch.int32)
        for half, source in enumerate(weight.chunk(halves)):
            for start in range(0, self.outputs, _PACKED_ROWS):
                piece = source[start : start + _PACKED_ROWS].contiguous().view(torch.int32)
                if len(piece) % columns:
                    piece = functional.pad(piece, (0, 0, 0, -len(piece) % columns))
                target = self._packed[start // columns :][: len(piece) // columns, :, half]
                target.copy_(piece.view(-1, columns, words).transpose(1, 2))
        self._bias = None
        if bias is not None:
            padded = functional.pad(bias.float().view(halves, -1), (0, -self.outputs % columns))
            self._bias = padded.view(halves, panels, columns).transpose(0, 1).contiguous()

    def stages(self, source: Tensor, target: Tensor, add: bool = False) -> list[Op]:
        kind = Kind.LINEAR_GATED if self._gated else Kind.LINEAR_ADD if add else Kind.LINEAR
        sizes = {"inputs": self.inputs, "outputs": self.outputs}
        return [Op(kind=kind, input=source, output=target, weight=self._packed, bias=self._bias, **sizes)]

    def project(self, rows: Tensor, target: Tensor) -> None:
        self._kernels.run(OpList(self.stages(rows.to(self._kernels.dtype).contiguous(), target)), Step(rows=len(rows)))

    def forward(self, states: Tensor) -> Tensor:
        output = torch.empty(*states.shape[:-1], self.outputs, dtype=states.dtype if self._gated else torch.float32)
        self.project(states.flatten(0, -2), output)
        return output.to(states.dtype)

    def weight_rows(self, numbers: Tensor) -> Tensor:
        columns = self._kernels.panel_columns
        return self._packed[numbers // columns, :, 0, numbers % columns].contiguous().view(self._kernels.dtype)


class TiedEmbedding(nn.Module):
    """Looks tokens up in the packed head, so that tied weights exist once."""

    def __init__(self, head: NativeLinear) -> None:
        super().__init__()
        self._look_up = head.weight_rows

    def forward(self, tokens: Tensor) -> Tensor:
        return self._look_up(tokens)


class LibraryLinear(PackedLinear):
    """Torch's own product, on weights packed for oneDNN if `pack` is set and torch has it for their dtype."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gated: bool, pack: bool) -> None:
        super().__init__()
        self.outputs = len(weight) // (1 + gated)
        self._dtype = weight.dtype
        self.packed = pack and _has_onednn(weight.dtype)
        self._weights = [
            torch.ops.mkldnn._reorder_linear_weight(half.contiguous(), 128) if self.packed else half
            for half in weight.chunk(1 + gated)
        ]
        self._biases = [None] * (1 + gated) if bias is None else bias.chunk(1 + gated)

    def stages(self, source: Tensor, target: Tensor, add: bool = False) -> list[Stage]:
        def work(rows: int) -> None:
            output = self._product(source[: self._padded(rows)])[:rows]
            (target[:rows].add_ if add else target[:rows].copy_)(output)

        return [work]

    def project(self, rows: Tensor, target: Tensor) -> None:
        target.copy_(self.forward(rows.to(self._dtype)))

    def forward(self, states: Tensor) -> Tensor:
        rows = states.flatten(0, -2)
        padding = self._padded(len(rows)) - len(rows)
        output = self._product(functional.pad(rows, (0, 0, 0, padding)) if padding else rows)
        return output[: len(rows)].view(*states.shape[:-1], self.outputs)

    def _padded(self, rows: int) -> int:
        """oneDNN compiles and keeps a kernel for every count of rows that it meets, so it meets few."""
        return rows + -rows % 16 if self.packed and rows > 16 else rows

    def _product(self, rows: Tensor) -> Tensor:
        first, *second = zip(self._weights, self._biases, strict=True)
        if not self.packed:
            output = functional.linear(rows, *first)
            return functional.silu(output).mul_(functional.linear(rows, *second[0])) if second else output
        linear = torch.ops.mkldnn._linear_pointwise
        product: Tensor = linear(rows, *first, "swish" if second else "none", [], "")
        if second:
            product = linear.binary(rows, product, *second[0], "mul")
        return product


def _has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))


class Packer:
    """Turns transformers' layers into packed ones, and frees the originals. With no kernels, it uses torch's."""

    def __init__(self, hardware: Hardware) -> None:
        self._kernels = hardware.kernels if hardware.native_products else None
        self._arena = Arena()

    def pack(self, layers: Sequence[nn.Module], gated: bool = False, shared: bool = False) -> PackedLinear:
        """One layer whose outputs are those of all the layers. `shared` weights have another user, so stay intact."""
        sources: list[Tensor] = [layer.get_parameter("weight").data for layer in layers]
        # GPT-2's Conv1D is a linear layer with its weight transposed.
        parts = sources if isinstance(layers[0], nn.Linear) else [source.T for source in sources]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = None if layers[0].bias is None else torch.cat([layer.get_parameter("bias").data for layer in layers])
        packed: NativeLinear | LibraryLinear
        if self.is_native(weight):
            assert self._kernels
            packed = NativeLinear(weight, bias, gated, self._kernels, self._arena)
        else:
            pack = weight.is_cpu and (not shared or weight.nbytes <= _SHARED_COPY_BYTES)
            packed = LibraryLinear(weight, bias, gated, pack)
            if not packed.packed and len(parts) == 1:
                return packed
        for source in () if shared else sources:
            discard(source)
        if len(parts) > 1 and (isinstance(packed, NativeLinear) or packed.packed):
            discard(weight)  # malloc would keep the joined copy's memory
        return packed

    def pack_head(self, head: nn.Module, tied: bool) -> tuple[PackedLinear, nn.Module | None]:
        """The head, and where it has taken over tied weights, the plain embedding that reads them."""
        packed = self.pack([head], shared=tied and not self.is_native(head.get_parameter("weight")))
        return packed, TiedEmbedding(packed) if tied and isinstance(packed, NativeLinear) else None

    def is_native(self, weight: Tensor) -> bool:
        return self._kernels is not None and weight.shape[1] * weight.itemsize % 4 == 0
