"""The architectures that the engine runs, and what their configs mean for its attention."""

import logging
from typing import Any

import torch

from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.torch.attention import Shape
from jetfarm.workers.engines.torch.native import MAX_HEAD_DIM

log = logging.getLogger(__name__)

# Each of these has a parity test. Dynamic RoPE types depend on the batch's longest sequence, so cannot have one.
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",  # its text model only
    "phi3": "Phi3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
WITH_EXPERTS = ("mixtral", "qwen2_moe", "qwen3_moe")

_GEMMAS = ("gemma2", "gemma3_text")
# A plugged-in attention gets no mask, so these say how each family's own code would build one.
_WINDOW_IN_EVERY_LAYER = ("mistral", "mixtral", "qwen3_moe", "phi3")
_WINDOW_BY_LAYER_TYPE = ("qwen2", "qwen2_moe", "qwen3", *_GEMMAS)


def check_settings(name: str, settings: dict[str, Any]) -> None:
    """Refuses by the raw config.json, since transformers may not know the family either."""
    family = settings.get("model_type")
    if family is None:
        raise Misconfigured(f"{name} has no config.json that names a model type. Give a transformers model.")
    named = (settings.get("architectures") or [FAMILIES.get(family, family)])[0]
    if family not in FAMILIES or named.lower() != FAMILIES[family].lower():
        raise Misconfigured(
            f"{name} is a {named} ({family}), which the torch engine does not run. "
            f"Use one of: {', '.join(FAMILIES.values())}; an embedder (docs/embeddings.md); or a cross-encoder."
        )
    if settings.get("quantization_config"):
        raise Misconfigured(f"{name} has quantised weights, which the torch engine cannot read. Use the original.")
    text = settings.get("text_config")
    if settings.get("per_layer_config") or (isinstance(text, dict) and text.get("per_layer_config")):
        raise _beyond(name, "has layers with settings of their own (per_layer_config)")


def text_config(name: str, whole: Any) -> Any:
    """The config of the language model, as the engine runs it."""
    config = whole
    if whole.model_type == "gemma3":
        config = whole.text_config
        config.tie_word_embeddings = whole.tie_word_embeddings
        config.final_logit_softcapping = None  # the head is the wrapper's, which has no cap
        config.eos_token_id = getattr(whole, "eos_token_id", None) or config.eos_token_id
    if config.model_type not in FAMILIES:
        raise _beyond(name, f"is a {config.model_type} model to transformers")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise Misconfigured(
            f"{name} has bidirectional attention, which the torch engine does not run. Use a causal one."
        )
    if config.model_type in WITH_EXPERTS:
        if config.hidden_act != "silu":
            raise _beyond(name, f"has experts with the activation {config.hidden_act!r}")
        config.output_router_logits = False  # for training, and read from modules that are swapped out
    for rotation in _rotations(config):
        if rotation.get("rope_type") == "longrope":
            _keep_short_rotation(name, config, rotation)
    return config


def attention_shape(name: str, config: Any) -> Shape:
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if head_dim > MAX_HEAD_DIM:
        raise Misconfigured(f"{name} has heads of {head_dim} numbers. Use a model with up to {MAX_HEAD_DIM}.")
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % kv_heads:
        raise Misconfigured(f"{name} has {heads} heads, which its {kv_heads} KV heads do not divide.")
    for rotation in _rotations(config):
        if (rope := rotation.get("rope_type", "default")) not in ROPE_TYPES:
            raise Misconfigured(
                f"{name} uses the RoPE type {rope!r}, which the torch engine does not run. "
                f"Use a model with one of: {', '.join(ROPE_TYPES)}."
            )
    if _rotations(config) and (head_dim % 2 or not (rotates_whole_heads(config) or config.model_type == "phi3")):
        raise _beyond(name, "rotates only part of each head")
    # Gemma 3's config has the same setting, which none of its attention paths applies.
    cap = config.attn_logit_softcapping if config.model_type == "gemma2" else None
    return Shape(heads, kv_heads, head_dim, _windows(name, config), float(cap or 0))


def logit_cap(config: Any) -> float:
    """Logits become cap * tanh(logit / cap), unless it is 0."""
    return float(config.final_logit_softcapping or 0) if config.model_type in _GEMMAS else 0.0


def rotates_whole_heads(config: Any) -> bool:
    return all(rotation.get("partial_rotary_factor", 1) == 1 for rotation in _rotations(config))


def check_dtype(name: str, config: Any, dtype: torch.dtype) -> None:
    if dtype == torch.float16 and config.model_type in _GEMMAS:
        raise Misconfigured(f"{name} is a Gemma model, which overflows in float16. Use --dtype bfloat16 or float32.")


def _rotations(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters in use: none, one set, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        return []
    if config.model_type == "gemma3_text":
        return [parameters[kind] for kind in dict.fromkeys(config.layer_types) if parameters.get(kind)]
    return [parameters]


def _keep_short_rotation(name: str, config: Any, rotation: dict[str, Any]) -> None:
    """Past the original length, longrope rotates all of a sequence's keys anew, which shared pages cannot follow."""
    if config.model_type != "phi3":
        raise _beyond(name, "uses the RoPE type 'longrope' outside Phi-3")
    original, claimed = rotation["original_max_position_embeddings"], config.max_position_embeddings
    if rotation.get("factor") is None:
        rotation["factor"] = claimed / original  # it scales the rotation at any length, and must outlive the cut
    rotation["long_factor"] = rotation["short_factor"]  # so that no row can switch the others in its step
    if claimed > original:
        config.max_position_embeddings = original
        log.warning(
            "%s uses longrope, so the torch engine takes %d tokens of context, not %d. For more, use --engine vllm.",
            *(name, original, claimed),
        )


def _windows(name: str, config: Any) -> tuple[int, ...]:
    layers: int = config.num_hidden_layers
    if config.model_type in _WINDOW_IN_EVERY_LAYER:
        return (config.sliding_window or 0,) * layers
    if config.model_type not in _WINDOW_BY_LAYER_TYPE:
        return (0,) * layers
    if others := set(config.layer_types) - {"sliding_attention", "full_attention"}:
        raise _beyond(name, f"has layers of the type {min(others)!r}")
    return tuple(config.sliding_window or 0 if kind == "sliding_attention" else 0 for kind in config.layer_types)


def _beyond(name: str, trait: str) -> Misconfigured:
    return Misconfigured(f"{name} {trait}, which the torch engine does not run. Try --engine vllm.")
