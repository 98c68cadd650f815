"""Whole engines against plain transformers, with every check and real graphs. Too slow for the interpreter."""

import logging
import random

import pytest

from jetfarm.workers.engines.torch.gpu.start import stages_of
from tests.workers.engines.driving import Reference, ask, request, run
from tests.workers.engines.tiny import save_tiny_model
from tests.workers.engines.torch.gpu.conftest import CUDA
from tests.workers.engines.torch.test_parity import MODELS

pytestmark = pytest.mark.skipif(not CUDA, reason="needs a GPU")

ALL = ["kernels", "fused", "graphs", "sampling"]
UNFUSED = ("llama-gelu", "gpt2", "gemma", "phi3", "mixtral", "qwen2-moe", "qwen3-moe")
# The heads of an 8B Llama. The narrower weights keep the logits as far apart as in the other tiny models.
WIDE = {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 128, "intermediate_size": 1024}
WIDE |= {"initializer_range": 0.04, "max_position_embeddings": 8192}
NEAR = {"float32": 1e-3, "bfloat16": 0.25, "float16": 0.05}  # of a logprob


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide"), **WIDE)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def errors(reference, prompts, replies):
    """How far each token's logprob is from float32's, and that from the likeliest token's."""
    off, behind = [], []
    for prompt, reply in zip(prompts, replies, strict=True):
        logprobs = reference.logits(prompt, reply.choice.token_ids).log_softmax(-1)
        for row, token, entry in zip(logprobs, reply.choice.token_ids, reply.choice.logprobs, strict=True):
            off.append(abs(entry.logprob - float(row[token])))
            behind.append(float(row.max() - row[token]))
    return off, behind


def check(reference, prompts, replies, dtype):
    off, behind = errors(reference, prompts, replies)
    assert max(off) < NEAR[dtype]
    assert max(behind) < (1e-4 if dtype == "float32" else 2 * NEAR[dtype])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
async def test_each_family_has_its_stages_and_answers_as_transformers_does(
    start_on_card, always_drafting, tmp_path, caplog, name, dtype
):
    family, settings = MODELS[name]
    model, rng = save_tiny_model(tmp_path, family, **settings), random.Random(0)
    engine, reference = start_on_card(model, dtype=dtype, kv_cache_bytes=1 << 24), Reference(model)
    left_out = {"fused"} if name.startswith(UNFUSED) else set()
    assert stages_of(engine._core.runner) == [each for each in ALL if each not in left_out], warnings(caplog)

    stem = rng.choices(range(3, 300), k=70 if "longrope" in name else 150)
    prompts = [stem + rng.choices(range(3, 9), k=own) for own in (9, 30, 1, 2)] + [stem[:37], [7]]
    replies = await run(engine, *(request(prompt=prompt, max_tokens=24, logprobs=0) for prompt in prompts))
    assert all(reply.last.cached_tokens >= len(stem) for reply in replies[1:4])
    if dtype == "float32":
        check(reference, prompts, replies, dtype)
    else:  # at this width one rounding can move a single token far, as by choosing another expert
        off, _ = errors(reference, prompts, replies)
        assert sum(off) / len(off) < 0.06


@pytest.mark.parametrize("dtype", NEAR)
async def test_a_full_batch_is_answered_beside_a_long_prompt_and_interactive_jobs(
    start_on_card, wide_llama, caplog, dtype
):
    engine, rng = start_on_card(wide_llama, dtype=dtype, kv_cache_bytes=1 << 28), random.Random(0)
    assert stages_of(engine._core.runner) == ALL, warnings(caplog)
    stem, branch = rng.choices(range(3, 300), k=400), rng.choices(range(3, 300), k=200)
    prompts = [stem + branch * (number % 2) + rng.choices(range(3, 300), k=1 + number % 40) for number in range(300)]
    prompts.insert(150, rng.choices(range(3, 300), k=5000))
    jobs = [
        request(prompt=prompt, max_tokens=20 + number % 7, logprobs=0, priority=0 if number % 100 == 90 else 2)
        for number, prompt in enumerate(prompts)
    ]
    check(Reference(wide_llama), prompts[::10], (await run(engine, *jobs))[::10], dtype)


@pytest.mark.parametrize("drafter", ["suffixes", "model"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_preemption_and_speculation_change_no_answer_or_score(
    start_on_card, always_drafting, wide_llama, caplog, dtype, drafter
):
    page_bytes, rng = 2 * 2 * 2 * 16 * 128 * (4 if dtype == "float32" else 2), random.Random(0)
    draft_model = wide_llama if drafter == "model" else None
    engine = start_on_card(wide_llama, dtype=dtype, kv_cache_bytes=24 * page_bytes, draft_model=draft_model)
    assert not warnings(caplog)
    stem, reference = rng.choices(range(3, 300), k=140), Reference(wide_llama)
    prompts = [stem + rng.choices(range(3, 9), k=own) for own in range(1, 7)]
    for _ in range(2):  # the second time, the first answers are drafts
        jobs = [request(prompt=prompt, max_tokens=80, logprobs=0) for prompt in prompts]
        check(reference, prompts, await run(engine, *jobs), dtype)
    assert engine.capacity().preemptions > 0
    assert engine.capacity().accepted_tokens > 0

    context, choices = " The quick brown fox jumps over the lazy dog," * 12, [" yes", " yes or no", " the farm runs"]
    encode = reference.tokenizer.encode
    expected = [sum(reference.logprobs(encode(context), encode(choice))) for choice in choices]
    assert (await ask(engine, prompt=context, choices=choices)).last.scores == pytest.approx(expected, abs=NEAR[dtype])


async def test_a_seeded_answer_is_that_of_the_cpu(start_on_card, start, wide_llama):
    knobs = [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.1}, {"repetition_penalty": 1.3, "presence_penalty": 0.5}]
    answers = []
    for engine in (start_on_card(wide_llama), start(wide_llama, threads=1, kv_cache_bytes=1 << 22)):
        jobs = [request(prompt=[5, 6, 7], max_tokens=16, temperature=0.9, seed=3, **each) for each in knobs]
        answers.append([reply.choice.token_ids for reply in await run(engine, *jobs)])
    assert answers[0] == answers[1]


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.04), ("int4", 0.4)])
@pytest.mark.parametrize("dtype", NEAR)
async def test_a_quantised_model_has_every_stage_and_stays_near_at_any_batch_size(
    start_on_card, wide_llama, caplog, dtype, quantize, most
):
    engine = start_on_card(wide_llama, dtype=dtype, quantize=quantize, kv_cache_bytes=1 << 26)
    assert stages_of(engine._core.runner) == ALL, warnings(caplog)
    reference, rng = Reference(wide_llama), random.Random(0)
    for jobs in (1, 24, 50, 100):
        prompts = [rng.choices(range(3, 300), k=12) for _ in range(jobs)]
        replies = await run(engine, *(request(prompt=prompt, max_tokens=16, logprobs=0) for prompt in prompts))
        off, _ = errors(reference, prompts[:8], replies[:8])
        assert 1e-3 < sum(off) / len(off) < most
