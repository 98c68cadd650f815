"""Linear layers whose weights are laid out once for the matrix product, and the kind that torch multiplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from jetfarm.workers.engines.torch.native import Op

Stage = Op | Callable[[int], None]  # native work, or torch's on that many rows


class PackedLinear(nn.Module, ABC):
    """A `gated` one has a gate's weights and then as many more, and gives silu(gate) * up."""

    outputs: int

    @abstractmethod
    def stages(self, source: Tensor, target: Tensor, add: bool = False) -> Sequence[Stage]:
        """Work that projects rows of `source` into `target`, which is float32 unless the layer is gated."""

    @abstractmethod
    def project(self, rows: Tensor, target: Tensor) -> None:
        """Do that work now."""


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
