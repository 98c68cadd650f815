"""A worker's options as the flags of `vllm serve`, so that vLLM's own parser checks them and its manual applies."""

import argparse
import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from jetfarm.workers.engines.interface import EngineOptions, Misconfigured
from jetfarm.workers.engines.vllm.connectors import with_connector

DRAFT_TOKENS = 4
# vLLM's default on a CPU is 128, and only whole blocks are shared. Its CPU kernels are tuned for multiples of 32.
CPU_BLOCK_TOKENS = 32
CPU_WORKER = "jetfarm.workers.engines.vllm.cpu_worker.SeedSafeWorker"

# The engine cannot keep its promises with other values of these.
_FIXED: Mapping[str, tuple[object, str]] = {
    "scheduling_policy": ("priority", "interactive jobs must go first"),
    "logprobs_mode": ("raw_logprobs", "logprobs and scores are the model's own"),
    "generation_config": ("vllm", "sampling has OpenAI's defaults on every engine"),
    "disable_log_stats": (False, "leases are made from vLLM's statistics"),
    "enable_logging_iteration_details": (True, "leases are made from vLLM's statistics"),
}
_REFUSED = {
    "model": "Name the model with --model, or with `source` in the config file",
    "scheduler_cls": "jetfarm brings a scheduler of its own",
    "structured_outputs_config": "jetfarm writes the grammars, for the guidance backend",
    "kv_sharing_fast_prefill": "It makes scores wrong",
}


@dataclass(frozen=True, slots=True)
class Cpu:
    """What suits this machine, when vLLM runs on its CPU."""

    dtype: str
    kv_cache_bytes: int
    compiles: bool


def settings(options: EngineOptions, cpu: Cpu | None) -> dict[str, object]:
    """vLLM's settings by name: our defaults, then the options, then the arguments that pass through."""
    given = {name.lstrip("-").replace("-", "_"): value for name, value in options.arguments.items()}
    for name, value in given.items():
        if cause := _REFUSED.get(name.partition(".")[0]):
            raise Misconfigured(f"The engine argument `{name}` cannot be set. {cause}.")
        if name in _FIXED and value != _FIXED[name][0]:
            raise Misconfigured(f"The engine argument `{name}` cannot be changed, as {_FIXED[name][1]}. Leave it out.")
    given = with_connector(options.role, given)
    # A length of -1 is the model's own, or as much of it as the KV cache holds.
    chosen: dict[str, object] = {"model": options.model, "max_num_seqs": options.slots, "max_model_len": -1}
    if cpu:
        chosen |= {"dtype": cpu.dtype, "block_size": CPU_BLOCK_TOKENS, "enforce_eager": not cpu.compiles}
        chosen["worker_cls"] = CPU_WORKER
        if "gpu_memory_utilization" not in given:  # its default would take nine tenths of the machine
            chosen["kv_cache_memory_bytes"] = cpu.kv_cache_bytes
    if options.dtype != "auto":
        chosen["dtype"] = options.dtype
    if options.kv_cache_bytes:
        chosen["kv_cache_memory_bytes"] = options.kv_cache_bytes
    if options.quantize:
        chosen["quantization"] = options.quantize
    if drafting := _speculation(options, given):  # vLLM would let dotted arguments replace the whole table
        given = {name: value for name, value in given.items() if not name.startswith("speculative_config.")}
    return chosen | {name: value for name, (value, _) in _FIXED.items()} | given | drafting


def _speculation(options: EngineOptions, given: Mapping[str, object]) -> dict[str, object]:
    """`auto` drafts only when told how: vLLM drafts at any load, and then refuses `min_p` and `logit_bias`."""
    named = [name for name in given if name.startswith(("speculative_config", "spec_method", "spec_model"))]
    if options.speculation == "off" and (options.draft_model or named):
        asked = "--draft-model" if options.draft_model else f"the engine argument `{named[0]}`"
        raise Misconfigured(f"--speculation is off, and {asked} turns it on. Leave one of them out.")
    if not options.draft_model:
        return {}
    own = given.get("speculative_config", {})
    if not isinstance(own, Mapping):
        raise Misconfigured("Beside --draft-model, the engine argument `speculative_config` must be a table.")
    dotted = {name.partition(".")[2]: value for name, value in given.items() if name.startswith("speculative_config.")}
    table = {"num_speculative_tokens": DRAFT_TOKENS, **own, **dotted, "model": options.draft_model}
    return {"speculative_config": table}


def parse(parser: argparse.ArgumentParser, chosen: Mapping[str, object]) -> argparse.Namespace:
    """Raises Misconfigured with the name of a wrong argument."""

    def refuse(message: str) -> NoReturn:
        raise Misconfigured(f"vLLM refused the engine {message.rstrip('.')}. See `vllm serve --help=all`.")

    parser.error = refuse  # type: ignore[method-assign]
    return parser.parse_args([word for name, value in chosen.items() for word in _words(parser, name, value)])


def _words(parser: argparse.ArgumentParser, name: str, value: object) -> list[str]:
    actions = parser._option_string_actions
    head, dot, field = name.partition(".")
    flag = f"--{head.replace('_', '-')}"
    if flag not in actions or flag == "--help":
        close = difflib.get_close_matches(head, [known[2:].replace("-", "_") for known in actions], 1)
        advice = f"Did you mean `{close[0]}`?" if close else "See `vllm serve --help=all`."
        raise Misconfigured(f"vLLM has no engine argument `{head}`. {advice}")
    if actions[flag].nargs == 0:
        if str(value).lower() not in ("true", "false"):
            raise Misconfigured(f"The engine argument `{name}` is {value!r}. Give true or false.")
        negation = f"--no-{flag[2:]}"
        return [flag] if str(value).lower() == "true" else [negation] * (negation in actions)
    if isinstance(value, list) and actions[flag].nargs is not None:
        return [flag, *map(_text, value)]
    return [f"{flag}{dot}{field}={_text(value)}"]


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
