"""Llama-shaped decoder layers as one native call, in place of some forty torch calls for each layer."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from jetfarm.workers.engines.torch.alarm import DEPTHS
from jetfarm.workers.engines.torch.attention import NativeAttention
from jetfarm.workers.engines.torch.linear import PackedLinear, Packer, Stage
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
                self._kernels.alarm.check()
                call(step.rows)


@dataclass(frozen=True, slots=True)
class _Layer:
    """One decoder layer's weights."""

    first_norm: dict[str, Any]
    projection: PackedLinear
    head_norms: dict[str, Any]
    scale: float
    output: PackedLinear
    second_norm: dict[str, Any]
    gate_and_up: PackedLinear
    down: PackedLinear

    @classmethod
    def of(cls, layer: Any, packer: Packer) -> "_Layer":
        own, norms = layer.self_attn, {}
        if hasattr(own, "q_norm"):
            norms = {"q_norm": _floats(own.q_norm), "k_norm": _floats(own.k_norm), "epsilon": own.config.rms_norm_eps}
        return cls(
            first_norm=_norm_fields(layer.input_layernorm),
            projection=packer.pack([own.q_proj, own.k_proj, own.v_proj]),
            head_norms=norms,
            scale=own.scaling,
            output=packer.pack([own.o_proj]),
            second_norm=_norm_fields(layer.post_attention_layernorm),
            gate_and_up=packer.pack([layer.mlp.gate_proj, layer.mlp.up_proj], gated=True),
            down=packer.pack([layer.mlp.down_proj]),
        )


class _Workspace:
    """The buffers of one step, so that it allocates nothing, and the programs that work in them."""

    def __init__(
        self, layers: Sequence[_Layer], config: Any, attention: NativeAttention, kernels: Kernels, max_rows: int
    ) -> None:
        shape, arena = attention.shape, Arena()

        def buffer(columns: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
            return arena.zeros((max_rows, columns), dtype).zero_()  # touched now, and not in the first job's time

        self.residual = residual = buffer(config.hidden_size, torch.float32)
        self.attended = attended = buffer(shape.heads * shape.head_dim)
        normed = buffer(config.hidden_size)
        projected = buffer((shape.heads + 2 * shape.kv_heads) * shape.head_dim, torch.float32)
        queries = buffer(shape.heads * shape.padded_dim)
        gated = buffer(config.intermediate_size)

        stages: list[Stage] = []
        for number, layer in enumerate(layers):
            first_half = [
                Op(kind=Kind.NORM, input=residual, output=normed, **layer.first_norm),
                *layer.projection.stages(normed, projected),
                *attention.ops(number, projected, queries, attended, layer.scale, **layer.head_norms),
            ]
            second_half = [
                *layer.output.stages(attended, residual, add=True),
                Op(kind=Kind.NORM, input=residual, output=normed, **layer.second_norm),
                *layer.gate_and_up.stages(normed, gated),
                *layer.down.stages(gated, residual, add=True),
            ]
            stages += first_half + second_half
        # Past the last layer's keys and values, only rows that need logits matter.
        split = len(stages) - len(second_half) - 1
        self.body = _Program(kernels, stages[:split])
        self.last_attention = _Program(kernels, stages[split : split + 1])
        self.ending = _Program(kernels, second_half)


class FusedLayers(nn.Module):
    """Stands in for all of a model's decoder layers, and returns only the rows that need logits.

    It keeps the residual stream in float32.
    """

    def __init__(
        self, layers: Sequence[Any], attention: NativeAttention, kernels: Kernels, packer: Packer, max_rows: int
    ) -> None:
        super().__init__()
        self._alarm = kernels.alarm
        config, weights = layers[0].self_attn.config, [_Layer.of(layer, packer) for layer in layers]
        self._workspaces = [_Workspace(weights, config, attention, kernels, max_rows) for _ in range(DEPTHS)]

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], paged: NativeAttention, **_: Any
    ) -> Tensor:
        batch, step, space = paged.batch, paged.step, self._workspaces[self._alarm.depth]
        rows, wanted = len(batch.tokens), len(batch.logit_rows)
        space.residual[:rows] = hidden_states[0]
        step.set(cos=position_embeddings[0].float().contiguous(), sin=position_embeddings[1].float().contiguous())
        space.body.run(step)
        if wanted:
            space.last_attention.run(step if wanted == rows else paged.step_for(batch.logit_counts))
            if wanted < rows:
                for buffer in (space.residual, space.attended):
                    buffer[:wanted] = buffer.index_select(0, torch.from_numpy(batch.logit_rows))
            space.ending.run(Step(rows=wanted))
        return space.residual[None, :wanted]


def _norm_fields(norm: Any) -> dict[str, Any]:
    return {"inputs": len(norm.weight), "epsilon": norm.variance_epsilon, "weight": _floats(norm)}


def _floats(norm: Any) -> Tensor:
    weight: Tensor = norm.weight.data.to(torch.float32, copy=True)
    return weight
