"""Llama-shaped decoder layers as one native call, in place of some forty torch calls for each layer."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jetfarm.workers.engines.torch.attention import NativeAttention
from jetfarm.workers.engines.torch.linear import Packer, Stage
from jetfarm.workers.engines.torch.memory import Arena
from jetfarm.workers.engines.torch.native import Kernels, Kind, Op, OpList, Step

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def can_fuse(config: Any) -> bool:
    return config.model_type in FAMILIES and config.hidden_act == "silu"


class _Program:
    """Stages in order, with each run of native ones joined into one call."""

    def __init__(self, kernels: Kernels, stages: Sequence[Stage]) -> None:
        self._kernels = kernels
        self._calls: list[Any] = []
        for native, group in itertools.groupby(stages, key=lambda stage: isinstance(stage, Op)):
            run: list[Any] = list(group)
            self._calls += [OpList(run)] if native else run

    def run(self, step: Step) -> None:
        for call in self._calls:
            if isinstance(call, OpList):
                self._kernels.run(call, step)
            else:
                call(step.rows)


class FusedLayers(nn.Module):
    """Stands in for all of a model's decoder layers, and returns only the rows that need logits.

    It works in buffers of its own, so a step allocates nothing, and keeps the residual stream in float32.
    """

    def __init__(
        self, layers: Sequence[Any], attention: NativeAttention, kernels: Kernels, packer: Packer, max_rows: int
    ) -> None:
        super().__init__()
        self._attention = attention
        self._kernels = kernels
        shape, config, arena = attention.shape, layers[0].self_attn.config, Arena()

        def buffer(columns: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
            return arena.zeros((max_rows, columns), dtype).zero_()  # touched now, and not in the first job's time

        self._residual = buffer(config.hidden_size, torch.float32)
        self._normed = buffer(config.hidden_size)
        self._projected = buffer((shape.heads + 2 * shape.kv_heads) * shape.head_dim, torch.float32)
        self._queries = buffer(shape.heads * shape.padded_dim)
        self._attended = buffer(shape.heads * shape.head_dim)
        self._gated = buffer(config.intermediate_size)

        stages: list[Stage] = []
        for number, layer in enumerate(layers):
            first_half, second_half = self._attention_stages(number, layer, packer), self._other_stages(layer, packer)
            stages += first_half + second_half
        # Past the last layer's keys and values, only rows that need logits matter.
        split = len(stages) - len(second_half) - 1
        self._body = _Program(kernels, stages[:split])
        self._last_attention = _Program(kernels, stages[split : split + 1])
        self._ending = _Program(kernels, second_half)

    def forward(self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        batch, step = self._attention.batch, self._attention.step
        rows, wanted = len(batch.tokens), len(batch.logit_rows)
        self._residual[:rows] = hidden_states[0]
        step.set(cos=position_embeddings[0].float().contiguous(), sin=position_embeddings[1].float().contiguous())
        self._body.run(step)
        if wanted:
            self._last_attention.run(step if wanted == rows else self._attention.step_for(batch.logit_counts))
            if wanted < rows:
                for buffer in (self._residual, self._attended):
                    buffer[:wanted] = buffer.index_select(0, torch.from_numpy(batch.logit_rows))
            self._ending.run(Step(rows=wanted))
        return self._residual[None, :wanted]

    def _attention_stages(self, number: int, layer: Any, packer: Packer) -> list[Stage]:
        own = layer.self_attn
        norms = {}
        if hasattr(own, "q_norm"):
            norms = {"q_norm": _floats(own.q_norm), "k_norm": _floats(own.k_norm), "epsilon": own.config.rms_norm_eps}
        return [
            self._norm(layer.input_layernorm),
            packer.pack([own.q_proj, own.k_proj, own.v_proj]).stage(self._normed, self._projected),
            *self._attention.ops(number, self._projected, self._queries, self._attended, own.scaling, **norms),
        ]

    def _other_stages(self, layer: Any, packer: Packer) -> list[Stage]:
        return [
            packer.pack([layer.self_attn.o_proj]).stage(self._attended, self._residual, add=True),
            self._norm(layer.post_attention_layernorm),
            packer.pack([layer.mlp.gate_proj, layer.mlp.up_proj], gated=True).stage(self._normed, self._gated),
            packer.pack([layer.mlp.down_proj]).stage(self._gated, self._residual, add=True),
        ]

    def _norm(self, norm: Any) -> Op:
        buffers = {"input": self._residual, "output": self._normed, "weight": _floats(norm)}
        return Op(kind=Kind.NORM, inputs=len(norm.weight), epsilon=norm.variance_epsilon, **buffers)


def _floats(norm: Any) -> Tensor:
    weight: Tensor = norm.weight.data.to(torch.float32, copy=True)
    return weight
