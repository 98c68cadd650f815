"""Batching, sharing, preemption and speculation leave transformers' answers unchanged."""

import functools
import random

import pytest
import torch

from jetfarm.workers.engines.torch import families, hardware, native
from jetfarm.workers.engines.torch.hardware import Hardware
from tests.workers.engines.driving import Reference, ask, request, run
from tests.workers.engines.tiny import save_tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWED = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
SCALED = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
# A cap, a window, a scalar and a pattern of layers that all bite at this size, and none of them the default.
GEMMA = {
    "sliding_window": 21,
    "layer_types": ["full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 9,
    "attn_logit_softcapping": 4.0,
    "final_logit_softcapping": 3.0,
    "initializer_range": 0.1,
}
GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 50000.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
LONGROPE = {"rope_type": "longrope", "rope_theta": 10000.0, "short_factor": [1, 2, 3] * 2, "long_factor": [9] * 6}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
MODELS = {
    "llama": ("llama", {}),
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "llama-odd-sizes": ("llama", {"head_dim": 10, "intermediate_size": 77, "num_key_value_heads": 6}),
    "rope-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}}),
    "rope-llama3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}},
    ),
    "rope-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "mistral-window": ("mistral", {"sliding_window": 21}),
    "qwen2-window": ("qwen2", WINDOWED),
    "qwen3": ("qwen3", {"head_dim": 80}),
    "qwen3-window": ("qwen3", WINDOWED),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled-by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"rope_parameters": GEMMA3_ROPES}),
    "gemma3-with-vision": ("gemma3", GEMMA),
    "phi3-longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128}),
    "phi3-partial-window": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 21}),
    "mixtral-window": ("mixtral", {"num_local_experts": 4, "sliding_window": 21}),
    "qwen2-moe-window": ("qwen2_moe", EXPERTS | WINDOWED | {"shared_expert_intermediate_size": 56}),
    "qwen3-moe-window": (
        "qwen3_moe",
        EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 21},
    ),
}


def use(monkeypatch, path):
    """Run on a kernel variant, on the kernels with torch's matrix products (`library`), or on the `reference`."""

    def choose(options):
        found = hardware.choose_hardware(options)
        if path == "reference":
            return Hardware(found.device, found.dtype, found.threads, None, False)
        kernels = found.kernels if path == "library" else native.Kernels(path, found.dtype, found.threads)
        return Hardware(found.device, found.dtype, found.threads, kernels, path != "library")

    monkeypatch.setattr("jetfarm.workers.engines.torch.assembly.choose_hardware", choose)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a model in MODELS, which is made once for all its paths."""
    return functools.cache(
        lambda name: save_tiny_model(tmp_path_factory.mktemp(name), MODELS[name][0], **MODELS[name][1])
    )


def overlapping_prompts():
    rng = random.Random(0)
    stem = [rng.randrange(3, 300) for _ in range(90)]
    return [stem[:cut] + [rng.randrange(3, 9) for _ in range(own)] for cut, own in [(90, 9), (37, 30), (32, 1), (0, 1)]]


async def check_against_transformers(engine, model):
    prompts, reference = overlapping_prompts(), Reference(model)
    replies = await run(engine, *(request(prompt=prompt, max_tokens=24, logprobs=0) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.check_greedy(prompt, reply.choice)
    assert [reply.last.cached_tokens for reply in replies] == [0, 37, 32, 0]


def test_every_family_and_rope_type_that_loads_has_a_parity_case():
    ropes = {settings.get("rope_parameters", {}).get("rope_type", "default") for _, settings in MODELS.values()}
    assert {family for family, _ in MODELS.values()} == set(families.FAMILIES)
    assert ropes == set(families.ROPE_TYPES)


@pytest.mark.parametrize("path", [*native.variants(), "library", "reference"])
@pytest.mark.parametrize("name", MODELS)
async def test_greedy_answers_equal_those_of_transformers(name, path, start, saved, monkeypatch, always_drafting):
    use(monkeypatch, path)
    # On a busy machine, threads spend most of a tiny model's time waiting for each other.
    threads = 2 if name in ("llama", "llama-odd-sizes", "qwen3-window") else 1
    await check_against_transformers(start(saved(name), kv_cache_bytes=1 << 22, threads=threads), saved(name))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
async def test_greedy_answers_on_cuda_equal_those_of_transformers(name, start, tmp_path, always_drafting):
    family, settings = MODELS[name]
    model = save_tiny_model(tmp_path, family, **settings)
    await check_against_transformers(start(model, device="cuda", kv_cache_bytes=1 << 24), model)


@pytest.mark.parametrize(
    ("dtype", "path"),
    [("float16", "library"), *(("bfloat16", path) for path in [*native.variants(), "library", "reference"])],
)
@pytest.mark.parametrize("name", ["llama-tied-biased", "llama-odd-sizes", "qwen3-window", "gpt2", "qwen2-moe-window"])
async def test_half_precision_stays_near_float32(name, dtype, path, start, saved, monkeypatch):
    model, prompt = saved(name), overlapping_prompts()[0]
    use(monkeypatch, path)
    choice = (
        await ask(start(model, dtype=dtype, threads=1), prompt=prompt, max_tokens=12, min_tokens=12, logprobs=0)
    ).choice
    expected = Reference(model).logprobs(prompt, choice.token_ids)
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=0.25)


async def test_a_prompt_longer_than_a_step_is_prefilled_in_chunks(start, tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=2048)
    engine, prompt = start(model), random.Random(0).choices(range(3, 300), k=1900)
    reply = await ask(engine, prompt=prompt, max_tokens=1, logprobs=0)
    Reference(model).check_greedy(prompt, reply.choice)
    assert engine.capacity().steps >= 3


async def test_a_real_model_agrees_with_transformers_under_sharing_preemption_and_speculation(start, always_drafting):
    system = {"role": "system", "content": "You are a careful assistant. Answer in full sentences, and be precise."}
    questions = [
        "Repeat this twice: the quick brown fox jumps over the lazy dog.",
        "Count from one to twenty, then count from one to twenty again.",
        "What is the capital of France, and what is it known for?",
        "Write a Python function that adds two numbers, with a docstring.",
        "Why is the sky blue? 空はなぜ青いのですか。",
        "Repeat this twice: the quick brown fox sleeps all day.",
    ]
    chats = [[system, {"role": "user", "content": question}] for question in questions]
    engine, reference = start(SMOL, kv_cache_bytes=14 * 16 * 46080), Reference(SMOL)
    replies = await run(engine, *(request(messages=chat, max_tokens=56, logprobs=True) for chat in chats))

    for chat, reply in zip(chats, replies, strict=True):
        prompt = reference.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        reference.check_greedy(prompt, reply.choice)
        assert reply.choice.text == reference.tokenizer.decode(reply.choice.token_ids, skip_special_tokens=True)
        assert reply.last.prompt_tokens == len(prompt)
    capacity = engine.capacity()
    assert all(reply.last.cached_tokens > 16 for reply in replies[1:])
    assert capacity.preemptions > 0
    assert capacity.drafted_tokens > capacity.accepted_tokens > 0

    context, choices = "Q: What is the capital of France?\nA:", [" Paris", " Paris, France", " It is Lyon."]
    encode = reference.tokenizer.encode
    expected = [sum(reference.logprobs(encode(context), encode(choice))) for choice in choices]
    assert (await ask(engine, prompt=context, choices=choices)).last.scores == pytest.approx(expected, abs=1e-3)
