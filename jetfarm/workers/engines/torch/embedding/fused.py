"""A BERT-shaped encoder as one native call, on the texts' rows packed with no padding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from jetfarm.workers.engines.torch.embedding.families import ENCODERS, Layout, padding_position
from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.memory import Arena
from jetfarm.workers.engines.torch.native import Kernels, Kind, Op, OpList, Step
from jetfarm.workers.engines.torch.native_linear import NativeLinear
from jetfarm.workers.engines.torch.packer import Packer

_PIECE_QUERIES = 192  # of a long text in one task, which first lays out the text's keys


def can_fuse(config: Any, hardware: Hardware) -> bool:
    if config.model_type not in ENCODERS or not (hardware.kernels and (hardware.native_products or hardware.quantize)):
        return False
    distilled = config.model_type == "distilbert"
    activation, inner = (
        (config.activation, config.hidden_dim) if distilled else (config.hidden_act, config.intermediate_size)
    )
    return activation == "gelu" and not (config.hidden_size % 2 or inner % 2)


@dataclass(frozen=True, slots=True)
class _Layer:
    projection: NativeLinear
    output: NativeLinear
    first_norm: dict[str, Any]
    up: NativeLinear
    down: NativeLinear
    second_norm: dict[str, Any]

    @classmethod
    def of(cls, layer: nn.Module, layout: Layout, packer: Packer) -> "_Layer":
        def pack(*paths: str) -> NativeLinear:
            packed = packer.pack([layer.get_submodule(path) for path in paths])
            assert isinstance(packed, NativeLinear)
            return packed

        first, second = (_norm_fields(layer.get_submodule(path)) for path in (layout.first_norm, layout.second_norm))
        return cls(pack(*layout.projections), pack(layout.output), first, pack(layout.up), pack(layout.down), second)


class FusedEncoder:
    """Keeps the residual stream and attention in float32. Each lane has its own buffers, so lanes can run at once."""

    def __init__(self, model: Any, kernels: Kernels, packer: Packer, lanes: int, max_rows: int, longest: int) -> None:
        config, tables, layout = model.config, model.embeddings, ENCODERS[model.config.model_type]
        self._kernels = kernels
        self._heads, self._width = config.num_attention_heads, config.hidden_size
        self._longest = longest
        self._padding = padding_position(config)
        self._words: Tensor = tables.word_embeddings.weight.data
        self._places: Tensor = tables.position_embeddings.weight.data.float()
        self._types: Tensor | None = None  # what each token type adds beyond the first, which `_places` holds
        if hasattr(tables, "token_type_embeddings"):
            types = tables.token_type_embeddings.weight.data.float()
            self._places, self._types = self._places + types[0], types - types[0]
        self._first_norm = _norm_fields(tables.LayerNorm)
        self._bias = _bias_by_distance(model.encoder, longest) if config.model_type == "mpnet" else None
        self._layers = [_Layer.of(layer, layout, packer) for layer in model.get_submodule(layout.layers)]
        self._lanes = [self._program(max_rows) for _ in range(lanes)]
        self.weight_bytes = packer.weight_bytes + self._words.nbytes + self._places.nbytes

    def states(self, texts: Sequence[list[int]], lane: int, threads: int, types: Sequence[bytes] = ()) -> Tensor:
        """The texts' rows, one after another. The lane's next call overwrites them."""
        residual, program = self._lanes[lane]
        lengths = np.array([len(text) for text in texts])
        starts = lengths.cumsum() - lengths
        tokens = np.fromiter(itertools.chain.from_iterable(texts), np.int64)
        places = torch.from_numpy(self._positions(tokens, starts.repeat(lengths)))
        states = torch.index_select(self._places, 0, places, out=residual[: len(tokens)])
        states += self._words.index_select(0, torch.from_numpy(tokens))
        if types and self._types is not None:
            numbers = np.frombuffer(b"".join(types), np.uint8).astype(np.int64)
            states += self._types.index_select(0, torch.from_numpy(numbers))
        pieces = [
            (start, length, first, min(_PIECE_QUERIES, length - first))
            for start, length in zip(starts.tolist(), lengths.tolist(), strict=True)
            for first in range(0, length, _PIECE_QUERIES)
        ]
        step = Step(rows=len(tokens), longest=lengths.max(), heads=self._heads, head_dim=self._width // self._heads)
        step.set(pieces=np.array(pieces, np.int32), piece_count=len(pieces))
        self._kernels.run(program, step, threads)
        return states

    def _positions(self, tokens: NDArray[np.int64], starts: NDArray[np.int64]) -> NDArray[np.int64]:
        """`starts` has, for each row, the first row of its text."""
        if self._padding is None:
            return np.arange(len(tokens)) - starts
        counts = tokens != self._padding
        so_far = counts.cumsum()
        positions: NDArray[np.int64] = (so_far - (so_far - counts)[starts]) * counts + self._padding
        return positions

    def _program(self, max_rows: int) -> tuple[Tensor, OpList]:
        arena, width, stored = Arena(), self._width, self._kernels.dtype
        residual, projected = (arena.zeros((max_rows, columns), torch.float32) for columns in (width, 3 * width))
        attended, inner = (arena.zeros((max_rows, columns), stored) for columns in (width, self._layers[0].up.outputs))
        normed = residual if stored == torch.float32 else arena.zeros((max_rows, width), stored)

        def norm(fields: dict[str, Any]) -> Op:
            return Op(kind=Kind.LAYER_NORM, input=residual, output=normed, inputs=width, **fields)

        attention = Op(kind=Kind.SELF_ATTEND, input=projected, output=attended, bias=self._bias, window=self._longest)
        attention.set(scale=(width // self._heads) ** -0.5)
        ops = [norm(self._first_norm)]
        for layer in self._layers:
            ops += [*layer.projection.stages(normed, projected), attention]
            ops += [*layer.output.stages(attended, residual, add=True), norm(layer.first_norm)]
            ops += layer.up.gelu_stages(normed, inner)
            ops += [*layer.down.stages(inner, residual, add=True), norm(layer.second_norm)]
        return residual, OpList(ops)


def _norm_fields(norm: Any) -> dict[str, Any]:
    weight, bias = (part.data.to(torch.float32, copy=True) for part in (norm.weight, norm.bias))
    return {"weight": weight, "bias": bias, "epsilon": norm.eps}


def _bias_by_distance(encoder: Any, longest: int) -> Tensor:
    """MPNet's addition to the scores: [head, key - query]."""
    buckets = encoder.relative_position_bucket(torch.arange(1 - longest, longest))
    bias: Tensor = encoder.relative_attention_bias.weight.data[buckets].T.float().contiguous()
    return bias
