"""Start-up: read the model's recipe, choose how to run it on this machine, load it, and warm it up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from jetfarm.workers.engines.interface import Capacity, EngineOptions, Misconfigured
from jetfarm.workers.engines.prompts import Bounds
from jetfarm.workers.engines.torch import memory, native, sizing
from jetfarm.workers.engines.torch.embedding import families
from jetfarm.workers.engines.torch.embedding.backlog import Job
from jetfarm.workers.engines.torch.embedding.fused import FusedEncoder, can_fuse
from jetfarm.workers.engines.torch.embedding.padded import PaddedEncoder
from jetfarm.workers.engines.torch.embedding.pooling import Pooler
from jetfarm.workers.engines.torch.embedding.recipe import Recipe
from jetfarm.workers.engines.torch.embedding.score_head import ScoreHead
from jetfarm.workers.engines.torch.hardware import Hardware, choose_hardware
from jetfarm.workers.engines.torch.model_files import ModelFiles
from jetfarm.workers.engines.torch.packer import Packer

_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 384, 16384
_MOST_LANES = 8
_HELD_TOKENS = 1 << 19  # there is no cache to fill, but a worker should leave the rest of a backlog to the others


@dataclass(frozen=True, slots=True)
class Embedder:
    encoder: FusedEncoder | PaddedEncoder
    pooler: Pooler | ScoreHead
    tokenizer: Any
    bounds: Bounds
    prompt: str
    unpooled_tokens: int  # at the start of a text
    capacity: Capacity
    step_tokens: int
    lanes: int  # steps that run at once, besides one of interactive jobs
    threads: int
    kernel_seconds: Callable[[], dict[str, float]]

    def vectors(self, inputs: Sequence[tuple[Job, int]], lane: int, threads: int) -> list[list[float] | None]:
        """None for one that is not numbers."""
        texts = [job.inputs[index] for job, index in inputs]
        skips = [min(job.skip, len(job.inputs[index]) - 1) for job, index in inputs]
        states = self.encoder.states(texts, lane, threads, [job.types[index] for job, index in inputs if job.types])
        pooled = self.pooler.vectors(states, list(map(len, texts)), skips).cpu()
        vectors = pooled.tolist()
        for row, (job, _) in enumerate(inputs):
            if job.dimensions and isinstance(self.pooler, Pooler):
                vectors[row] = self.pooler.shorten(pooled[row], job.dimensions).tolist()
        sound = pooled.isfinite().all(1).tolist()
        return [vector if finite else None for vector, finite in zip(vectors, sound, strict=True)]


def assemble(options: EngineOptions, files: ModelFiles) -> Embedder:
    name = options.model
    if options.draft_model is not None:
        raise Misconfigured(f"{name} does not generate, so --draft-model would go unused. Leave it out.")
    families.check_settings(name, files.settings())
    recipe, config = families.recipe_of(files), files.read(transformers.AutoConfig.from_pretrained)
    config.use_cache = False
    hardware = _choose_hardware(options, files)
    torch.set_num_threads(hardware.threads)
    tokenizer, context = families.load_reader(files, recipe, config)
    if context <= len(tokenizer.encode(recipe.prompt)):
        raise Misconfigured(f"{name} takes {context} tokens, which leaves none for a text. Raise its max_seq_length.")
    step_tokens = _CPU_STEP_TOKENS if hardware.device.type == "cpu" else _GPU_STEP_TOKENS
    pooler: Pooler | ScoreHead
    if reranks := bool(recipe.score_activation):
        model, pooler = _load_cross_encoder(files, recipe, config, hardware)
    else:
        with torch.inference_mode():
            pooler = Pooler(name, recipe, config.hidden_size, hardware.device)
        model = _load_embedder(files, config, hardware)
    encoder: FusedEncoder | PaddedEncoder
    with torch.inference_mode():
        if hardware.kernels and can_fuse(config, hardware):
            # A thread that has a step to itself waits for no other, so it loses nothing when the farm's other
            # processes take a core. OpenMP's threads would spin between steps.
            lanes = hardware.threads // -(-hardware.threads // _MOST_LANES)
            kernels = native.Kernels(hardware.kernels.variant, hardware.dtype, hardware.threads, openmp=False)
            hardware = replace(hardware, kernels=kernels)
            encoder = FusedEncoder(model, kernels, Packer(hardware), lanes + 1, max(step_tokens, context), context)
        else:
            lanes, encoder = 1, PaddedEncoder(model, hardware)
        pooler.vectors(encoder.states([[0, 0], [0]], 0, hardware.threads), [2, 1], [0, 0])
    del model
    memory.return_freed()
    capacity = Capacity(
        kinds=("rerank",) if reranks else ("embed",),
        features=frozenset({"truncate"} if reranks else {"token_ids", "truncate", "dimensions"}),
        context_tokens=context,
        slots=options.slots,
        kv_tokens=max(context, _HELD_TOKENS),
        dtype=str(hardware.dtype).removeprefix("torch."),
        weight_bytes=encoder.weight_bytes,
    )
    return Embedder(
        encoder,
        pooler,
        tokenizer,
        Bounds(config.vocab_size, context, name),
        recipe.prompt,
        _unpooled_tokens(tokenizer, recipe),
        capacity,
        step_tokens,
        lanes,
        hardware.threads,
        hardware.kernels.seconds if hardware.kernels else dict[str, float],
    )


def _choose_hardware(options: EngineOptions, files: ModelFiles) -> Hardware:
    """A vector is compared with others that were made elsewhere, so `auto` never rounds what was published."""
    hardware = choose_hardware(options)
    on_gpu = hardware.device.type == "cuda"
    if options.quantize and on_gpu:
        raise Misconfigured(f"Cannot honour --quantize {options.quantize} for an encoder on a GPU. Leave it out.")
    if options.dtype == "auto" and hardware.dtype not in (torch.float32, files.stored_dtype):
        dtype = "float16" if on_gpu and files.stored_dtype == torch.float16 else "float32"
        return choose_hardware(replace(options, dtype=dtype))
    return hardware


def _load_embedder(files: ModelFiles, config: Any, hardware: Hardware) -> Any:
    has_pooler = config.model_type in families.ENCODERS and config.model_type != "distilbert"
    arguments = {"add_pooling_layer": False} if has_pooler else {}
    return _load_model(transformers.AutoModel, files, config, hardware, **arguments)


def _load_cross_encoder(files: ModelFiles, recipe: Recipe, config: Any, hardware: Hardware) -> tuple[Any, ScoreHead]:
    classifier = _load_model(transformers.AutoModelForSequenceClassification, files, config, hardware)
    head = ScoreHead(classifier, recipe.score_activation, hardware.device)
    classifier.base_model.pooler = None  # BERT's is part of the head
    return classifier.base_model, head


def _load_model(auto: Any, files: ModelFiles, config: Any, hardware: Hardware, **arguments: Any) -> Any:
    with torch.device("meta"):
        outline = auto.from_config(config, **arguments)
    weight_bytes = sum(weight.numel() for weight in outline.parameters()) * hardware.dtype.itemsize
    sizing.room_beside(files.name, hardware, weight_bytes, weight_bytes)
    return files.load_weights(type(outline), families.is_spare, config=config, dtype=hardware.dtype, **arguments)


def _unpooled_tokens(tokenizer: Any, recipe: Recipe) -> int:
    if recipe.pools_prompt or not recipe.prompt:
        return 0
    tokens = tokenizer.encode(recipe.prompt)
    return len(tokens) - any(token in tokenizer.all_special_ids for token in tokens[-1:])
