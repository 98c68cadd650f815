"""Sampling under speculation follows the model's distribution, as transformers gives it."""

import itertools
import random
from collections import Counter

import pytest
import torch

from jetfarm.workers.engines.torch.core import Core
from tests.workers.engines.driving import request, run

TOKENS, LENGTH, TEMPERATURE = (10, 11, 12), 4, 2
PROMPT = random.Random(0).choices(TOKENS, k=24)
SIGNIFICANCE = 1e-4


@pytest.fixture(params=["index", "model"])
def drafting(request, start, always_drafting):
    if request.param == "index":
        return start(slots=32)
    request.getfixturevalue("model_alone")
    return start(slots=32, draft_model=request.getfixturevalue("derive")(blur=0.1))


async def chance_of_such_samples(engine, reference):
    """Pearson's test of whole answers, so it covers every position and how each depends on those before."""
    body = {"prompt": PROMPT, "temperature": TEMPERATURE, "logit_bias": dict.fromkeys(TOKENS, 100), "n": 128}
    replies = await run(engine, *(request(seed=seed, max_tokens=LENGTH, **body) for seed in range(12)))
    counts = Counter(tuple(chunk.token_ids) for reply in replies for chunk in reply.chunks)
    answers = list(itertools.product(TOKENS, repeat=LENGTH))
    with torch.inference_mode():
        logits = reference.model(torch.tensor([[*PROMPT, *answer[:-1]] for answer in answers])).logits
    steps = (logits[:, -LENGTH:, list(TOKENS)] / TEMPERATURE).softmax(-1)
    expected = steps.gather(2, torch.tensor(answers)[:, :, None] - TOKENS[0]).prod(1)[:, 0] * counts.total()
    observed, rare = torch.tensor([float(counts[answer]) for answer in answers]), expected < 5
    assert observed.sum() == 12 * 128
    observed, expected = (torch.cat((cells[~rare], cells[rare].sum()[None])) for cells in (observed, expected))
    assert len(expected) > 30
    statistic = ((observed - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2).item()


async def test_answers_follow_the_models_distribution(drafting, reference):
    assert await chance_of_such_samples(drafting, reference) > SIGNIFICANCE
    capacity = drafting.capacity()
    assert capacity.accepted_tokens > 500
    assert capacity.drafted_tokens - capacity.accepted_tokens > 50


async def test_the_same_test_catches_a_rule_that_lets_wrong_drafts_through(drafting, reference, monkeypatch):
    accept, rng = Core._accept, random.Random(0)

    def lenient(core, answer, draft, tokens, logprobs):
        kept = [guessed if rng.random() < 0.5 else token for guessed, token in zip(draft, tokens, strict=False)]
        accept(core, answer, draft, [*kept, tokens[-1]], logprobs)

    monkeypatch.setattr(Core, "_accept", lenient)
    assert await chance_of_such_samples(drafting, reference) < SIGNIFICANCE
