import random
from array import array

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from jetfarm.protocol.bodies import CompletionBody
from jetfarm.workers.engines.torch import native
from jetfarm.workers.engines.torch.sampling import Draw, Draws, Sampler, Settings, mix


@pytest.fixture(params=[*native.variants(), None])
def sampler(request):
    torch.manual_seed(0)
    return Sampler(request.param and native.Kernels(request.param, torch.float32, 2))


def draws(count, **knobs):
    settings = Settings(CompletionBody(prompt="", **knobs), 1, ())
    return [Draw(settings, mix(1, number), array("i", [0])) for number in range(count)]


def check_distribution(sampler, logits, expected, count, **knobs):
    tokens, _ = sampler.sample(logits.repeat(count, 1), draws(count, **knobs))
    counts, expected = torch.tensor(tokens).bincount(minlength=len(logits)), expected * count
    assert not counts[expected == 0].any()
    freedom = int((expected > 0).sum()) - 1
    chi_squared = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    assert chi_squared <= freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("temperature", [0.7, 1, 2])
def test_samples_follow_the_softmax(sampler, temperature):
    logits = torch.randn(53)
    check_distribution(sampler, logits, (logits / temperature).softmax(-1), 30_000, temperature=temperature)


@pytest.mark.parametrize(
    "knobs", [{"top_k": 5}, {"top_p": 0.2}, {"top_p": 0.9}, {"top_p": 0}, {"min_p": 0.3}, {"top_k": 40, "top_p": 0.5}]
)
def test_filters_keep_what_those_of_transformers_keep(knobs):
    logits = torch.randn(600, generator=torch.Generator().manual_seed(0))
    kept = logits[None] / 1.5
    for name, warper in {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}.items():
        kept = warper(knobs[name])(None, kept) if name in knobs else kept
    filtered = logits[None].clone()
    Sampler(native.Kernels("plain", torch.float32, 1)).sample(filtered, draws(1, temperature=1.5, **knobs))
    assert torch.equal(filtered.isfinite(), kept.isfinite())
    check_distribution(Sampler(None), logits, kept[0].softmax(-1), 3000, temperature=1.5, **knobs)


def test_a_seed_means_the_same_noise_in_every_variant(sampler):
    logits = torch.randn(64, 5003)
    assert sampler.sample(logits.clone(), draws(64))[0] == Sampler(None).sample(logits, draws(64))[0]


def test_greedy_takes_the_first_of_equal_logits(sampler):
    logits = torch.zeros(1, 100)
    logits[0, [37, 40, 53, 99]] = 1
    assert sampler.sample(logits, draws(1, temperature=0))[0] == [37]


@pytest.mark.parametrize(
    "knobs", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5}, {"temperature": 1e-300, "top_p": 0.5}]
)
def test_rows_that_are_not_numbers_give_no_token(sampler, knobs):
    logits = torch.randn(4, 70)
    logits[0, 69], logits[1, 3], logits[2], logits[3, 8] = torch.nan, torch.inf, -torch.inf, 50
    scores = sampler.logprobs(logits, range(4), [8] * 4)
    assert torch.tensor(scores).isnan().tolist() == [True, True, True, False]
    assert sampler.sample(logits, draws(4, **knobs))[0] == [-1, -1, -1, 8]


def test_logprobs_are_exact_and_finite(sampler):
    logits = torch.randn(2, 1001) * 5
    logits[1, 7] = -torch.inf
    expected = logits.log_softmax(-1)[0, 1000].item()
    assert sampler.logprobs(logits, [0, 1], [1000, 7]) == pytest.approx([expected, -9999], abs=1e-5)


def kept_by_sorting(logits, temperature, top_k=0, top_p=1, min_p=0):
    falling = logits.double().sort(descending=True).values[: top_k or None]
    mass = ((falling - falling[0]) / temperature).exp().cumsum(0)
    last = int((mass < top_p * mass[-1]).sum()) if top_p < 1 else -1
    return (logits >= falling[last]) & ((logits - falling[0]) / temperature).exp().ge(min_p) & logits.isfinite()


@pytest.mark.parametrize("size", [3, 50, 4099])
def test_filters_keep_what_sorting_keeps_and_ties_at_the_edge(sampler, size):
    rng = random.Random(size)
    logits = torch.randn(120, size) * torch.tensor([0.01, 1, 8]).repeat(40)[:, None]
    logits[::2] = (logits[::2] * 2).round() / 2  # ties, and zeros of both signs
    logits[::5, 1::2] = -torch.inf
    logits[::7] -= 40
    choices = {
        "temperature": [0.1, 1, 2],
        "top_k": [0, 0, 1, 2, 40, 3000, 10**6],
        "top_p": [1, 0, 0.317, 0.9137],
        "min_p": [0, 0, 0.05],
    }
    knobs = [{name: rng.choice(values) for name, values in choices.items()} for _ in logits]
    expected = [kept_by_sorting(row, **own) for row, own in zip(logits, knobs, strict=True)]
    tokens, _ = sampler.sample(logits, [draws(1, **own)[0] for own in knobs])
    for row, kept in enumerate(expected):
        assert torch.equal(logits[row].isfinite(), kept), knobs[row]
        assert kept[tokens[row]]


def test_rows_with_different_knobs_sample_together_as_they_do_alone(sampler):
    knobs = [
        {"repetition_penalty": 3},
        {"temperature": 0},
        {"frequency_penalty": -1, "logit_bias": {"4": 2}},
        {"min_tokens": 9, "logit_bias": {"7": 9}, "logprobs": 2},
        {"presence_penalty": 2, "repetition_penalty": 0.5, "top_k": 3, "logprobs": 1},
    ]
    settings = [Settings(CompletionBody(prompt="", **own), 2, {7}) for own in knobs]
    mixed = [Draw(settings[row % 5], row, array("i", [1, 2, 3, row % 9]), (3,) * (row % 3)) for row in range(60)]
    logits = torch.randn(60, 9)
    alone = [sampler.sample(logits[row : row + 1].clone(), [draw]) for row, draw in enumerate(mixed)]
    assert sampler.sample(logits, mixed) == ([token for [token], _ in alone], [entry for _, [entry] in alone])


def test_choosing_in_torch_reads_nothing_back_from_the_device():
    knobs = {"top_k": 9, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 2, "presence_penalty": 1, "min_tokens": 3}
    logits = torch.empty(4, 100, device="meta")  # it has no numbers, so any read fails
    assert Sampler(None).choose(logits, Draws.of(draws(4, logit_bias={"5": 1}, **knobs))).shape == (4,)
