"""The KV connector that a role gets. These need no vLLM."""

import importlib.machinery
import json
import sys
import types

import pytest

from jetfarm.workers.engines.interface import EngineOptions, Misconfigured
from jetfarm.workers.engines.vllm import connectors
from jetfarm.workers.engines.vllm.arguments import settings

CONFIG = "kv_transfer_config"
EXTRA = f"{CONFIG}.kv_connector_extra_config"
FOLDER = {f"{CONFIG}.kv_connector": "ExampleConnector"}


def chosen(role, arguments):
    return settings(EngineOptions("m", role=role, arguments=arguments), None)


@pytest.fixture
def no_nixl(monkeypatch):
    for name in ("nixl", "nixl_rocm"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize(("role", "kv_role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_a_role_gets_nixl_where_that_is_installed(role, kv_role, monkeypatch):
    nixl = types.ModuleType("nixl")
    nixl.__spec__ = importlib.machinery.ModuleSpec("nixl", None)
    monkeypatch.setitem(sys.modules, "nixl", nixl)
    wanted = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_load_failure_policy": "recompute"}
    assert chosen(role, {})[CONFIG].items() >= wanted.items()


def test_a_worker_with_no_role_gets_no_connector_and_keeps_its_own():
    assert CONFIG not in chosen("both", {})
    own = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    for form in (own, json.dumps(own)):
        assert chosen("both", {CONFIG: form})[CONFIG] == form


def test_the_folder_is_given_as_a_table_or_dotted_and_gets_the_safe_subclass(tmp_path):
    table = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)}}
    whole = chosen("decode", {"kv-transfer-config": table})
    assert whole == chosen("decode", FOLDER | {f"{EXTRA}.shared_storage_path": str(tmp_path)})
    assert whole[CONFIG]["kv_connector_module_path"] == connectors.FOLDER_MODULE
    assert table["kv_connector_extra_config"] == {"shared_storage_path": str(tmp_path)}


@pytest.mark.parametrize(
    ("role", "arguments", "message"),
    [
        ("decode", {}, "pip install nixl.*ExampleConnector"),
        ("decode", FOLDER, "needs a folder"),
        ("decode", FOLDER | {f"{EXTRA}.shared_storage_path": "./absent"}, "absent, which is not a folder"),
        ("decode", FOLDER | {f"{EXTRA}.max_storage_mb": "lots"}, "`max_storage_mb`.*'lots'"),
        ("decode", {f"{EXTRA}.kv_lease_duration": 1}, "`kv_lease_duration`.*at least 6"),
        ("decode", {CONFIG: "nixl"}, "Give a table"),
        ("prefill", {CONFIG: {"kv_connector": "LMCacheConnectorV1"}}, "connector LMCacheConnectorV1"),
        ("prefill", {CONFIG: {"kv_role": "kv_consumer"}}, "kv_role"),
        ("decode", {CONFIG: {"kv_load_failure_policy": "fail"}}, "kv_load_failure_policy"),
        ("decode", {"data-parallel-size": 2}, "`data_parallel_size`"),
        ("decode", {"kv-offloading-size": 2}, "`kv_offloading_size`"),
        ("both", {CONFIG: '{"kv_connector": "ExampleConnector"}'}, "ExampleConnector.*tenant"),
        ("both", FOLDER, "ExampleConnector.*tenant"),
        ("both", {f"{EXTRA}.connectors": [{"kv_connector": "DecodeBenchConnector"}]}, "DecodeBenchConnector"),
    ],
)
def test_what_cannot_keep_the_promises_is_refused_by_name(role, arguments, message, no_nixl):
    with pytest.raises(Misconfigured, match=message):
        chosen(role, arguments)


def test_nixl_keeps_to_loopback_until_it_is_given_a_host(monkeypatch):
    for name in ("VLLM_NIXL_SIDE_CHANNEL_HOST", "UCX_NET_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", "5601")
    port = {"VLLM_NIXL_SIDE_CHANNEL_PORT": "5601"}
    assert connectors.environment() == port | {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_NET_DEVICES": "lo"}
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "localhost")
    assert connectors.environment() == port
