"""Tiny models with random weights and a real byte-level tokenizer, saved the way the hub's are."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CONTEXT_TOKENS = 512
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the farm runs every job to its end.",
    "A user asks the assistant a question about the system; the answer is yes or no.",
    "football",
    "foot",
    "ball",
    "ND",
]


def tiny_tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|endoftext|>", eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_model(folder: Path | str, family: str = "llama", **settings: Any) -> str:
    """Write a model of that family into the folder, and return its path. `settings` go to its config."""
    tokenizer = tiny_tokenizer()
    shape: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "max_position_embeddings": CONTEXT_TOKENS,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "initializer_range": 0.2,  # wide enough that attention matters and near-ties are rare
    }
    if family != "gpt2":
        shape |= {"intermediate_size": 104, "num_key_value_heads": 2, "head_dim": 16}
    if family == "phi3":  # whose config assumes both
        shape |= {"head_dim": 12, "pad_token_id": None}
    settings = copy.deepcopy(shape | settings)  # a config writes into its tables
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        tied = settings.pop("tie_word_embeddings", True)
        settings = {"text_config": settings, "vision_config": vision, "tie_word_embeddings": tied}
        settings |= {"mm_tokens_per_image": 4, "initializer_range": shape["initializer_range"]}
    config = transformers.AutoConfig.for_model(family, **settings)
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide a mistake in either
                parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
