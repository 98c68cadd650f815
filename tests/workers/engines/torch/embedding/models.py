"""Tiny embedders and cross-encoders with random weights, saved the way sentence-transformers' are."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

from tests.workers.engines.tiny import tiny_tokenizer

CONTEXT, WIDTH = 230, 72
FOX = "The quick brown fox jumps over the lazy dog, and then the farm runs every job to its end. "
# The padding token is among them, since RoBERTa and MPNet give it a position of its own.
TEXTS = ["a", FOX, "Die Brücke ist ALT.", FOX * 10, "yes <|start|> no", FOX[:50], "football", FOX * 2]
MEAN = ("Pooling", {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True})
NORMALISE = ("Normalize", None)


def save_embedder(folder, family="bert", modules=(MEAN, NORMALISE), text=None, whole=None, **settings):
    """`modules` follow the Transformer, and `text` and `whole` go into its settings file and the model's."""
    _save_model(folder, family, transformers.AutoModel, settings)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        _save_modules(Path(folder), modules)
    edit(folder, "sentence_bert_config.json", **({"max_seq_length": CONTEXT} | (text or {})))
    edit(folder, "config_sentence_transformers.json", **(whole or {}))
    return str(folder)


def save_cross_encoder(folder, family="bert", **settings):
    """As transformers saves one. Only BERT's tokenizer tells token types, as among published models."""
    _save_model(folder, family, transformers.AutoModelForSequenceClassification, {"num_labels": 1} | settings)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    edit(folder, "tokenizer_config.json", model_max_length=CONTEXT, model_input_names=names)
    return str(folder)


def _save_model(folder, family, auto, settings):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<|start|>", None
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A <|end|>",
        pair="<|endoftext|> $A <|end|> $B:1 <|end|>:1",
        special_tokens=[("<|endoftext|>", 0), ("<|end|>", 2)],
    )
    shape = {"vocab_size": len(tokenizer), "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 6}
    shape |= {"max_position_embeddings": 256, "pad_token_id": 1, "initializer_range": 0.15}
    shape |= {"hidden_dim": 104} if family == "distilbert" else {"intermediate_size": 104}
    if family in ("llama", "mistral", "qwen2", "qwen3"):
        shape |= {"num_key_value_heads": 2, "head_dim": 12}
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(transformers.AutoConfig.for_model(family, **(shape | settings)))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide a mistake in either
                parameter.add_(torch.randn_like(parameter) * 0.2)
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _save_modules(folder, modules):
    listing = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, settings) in enumerate(modules, 1):
        path = f"{number}_{kind}"
        listing.append(
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
        if settings is not None:
            (folder / path).mkdir()
            edit(folder / path, "config.json", **settings)
        if shapes := _weight_shapes(kind, settings):
            save_file({key: torch.randn(size) / 8 for key, size in shapes.items()}, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listing))


def _weight_shapes(kind, settings):
    if kind == "LayerNorm":
        return dict.fromkeys(("norm.weight", "norm.bias"), settings["dimension"])
    if kind != "Dense":
        return {}
    outputs, inputs = settings["out_features"], settings["in_features"]
    shapes = {"linear.weight": (outputs, inputs)} | ({"linear.bias": outputs} if settings.get("bias", True) else {})
    return shapes | (
        {"residual.weight": (outputs, inputs)} if settings.get("use_residual") and outputs != inputs else {}
    )


def edit(folder, file, **settings):
    path = Path(folder, file)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@torch.inference_mode()
def plain_states(folder, texts):
    """Each text's states from plain transformers, alone and in float32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    return [model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0] for text in texts]


def plain_vectors(folder, texts):
    return torch.nn.functional.normalize(torch.stack([states.mean(0) for states in plain_states(folder, texts)]))


def scores_of(*replies):
    assert [reply.last.error for reply in replies] == [None] * len(replies)
    return torch.tensor([score for reply in replies for score in reply.last.scores])


def vectors_of(*replies):
    assert [reply.last.error for reply in replies] == [None] * len(replies)
    return torch.tensor([vector for reply in replies for vector in reply.last.embeddings])
