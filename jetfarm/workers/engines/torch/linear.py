"""Linear layers whose weights are laid out once for the CPU's matrix product."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from jetfarm.workers.engines.torch import quantised
from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.memory import Arena, discard
from jetfarm.workers.engines.torch.native import Format, Kernels, Kind, Op, OpList, Step

Stage = Op | Callable[[int], None]  # native work, or torch's on that many rows
_PACKED_NUMBERS = 1 << 19  # of a weight at a time, so that the temporaries stay in the CPU's cache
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


class Store:
    """The memory that a model's native layers have in common."""

    def __init__(self) -> None:
        self.arena = Arena()
        self._quantised: dict[tuple[int, torch.Size], Tensor] = {}

    def quantised_rows(self, source: Tensor) -> Tensor:
        """One buffer for all the layers that read `source`, so that it stays in the CPU's cache."""
        key = (source.data_ptr(), source.shape)
        if key not in self._quantised:
            size = (len(source), quantised.row_words(source.shape[1]))
            self._quantised[key] = self.arena.zeros(size, torch.int32).zero_()
        return self._quantised[key]


class NativeLinear(PackedLinear):
    def __init__(
        self, weight: Tensor, bias: Tensor | None, gated: bool, kernels: Kernels, store: Store, form: Format
    ) -> None:
        super().__init__()
        self._kernels = kernels
        self._store = store
        self._gated = gated
        self._form = form
        self._dtype = torch.bfloat16 if form == Format.NARROW else kernels.dtype  # of the weights, unless quantised
        halves, columns = 1 + gated, kernels.panel_columns // (1 + gated)
        self.outputs, self.inputs = len(weight) // halves, weight.shape[1]
        panels, depth = -(-self.outputs // columns), self._words(weight[:1])[0].shape[1]
        self._packed = store.arena.zeros((panels, depth, halves, columns), torch.int32)
        self._scales = torch.zeros(panels, halves, columns) if form == Format.INT8 else None
        at_once = max(1, _PACKED_NUMBERS // (columns * self.inputs))
        for half, source in enumerate(weight.chunk(halves)):
            for panel in range(0, panels, at_once):
                piece = source[panel * columns : (panel + at_once) * columns]
                if len(piece) % columns:
                    piece = functional.pad(piece, (0, 0, 0, -len(piece) % columns))
                words, scales = self._words(piece)
                self._packed[panel : panel + at_once, :, half] = words.view(-1, columns, depth).transpose(1, 2)
                if self._scales is not None and scales is not None:
                    self._scales[panel : panel + at_once, half] = scales.view(-1, columns)
        self._bias = None
        if bias is not None:
            padded = functional.pad(bias.float().view(halves, -1), (0, -self.outputs % columns))
            self._bias = padded.view(halves, panels, columns).transpose(0, 1).contiguous()
        self.weight_bytes = sum(part.nbytes for part in (self._packed, self._scales, self._bias) if part is not None)

    def stages(self, source: Tensor, target: Tensor, add: bool = False) -> list[Op]:
        return self._ops(source, self._store.quantised_rows(source) if self._form >= Format.INT8 else None, target, add)

    def project(self, rows: Tensor, target: Tensor) -> None:
        between = None
        if self._form >= Format.INT8:
            between = torch.empty(len(rows), quantised.row_words(self.inputs), dtype=torch.int32)
        ops = self._ops(rows.to(self._kernels.dtype).contiguous(), between, target, add=False)
        self._kernels.run(OpList(ops), Step(rows=len(rows)))

    def forward(self, states: Tensor) -> Tensor:
        output = torch.empty(*states.shape[:-1], self.outputs, dtype=states.dtype if self._gated else torch.float32)
        self.project(states.flatten(0, -2), output)
        return output.to(states.dtype)

    def weight_rows(self, numbers: Tensor) -> Tensor:
        """Not for int4, which no head is."""
        panels, columns = numbers // self._kernels.panel_columns, numbers % self._kernels.panel_columns
        words = self._packed[panels, :, 0, columns].contiguous()
        if self._scales is None:
            return words.view(self._dtype).to(self._kernels.dtype)
        return quantised.from_int8_words(words, self._scales[panels, 0, columns], self.inputs).to(self._kernels.dtype)

    def _words(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """[output, word], and each output's scale if it has one."""
        if self._form == Format.INT8:
            return quantised.int8_words(weight)
        if self._form == Format.INT4:
            return quantised.int4_words(weight), None
        return weight.to(self._dtype).contiguous().view(torch.int32), None

    def _ops(self, source: Tensor, between: Tensor | None, target: Tensor, add: bool) -> list[Op]:
        """`between` takes the source's rows once they are quantised."""
        kind = Kind.LINEAR_GATED if self._gated else Kind.LINEAR_ADD if add else Kind.LINEAR
        weights = {"weight": self._packed, "scales": self._scales, "bias": self._bias, "format": self._form}
        product = Op(kind=kind, input=source, output=target, inputs=self.inputs, outputs=self.outputs, **weights)
        if between is None:
            return [product]
        product.set(input=between)
        rounding = Op(kind=Kind.QUANTISE, input=source, output=between, inputs=self.inputs, scales=quantised.signs())
        return [rounding, product]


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


def _fits_bfloat16(weight: Tensor) -> bool:
    """Most models are published in bfloat16, whatever they were loaded as."""
    pieces = weight.split(max(1, _PACKED_NUMBERS // weight.shape[1]))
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
