"""The two ends of a model, which may share their weights: the embedding, and the head that gives logits."""

from typing import Any

from torch import Tensor, nn

from jetfarm.workers.engines.torch.families import logit_cap
from jetfarm.workers.engines.torch.linear import Packer


class Head:
    """Everything that a model does between its final norm and its logits."""

    def __init__(self, model: Any, packer: Packer) -> None:
        """Where the packed head takes over tied weights, the model gets an embedding that reads them there."""
        head, original = model.get_output_embeddings(), model.get_input_embeddings()
        self._packed, plain = packer.pack_head(head, head.weight.data_ptr() == original.weight.data_ptr())
        self._cap = logit_cap(model.config)
        self.outputs = self._packed.outputs
        if plain:
            scale = getattr(original, "embed_scale", None)
            model.set_input_embeddings(plain if scale is None else _ScaledEmbedding(plain, scale))

    def project(self, rows: Tensor, logits: Tensor) -> None:
        """Fill the float32 `logits`."""
        self._packed.project(rows, logits)
        if self._cap:
            logits.div_(self._cap).tanh_().mul_(self._cap)


class _ScaledEmbedding(nn.Module):
    """Gemma's. The scale is rounded to the rows' dtype, as it was in training."""

    def __init__(self, plain: nn.Module, scale: Tensor) -> None:
        super().__init__()
        self._plain = plain
        self._scale = scale

    def forward(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self._plain(tokens)
        return rows * self._scale.to(rows.dtype)
