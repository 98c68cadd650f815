"""The architectures that embed or rerank, and where a BERT-shaped one keeps its parts."""

from dataclasses import dataclass
from typing import Any

from tokenizers import normalizers

from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.torch.embedding.recipe import Recipe, beyond, read_pair_recipe, read_recipe
from jetfarm.workers.engines.torch.model_files import ModelFiles


@dataclass(frozen=True, slots=True)
class Layout:
    """Paths from the model to its layers, and from a layer to the rest."""

    layers: str = "encoder.layer"
    projections: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    first_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    second_norm: str = "output.LayerNorm"
    # From a sequence classifier to its head: a linear layer, an activation's name in torch.nn, and the last layer.
    head: tuple[str, str, str] = ("classifier.dense", "Tanh", "classifier.out_proj")


# Each of these has a parity test.
ENCODERS = {
    "bert": Layout(head=("bert.pooler.dense", "Tanh", "classifier")),
    "roberta": Layout(),
    "xlm-roberta": Layout(),
    "mpnet": Layout(
        projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        first_norm="attention.LayerNorm",
    ),
    "distilbert": Layout(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
        head=("pre_classifier", "ReLU", "classifier"),
    ),
}
DECODERS = ("llama", "mistral", "qwen2", "qwen3")

_WITHOUT_A_TASK = ("Model", "ForMaskedLM", "ForPreTraining", "ForCausalLM")
_SPARE_WEIGHTS = ("pooler.", "cls.", "lm_head.", "vocab_", "position_ids")


def encodes(files: ModelFiles) -> bool:
    """Whether it is to embed or rerank, and not to generate.

    An embedder may have a decoder's config, and then only sentence-transformers' files tell it from a generator.
    """
    settings = files.settings()
    return settings.get("model_type") in ENCODERS or _classifies(settings) or files.holds("modules.json")


def sort_of_model(files: ModelFiles) -> str:
    return "rerank" if _classifies(files.settings()) else "embed" if encodes(files) else "generate"


def recipe_of(files: ModelFiles) -> Recipe:
    if _classifies(settings := files.settings()):
        return read_pair_recipe(files.name, files.find, settings)
    return read_recipe(files.name, files.find)


def _architecture(settings: dict[str, Any]) -> str:
    return str((settings.get("architectures") or ["Model"])[0])


def _classifies(settings: dict[str, Any]) -> bool:
    return _architecture(settings).endswith("ForSequenceClassification")


def check_settings(name: str, settings: dict[str, Any]) -> None:
    family, named, reranks = settings.get("model_type"), _architecture(settings), _classifies(settings)
    if reranks and family not in ENCODERS:
        raise Misconfigured(
            f"{name} is a {named} ({family}), and the torch engine reranks only with these types: "
            f"{', '.join(ENCODERS)}. Use another cross-encoder."
        )
    if reranks and (labels := len(settings.get("id2label") or ()) or settings.get("num_labels", 2)) != 1:
        raise Misconfigured(
            f"{name} is a {named} with {labels} labels, and a cross-encoder has one. "
            "Give a model that generates, embeds or reranks."
        )
    if family not in (*ENCODERS, *DECODERS):
        raise Misconfigured(
            f"{name} is an embedder of the type {family}, and the torch engine runs only these: "
            f"{', '.join((*ENCODERS, *DECODERS))}. Try --engine vllm."
        )
    if not (reranks or named.endswith(_WITHOUT_A_TASK)):
        raise Misconfigured(f"{name} is a {named}. Give a model that generates, embeds or reranks.")
    if {"AutoModel", *["AutoModelForSequenceClassification"] * reranks} & set(settings.get("auto_map") or ()):
        raise beyond(name, "has code of its own (auto_map)", reranks)
    if settings.get("quantization_config"):
        raise Misconfigured(f"{name} has quantised weights, which the torch engine cannot read. Use the original.")
    if (positions := settings.get("position_embedding_type", "absolute")) != "absolute":
        raise beyond(name, f"has the position_embedding_type {positions!r}", reranks)
    if family in ENCODERS and (settings.get("is_decoder") or settings.get("is_causal")):
        raise beyond(name, f"is a {family} model with causal attention", reranks)
    if family in DECODERS and (settings.get("use_bidirectional_attention") or settings.get("is_causal") is False):
        raise beyond(name, f"is a {family} model with bidirectional attention")
    rotation = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if (rope := rotation.get("rope_type", rotation.get("type"))) in ("dynamic", "longrope"):
        raise beyond(name, f"uses the RoPE type {rope!r}, where a vector depends on its batch")


def load_reader(files: ModelFiles, recipe: Recipe, config: Any) -> tuple[Any, int]:
    """The tokenizer, and the most tokens of a text. A dry run calls this too, so this module imports no torch."""
    tokenizer = files.load_tokenizer()
    if recipe.lower_case:
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    context = min(recipe.context_tokens or tokenizer.model_max_length, most_tokens(config))
    if recipe.score_activation:
        _check_pairs(files.name, tokenizer, tokenizer(recipe.prompt + "a", "a"), config, context)
    return tokenizer, context


def _check_pairs(name: str, tokenizer: Any, least: Any, config: Any, context: int) -> None:
    if tokenizer.chat_template:
        raise beyond(name, "reads its pairs through a chat template", reranks=True)
    if len(least["input_ids"]) > context:
        raise Misconfigured(f"{name} takes {context} tokens, which leaves none for a pair. Raise its max_seq_length.")
    if (used := max(least.get("token_type_ids", [0])) + 1) > getattr(config, "type_vocab_size", used):
        raise Misconfigured(f"{name}'s tokenizer gives {used} token types, more than its model has. Check its files.")


def is_spare(key: str) -> bool:
    """Whether a weight served only to train the model."""
    return any(part in key for part in _SPARE_WEIGHTS)


def padding_position(config: Any) -> int | None:
    """RoBERTa and MPNet give the padding token a position of the same number, and count the others from there."""
    return {"mpnet": 1, "roberta": config.pad_token_id, "xlm-roberta": config.pad_token_id}.get(config.model_type)


def most_tokens(config: Any) -> int:
    padding = padding_position(config)
    return int(config.max_position_embeddings) - (0 if padding is None else padding + 1)
