import itertools

import pytest
import torch

from jetfarm.protocol.results import Choice
from tests.workers.engines.driving import ask, collect, join, request, run

PROMPT = [10, 11, 12, 13, 14, 15]


@pytest.fixture
def spell(reference):
    """A token for each byte or word piece of the parts, which are tokenised apart."""
    return lambda *parts: [token for part in parts for token in reference.tokenizer.encode(part)]


async def test_a_stop_string_split_over_tokens_never_shows(engine, scripted, spell):
    tokens = spell("a", "E", "x", "E", "ND", "b")
    assert len(tokens) == 6
    scripted(tokens)
    reply = await ask(engine, prompt=PROMPT, stop="END", stream=True)
    assert [chunk.text for chunk in reply.chunks] == ["a", "", "Ex", "", ""]
    assert (reply.choice.token_ids, reply.choice.finish_reason) == (tokens[:5], "stop")


async def test_held_text_is_released_when_the_tokens_run_out(engine, scripted, spell):
    scripted(spell("a", "E"))
    choice = (await ask(engine, prompt=PROMPT, stop="END", max_tokens=2)).choice
    assert (choice.text, choice.finish_reason) == ("aE", "length")


@pytest.mark.parametrize("ending", ["!", "<|end|>"])
async def test_an_ending_among_accepted_draft_tokens_ends_everything_there(
    ending, engine, scripted, spell, always_drafting
):
    drafted = spell("x", ending, "y", "z", "w")
    scripted(drafted)
    reply = await ask(engine, prompt=PROMPT + drafted + PROMPT, stop="!", logprobs=1)
    assert (reply.choice.text, reply.choice.token_ids, reply.choice.finish_reason) == ("x", drafted[:2], "stop")
    assert [entry.token for entry in reply.choice.logprobs] == ["x", ending]
    capacity = engine.capacity()
    assert (capacity.steps, capacity.decode_tokens) == (1, 2)
    assert capacity.drafted_tokens >= 5


async def test_characters_that_span_tokens_arrive_whole(engine, scripted, spell):
    tokens = spell("a🙂漢b")
    scripted(tokens)
    reply = await ask(engine, prompt=PROMPT, max_tokens=len(tokens), stream=True)
    assert len(tokens) == 9
    assert [chunk.text for chunk in reply.chunks if chunk.text] == ["a", "🙂", "漢", "b"]


async def test_min_tokens_holds_off_end_tokens_and_stop_strings(engine, reference, spell):
    end, mark = reference.tokenizer.eos_token_id, spell("!")[0]
    reply = await ask(engine, prompt=PROMPT, min_tokens=3, logit_bias={end: 100, mark: 50})
    assert (reply.choice.token_ids, reply.choice.text) == ([mark, mark, mark, end], "!!!")
    reply = await ask(engine, prompt=PROMPT, min_tokens=3, stop="!", logit_bias={mark: 50})
    assert (reply.choice.text, reply.choice.finish_reason) == ("!!!", "stop")


async def test_a_chat_without_max_tokens_runs_to_the_end_of_the_context(engine, scripted):
    scripted([20])
    reply = await ask(engine, messages=[{"role": "user", "content": "Go"}])
    assert reply.last.prompt_tokens + len(reply.choice.token_ids) == engine.capacity().context_tokens
    assert reply.choice.finish_reason == "length"


async def test_penalties_and_bias_follow_their_definitions(engine, reference, always_drafting):
    knobs = {"repetition_penalty": 1.3, "presence_penalty": -2, "frequency_penalty": 0.7, "logit_bias": {10: 4}}
    tokens = (await ask(engine, prompt=PROMPT, max_tokens=60, **knobs)).choice.token_ids
    for position, logits in enumerate(reference.logits(PROMPT, tokens).tolist()):
        for token in set(PROMPT + tokens[:position]):
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
        for token in set(tokens[:position]):
            logits[token] -= -2 + 0.7 * tokens[:position].count(token)
        logits[10] += 4
        assert logits[tokens[position]] > max(logits) - 1e-4
    assert len(set(tokens)) < len(tokens)


async def test_logprobs_are_the_models_own_whatever_the_sampling(engine, reference):
    reply = await ask(engine, prompt=PROMPT, max_tokens=1, logprobs=3, temperature=2, top_k=1, logit_bias={40: 100})
    expected, [entry] = reference.logits(PROMPT, [40])[0].log_softmax(-1), reply.choice.logprobs
    assert (entry.token_id, entry.logprob) == (40, pytest.approx(expected[40].item(), abs=1e-3))
    assert [top.token_id for top in entry.top] == expected.topk(3).indices.tolist()
    assert [top.logprob for top in entry.top] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-3)


async def test_fresh_engines_sample_alike_only_with_a_seed(start):
    async def sample(**seed):
        return (await ask(start(), prompt=PROMPT, temperature=0.8, max_tokens=24, min_tokens=24, **seed)).choice

    assert await sample() != await sample()
    assert await sample(seed=-7) == await sample(seed=-7) != await sample(seed=8)


async def test_a_seed_gives_the_same_tokens_in_any_batch_with_or_without_speculation(start, always_drafting):
    job = {"prompt": PROMPT, "temperature": 1, "seed": 1, "n": 3, "max_tokens": 60, "logit_bias": {10: 12, 11: 12}}
    plain, drafting = start(speculation="off"), start()
    alone = await ask(plain, **job)
    *_, crowded = await run(drafting, *(request(prompt=[9] * size) for size in range(1, 20)), request(**job))
    choices = [join(alone.chunks, index) for index in range(3)]
    assert [join(crowded.chunks, index) for index in range(3)] == choices
    assert len({choice.text for choice in choices}) == 3
    assert plain.capacity().drafted_tokens == 0 < drafting.capacity().accepted_tokens


async def test_sampled_choices_follow_the_models_distribution(engine, reference):
    jobs = [request(prompt=PROMPT, temperature=0.7, n=128, max_tokens=1, seed=seed) for seed in range(40)]
    tokens = torch.tensor([chunk.token_ids[0] for reply in await run(engine, *jobs) for chunk in reply.chunks])
    expected = (reference.logits(PROMPT, [0])[0] / 0.7).softmax(-1) * len(tokens)
    counts = tokens.bincount(minlength=len(expected))
    assert ((counts - expected).abs() < 4.5 * expected.sqrt() + 3).all()


async def test_choices_share_one_prompt_and_are_charged_it_once(engine):
    prompt = list(range(10, 110))
    reply = await ask(engine, prompt=prompt, n=8, temperature=1, max_tokens=2)
    assert (reply.last.prompt_tokens, reply.last.cached_tokens) == (100, 0)
    assert engine.capacity().prefill_tokens == 100 + 7  # each further choice computes the last token again


@pytest.mark.parametrize("stream", [True, False])
async def test_a_stream_resumes_exactly_from_any_point(stream, start, spell):
    favoured = dict.fromkeys(spell("é", "E", "ND"), 14)
    job = {"prompt": PROMPT, "n": 4, "temperature": 2, "seed": 5, "max_tokens": 16, "stop": "END", "logprobs": 0}
    job |= {"frequency_penalty": 0.3, "logit_bias": favoured}
    whole, second = await ask(start(speculation="off"), stream=True, **job), start()
    choices = [join(whole.chunks, index) for index in range(4)]
    assert {choice.finish_reason for choice in choices} == {"stop", "length"}
    assert any("é" in choice.text for choice in choices)

    for cut in range(1, len(whole.chunks) + 1):
        logged = whole.chunks[:cut]
        resume = [join(logged, index) for index in {chunk.index for chunk in logged}]
        rest = await ask(second, stream=stream, resume=resume, **job)
        for index, expected in enumerate(choices):
            choice = join(logged + rest.chunks, index)
            assert (choice.text, choice.token_ids) == (expected.text, expected.token_ids)
            assert (choice.finish_reason, len(choice.logprobs)) == (expected.finish_reason, len(expected.token_ids))
        assert rest.last.prompt_tokens == len(PROMPT)


async def test_a_resumed_choice_that_had_used_its_tokens_only_releases_its_held_text(engine, spell):
    reply = await ask(engine, prompt=PROMPT, stop="END", max_tokens=2, resume=[Choice(0, "a", spell("a", "E"))])
    assert [(chunk.offset, chunk.token_ids, chunk.text, chunk.finish_reason) for chunk in reply.chunks] == [
        (2, [], "E", "length")
    ]


async def test_a_stream_whose_text_is_not_its_tokens_is_interrupted(engine, spell):
    error = (await ask(engine, prompt=PROMPT, resume=[Choice(0, "other", spell("a"))])).last.error
    assert (error.code, error.retryable) == ("interrupted", True)


async def test_an_aborted_job_keeps_what_it_generated(engine, monkeypatch):
    job, steps, step = (
        request(prompt=PROMPT, n=2, max_tokens=400, min_tokens=400),
        itertools.count(1),
        engine._core.step,
    )

    def step_and_abort():
        if next(steps) == 3:
            engine.abort(job.id)
        return step()

    monkeypatch.setattr(engine._core, "step", step_and_abort)
    [reply] = await run(engine, job)
    assert (reply.last.aborted, reply.last.prompt_tokens) == (True, len(PROMPT))
    assert [(chunk.index, chunk.finish_reason) for chunk in reply.chunks] == [(0, "cancelled"), (1, "cancelled")]
    assert 3 <= len(reply.choice.token_ids) < 400


async def test_a_job_aborted_before_it_runs_is_charged_nothing(start):
    engine = start(slots=1)
    first, second = (request(prompt=PROMPT, n=128, max_tokens=500, min_tokens=500) for _ in range(2))
    engine.submit([first, second])
    for request_id in (second.id, first.id, -1):
        engine.abort(request_id)
    _, reply = await collect(engine, [first, second])
    assert (reply.last.aborted, reply.last.prompt_tokens, reply.choice.token_ids) == (True, 0, [])
