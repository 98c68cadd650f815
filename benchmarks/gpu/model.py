"""Writes a Llama with random weights and a generated tokenizer. Neither has an end token, so no answer ends early."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.gpu.cases import CONTEXT_TOKENS, Llama

_SPREAD = 0.02  # of the weights. A card multiplies zeros faster than it does real numbers


def write_model(folder: Path, shape: Llama, dtype: torch.dtype, device: torch.device) -> None:
    """One layer at a time, so the only whole copy is the one on disk, which every side maps."""
    config: Any = transformers.AutoConfig.for_model(
        "llama",
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        max_position_embeddings=CONTEXT_TOKENS,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        bos_token_id=None,
        eos_token_id=None,
        dtype=dtype,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        sizes = {name: weight.shape for name, weight in transformers.LlamaForCausalLM(config).state_dict().items()}
    files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in sizes}
    generator = torch.Generator(device).manual_seed(0)

    def drawn(size: torch.Size) -> torch.Tensor:
        weight = torch.ones(size, dtype=dtype, device=device)
        return (weight if len(size) == 1 else weight.normal_(0, _SPREAD, generator=generator)).cpu()

    for file in dict.fromkeys(files.values()):
        save_file({name: drawn(sizes[name]) for name in sizes if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    _write_tokenizer(folder, shape.vocabulary)


def _write_tokenizer(folder: Path, size: int) -> None:
    """The 256 bytes, and then made-up words."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġw{number}" for number in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)  # type: ignore[no-untyped-call]
