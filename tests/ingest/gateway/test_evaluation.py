"""A real model's prompt scores, as OpenAI's client and lm-evaluation-harness get them through the gateway."""

import asyncio
import contextlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path

import openai
import pytest

from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import TorchEngine
from tests.rig import PRICES
from tests.workers.engines.driving import Reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(sys.prefix, "lm-eval")  # `make test` installs it here
QUESTION = "Q: What is the capital of Spain?\nA: Madrid\nQ: What is the capital of France?\nA:"
PAIRS = [(QUESTION, " Paris"), (QUESTION, " Lyon, of course"), (QUESTION, " 東京"), ("", "Hello")]
STORY = "The quick brown fox jumps over the lazy dog, and then the farm runs every job to its end."
WINDOW_TOKENS = 12


@pytest.fixture(scope="module")
def engine():
    with contextlib.closing(TorchEngine(EngineOptions(MODEL, "float32", "cpu", kv_cache_bytes=64 << 20))) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference():
    return Reference(MODEL)


@pytest.fixture
async def gateway(rig, gateways, engine):
    await rig.start(workers=0, models={MODEL: PRICES})
    await rig.add_worker(MODEL, engine)
    return await gateways()


@pytest.fixture
def harness(monkeypatch):
    """Its `local-completions` backend, and its type of request."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(FOLDER)])
    monkeypatch.setenv("HF_XET_HIGH_PERFORMANCE", "0")  # or importing it would set this for later tests
    monkeypatch.setenv("OPENAI_API_KEY", "default")
    if not importlib.util.find_spec("lm_eval"):
        stop = pytest.fail if os.environ.get("JETFARM_REQUIRE_LM_EVAL") else pytest.skip
        stop(f"lm_eval is neither installed nor in {FOLDER}. `make test` puts it there.")
    backend = importlib.import_module("lm_eval.api.registry").get_model("local-completions")
    return backend, importlib.import_module("lm_eval.api.instance").Instance


async def test_echo_has_an_entry_for_each_token_and_the_first_is_null(rig, gateway, reference):
    text = "<|im_start|>Tokyo is 東京 in Japanese."
    prompt = reference.tokenizer.encode(text)
    expected = pytest.approx(reference.logprobs(prompt[:1], prompt[1:]), abs=1e-3)
    create, asked = gateway.openai.completions.create, {"model": MODEL, "echo": True, "logprobs": 1, "n": 2}
    narrow = {"temperature": 0.3, "frequency_penalty": 2, "extra_body": {"top_k": 1}}
    for max_tokens, options in [
        (0, {"prompt": text}),
        (1, {"prompt": text, "temperature": 0}),
        (0, {"prompt": prompt, "stream": True, **narrow}),
        (1, {"prompt": [prompt], **narrow}),
    ]:
        answer = await create(max_tokens=max_tokens, **asked, **options)
        choices = [chunk.choices[0] async for chunk in answer] if "stream" in options else answer.choices
        assert [choice.index for choice in choices] == [0, 1]
        for choice in choices:
            tokens, scores, tops = choice.logprobs.tokens, choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
            assert len(tokens) == len(scores) == len(tops) == len(prompt) + max_tokens
            assert (scores[0], tops[0], scores[1 : len(prompt)]) == (None, None, expected)
            assert [top[token] for token, top in zip(tokens[1:], tops[1:], strict=True)] == scores[1:]
            assert "".join(tokens[: len(prompt)]) == text == choice.text[: len(text)]
            assert all(map(choice.text.startswith, tokens[: len(prompt)], choice.logprobs.text_offset))
    bills = [(bill.prompt_tokens, bill.completion_tokens) for bill in await rig.settled()]
    assert sorted(bills) == [(len(prompt), count) for count in (0, 0, 2, 2)]

    with pytest.raises(openai.BadRequestError, match="token id 99999"):
        await create(prompt=[1, 99999], max_tokens=0, **asked)
    with pytest.raises(openai.BadRequestError, match="needs `echo`"):
        await create(model=MODEL, prompt=text, max_tokens=0)


async def test_lm_evaluation_harness_gets_transformers_answers(harness, gateway, reference):
    backend, instance = harness
    encode, opening = reference.tokenizer.encode, [reference.tokenizer.bos_token_id]

    def likelihood(context, tokens):
        logprobs = reference.logits(context, tokens).log_softmax(-1)
        return logprobs[range(len(tokens)), tokens].sum().item(), logprobs.argmax(-1).tolist() == tokens

    sums, greedy = zip(*(likelihood(encode(text) or opening, encode(ending)) for text, ending in PAIRS), strict=True)
    assert greedy[:2] == (True, False)
    # Two windows, of which the second reaches back as far as it can.
    story = encode(STORY)
    assert WINDOW_TOKENS < len(story) <= 2 * WINDOW_TOKENS
    rolling = likelihood(opening, story[:WINDOW_TOKENS])[0]
    rolling += likelihood(story[-WINDOW_TOKENS - 1 : WINDOW_TOKENS], story[WINDOW_TOKENS:])[0]

    async def ask(kind, arguments, **options):
        model = backend(model=MODEL, base_url=f"{gateway.url}/v1/completions", max_retries=1, **options)
        requests = [instance(kind, {}, each, index) for index, each in enumerate(arguments)]
        return await asyncio.to_thread(getattr(model, kind), requests)

    known = {"tokenizer_backend": "huggingface"}  # or it would first ask the gateway for a tokenizer
    for options in (
        known,
        known | {"batch_size": 3, "num_concurrent": 2},
        known | {"batch_size": 4, "tokenized_requests": False},
    ):
        ours = await ask("loglikelihood", PAIRS, **options)
        assert [total for total, _ in ours] == pytest.approx(sums, abs=1e-3)
        assert tuple(flag for _, flag in ours) == greedy
    windows = {"max_length": WINDOW_TOKENS + 2, "batch_size": 2}
    assert await ask("loglikelihood_rolling", [(STORY,)], **known, **windows) == pytest.approx([rolling], abs=1e-3)

    prompts = [QUESTION, "1, 2, 3,"]
    answers = await ask(
        "generate_until", [(text, {"until": ["\n"], "max_gen_toks": 4}) for text in prompts], batch_size=2, **known
    )
    for text, answer in zip(prompts, answers, strict=True):
        inputs = reference.tokenizer(text, return_tensors="pt")
        tokens = reference.model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, len(encode(text)) :]
        assert answer == reference.tokenizer.decode(tokens, skip_special_tokens=True).partition("\n")[0] != ""
