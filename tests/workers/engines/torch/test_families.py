"""What a family needs beyond the parity of its answers, and what is refused."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from jetfarm.workers.engines.interface import EngineOptions, Misconfigured
from jetfarm.workers.engines.torch import native
from jetfarm.workers.engines.torch.alarm import Alarm
from jetfarm.workers.engines.torch.checkpoint import Checkpoint
from jetfarm.workers.engines.torch.experts import Experts
from jetfarm.workers.engines.torch.hardware import choose_hardware
from jetfarm.workers.engines.torch.packer import Packer
from tests.workers.engines.driving import Reference, ask, request, run
from tests.workers.engines.tiny import save_tiny_model
from tests.workers.engines.torch.test_parity import LONGROPE, MODELS, overlapping_prompts, use

PROMPT = overlapping_prompts()[0]


def save(folder, name, **changes):
    family, settings = MODELS[name]
    return save_tiny_model(folder, family, **(settings | changes))


def edit_weights(model, edit):
    path = Path(model, "model.safetensors")
    save_file(edit({name: weight.clone() for name, weight in load_file(path).items()}), path, {"format": "pt"})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}}, "bidirectional"),
        ({"model_type": "llama", "is_causal": False}, "bidirectional"),
        ({"model_type": "gemma3_text", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "type 'dynamic'"),
        ({"model_type": "gemma2", "num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "chunked_attention"),
        ({"model_type": "mistral", "num_hidden_layers": 1, "layer_types": ["full_attention"]}, "ministral"),
        ({"model_type": "mixtral", "hidden_act": "gelu"}, "experts with the activation 'gelu'"),
        ({"model_type": "llama", "per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"model_type": "llama", "head_dim": 12, "rope_parameters": LONGROPE}, "'longrope' outside Phi-3"),
        ({"model_type": "gemma3n"}, "gemma3n.*Gemma3ForCausalLM"),
    ],
)
def test_what_could_not_match_transformers_is_refused_by_name(settings, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(Misconfigured, match=words):
        Checkpoint(str(tmp_path))


async def test_gemma_runs_in_bfloat16_and_is_refused_in_float16(start, tmp_path):
    model = save(tmp_path, "gemma3")
    with pytest.raises(Misconfigured, match=r"overflows in float16.*bfloat16"):
        start(model, dtype="float16")
    choice = (await ask(start(model, dtype="bfloat16"), prompt=PROMPT, max_tokens=12, logprobs=0)).choice
    expected = Reference(model).logprobs(PROMPT, choice.token_ids)
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize("published", [True, False])
async def test_gemma_3_loads_its_text_model_alone_from_either_layout(published, start, tmp_path, caplog):
    model = save(tmp_path, "gemma3-with-vision", tie_word_embeddings=False)
    reference = Reference(model)
    assert "language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")
    if not published:
        edit_weights(model, lambda _: {name: weight.clone() for name, weight in reference.model.state_dict().items()})
    reference.check_greedy(PROMPT, (await ask(start(model), prompt=PROMPT, max_tokens=4, logprobs=0)).choice)
    assert "does not use" not in caplog.text
    text_parts = (reference.model.model.language_model, reference.model.lm_head)
    assert Checkpoint(model).count_parameters() == sum(w.numel() for part in text_parts for w in part.parameters())


async def test_longrope_is_served_up_to_its_original_length_and_says_so(start, tmp_path, caplog, always_drafting):
    model, prompt = save(tmp_path, "phi3-longrope"), [7, 8, 9] * 40
    engine = start(model)
    assert "128 tokens of context, not 512" in caplog.text
    fits, beyond = await run(engine, *(request(prompt=prompt, max_tokens=count, logprobs=0) for count in (8, 9)))
    Reference(model).check_greedy(prompt, fits.choice)
    assert beyond.last.error.code == "context_length_exceeded"


@pytest.mark.parametrize("path", [*native.variants()[:1], "library", "reference"])
async def test_a_nan_reaches_no_other_job_through_the_experts(path, start, tmp_path, monkeypatch):
    model, poison = save(tmp_path, "qwen2-moe-window"), 301

    def spoil(weights):
        weights["model.embed_tokens.weight"][poison] = torch.nan
        return weights

    edit_weights(model, spoil)
    use(monkeypatch, path)
    prompts = [PROMPT[:30], [poison] * 30, PROMPT[30:60]]
    first, broken, last = await run(start(model), *(request(prompt=p, max_tokens=4, logprobs=0) for p in prompts))
    assert broken.last.error.code == "engine_error"
    reference = Reference(model)
    reference.check_greedy(prompts[0], first.choice)
    reference.check_greedy(prompts[2], last.choice)


@pytest.mark.parametrize(
    ("name", "tied", "path"),
    [
        ("gemma3", False, None),
        ("gemma2", True, None),
        ("gemma2", True, "library"),
        ("gpt2", True, "library"),
        ("qwen2-moe-window", False, None),
    ],
)
async def test_files_in_bfloat16_give_float32s_answers(name, tied, path, start, tmp_path, monkeypatch):
    model = save(tmp_path, name, tie_word_embeddings=tied)
    edit_weights(model, lambda weights: {name: weight.bfloat16() for name, weight in weights.items()})
    if path:
        use(monkeypatch, path)
    Reference(model).check_greedy(PROMPT, (await ask(start(model), prompt=PROMPT, max_tokens=8, logprobs=0)).choice)


def test_quantising_reaches_the_experts_and_spares_the_router(tmp_path):
    model = save(tmp_path, "qwen3-moe-window")
    original, taken = (Reference(model).model.model.layers[1].mlp for _ in range(2))
    packer = Packer(choose_hardware(EngineOptions(model, "float32", "cpu", quantize="int8")))
    rows = torch.randn(1, 2000, 72, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        expected = original(rows)
        errors = (Experts(taken, packer, Alarm())(rows) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.min() > 1e-3
    assert errors.max() < 0.1  # among so many rows, a rounded router would send some to another expert
