"""Options as vLLM's settings. These need no vLLM."""

import pytest

from jetfarm.workers.engines.interface import EngineOptions, Misconfigured
from jetfarm.workers.engines.vllm.arguments import Cpu, settings

CPU = Cpu("float32", 2**30, compiles=True)


def test_options_map_to_vllms_names_and_arguments_go_over_them():
    arguments = {"tensor-parallel-size": 2, "--block_size": 64, "max-num-seqs": 4}
    chosen = settings(EngineOptions("m", "float16", kv_cache_bytes=99, quantize="awq", arguments=arguments), CPU)
    wanted = {"dtype": "float16", "kv_cache_memory_bytes": 99, "quantization": "awq", "tensor_parallel_size": 2}
    assert chosen.items() >= (wanted | {"block_size": 64, "max_num_seqs": 4}).items()


def test_a_gpu_keeps_vllms_own_defaults_and_nothing_drafts_unasked():
    unset = {"dtype", "block_size", "kv_cache_memory_bytes", "enforce_eager", "speculative_config"}
    assert not unset & settings(EngineOptions("m"), None).keys()


def test_a_share_of_memory_replaces_the_cpus_cache_size():
    assert settings(EngineOptions("m"), CPU)["kv_cache_memory_bytes"] == 2**30
    assert "kv_cache_memory_bytes" not in settings(EngineOptions("m", arguments={"gpu-memory-utilization": 0.3}), CPU)


def test_a_draft_model_joins_the_speculative_config():
    options = EngineOptions("m", draft_model="d", arguments={"speculative-config": {"num_speculative_tokens": 2}})
    assert settings(options, None)["speculative_config"] == {"model": "d", "num_speculative_tokens": 2}
    dotted = EngineOptions("m", draft_model="d", arguments={"speculative_config.num_speculative_tokens": 2})
    assert settings(dotted, None) == settings(options, None)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"arguments": {"scheduling-policy": "fcfs"}}, "`scheduling_policy`"),
        ({"arguments": {"model": "other"}}, "`model`"),
        ({"arguments": {"structured-outputs-config.backend": "xgrammar"}}, "`structured_outputs_config.backend`"),
        ({"speculation": "off", "draft_model": "d"}, "--draft-model"),
        ({"speculation": "off", "arguments": {"speculative_config.method": "ngram"}}, "`speculative_config.method`"),
    ],
)
def test_what_would_break_a_promise_or_contradicts_is_refused_by_name(options, named):
    with pytest.raises(Misconfigured, match=named):
        settings(EngineOptions("m", **options), None)
