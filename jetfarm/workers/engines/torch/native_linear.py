"""Linear layers on the native kernels, with their weights packed in panels (see csrc/linear.h)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jetfarm.workers.engines.torch import quantised
from jetfarm.workers.engines.torch.linear import PackedLinear
from jetfarm.workers.engines.torch.memory import Arena
from jetfarm.workers.engines.torch.native import Format, Kernels, Kind, Op, OpList, Step

PACKED_NUMBERS = 1 << 19  # of a weight at a time, so that the temporaries stay in the CPU's cache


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
        at_once = max(1, PACKED_NUMBERS // (columns * self.inputs))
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

    def gelu_stages(self, source: Tensor, target: Tensor) -> list[Op]:
        """With GELU applied, into a `target` of the kernels' dtype."""
        ops = self.stages(source, target)
        ops[-1].set(kind=Kind.LINEAR_GELU)
        return ops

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
