"""What the vLLM engine does beyond the contract, on real vLLM."""

import contextlib
import multiprocessing

import pytest

from jetfarm.protocol.results import Choice
from jetfarm.workers.engines.interface import EngineFailed, EngineOptions, Misconfigured
from jetfarm.workers.engines.torch.engine import TorchEngine
from tests.workers.engines.driving import ask, collect, join, request, run
from tests.workers.engines.vllm_server import SLOTS

pytestmark = pytest.mark.vllm

FOX = "The quick brown fox jumps over the lazy dog, and then the farm runs every job to its end."


def tokens(count, start=0):
    return [3 + (start + at * 7) % 290 for at in range(count)]


def bulk(prompt, count):
    return request(priority=2, stream=True, prompt=prompt, max_tokens=count, logprobs=0, logit_bias={2: -100})


async def until_flowing(engine, count, outputs):
    while len({output.request_id for output in outputs}) < count:
        outputs += await engine.outputs()


def test_the_capacity_is_that_of_its_blocks_and_slots(vllm_engine):
    capacity = vllm_engine.capacity()
    assert (capacity.kv_tokens, capacity.slots, capacity.dtype) == (4096, SLOTS, "float32")
    assert {"min_p", "logit_bias", "truncate"} <= capacity.features


@pytest.mark.parametrize(
    ("jobs", "prompt_tokens", "running"), [(SLOTS * 5 // 2, 20, SLOTS), (5, 950, 4)], ids=["slots", "cache"]
)
async def test_an_interactive_job_gets_in_when_bulk_has_filled(
    jobs, prompt_tokens, running, vllm_engine, shared_reference
):
    engine, outputs = vllm_engine, []
    backlog = [bulk(tokens(prompt_tokens, number), 1000) for number in range(jobs)]
    urgent = request(priority=0, prompt=tokens(700, 100), max_tokens=3)
    engine.submit(backlog)
    await until_flowing(engine, running, outputs)
    before = engine.capacity()
    assert before.kv_used_tokens >= running * prompt_tokens
    engine.submit([urgent])
    while not any(output.done for output in outputs):
        outputs += await engine.outputs()
    assert [output.request_id for output in outputs if output.done] == [urgent.id]

    while engine.capacity().preemptions == before.preemptions:  # counted as a victim goes on
        outputs += await engine.outputs()
    for each in backlog:
        engine.abort(each.id)
    *replies, _ = await collect(engine, [*backlog, urgent], outputs)
    for each, reply in zip(backlog, replies, strict=True):
        if reply.choice.token_ids:
            expected = shared_reference.logprobs(each.body.prompt, reply.choice.token_ids)
            assert [entry.logprob for entry in reply.choice.logprobs] == pytest.approx(expected, abs=1e-3)


async def test_scores_survive_being_preempted_for_interactive_jobs(vllm_engine, shared_reference):
    """Standard jobs hold all slots but one, in which each choice takes four steps."""
    engine, outputs, choice = vllm_engine, [], " the lazy dog" * 330
    standard = [request(stream=True, prompt=FOX, max_tokens=2000, min_tokens=2000) for _ in range(SLOTS - 1)]
    scoring = request(priority=2, prompt=FOX * 3, choices=[choice] * 12)
    urgent = [request(priority=0, prompt=FOX, max_tokens=1) for _ in range(5)]
    engine.submit([*standard, scoring])
    await until_flowing(engine, len(standard), outputs)
    before = engine.capacity()
    for each in urgent:
        seen = len(outputs)
        while len(outputs) == seen:
            outputs += await engine.outputs()
        engine.submit([each])
        while each.id not in {output.request_id for output in outputs}:
            outputs += await engine.outputs()
    for each in standard:
        engine.abort(each.id)
    reply, *_ = await collect(engine, [scoring, *standard, *urgent], outputs)
    assert engine.capacity().preemptions > before.preemptions
    context, ending = (shared_reference.tokenizer.encode(text) for text in (FOX * 3, choice))
    assert reply.last.scores == pytest.approx([sum(shared_reference.logprobs(context, ending))] * 12, abs=0.1)


async def test_an_interactive_job_does_not_wait_for_a_long_prompt(vllm_engine):
    """Each choice would take all the tokens of seven steps."""
    engine = vllm_engine
    scoring = request(priority=2, prompt=FOX, choices=[f" {number}" + " the lazy dog" * 600 for number in range(30)])
    clock = request(stream=True, prompt=FOX, max_tokens=2000, min_tokens=2000)  # a token for each step
    before, outputs, waits = engine.capacity().prefill_tokens, [], []
    engine.submit([clock, scoring])
    while engine.capacity().prefill_tokens - before < 256:  # until the long prompts are under way
        outputs += await engine.outputs()
    urgent = [request(priority=0, stream=True, prompt=FOX, max_tokens=1) for _ in range(7)]
    for each in urgent:
        engine.submit([each])
        seen = len(outputs)
        while each.id not in {output.request_id for output in outputs}:
            outputs += await engine.outputs()
        waits.append([output.request_id for output in outputs[seen:]].index(each.id))
    for each in (clock, scoring):
        engine.abort(each.id)
    await collect(engine, [clock, scoring, *urgent], outputs)
    assert sorted(waits)[1] <= 4  # a busy machine only lengthens a wait


@pytest.mark.parametrize("context_tokens", [63, 64, 65])
async def test_a_score_is_right_wherever_its_context_ends_in_a_cached_block(
    context_tokens, vllm_engine, shared_reference
):
    prompt, choice = " the" * context_tokens, " dog" * 40
    context, ending = (shared_reference.tokenizer.encode(text) for text in (prompt, choice))
    assert len(context) == context_tokens
    await ask(vllm_engine, prompt=prompt + choice, max_tokens=1)
    reply = await ask(vllm_engine, prompt=prompt, choices=[choice])
    assert reply.last.scores == [pytest.approx(sum(shared_reference.logprobs(context, ending)), abs=1e-2)]
    assert reply.last.cached_tokens == (context_tokens - 1) // 32 * 32


async def test_a_job_with_more_choices_than_go_to_vllm_at_once(vllm_engine, shared_reference):
    choices = [" the", " lazy dog", " fox"]
    few, many = await run(vllm_engine, request(prompt=FOX, choices=choices), request(prompt=FOX, choices=choices * 50))
    assert many.last.scores == pytest.approx(few.last.scores * 50, abs=1e-4)


async def test_it_continues_the_torch_engines_stream_from_any_point(vllm_engine, shared_model):
    body = {"prompt": FOX, "max_tokens": 16, "min_tokens": 16, "n": 2, "repetition_penalty": 1.3, "stream": True}
    with contextlib.closing(TorchEngine(EngineOptions(shared_model, "float32", "cpu", "off", threads=1))) as first:
        whole = (await ask(first, **body)).chunks
    for cut in range(1, len(whole), 3):
        logged = [join(whole[:cut], index) for index in range(2)]
        rest = (await ask(vllm_engine, resume=logged, **body)).chunks
        assert [join(whole[:cut] + rest, index) for index in range(2)] == [join(whole, index) for index in range(2)]


@pytest.mark.parametrize("body", [{"seed": 1, "temperature": 1}, {"frequency_penalty": 1}, {"presence_penalty": 1}])
async def test_a_stream_that_it_cannot_continue_faithfully_is_interrupted(body, vllm_engine, shared_reference):
    logged = Choice(0, " the", shared_reference.tokenizer.encode(" the"))
    begun, fresh = await run(
        vllm_engine, *(request(prompt=FOX, resume=[each], **body) for each in (logged, Choice(0, "", [])))
    )
    assert (begun.last.error.code, begun.last.error.retryable) == ("interrupted", True)
    assert fresh.choice.token_ids


async def test_an_embedder_truncates_and_takes_more_inputs_than_slots(vllm_embedder):
    assert vllm_embedder.capacity().context_tokens == 256  # sentence-transformers' limit for it
    assert vllm_embedder.capacity().features == {"token_ids", "truncate"}
    cut, many = await run(vllm_embedder, request(input=FOX * 40, truncate=True), request(input=["a", "b"] * 70))
    assert (cut.last.prompt_tokens, len(cut.last.embeddings[0])) == (256, 384)
    assert many.last.embeddings[-2:] == [pytest.approx(each, abs=1e-5) for each in many.last.embeddings[:2]]
    assert many.last.embeddings[0] != many.last.embeddings[1]


async def test_it_drafts_when_told_to_and_fails_when_its_core_dies(start_vllm, shared_model, shared_reference):
    others = set(multiprocessing.active_children())
    with start_vllm(shared_model, draft_model=shared_model) as engine:
        assert not {"min_p", "logit_bias"} & engine.capacity().features
        answer, score, refused = await run(
            engine,
            request(prompt=FOX, max_tokens=30, logprobs=0),
            request(prompt=FOX, choices=[" the dog"]),
            request(prompt=FOX, min_p=0.1, temperature=1),
        )
        prompt, choice = (shared_reference.tokenizer.encode(text) for text in (FOX, " the dog"))
        shared_reference.check_greedy(prompt, answer.choice)
        assert score.last.scores == [pytest.approx(sum(shared_reference.logprobs(prompt, choice)), abs=2e-3)]
        assert "min_p" in refused.last.error.message
        assert 0 < engine.capacity().accepted_tokens <= engine.capacity().drafted_tokens

        [core] = set(multiprocessing.active_children()) - others
        core.kill()
        with pytest.raises(EngineFailed, match="engine core has died"):
            await engine.outputs()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arguments": {"tensor-paralel-size": 2}}, "`tensor_paralel_size`. Did you mean `tensor_parallel_size`"),
        ({"arguments": {"tensor_parallel_size": "two"}}, "tensor-parallel-size.*'two'"),
        ({"arguments": {"enable_prefix_caching": "maybe"}}, "`enable_prefix_caching` is 'maybe'"),
        ({"arguments": {"gpu_memory_utilization": 7}}, "gpu_memory_utilization: .*less than or equal to 1"),
        ({"arguments": {"tensor_parallel_size": 4}}, "attention heads.*divisible.*`tensor_parallel_size`"),
        ({"quantize": "int3"}, "Unknown quantization method: int3.*--quantize int3"),
        ({"device": "cuda"}, "runs on cpu"),
        ({"draft_model": "./absent"}, "no folder ./absent"),
        # This one is found only by the engine core, in its own process.
        ({"kv_cache_bytes": 2**17, "arguments": {"max_model_len": 2048}}, "KV cache is needed.*`max_model_len`"),
    ],
    ids=["name", "type", "switch", "range", "model", "method", "device", "folder", "core"],
)
def test_a_wrong_argument_is_named_with_its_cause(options, message, start_vllm, shared_model):
    with pytest.raises(Misconfigured, match=message):
        start_vllm(shared_model, **options)


async def test_a_seed_gives_the_same_tokens_however_many_steps_its_prompt_takes(vllm_engine):
    body = {"prompt": tokens(900, 11), "max_tokens": 12, "min_tokens": 12, "temperature": 1.5, "seed": 5}
    in_chunks, from_the_cache = [await ask(vllm_engine, tenant="seeded", **body) for _ in range(2)]
    assert in_chunks.last.cached_tokens == 0 < from_the_cache.last.cached_tokens
    assert in_chunks.choice.token_ids == from_the_cache.choice.token_ids


async def test_echo_scores_a_prompt_of_one_token_or_of_the_whole_context(vllm_engine, shared_reference):
    for prompt in (tokens(1), tokens(2), tokens(vllm_engine.capacity().context_tokens)):
        choice = (await ask(vllm_engine, prompt=prompt, echo=True, logprobs=1, max_tokens=0)).choice
        assert ([entry.token_id for entry in choice.echo.logprobs], choice.token_ids) == (prompt, [])
        expected = shared_reference.logprobs(prompt[:1], prompt[1:]) if prompt[1:] else []
        assert [entry.logprob for entry in choice.echo.logprobs[1:]] == pytest.approx(expected, abs=2e-3)
