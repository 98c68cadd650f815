"""A Llama-shaped decoder as one native call, in place of some forty torch calls for each layer."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jetfarm.workers.engines.torch.alarm import DEPTHS
from jetfarm.workers.engines.torch.attention import NativeAttention
from jetfarm.workers.engines.torch.batch import Ints
from jetfarm.workers.engines.torch.experts import Experts
from jetfarm.workers.engines.torch.families import WITH_EXPERTS, rotates_whole_heads
from jetfarm.workers.engines.torch.linear import PackedLinear, Stage
from jetfarm.workers.engines.torch.memory import Arena
from jetfarm.workers.engines.torch.native import Kernels, Kind, Op, OpList, Step
from jetfarm.workers.engines.torch.packer import Packer

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3", *WITH_EXPERTS)
_ROTATED_POSITIONS = 1024  # at a time


def can_fuse(config: Any) -> bool:
    return config.model_type in FAMILIES and config.hidden_act == "silu" and rotates_whole_heads(config)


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
class _Dense:
    gate_and_up: PackedLinear
    down: PackedLinear

    @classmethod
    def of(cls, mlp: Any, packer: Packer) -> "_Dense":
        parts = [mlp.gate_up_proj] if hasattr(mlp, "gate_up_proj") else [mlp.gate_proj, mlp.up_proj]
        return cls(packer.pack(parts, gated=True), packer.pack([mlp.down_proj]))


@dataclass(frozen=True, slots=True)
class _Layer:
    """One decoder layer's weights."""

    first_norm: dict[str, Any]
    projection: PackedLinear
    head_norms: dict[str, Any]
    scale: float
    output: PackedLinear
    second_norm: dict[str, Any]
    mlp: _Dense | Experts

    @classmethod
    def of(cls, layer: Any, packer: Packer) -> "_Layer":
        own, norms = layer.self_attn, {}
        if hasattr(own, "q_norm"):
            norms = {"q_norm": _floats(own.q_norm), "k_norm": _floats(own.k_norm), "epsilon": own.config.rms_norm_eps}
        return cls(
            first_norm=_norm_fields(layer.input_layernorm),
            projection=packer.pack(
                [own.qkv_proj] if hasattr(own, "qkv_proj") else [own.q_proj, own.k_proj, own.v_proj]
            ),
            head_norms=norms,
            scale=own.scaling,
            output=packer.pack([own.o_proj]),
            second_norm=_norm_fields(layer.post_attention_layernorm),
            mlp=layer.mlp if isinstance(layer.mlp, Experts) else _Dense.of(layer.mlp, packer),
        )

    def mlp_stages(self, normed: Tensor, gated: Tensor, residual: Tensor) -> list[Stage]:
        mlp = self.mlp
        if isinstance(mlp, Experts):
            return [lambda rows: mlp.add(normed[:rows], residual[:rows])]
        return [*mlp.gate_and_up.stages(normed, gated), *mlp.down.stages(gated, residual, add=True)]


class _Workspace:
    """The buffers of one step, so that it allocates nothing, and the programs that work in them."""

    def __init__(
        self, layers: Sequence[_Layer], decoder: Any, attention: NativeAttention, kernels: Kernels, max_rows: int
    ) -> None:
        config, shape, arena = decoder.config, attention.shape, Arena()

        def buffer(columns: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
            return arena.zeros((max_rows, columns), dtype).zero_()  # touched now, and not in the first job's time

        self.residual = residual = buffer(config.hidden_size, torch.float32)
        self.attended = attended = buffer(shape.heads * shape.head_dim)
        self.normed = normed = buffer(config.hidden_size)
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
                *layer.mlp_stages(normed, gated, residual),
            ]
            stages += first_half + second_half
        # Past the last layer's keys and values, only rows that need logits matter.
        split = len(stages) - len(second_half) - 1
        self.body = _Program(kernels, stages[:split])
        self.last_attention = _Program(kernels, stages[split : split + 1])
        final_norm = Op(kind=Kind.NORM, input=residual, output=normed, **_norm_fields(decoder.norm))
        self.ending = _Program(kernels, [*second_half, final_norm])
        self.whole = _Program(kernels, [*stages, final_norm])


class FusedDecoder:
    """Stands in for transformers' decoder, whose Python alone is felt in the step of a small model.

    It keeps the residual stream and the rotation in float32.
    """

    def __init__(
        self, decoder: Any, attention: NativeAttention, kernels: Kernels, packer: Packer, max_rows: int
    ) -> None:
        self._alarm = kernels.alarm
        self._embedding = decoder.embed_tokens
        self._rotation = _Rotation(decoder.rotary_emb)
        layers = [_Layer.of(layer, packer) for layer in decoder.layers]
        self._workspaces = [_Workspace(layers, decoder, attention, kernels, max_rows) for _ in range(DEPTHS)]

    def forward(self, paged: NativeAttention) -> Tensor:
        """The hidden states of the rows that need logits, in the batch that `paged` has begun."""
        batch, step, space = paged.batch, paged.step, self._workspaces[self._alarm.depth]
        rows, wanted = len(batch.tokens), len(batch.logit_rows)
        space.residual[:rows] = self._embedding.forward(torch.from_numpy(batch.tokens.astype(np.int64)))
        cos, sin = self._rotation.at(batch.positions)
        step.set(cos=cos, sin=sin)
        (space.whole if wanted == rows else space.body).run(step)
        if 0 < wanted < rows:
            space.last_attention.run(paged.step_for(batch.logit_counts))
            for buffer in (space.residual, space.attended):
                buffer[:wanted] = buffer.index_select(0, torch.from_numpy(batch.logit_rows))
            space.ending.run(Step(rows=wanted))
        return space.normed[:wanted].clone()


class _Rotation:
    """The model's own cosines and sines, kept for as many positions as have been met."""

    def __init__(self, rotary: Any) -> None:
        self._rotary = rotary
        self._table = self._compute(0)

    def at(self, positions: Ints) -> NDArray[np.float32]:
        """[(cos, sin), row, head_dim]"""
        try:
            return self._table.take(positions, axis=1)
        except IndexError:
            while self._table.shape[1] <= positions.max():
                self._table = np.concatenate((self._table, self._compute(self._table.shape[1])), axis=1)
            return self._table.take(positions, axis=1)

    def _compute(self, start: int) -> NDArray[np.float32]:
        positions = torch.arange(start, start + _ROTATED_POSITIONS)[None]
        return torch.cat(self._rotary(torch.empty(0, dtype=torch.float32), positions)).numpy()


def _norm_fields(norm: Any) -> dict[str, Any]:
    return {"inputs": len(norm.weight), "epsilon": norm.variance_epsilon, "weight": _floats(norm)}


def _floats(norm: Any) -> Tensor:
    weight: Tensor = norm.weight.data.to(torch.float32, copy=True)
    return weight
