"""Which of vLLM's KV connectors a worker may use, and how each is set up. Nothing here imports vLLM."""

import contextlib
import hashlib
import importlib.util
import json
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jetfarm.workers.engines.interface import Misconfigured

NIXL, FOLDER = "NixlConnector", "ExampleConnector"
FOLDER_MODULE = "jetfarm.workers.engines.vllm.folder"
LEASE_S = 30  # for how long a prefill worker keeps a prompt's pages: NIXL's own default
LEAST_LEASE_S = 6  # NIXL renews every sixth of it, in whole seconds
STORAGE_MB = 4096

_ARGUMENT = "kv_transfer_config"
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_EXAMPLE = f'{{"kv_connector": "{FOLDER}", "kv_connector_extra_config": {{"shared_storage_path": "FOLDER"}}}}'
_UNSAFE = {
    FOLDER: "without --role it shares one tenant's prompts with the others",
    "DecodeBenchConnector": "it fills the KV cache with made-up numbers",
}


def with_connector(role: str, given: Mapping[str, object]) -> dict[str, object]:
    """The engine arguments, with the whole `kv_transfer_config` that this role needs."""
    table = _table(given)
    if role == "both":
        nested = table.get("kv_connector_extra_config", {}).get("connectors")
        for each in [table, *(nested if isinstance(nested, list) else [])]:
            if isinstance(each, Mapping) and (cause := _UNSAFE.get(name := str(each.get("kv_connector")))):
                raise Misconfigured(f"The KV connector {name} cannot be used: {cause}. Leave `{_ARGUMENT}` out.")
        return dict(given)
    if "kv_offloading_size" in given:
        raise Misconfigured(f"--role {role} and `kv_offloading_size` each need the KV connector. Leave one out.")
    if str(given.get("data_parallel_size", 1)) != "1":
        raise Misconfigured(f"--role {role} cannot go with `data_parallel_size`. Start a worker for each copy.")
    fixed = {"kv_role": _ROLES[role], "kv_load_failure_policy": "recompute", "kv_connector_module_path": None}
    for key, value in fixed.items():
        if table.setdefault(key, value) != value:
            raise Misconfigured(f"With --role {role}, jetfarm sets `{_ARGUMENT}.{key}`. Leave it out.")
    extra = table.setdefault("kv_connector_extra_config", {})
    _whole_number(extra, "kv_lease_duration", LEASE_S, LEAST_LEASE_S)
    name = table.setdefault("kv_connector", NIXL)
    if name == FOLDER:
        _whole_number(extra, "max_storage_mb", STORAGE_MB, 1)
        extra["shared_storage_path"] = _folder(extra.get("shared_storage_path"))
        table |= {"kv_connector": "FolderConnector", "kv_connector_module_path": FOLDER_MODULE}
    elif name != NIXL:
        raise Misconfigured(
            f"--role {role} cannot use the KV connector {name}: jetfarm cannot check what it hands over. "
            f"Choose {NIXL} or {FOLDER}."
        )
    elif not any(map(importlib.util.find_spec, ("nixl", "nixl_rocm"))):
        raise Misconfigured(
            f"--role {role} hands KV pages over through {NIXL}, and NIXL is not installed. Run `pip install nixl`, "
            f"or give both workers a folder: --engine-arg 'kv-transfer-config={_EXAMPLE}'."
        )
    return {name: value for name, value in given.items() if name.partition(".")[0] != _ARGUMENT} | {_ARGUMENT: table}


def _table(given: Mapping[str, object]) -> dict[str, Any]:
    """A copy of the argument, with its dotted forms folded in."""
    root: dict[str, Any] = {_ARGUMENT: {}}
    for name, value in sorted(given.items()):  # a table before its fields
        *parents, key = path = name.split(".")
        if path[0] == _ARGUMENT:
            table = root
            for parent in parents:
                table = _child(table, parent)
            table[key] = value
    table = _child(root, _ARGUMENT)
    _child(table, "kv_connector_extra_config")
    return table


def _child(table: dict[str, Any], key: str) -> dict[str, Any]:
    value = table.get(key)
    if isinstance(value, str):  # vLLM takes JSON text too
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value := {} if value is None else value, Mapping):
        raise Misconfigured(f"The engine argument `{key}` is {value!r}. Give a table, as JSON on the command line.")
    child = table[key] = dict(value)
    return child


def _whole_number(extra: dict[str, Any], key: str, default: int, least: int) -> None:
    if type(value := extra.setdefault(key, default)) is not int or value < least:
        raise Misconfigured(f"`{key}` in `{_ARGUMENT}` is {value!r}. Give a whole number, at least {least}.")


def _folder(path: object) -> str:
    if not isinstance(path, str) or not path:
        raise Misconfigured(f"{FOLDER} needs a folder that both workers see. Set `{_ARGUMENT}` to {_EXAMPLE}.")
    folder = Path(path).expanduser().absolute()
    if not folder.is_dir() or not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise Misconfigured(f"`shared_storage_path` is {folder}, which is not a folder that this user can write to.")
    return str(folder)


def environment() -> dict[str, str]:
    """For NIXL, in the core's process: loopback, and a port of its own. Whatever the operator has set stands."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        wanted = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(probe.getsockname()[1])}
    if "VLLM_NIXL_SIDE_CHANNEL_HOST" not in os.environ:
        wanted |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_NET_DEVICES": "lo"}
    return {name: os.environ.get(name, value) for name, value in wanted.items()}


def layout(config: Any, *machine: object) -> str:
    """Of all that decides a page's bytes. `machine` adds what vLLM's config does not say."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    connector, drafts = config.kv_transfer_config.kv_connector, config.speculative_config
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    factors = [
        *machine,
        connector,
        getattr(model.hf_config, "_commit_hash", None),
        model.hf_overrides,
        model.disable_sliding_window,
        "longrope" in repr(rope) and model.max_model_len,  # which picks its frequencies
        model.dtype,
        model.quantization,
        cache.cache_dtype,
        cache.block_size,
        (drafts and drafts.method not in ("ngram", "ngram_gpu", "suffix") and drafts.model) or None,  # it has pages too
        # NIXL regroups the heads, but refuses a peer that has another name for the model.
        model.model if connector == NIXL else (parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
    ]
    return f"vllm {connector} {hashlib.sha256(repr(factors).encode()).hexdigest()[:16]}"
