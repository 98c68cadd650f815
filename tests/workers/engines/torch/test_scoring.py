import pytest

from jetfarm.workers.engines.prompts import PromptBuilder
from jetfarm.workers.engines.torch import runner
from tests.workers.engines.driving import ask, collect, request, run
from tests.workers.engines.tiny import save_tiny_model

CONTEXT = "The quick brown fox jumps over the lazy dog, and then the farm runs every job. The answer is"
CHOICES = [" yes", " yes or no", " yes or yes.", " no", " yes", " yes, 🙂", " a question about the system"]


def expected_scores(reference, context, choices):
    encode = reference.tokenizer.encode
    return [sum(reference.logprobs(encode(context), encode(context + c)[len(encode(context)) :])) for c in choices]


async def test_scores_equal_those_of_transformers(engine, reference):
    reply, encode = await ask(engine, prompt=CONTEXT, choices=CHOICES), reference.tokenizer.encode
    assert reply.last.scores == pytest.approx(expected_scores(reference, CONTEXT, CHOICES), abs=1e-3)
    assert reply.last.prompt_tokens == len(encode(CONTEXT)) + sum(len(encode(choice)) for choice in CHOICES)


async def test_no_position_is_computed_twice(engine, reference):
    encode = reference.tokenizer.encode
    await ask(engine, prompt=CONTEXT, choices=CHOICES)
    inner = {tuple(encode(choice)[:size]) for choice in CHOICES for size in range(1, len(encode(choice)))}
    assert engine.capacity().prefill_tokens == len(encode(CONTEXT)) + len(inner)


async def test_overlapping_prompts_score_the_same_in_either_order(start):
    jobs = [{"prompt": CONTEXT[:size], "choices": CHOICES} for size in range(9, len(CONTEXT), 7)]
    forwards = await run(start(), *(request(**job) for job in jobs))
    backwards = await run(start(), *(request(**job) for job in reversed(jobs)))
    for first, second in zip(forwards, reversed(backwards), strict=True):
        assert first.last.scores == pytest.approx(second.last.scores, abs=1e-3)


async def test_a_choice_that_merges_into_the_context_is_scored_on_its_own_tokens(engine, reference):
    encode = reference.tokenizer.encode
    assert len(encode("football")) == len(encode("foot")) == 1
    [score] = (await ask(engine, prompt="foot", choices=["ball"])).last.scores
    assert score == pytest.approx(sum(reference.logprobs(encode("foot"), encode("ball"))), abs=1e-3)


async def test_a_contexts_trailing_space_belongs_to_the_choice(engine, reference):
    scores = (await ask(engine, prompt=CONTEXT + " ", choices=["yes", "no"])).last.scores
    assert scores == pytest.approx(expected_scores(reference, CONTEXT, [" yes", " no"]), abs=1e-3)


async def test_an_empty_context_is_the_start_token(engine, reference):
    [score] = (await ask(engine, prompt="", choices=["The quick"])).last.scores
    tokenizer = reference.tokenizer
    assert score == pytest.approx(
        sum(reference.logprobs([tokenizer.bos_token_id], tokenizer.encode("The quick"))), abs=1e-3
    )


async def test_scores_survive_preemption(start, reference, tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=4096)
    choices = ["1234567" * 500, "12345" * 9]
    engine = start(model, kv_cache_bytes=8192 * 230)
    urgent, step = request(prompt=[5] * 2000, priority=0), engine._core.step

    def step_and_interrupt():
        if engine.capacity().steps == 1:
            engine._core.add(engine._prepare(urgent, PromptBuilder(engine._parts.tokenizer, engine._parts.bounds)))
        return step()

    engine._core.step = step_and_interrupt
    job = request(prompt=CONTEXT, choices=choices)
    engine.submit([job])
    reply, _ = await collect(engine, [job, urgent])
    assert engine.capacity().preemptions > 0
    assert reply.last.scores == pytest.approx(expected_scores(reference, CONTEXT, choices), rel=1e-5)


async def test_a_full_context_is_scored_in_pieces_while_a_stream_goes_on(start, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_LOGIT_BYTES", 100_000)
    engine, pieces = start(save_tiny_model(tmp_path, max_position_embeddings=4096), speculation="off"), []
    logits = engine._core.runner.logits
    monkeypatch.setattr(
        engine._core.runner,
        "logits",
        lambda hidden: (piece for piece in logits(hidden) if not pieces.append(piece[1].nbytes)),
    )
    choice = "1234567" * 585
    stream, job = (
        request(prompt=[5], max_tokens=1000, min_tokens=1000, stream=True),
        request(prompt="a", choices=[choice]),
    )
    live, scored = await run(engine, stream, job)
    assert scored.last.prompt_tokens == 4096
    assert scored.last.scores == pytest.approx(expected_scores(reference, "a", [choice]), rel=1e-5)
    assert max(pieces) <= 100_000
    assert len(live.chunks) == engine.capacity().steps  # it missed no step
