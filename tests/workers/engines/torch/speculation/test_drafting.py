"""Both drafters inside the engine: they save steps, and change no answer."""

import random
import threading

import pytest
import torch

from jetfarm.workers.engines.torch.speculation.draft_model import PASS_ROWS, DraftModel
from tests.workers.engines.driving import Reference, ask, collect, join, request, run
from tests.workers.engines.torch.test_interruption import PAGE_BYTES, Stepper, mixed_step
from tests.workers.engines.torch.test_parity import use

PROMPT = list(range(10, 60))
LONG = {"max_tokens": 40, "min_tokens": 40}


def model_of(engine):
    return engine._core._speculator.model


@pytest.fixture
def catch_ups(monkeypatch):
    """The rows of each piece of catching up."""
    rows, catch_up = [], DraftModel.catch_up
    monkeypatch.setattr(DraftModel, "catch_up", lambda *arguments: rows.append(catch_up(*arguments)) or rows[-1])
    return rows


@pytest.fixture
def guessed(monkeypatch):
    """What the draft model had before it at each pass, and the token that it gave."""
    seen, extend = [], DraftModel.extend

    def spying(model, guesses, in_use):
        rows, longer = extend(model, guesses, in_use)
        seen.extend(([*answer.tokens, *guess.tokens[:-1]], guess.tokens[-1]) for answer, guess in longer.items())
        return rows, longer

    monkeypatch.setattr(DraftModel, "extend", spying)
    return seen


@pytest.mark.parametrize("path", ["native", "reference"])
async def test_answers_and_guesses_are_those_of_transformers_under_rejection_preemption_and_sharing(
    path, start, small, reference, guessed, monkeypatch, always_drafting, unrounded
):
    if path == "reference":
        use(monkeypatch, path)
    engine, rng = start(draft_model=small, kv_cache_bytes=10 * PAGE_BYTES, threads=1), random.Random(0)
    prompts = [PROMPT[: rng.randrange(40)] + rng.choices(range(3, 300), k=3) for _ in range(5)]
    replies = await run(engine, *(request(prompt=prompt, max_tokens=32, logprobs=0, n=2) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        for index in range(2):
            reference.check_greedy(prompt, join(reply.chunks, index))
    capacity, own = engine.capacity(), Reference(small)
    assert capacity.preemptions > 0
    assert capacity.drafted_tokens > capacity.accepted_tokens > 50
    for context, token in rng.sample(guessed, 80):
        logits = own.logits(context, [token])[0]
        assert logits[token] > logits.max() - 1e-3
    assert model_of(engine).pool.held == 0


async def test_a_seed_gives_the_same_tokens_with_a_draft_model(start, small, always_drafting):
    job = {"prompt": PROMPT, "temperature": 0.9, "top_p": 0.9, "seed": 3, "n": 3, **LONG}
    drafting = start(draft_model=small)
    *_, crowded = await run(drafting, *(request(prompt=[9] * size) for size in range(1, 9)), request(**job))
    assert crowded.chunks == (await ask(start(speculation="off"), **job)).chunks
    assert drafting.capacity().drafted_tokens > drafting.capacity().accepted_tokens > 40


async def test_a_twin_that_draws_with_the_same_settings_and_noise_is_always_right(
    start, tiny_llama, model_alone, unrounded
):
    engine = start(draft_model=tiny_llama)
    knobs = {"temperature": 1.5, "top_k": 40, "repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {9: 3}}
    await ask(engine, prompt=PROMPT, n=2, seed=0, **knobs, **LONG)
    assert engine.capacity().drafted_tokens == engine.capacity().accepted_tokens > 60


async def test_an_answer_is_drafted_from_its_tenants_earlier_ones_and_no_others(start, scripted, always_drafting):
    engine, accepted = start(), []
    scripted(range(100, 140))
    for tenant in "aba":
        before = engine.capacity().accepted_tokens
        await ask(engine, prompt=PROMPT, tenant=tenant, **LONG)
        accepted.append(engine.capacity().accepted_tokens - before)
    assert accepted[:2] == [0, 0]
    assert accepted[2] > 30


async def test_the_draft_models_cache_is_shared_within_a_tenant_alone(start, small, catch_ups, model_alone):
    engine = start(draft_model=small)
    for tenant in "aab":
        await ask(engine, prompt=PROMPT, tenant=tenant, n=2, max_tokens=4)
    assert catch_ups == [50, 1, 1, 1, 50, 1]


async def test_a_full_batch_neither_drafts_nor_runs_the_draft_model(start, small, catch_ups, monkeypatch):
    # Measured costs would leave it to this machine's load how large a batch is full.
    monkeypatch.setattr("jetfarm.workers.engines.torch.warm_up.measure", lambda *_, **__: {1: 1e-3, 8: 1e-3, 48: 6e-3})
    monkeypatch.setattr("jetfarm.workers.engines.torch.speculation.costs.CostCurve.observe", lambda *_: None)
    engine = start(draft_model=small)
    await ask(engine, prompt=[5, 6] * 9, n=64, temperature=1, **LONG)
    assert (engine.capacity().drafted_tokens, catch_ups) == (0, [])


@pytest.mark.parametrize("larger", ["model", "draft_model"])
async def test_embeddings_may_be_padded_to_different_sizes(larger, start, derive, small, model_alone):
    def favour_padding(model):
        model.lm_head.weight[-8:] = model.lm_head.weight[40:48] * 2

    models = {"model": small, "draft_model": small} | {larger: derive(padding=8, change=favour_padding)}
    engine, reference = start(**models), Reference(models["model"])
    last = reference.model.config.vocab_size - 1
    reference.check_greedy(
        [*PROMPT, last], (await ask(engine, prompt=[*PROMPT, last], max_tokens=40, logprobs=0)).choice
    )
    biased = await ask(engine, prompt=PROMPT, logit_bias={last: 100}, repetition_penalty=1.1, max_tokens=4)
    assert biased.choice.token_ids == [last] * 4
    assert engine.capacity().accepted_tokens > 0


async def test_a_draft_model_with_a_shorter_context_drafts_as_far_as_it_goes(
    start, derive, reference, guessed, model_alone
):
    engine = start(draft_model=derive(max_position_embeddings=64))
    for prompt in (PROMPT, PROMPT * 2):
        reference.check_greedy(prompt, (await ask(engine, prompt=prompt, max_tokens=40, logprobs=0)).choice)
    assert max(len(context) for context, _ in guessed) == 64


async def test_nan_in_the_draft_model_costs_no_job(start, derive, reference, guessed, model_alone):
    def poison(model):
        model.model.embed_tokens.weight[7] = torch.nan

    engine = start(draft_model=derive(change=poison), kv_cache_bytes=8 * PAGE_BYTES)
    for prompt in ([*PROMPT[:20], 7, 8], PROMPT[:20], PROMPT[::-1]):
        before = engine.capacity().accepted_tokens
        reference.check_greedy(prompt, (await ask(engine, prompt=prompt, max_tokens=20, logprobs=0)).choice)
        assert (engine.capacity().accepted_tokens > before) == (7 not in prompt)
    assert guessed[0][1] == -1


async def test_an_aborted_job_leaves_nothing_in_the_drafters(start, small, model_alone):
    engine, job = start(draft_model=small), request(prompt=PROMPT, n=2, max_tokens=400, min_tokens=400, stream=True)
    stepper = Stepper(engine)
    reply = stepper.add(job)
    with torch.inference_mode():
        stepper.take(stepper.core.step())
    assert model_of(engine).pool.held > 0
    stepper.take(stepper.core.abort(job.id))
    assert reply.last.aborted
    assert (model_of(engine).pool.held, stepper.core._speculator._records) == (0, {})


async def test_an_interactive_job_cuts_a_long_catch_up_short(start, small, monkeypatch, model_alone):
    engine, events, rung = start(draft_model=small), [], threading.Event()
    urgent, bulk = request(prompt=[5], priority=0, max_tokens=1), request(prompt=[9] * 490, priority=2, max_tokens=9)
    catch_up, ring, add = DraftModel.catch_up, engine._alarm.ring, engine._core.add

    def interrupted(*arguments):
        events.append(catch_up(*arguments))
        if not rung.is_set():
            engine.submit([urgent])
            assert rung.wait(60)
        return events[-1]

    monkeypatch.setattr(DraftModel, "catch_up", interrupted)
    monkeypatch.setattr(engine._alarm, "ring", lambda: (ring(), rung.set()))
    monkeypatch.setattr(engine._core, "add", lambda job: events.append(f"job {job.id}") or add(job))
    engine.submit([bulk])
    await collect(engine, [bulk, urgent])
    assert events[1:4] == [PASS_ROWS, f"job {urgent.id}", 491 - PASS_ROWS]


@pytest.mark.parametrize("pages", [13, 64])
def test_steps_in_the_middle_of_one_with_the_models_drafts_change_no_answer(pages, start, small, model_alone):
    plain = Stepper(start(speculation="off"))
    stepper = Stepper(start(draft_model=small, kv_cache_bytes=pages * PAGE_BYTES))
    speculator, draft = stepper.core._speculator, stepper.core._speculator.draft

    def draft_in_silence(plan, ready):
        rung, stepper.alarm.signals.rung = stepper.alarm.signals.rung, 0
        draft(plan, ready)
        stepper.alarm.signals.rung = rung

    speculator.draft = draft_in_silence
    _, expected = mixed_step(plain, "t", 0)
    _, found = mixed_step(stepper, "t", 0)
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(found, expected, strict=True):
        assert (tokens, logprobs) == (expected_tokens, pytest.approx(expected_logprobs, abs=1e-3))
    assert stepper.core.counters.drafted_tokens > 0
    assert speculator.model.pool.held == 0
