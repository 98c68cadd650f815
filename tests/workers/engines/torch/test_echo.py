"""A prompt's scores are transformers', however much of it is shared, cut into steps, preempted or given up."""

import random

import pytest
import torch

from jetfarm.workers.engines.torch import recitals, runner
from tests.workers.engines.driving import ask, join, request, run
from tests.workers.engines.tiny import save_tiny_model
from tests.workers.engines.torch.test_engine import edit_weights
from tests.workers.engines.torch.test_interruption import PAGE_BYTES, Stepper

CONTEXT = list(range(10, 60))
SCORED = {"echo": True, "logprobs": 2, "max_tokens": 0}


async def test_continuations_of_one_context_compute_it_once_together_or_later(engine, reference):
    prompts = [[*CONTEXT, 7, 8], [*CONTEXT, 9], [*CONTEXT, 7, 6, 5], CONTEXT[:30], [*CONTEXT, 7, 8]]
    replies = await run(engine, *(request(prompt=prompt, **SCORED) for prompt in prompts[:3]))
    replies += [await ask(engine, prompt=prompt, **SCORED) for prompt in prompts[3:]]
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.check_echo(prompt, reply.choice.echo, 2)
    assert [reply.last.cached_tokens for reply in replies] == [0, 49, 50, 29, 51]
    assert engine.capacity().prefill_tokens == 52 + 2 + 3 + 1 + 1


async def test_scores_are_not_shared_with_another_tenant_or_once_they_are_forgotten(engine, reference, monkeypatch):
    monkeypatch.setattr(recitals, "KEPT_BYTES", 3000)  # one prompt's
    replies = [await ask(engine, prompt=CONTEXT, tenant=tenant, **SCORED) for tenant in "aaba"]
    assert [reply.last.cached_tokens for reply in replies] == [0, 49, 0, 0]
    reference.check_echo(CONTEXT, replies[-1].choice.echo, 2)


async def test_a_prompt_that_fills_the_context_is_scored_in_steps_and_pieces(start, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_LOGIT_BYTES", 100_000)
    engine, pieces = start(save_tiny_model(tmp_path, max_position_embeddings=2048)), []
    logits = engine._core.runner.logits

    def measured(hidden):
        for rows, piece in logits(hidden):
            pieces.append(piece.nbytes)
            yield rows, piece

    monkeypatch.setattr(engine._core.runner, "logits", measured)
    prompt = random.Random(0).choices(range(3, 300), k=2048)
    reference.check_echo(prompt, (await ask(engine, prompt=prompt, **SCORED | {"logprobs": 20})).choice.echo, 20)
    assert engine.capacity().steps > 2
    assert max(pieces) <= 100_000


async def test_a_prompt_whose_logits_are_not_numbers_fails_alone(start, reference, tmp_path):
    model = save_tiny_model(tmp_path)
    edit_weights(model, lambda weights: weights["model.embed_tokens.weight"][50].fill_(torch.nan))
    jobs = (request(prompt=prompt, **SCORED | {"max_tokens": 1}) for prompt in (CONTEXT, CONTEXT[:30]))
    broken, follower = await run(start(model), *jobs)
    assert broken.last.error.code == "engine_error"
    reference.check_echo(CONTEXT[:30], follower.choice.echo, 2)


def test_an_abort_spares_the_jobs_that_waited_for_its_prompt(start, reference):
    stepper = Stepper(start())
    jobs = [request(prompt=[*CONTEXT, last], **SCORED) for last in (5, 6, 7)]
    leader, quitter, stayer = map(stepper.add, jobs)
    stepper.take(stepper.core.abort(jobs[1].id) + stepper.core.abort(jobs[0].id))
    stepper.finish()
    for reply in (leader, quitter):
        assert (reply.choice.finish_reason, reply.last.prompt_tokens) == ("cancelled", 0)
        assert reply.choice.echo.logprobs is None
    reference.check_echo([*CONTEXT, 7], stayer.choice.echo, 2)


def test_random_mixes_under_preemption_interruption_and_aborts(start, reference, always_drafting):
    engine = start(kv_cache_bytes=12 * PAGE_BYTES, slots=6, threads=1)
    engine._core.scheduler._step_tokens = 24
    stepper, rng, jobs = Stepper(engine), random.Random(0), []

    def arrive(priority):
        prompt = CONTEXT[: rng.randrange(50)] + rng.choices(range(3, 6), k=rng.randrange(1, 50))
        length = rng.choice([0, 1, 20])
        asked = {"echo": not length or rng.random() < 0.7, "logprobs": rng.randrange(2), "n": rng.choice([1, 2])}
        job = request(prompt=prompt, max_tokens=length, priority=priority, stream=rng.random() < 0.3, **asked)
        jobs.append((job.body, stepper.add(job)))

    def at_point(number):
        if rng.random() < 0.02:
            stepper.core.suspend()
            arrive(0)
            stepper.take(stepper.core.abort(rng.choice(list(stepper.replies)[-6:])))
            stepper.interject()

    scores = []
    for _ in range(14):
        for priority in rng.choices(range(3), k=3):
            arrive(priority)
        scores.append(stepper.add(request(prompt="The quick", choices=[" brown fox"], priority=rng.randrange(3))))
        for _ in range(8):
            if not stepper.core.scheduler.idle:
                stepper.step(at_point)
    stepper.finish()

    assert engine.capacity().preemptions > 0
    assert all(reply.last.done for reply in stepper.replies.values())
    expected = sum(reference.logprobs(*map(reference.tokenizer.encode, ["The quick", " brown fox"])))
    assert all(reply.last.aborted or reply.last.scores == pytest.approx([expected], abs=1e-3) for reply in scores)
    for body, reply in jobs:
        if body.echo and not reply.last.aborted:
            reference.check_echo(body.prompt, reply.choice.echo, body.logprobs)
        if body.max_tokens and not reply.last.aborted:
            reference.check_greedy(body.prompt, join(reply.chunks, body.n - 1))
