"""Checks a draft model against the model that it drafts for, sizes it, and loads it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from jetfarm.workers.engines.interface import EngineFailed, EngineOptions, Misconfigured
from jetfarm.workers.engines.torch import memory
from jetfarm.workers.engines.torch.checkpoint import Checkpoint
from jetfarm.workers.engines.torch.gpu.start import make_runner, picker_of
from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.loading import loading_dtype, needed_bytes
from jetfarm.workers.engines.torch.pages import pages_for
from jetfarm.workers.engines.torch.sampling import Sampler
from jetfarm.workers.engines.torch.speculation.controller import MOST_MODEL_DRAFTS
from jetfarm.workers.engines.torch.speculation.draft_model import PASS_ROWS, DraftModel

_CACHE_SHARE = 16  # its KV cache takes one part in so many of the memory that both models' weights leave
_CACHE_BYTES = 2 << 30
_FEWEST_PAGES = 2


@dataclass(frozen=True, slots=True)
class DraftCheckpoint:
    """A draft model that has passed every check that needs no weights."""

    checkpoint: Checkpoint
    hardware: Hardware
    pages: int
    weight_bytes: int
    kv_bytes: int

    @classmethod
    def of(cls, options: EngineOptions, hardware: Hardware, target: Checkpoint, tokenizer: Any, taken: int) -> Self:
        """`taken` is what the large model's weights will take, in bytes."""
        assert options.draft_model is not None
        try:
            checkpoint = Checkpoint(options.draft_model)
            own_tokenizer = checkpoint.load_tokenizer()
        except EngineFailed as error:
            raise _blamed(options.draft_model, error) from error
        _check_vocabulary(checkpoint.name, own_tokenizer.get_vocab(), target.name, tokenizer.get_vocab())
        # Its passes are all reading of weights, and its rounding cannot change an answer.
        if hardware.device.type == "cpu" and hardware.can_quantize and hardware.dtype != torch.float16:
            hardware = replace(hardware, quantize="int8")
        weight_bytes = needed_bytes(checkpoint, hardware, checkpoint.count_parameters())
        page_bytes = checkpoint.shape.page_bytes(hardware.cache_dtype)
        room = memory.available_bytes(hardware.device) - taken - weight_bytes
        context_tokens = min(checkpoint.config.max_position_embeddings, target.config.max_position_embeddings)
        pages = min(
            min(room // _CACHE_SHARE, _CACHE_BYTES) // page_bytes,
            min(options.slots, MOST_MODEL_DRAFTS) * pages_for(context_tokens) + 1,
        )
        if options.kv_cache_bytes is not None:
            pages = min(pages, options.kv_cache_bytes // target.shape.page_bytes(hardware.cache_dtype))
        pages = max(pages, _FEWEST_PAGES)
        return cls(checkpoint, hardware, pages, weight_bytes, pages * page_bytes)

    def load(self, target_vocabulary: int) -> DraftModel:
        checkpoint, hardware, config = self.checkpoint, self.hardware, self.checkpoint.config
        try:
            model = checkpoint.load_model(loading_dtype(checkpoint, hardware))
            with torch.inference_mode():
                runner, pages = make_runner(model, checkpoint.shape, hardware, self.pages, PASS_ROWS, False)
        except EngineFailed as error:
            raise _blamed(checkpoint.name, error) from error
        sampler = Sampler(hardware.kernels, runner.alarm, picker_of(runner))
        return DraftModel(runner, sampler, pages, config.max_position_embeddings, config.vocab_size, target_vocabulary)


def _blamed(name: str, error: EngineFailed) -> EngineFailed:
    return type(error)(f"--draft-model {name}: {error}")


def _check_vocabulary(name: str, tokens: dict[str, int], target_name: str, target_tokens: dict[str, int]) -> None:
    if tokens == target_tokens:
        return
    _, token = min((number, token) for token, number in tokens.items() ^ target_tokens.items())

    def place(vocabulary: dict[str, int]) -> str:
        return f"number {vocabulary[token]:,}" if token in vocabulary else "missing"

    raise Misconfigured(
        f"--draft-model {name} has another vocabulary than {target_name}: it has {len(tokens):,} tokens against "
        f"{len(target_tokens):,}, and {token!r} is {place(tokens)} in it and {place(target_tokens)} in the other. "
        "Use a small model with the same tokenizer, or leave --draft-model out."
    )
