"""Sharing, pressure on the cache, bad jobs and bad starts."""

import dataclasses
import json
import logging
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from jetfarm.protocol.bodies import EmbedBody
from jetfarm.workers.engines import host
from jetfarm.workers.engines.interface import EngineFailed, EngineOptions, Misconfigured
from jetfarm.workers.engines.torch import native
from jetfarm.workers.engines.torch.engine import TorchEngine
from tests.workers.engines.driving import Reference, ask, request, run
from tests.workers.engines.tiny import save_tiny_model

PAGE_BYTES = 8192  # of the tiny Llama in float32
PROMPT = list(range(10, 60))
HELLO = [{"role": "user", "content": "Hello"}]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(model, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(Path(model, "model.safetensors")).items()}
    edit(weights)
    save_file(weights, Path(model, "model.safetensors"), metadata={"format": "pt"})


async def test_sharing_is_exact_to_the_token_and_stays_within_a_tenant(engine):
    jobs = [("a", PROMPT), ("a", [*PROMPT[:21], 7, 8]), ("b", PROMPT), ("a", PROMPT)]
    replies = await run(engine, *(request(tenant=tenant, prompt=prompt, max_tokens=1) for tenant, prompt in jobs))
    assert [reply.last.cached_tokens for reply in replies] == [0, 21, 0, 49]
    assert engine.capacity().prefill_tokens == 50 + 2 + 50 + 1


async def test_a_follow_up_shares_the_earlier_answer(engine):
    answer = (await ask(engine, prompt=PROMPT, max_tokens=20, min_tokens=20)).choice.token_ids
    assert (await ask(engine, prompt=[*PROMPT, *answer, 7])).last.cached_tokens == 50 + 19


async def test_jobs_beyond_the_cache_are_preempted_and_finish_correctly(start, reference, always_drafting):
    engine, rng = start(kv_cache_bytes=12 * PAGE_BYTES), random.Random(0)
    prompts = [PROMPT[: rng.randrange(30)] + rng.choices(range(3, 300), k=5) for _ in range(16)]
    replies = await run(engine, *(request(prompt=prompt, max_tokens=100, logprobs=0) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.check_greedy(prompt, reply.choice)
    capacity = engine.capacity()
    assert capacity.preemptions > 0
    assert capacity.kv_used_tokens == 0
    assert sum(reply.last.busy_s for reply in replies) == pytest.approx(capacity.busy_s)
    assert 0 < capacity.kernel_s["attention"] < sum(capacity.kernel_s.values()) <= capacity.busy_s


async def test_a_job_as_large_as_the_cache_runs_and_a_larger_one_is_refused(start):
    engine = start(kv_cache_bytes=5 * PAGE_BYTES)
    assert engine.capacity().context_tokens == 64
    for prompt in (PROMPT, [*PROMPT[:40], *PROMPT[:10]]):
        assert len((await ask(engine, prompt=prompt, max_tokens=14, min_tokens=14)).choice.token_ids) == 14
    error = (await ask(engine, prompt=PROMPT, max_tokens=15)).last.error
    assert error.code == "context_length_exceeded"
    assert "KV cache takes 64" in error.message


async def test_drafting_stops_when_its_guesses_fail(start, scripted):
    engine, rng = start(), random.Random(0)
    # Every pair of these tokens soon recurs, so there is always a guess, and it is wrong five times in six.
    scripted(rng.choices(range(10, 16), k=1000))
    for _ in range(2):
        before = engine.capacity()
        await run(engine, *(request(prompt=rng.sample(range(20, 300), 40), max_tokens=200) for _ in range(64)))
    after = engine.capacity()
    assert after.decode_tokens - before.decode_tokens == 64 * 200
    assert after.drafted_tokens - before.drafted_tokens < 64 * 200 / 20


async def test_a_lone_repetitive_answer_takes_fewer_steps_than_tokens(engine, scripted):
    scripted(PROMPT[:10])
    await ask(engine, prompt=PROMPT, max_tokens=200)
    assert engine.capacity().steps < 100


@pytest.mark.parametrize("kernels", [True, False])
async def test_nan_fails_one_job_and_spares_its_sharers_and_the_next_users_of_its_pages(
    kernels, start, tmp_path, monkeypatch
):
    model, poison = save_tiny_model(tmp_path), 34
    edit_weights(model, lambda weights: weights["model.embed_tokens.weight"][poison].fill_(torch.nan))
    if not kernels:
        monkeypatch.setattr(native, "variants", list)
    engine, reference = start(model, kv_cache_bytes=9 * PAGE_BYTES), Reference(model)
    clean = {"max_tokens": 4, "logprobs": 0}
    text = reference.tokenizer.decode([poison])
    sampled = request(prompt=PROMPT, temperature=1, top_p=0.5, top_k=5, logprobs=2)
    *broken, sharer = await run(
        engine,
        request(prompt=PROMPT * 2),
        sampled,
        request(prompt=text, choices=["a"]),
        request(prompt=PROMPT[:22], **clean),
    )
    assert [reply.last.error.code for reply in broken] == ["engine_error"] * 3
    assert sharer.last.cached_tokens == 21
    reference.check_greedy(PROMPT[:22], sharer.choice)
    for token in range(100, 112):
        reference.check_greedy([token] * 3, (await ask(engine, prompt=[token] * 3, **clean)).choice)


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"prompt": [5] * 500, "max_tokens": 13}, "context_length_exceeded", "500 tokens and `max_tokens` is 13"),
        ({"prompt": [5], "max_tokens": 512, "truncate": True}, "context_length_exceeded", "takes 512"),
        ({"prompt": "12 " * 5_000_000}, "context_length_exceeded", "is over"),
        ({"messages": [{"role": "user", "content": "1" * 600}]}, "context_length_exceeded", "takes 512"),
        ({"prompt": "1" * 510, "choices": ["1", "123"]}, "context_length_exceeded", "choice 1 is 3"),
        ({"prompt": "1", "choices": ["1" * 9_000_000]}, "context_length_exceeded", "choice 0 is over"),
        ({"prompt": [5, 99999]}, "invalid_job", "99999"),
        ({"prompt": [5], "logit_bias": {99999: 1}}, "invalid_job", "`logit_bias` holds the token id 99999"),
        ({"prompt": "a", "choices": ["b", ""]}, "invalid_job", "Choice 1 is empty"),
    ],
)
async def test_a_bad_job_fails_alone_and_names_the_cause(fields, code, words, engine):
    bad, good = await run(engine, request(**fields), request(prompt=PROMPT))
    assert bad.last.error.code == code
    assert words in bad.last.error.message
    assert good.choice.token_ids


async def test_an_embed_job_is_refused_alone(engine):
    job = dataclasses.replace(request(prompt=PROMPT), body=EmbedBody(input="Hello"))
    refused, good = await run(engine, job, request(prompt=PROMPT, max_tokens=1))
    assert refused.last.error.code == "unsupported_kind"
    assert good.choice.token_ids


async def test_an_engine_that_dies_says_so(tiny_llama, monkeypatch):
    engine = TorchEngine(EngineOptions(tiny_llama, device="cpu"))
    monkeypatch.setattr(engine._core.runner, "forward", lambda batch: 1 / 0)
    with pytest.raises(EngineFailed, match="ZeroDivisionError"):
        await ask(engine, prompt=PROMPT)
    engine.close()


async def test_only_the_end_tokens_of_the_generation_config_are_used(start, tmp_path, scripted):
    model = save_tiny_model(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 77], max_new_tokens=1, suppress_tokens=[76])
    scripted([76, 76, 77, 76])
    choice = (await ask(start(model), prompt=PROMPT)).choice
    assert (choice.token_ids, choice.finish_reason) == ([76, 76, 77], "stop")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "/no/such/folder"}, "no folder /no/such/folder"),
        ({"model": "not a name"}, "Cannot load the model not a name"),
        ({"device": "tpu"}, "auto, cpu, cuda"),
        ({"device": "cuda:63"}, "no device cuda:63"),
        ({"dtype": "int3"}, "float32, bfloat16"),
        ({"speculation": "on"}, "auto, off"),
        ({"slots": 0}, "1 or more"),
        ({"draft_model": "small", "speculation": "off"}, "--draft-model small.*--speculation off"),
        ({"arguments": {"tensor_parallel_size": 2}}, "tensor_parallel_size"),
        ({"kv_cache_bytes": 1}, "Give between"),
        ({"kv_cache_bytes": 1 << 60}, "Give between"),
    ],
)
def test_bad_options_are_refused_with_the_way_out(options, words, start):
    with pytest.raises(Misconfigured, match=words):
        start(**options)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "is a BertModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is a LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE type 'dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ({"intermediate_size": 1 << 33}, "GiB of memory.*smaller model"),
        ({"num_hidden_layers": 3}, "lacks 9 weights"),
        ({"intermediate_size": 96}, "mlp.down_proj.weight has another shape"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}}, "only part"),
        ({"hidden_act": "nonsense"}, "nonsense"),
        ({"pad_token_id": 9999}, "Check its config.json"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_name(changes, words, start, tmp_path):
    model = save_tiny_model(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(Misconfigured, match=words):
        start(model)


async def test_without_end_tokens_in_the_generation_config_the_models_own_serve(start, tmp_path, scripted):
    model = save_tiny_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 77')
    with pytest.raises(EngineFailed, match="generation_config"):
        start(model)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": true}')
    scripted([76, 2, 76])
    assert (await ask(start(model), prompt=PROMPT)).choice.token_ids == [76, 2]


def test_weights_that_the_config_does_not_use_give_a_warning(start, tmp_path, caplog):
    model = save_tiny_model(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    start(model)
    assert "9 weights that its config.json does not use" in caplog.text


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_folder_with_a_file_missing_is_refused(file, start, tmp_path):
    model = save_tiny_model(tmp_path)
    (tmp_path / file).unlink()
    with pytest.raises(EngineFailed, match=model):
        start(model)


async def test_missing_kernels_give_a_warning_and_the_reference(start, monkeypatch, caplog):
    monkeypatch.setattr(native, "variants", list)
    with caplog.at_level(logging.WARNING):
        engine = start()
    assert "Install a C compiler" in caplog.text
    assert (await ask(engine, messages=HELLO, max_tokens=2)).choice.token_ids


@pytest.mark.parametrize(("flags", "dtype"), [({"avx512f", "avx512_bf16"}, "bfloat16"), ({"avx512f"}, "float32")])
def test_the_automatic_dtype_follows_the_cpu(flags, dtype, start, monkeypatch):
    monkeypatch.setattr(host, "cpu_flags", lambda: flags)
    assert start(dtype="auto").capacity().dtype == dtype


def test_the_limits_of_a_cgroup_and_its_ancestors_count(tmp_path):
    for group, limit in {"pod": "1000", "pod/box": "max"}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(limit)
        (tmp_path / group / "memory.stat").write_text("anon 300\nfile 500\n")
    (tmp_path / "membership").write_text("0::/pod/box\n")
    assert host.cgroup_headroom(tmp_path / "membership", tmp_path) == [700]


def test_a_cached_model_starts_in_silence_and_without_the_network(tmp_path, monkeypatch):
    cached = tmp_path / "models--someone--tiny"
    save_tiny_model(cached / "snapshots" / ("0" * 40), "gpt2")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    program = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import TorchEngine
TorchEngine(EngineOptions("someone/tiny"))
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")
