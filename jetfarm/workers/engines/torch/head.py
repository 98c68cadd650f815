"""The two ends of a model, which may share their weights: the embedding, and the head that gives logits."""

from typing import Any

import torch
from torch import Tensor, nn

from jetfarm.workers.engines.torch.families import logit_cap
from jetfarm.workers.engines.torch.packer import Packer


class Head:
    """Everything that a model does between its final norm and its logits."""

    def __init__(self, model: Any, packer: Packer, dtype: torch.dtype) -> None:
        """It leaves the model an embedding that gives rows of that dtype, from the packed head if they are tied."""
        head, original = model.get_output_embeddings(), model.get_input_embeddings()
        self._packed, plain = packer.pack_head(head, head.weight.data_ptr() == original.weight.data_ptr())
        self._cap = logit_cap(model.config)
        self.outputs = self._packed.outputs
        if plain or original.weight.dtype != dtype:
            scale = getattr(original, "scalar_embed_scale", None)
            plain = plain or nn.Embedding.from_pretrained(original.weight)  # type: ignore[no-untyped-call]
            model.set_input_embeddings(_Embedding(plain, dtype, scale))

    def project(self, rows: Tensor, logits: Tensor) -> None:
        """Fill the float32 `logits`."""
        self._packed.project(rows, logits)
        if self._cap:
            logits.div_(self._cap).tanh_().mul_(self._cap)


class _Embedding(nn.Module):
    """Gemma has a `scale`, which is rounded to the dtype as transformers rounds it."""

    def __init__(self, plain: nn.Module, dtype: torch.dtype, scale: float | None) -> None:
        super().__init__()
        self._plain = plain
        self._dtype = dtype
        self._scale = None if scale is None else torch.tensor(scale, dtype=dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self._plain.forward(tokens).to(self._dtype)
        return rows if self._scale is None else rows * self._scale
