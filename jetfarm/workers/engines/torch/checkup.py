"""What the engine would find as it starts, by the same code, short of reading any weight."""

import importlib.util
import os
import shutil
from collections.abc import Iterator

import torch

from jetfarm.errors import JetfarmError
from jetfarm.protocol.findings import Finding, failed
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch import memory
from jetfarm.workers.engines.torch.hardware import Hardware, choose_hardware

_GIB = 1 << 30


def examine(options: EngineOptions, *, with_model: bool) -> Iterator[Finding]:
    try:
        hardware = choose_hardware(options)
    except JetfarmError as error:
        yield failed("device", error, "Use --device auto.")
        return
    yield _device(options, hardware)
    yield _kernel(hardware)
    if with_model:
        yield from _model(options, hardware)


def _device(options: EngineOptions, hardware: Hardware) -> Finding:
    device, dtype = hardware.device, str(hardware.dtype).removeprefix("torch.")
    try:
        ones = torch.ones(8, 8, dtype=hardware.dtype, device=device)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        detail = f"torch cannot compute on {device}: {str(error).splitlines()[0]}"
        return Finding("device", "fail", detail, "Install a build of torch that suits the card and its driver.")
    what = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{hardware.threads} threads"
    detail = f"torch {torch.__version__} computes on {device} ({what}) in {dtype}."
    if options.device == "auto" and device.type == "cpu" and shutil.which("nvidia-smi"):
        fix = "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES." if torch.version.cuda else ""
        detail += " NVIDIA's driver is installed, but torch sees no GPU."
        return Finding("device", "warn", detail, fix or "Install a build of torch with CUDA.")
    return Finding("device", "ok", detail)


def _kernel(hardware: Hardware) -> Finding:
    slower = "so attention runs in plain torch, several times slower."
    if hardware.device.type == "cpu":
        if hardware.kernels:
            return Finding("kernel", "ok", f"The CPU kernels are built, and run as {hardware.kernels.variant}.")
        fix = "Install a C compiler (gcc or clang), then reinstall jetfarm."
        return Finding("kernel", "warn", f"The CPU kernels are not built, {slower}", fix)
    if not importlib.util.find_spec("triton"):
        return Finding("kernel", "warn", f"Triton is not installed, {slower}", "Run `pip install triton`.")
    if not any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang"))):
        return Finding("kernel", "warn", f"Triton has no C compiler, {slower}", "Install gcc and Python's headers.")
    if torch.cuda.get_device_capability(hardware.device)[0] < 8:
        fix = "Use a card of compute capability 8 or more, or --engine vllm."
        return Finding("kernel", "warn", f"The card is too old for the Triton kernels, {slower}", fix)
    return Finding("kernel", "ok", "Triton and a C compiler are here. A worker checks each kernel as it starts.")


def _model(options: EngineOptions, hardware: Hardware) -> Iterator[Finding]:
    import transformers

    from jetfarm.workers.engines.torch import families, sizing
    from jetfarm.workers.engines.torch.checkpoint import Checkpoint
    from jetfarm.workers.engines.torch.embedding import families as embedders
    from jetfarm.workers.engines.torch.loading import needed_bytes
    from jetfarm.workers.engines.torch.model_files import ModelFiles
    from jetfarm.workers.engines.torch.pages import PAGE_TOKENS
    from jetfarm.workers.engines.torch.speculation.loading import DraftCheckpoint

    name, check, cache = options.model, "model.support", ""
    try:
        files = ModelFiles(name)
        if embedders.encodes(files):
            embedders.check_settings(name, files.settings())
            config = files.read(transformers.AutoConfig.from_pretrained)
            recipe = embedders.recipe_of(files)
            embedders.load_reader(files, recipe, config)
            does = "reranks" if recipe.score_activation else "embeds"
            yield Finding(check, "ok", f"{name} is a {config.model_type} model that {does}.")
            check = "model.memory"
            with torch.device("meta"):
                outline = transformers.AutoModel.from_config(config)  # type: ignore[no-untyped-call]
            itemsize = 4 if options.dtype == "auto" else hardware.dtype.itemsize
            weight_bytes = sum(weight.numel() for weight in outline.parameters()) * itemsize
            sizing.room_beside(name, hardware, weight_bytes, weight_bytes)
        else:
            checkpoint = Checkpoint(name)
            families.check_dtype(name, checkpoint.config, hardware.dtype)
            parameters, tokenizer = checkpoint.count_parameters(), checkpoint.load_tokenizer()
            weight_bytes, draft_bytes = needed_bytes(checkpoint, hardware, parameters), 0
            if options.draft_model:
                draft = DraftCheckpoint.of(options, hardware, checkpoint, tokenizer, weight_bytes)
                draft_bytes = draft.weight_bytes + draft.kv_bytes
            yield Finding(
                check, "ok", f"{name} is a {checkpoint.config.model_type} model of {parameters:,} parameters."
            )
            check = "model.memory"
            pages = sizing.cache_pages(options, checkpoint, hardware, parameters, draft_bytes)
            cache = f", with room for a KV cache of {(pages - 1) * PAGE_TOKENS:,} tokens"
    except JetfarmError as error:
        yield failed(check, error, "Use another model, or --engine vllm.")
        return
    free = memory.available_bytes(hardware.device)
    yield Finding(check, "ok", f"{name} takes {weight_bytes / _GIB:,.2f} of {free / _GIB:,.1f} GiB free{cache}.")
