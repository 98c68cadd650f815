"""Llama-shaped decoder layers in a dozen launches each, in place of some fifty."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfarm.workers.engines.torch.gpu.attention import TritonAttention
from jetfarm.workers.engines.torch.gpu.kernels.cache import Rotation
from jetfarm.workers.engines.torch.gpu.kernels.rows import add_and_norm, gate
from jetfarm.workers.engines.torch.gpu.linear import Product
from jetfarm.workers.engines.torch.gpu.step import POSITION, TOKEN


def run_fused(
    decoder: Any, joined: Sequence[tuple[Product, Product]], attention: TritonAttention, safe_point: Callable[[], None]
) -> Tensor:
    """Every row's final hidden state. `joined` has each layer's [q | k | v] and [gate | up].

    The residual stream is float32, and each half of a layer leaves its change for the next norm to add.
    """
    step = attention.step
    change = decoder.embed_tokens(step.column(TOKEN))
    residual = torch.zeros(change.shape, dtype=torch.float32, device=change.device)
    cos, sin = (each[0].contiguous() for each in decoder.rotary_emb(residual, step.column(POSITION)[None]))
    plain = Rotation(cos, sin)

    def normed(change: Tensor, norm: Any) -> Tensor:
        return add_and_norm(residual, change, norm.weight, float(norm.variance_epsilon))

    for number, (layer, (projection, gate_and_up)) in enumerate(zip(decoder.layers, joined, strict=False)):
        safe_point()
        own, rotation = layer.self_attn, plain
        if hasattr(own, "q_norm"):
            rotation = Rotation(cos, sin, own.q_norm.weight, own.k_norm.weight, float(own.q_norm.variance_epsilon))
        attended = attention.attend_joined(
            number, projection(normed(change, layer.input_layernorm)), own.scaling, rotation
        )
        change = own.o_proj(attended.flatten(1))
        change = layer.mlp.down_proj(gate(gate_and_up(normed(change, layer.post_attention_layernorm))))
    return normed(change, decoder.norm)
