"""Starts vLLM for a worker's options, and says what it can then do."""

import contextlib
import logging
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jetfarm.protocol import limits
from jetfarm.protocol.features import FEATURES
from jetfarm.workers.engines import host
from jetfarm.workers.engines.edition import files_mark
from jetfarm.workers.engines.interface import Capacity, EngineFailed, EngineOptions, Misconfigured
from jetfarm.workers.engines.prompts import Bounds
from jetfarm.workers.engines.vllm import arguments, child, connectors

log = logging.getLogger(__name__)

STOP_S = 5
_CPU_CACHE_BYTES = 4 * 2**30
_SCHEDULERS = "jetfarm.workers.engines.vllm.scheduler"
# How vLLM refuses a setting once the core is up. Anything else, such as a lost GPU, may pass with a restart.
_REFUSALS = ("ValueError", "ValidationError", "NotImplementedError", "AssertionError", "TypeError", "KeyError")


@dataclass(frozen=True, slots=True)
class Started:
    llm: Any  # vLLM's AsyncLLM
    tokenizer: Any
    bounds: Bounds
    end_tokens: frozenset[int]
    capacity: Capacity
    kv_layout: str  # empty unless it has a role
    kv_lease_s: float


def start(options: EngineOptions, cause_file: Path) -> Started:
    """Blocks while the model loads. Call it outside any event loop: in one, AsyncLLM would take the core's outputs."""
    for name in (options.model, options.draft_model):
        if name and name.startswith((".", "/", "~")) and not Path(name.partition(":")[0]).exists():
            raise Misconfigured(f"There is no folder {name}. Give a model's folder, or its name on the hub.")
    _prepare_process(options)
    try:
        from vllm.platforms import current_platform
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.executor import Executor
    except ImportError as error:
        raise Misconfigured(f"Cannot import vLLM: {error}. Install it with `pip install 'jetfarm[vllm]'`.") from error
    check_device(options.device, current_platform.device_type)
    splits = options.role != "both"
    environment = _cpu_environment(options) if current_platform.is_cpu() else {}
    with _environment(environment | (connectors.environment() if splits else {})):
        with _blaming(options):
            config = _configure(options, _cpu() if current_platform.is_cpu() else None)
            tokenizer = _tokenizer(config.model_config)
        model_tokens = config.model_config.max_model_len
        executor = Executor.get_class(config)
        if config.parallel_config.data_parallel_backend != "ray":  # Ray starts and ends its own
            executor = child.tethered(executor, cause_file)
        try:
            llm = AsyncLLM(config, executor, log_stats=True, log_requests=False)
        except Exception as error:
            cause = cause_file.read_text() or f"{error!r}"
            kind = Misconfigured if cause.startswith(_REFUSALS) else EngineFailed
            raise kind(_refusal(options, cause)) from error
    context_tokens = config.model_config.max_model_len
    holder = options.model if context_tokens == model_tokens else "this worker's KV cache"
    bounds = Bounds(config.model_config.get_vocab_size(), context_tokens, holder)
    layout = connectors.layout(config, files_mark(options.model), *_build(current_platform)) if splits else ""
    lease_s = config.kv_transfer_config.kv_connector_extra_config["kv_lease_duration"] if splits else 0
    ends = _end_tokens(config.model_config, tokenizer)
    return Started(llm, tokenizer, bounds, ends, _capacity(config), layout, lease_s)


def _build(device: Any) -> tuple[object, ...]:
    """A CPU's attention kernel packs a page to suit its instructions."""
    import torch
    import vllm

    amx = device.is_cpu() and torch.cpu._is_amx_tile_supported()
    return vllm.__version__, device.device_type, device.is_cpu() and platform.machine(), amx


def stop(llm: Any) -> None:
    llm.shutdown(STOP_S)
    llm.shutdown = lambda: None  # its finaliser would do it again, and fail once the interpreter is ending


def _prepare_process(options: EngineOptions) -> None:
    """vLLM reads these as it is imported."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", options.device):
        raise Misconfigured(f"The device {options.device!r} is not one of: auto, cpu, cuda, cuda:N.")
    if options.device.startswith("cuda:"):
        number, visible = int(options.device[5:]), os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [name for name in visible.split(",") if name] if visible is not None else None
        if names is not None and number >= len(names):
            raise Misconfigured(f"There is no device {options.device}: CUDA_VISIBLE_DEVICES is {visible!r}.")
        os.environ["CUDA_VISIBLE_DEVICES"] = names[number] if names else str(number)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # a worker has threads, so it must not fork
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the model's
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if os.environ.setdefault("VLLM_CONFIGURE_LOGGING", "0") == "0":
        child.route_logs()


def check_device(wanted: str, built_for: str) -> None:
    if not built_for:
        raise Misconfigured("This build of vLLM finds no device. Check the GPU's driver, or install its CPU build.")
    if wanted != "auto" and not wanted.startswith(built_for):
        raise Misconfigured(f"--device is {wanted}, and this build of vLLM runs on {built_for}. Use --device auto.")


def _cpu() -> arguments.Cpu:
    return arguments.Cpu(host.best_dtype(), min(_CPU_CACHE_BYTES, host.available_bytes() // 4), _has_compiler())


def _has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")) is not None


def _cpu_environment(options: EngineOptions) -> dict[str, str]:
    """For the core's process. Whatever the operator has set stands."""
    wanted = {
        # Otherwise vLLM puts a third process between the core and the model, and keeps a CPU free to poll it. It
        # would also bind its threads, and every worker on the machine to the same CPUs.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1" if "VLLM_CPU_OMP_THREADS_BIND" in os.environ else "0",
        "OMP_NUM_THREADS": str(options.threads or host.physical_cores()),
        "KMP_BLOCKTIME": "5",  # milliseconds that an idle thread spins, where the default is 200
        "LD_PRELOAD": ":".join(filter(None, map(host.find_library, host.FAST_LIBRARIES))),
        "VLLM_HOST_IP": "127.0.0.1",
    }
    if not _has_compiler():
        log.warning("There is no C++ compiler, so vLLM runs the model uncompiled, a little slower. Install g++.")
        wanted["TORCH_COMPILE_DISABLE"] = "1"
    wanted = {name: os.environ.get(name, value) for name, value in wanted.items()}
    return wanted | ({"OMP_NUM_THREADS": str(options.threads)} if options.threads else {})


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _configure(options: EngineOptions, cpu: arguments.Cpu | None) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parsed = arguments.parse(AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()), arguments.settings(options, cpu))
    # vLLM sizes its steps by who is calling, and a farm wants the throughput of its offline class.
    config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.LLM_CLASS)
    name = "AsyncFarmScheduler" if config.scheduler_config.async_scheduling else "FarmScheduler"
    config.scheduler_config.scheduler_cls = f"{_SCHEDULERS}.{name}"
    config.structured_outputs_config.backend = "guidance"
    config.structured_outputs_config.enable_in_reasoning = True  # a reasoning parser would hold the grammar back
    model = config.model_config
    if model.runner_type != "generate" and model.convert_type == "classify":
        raise Misconfigured(
            f"{options.model} is a classifier. Give a model that generates or embeds, or rerank with --engine torch."
        )
    if options.role != "both" and model.runner_type != "generate":
        raise Misconfigured(f"--role {options.role} needs a model that generates. Leave --role out.")
    through_folder = options.role != "both" and config.kv_transfer_config.kv_connector != connectors.NIXL
    if through_folder and (model.is_hybrid or model.is_attention_free):
        raise Misconfigured(
            f"{options.model} has state-space layers, which {connectors.FOLDER} cannot hand over. "
            f"Use {connectors.NIXL}, or leave --role out."
        )
    return config


@contextlib.contextmanager
def _blaming(options: EngineOptions) -> Iterator[None]:
    try:
        yield
    except EngineFailed:
        raise
    except Exception as error:  # vLLM, pydantic, transformers and the hub each have their own kinds
        log.debug("Cannot configure vLLM", exc_info=True)
        # pydantic's own text quotes every argument, a token for the hub among them.
        faults = error.errors() if type(error).__name__ == "ValidationError" and hasattr(error, "errors") else []
        cause = "; ".join(": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in faults)
        kind = EngineFailed if isinstance(error, ConnectionError | TimeoutError) else Misconfigured
        raise kind(_refusal(options, cause or str(error) or repr(error))) from error


def _refusal(options: EngineOptions, cause: str) -> str:
    flags = {"--quantize": options.quantize, "--draft-model": options.draft_model}
    given = [f"{flag} {value}" for flag, value in flags.items() if value] + [f"`{name}`" for name in options.arguments]
    cause = " ".join(cause.split())[: limits.ERROR_CHARS].rstrip(".")
    suspects = f"Check {', '.join(given)} and the model" if given else "Check the model's name and files"
    return f"vLLM cannot run {options.model}: {cause}. {suspects}; JETFARM_LOG=debug shows more."


def _tokenizer(model: Any) -> Any:
    """Our own copy, so that prompts are the tokens that the torch engine would make."""
    import transformers
    from tokenizers import normalizers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        model.tokenizer,
        revision=model.tokenizer_revision,
        trust_remote_code=model.trust_remote_code,
        token=model.hf_token,
    )
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise Misconfigured(f"{model.tokenizer} has no tokenizer.json. Name one with the engine argument `tokenizer`.")
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if (model.encoder_config or {}).get("do_lower_case"):  # sentence-transformers' own setting
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return tokenizer


def _end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    """The generation config's; failing that the model's or the tokenizer's."""
    generation = model.try_get_generation_config() if model.runner_type == "generate" else {}
    for ends in (
        generation.get("eos_token_id"),
        getattr(model.hf_config, "eos_token_id", None),
        tokenizer.eos_token_id,
    ):
        if ends not in (None, []):
            return frozenset([ends] if isinstance(ends, int) else ends)
    return frozenset()


def _capacity(config: Any) -> Capacity:
    model, cache = config.model_config, config.cache_config
    copies = config.parallel_config.data_parallel_size
    slots = config.scheduler_config.max_num_seqs * copies
    kinds: tuple[str, ...]
    if model.runner_type == "generate":
        kinds, lacking = ("chat", "completion", "score"), {"dimensions"}
        if config.speculative_config:
            lacking |= {"min_p", "logit_bias"}
        if model.skip_tokenizer_init:
            lacking |= {"response_format", "tools"}
        features = FEATURES - lacking
    else:
        kinds, features = ("embed",), frozenset({"token_ids", "truncate", *["dimensions"] * model.is_matryoshka})
    return Capacity(
        kinds=kinds,
        context_tokens=model.max_model_len,
        slots=slots,
        # An encoder has no KV cache, so only its slots limit it.
        kv_tokens=(cache.kv_cache_size_tokens or 0) * copies or slots * model.max_model_len,
        features=features,
        dtype=str(model.dtype).removeprefix("torch."),
        kv_bytes=(cache.kv_cache_memory_bytes or 0) if cache.kv_cache_size_tokens else 0,
    )
