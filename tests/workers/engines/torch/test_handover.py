"""Two engines, with the test in place of the workers that carry the pieces."""

import asyncio
import dataclasses
import itertools
import random
import threading
from types import SimpleNamespace

import pytest

from jetfarm.workers.engines.interface import Missing
from jetfarm.workers.engines.splitting import HandOverFailed, Piece, PrefillRequest
from jetfarm.workers.engines.torch import native, porter
from jetfarm.workers.engines.torch.imports import Imports
from jetfarm.workers.engines.torch.pages import PagePool
from jetfarm.workers.engines.torch.scheduler import Scheduler, Sequence
from tests.servers import WAIT_S, until
from tests.workers.engines.driving import Reference, Reply, ask, join, request, run
from tests.workers.engines.tiny import save_tiny_model
from tests.workers.engines.torch.test_parity import MODELS, use
from tests.workers.engines.torch.test_scheduler import add, advance

PAGE_BYTES = 8192  # of the tiny Llama in float32
SMALL = {"threads": 1, "kv_cache_bytes": 128 * PAGE_BYTES, "speculation": "off"}
NATIVE = [*native.variants(), "reference"][0]

_ids = itertools.count(10**9)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(porter, "PIECE_BYTES", 2 * PAGE_BYTES)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 300), k=count)


def split(**fields):
    defaults = {} if "choices" in fields else {"max_tokens": 6, "logprobs": 0}
    return dataclasses.replace(request(**defaults | fields), split=True)


async def pieces_of(prefiller, tenant, missing):
    prefiller.prefill(PrefillRequest(number := next(_ids), tenant, 1, missing))
    try:
        return [piece async for piece in _pieces(prefiller, number)]
    finally:
        prefiller.abort(number)
        caught_up = []
        prefiller._post(lambda: caught_up.append(True))  # and so has published its counters
        await until(lambda: caught_up)


async def _pieces(prefiller, number):
    while piece := await prefiller.next_piece(number):
        yield piece


async def run_split(prefiller, decoder, *requests, most_pieces=None):
    """Each request's reply, and how many tokens were sent for it."""
    replies, sent = {each.id: Reply() for each in requests}, {each.id: 0 for each in requests}
    tenants = {each.id: each.tenant for each in requests}
    decoder.submit(requests)
    while not all(reply.outputs and reply.last.done for reply in replies.values()):
        for output in await decoder.outputs():
            if not output.missing:
                replies[output.request_id].outputs.append(output)
            elif output.missing.tokens:
                for piece in (await pieces_of(prefiller, tenants[output.request_id], output.missing))[:most_pieces]:
                    await decoder.store(output.request_id, piece)
                    sent[output.request_id] += piece.stop - piece.start
                decoder.proceed(output.request_id)
    return list(replies.values()), list(sent.values())


async def waiting(decoder, job):
    decoder.submit([job])
    [output] = await decoder.outputs()
    return output.missing


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("mistral-window", (NATIVE, NATIVE)),
        ("phi3-partial-window", (NATIVE, "reference")),  # whose heads are padded in the native layout
        ("phi3-partial-window", ("reference", NATIVE)),
        ("gpt2", ("reference", "reference")),
    ],
)
async def test_pages_from_any_path_give_transformers_answers_on_any_other(name, paths, start, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    prefiller, decoder = [use(monkeypatch, path) or start(model, **SMALL) for path in paths]
    assert prefiller.kv_layout() == decoder.kv_layout()
    [reply], sent = await run_split(prefiller, decoder, split(prompt=tokens(101)))
    Reference(model).check_greedy(tokens(101), reply.choice)
    assert (sent, prefiller.capacity().prefill_tokens, decoder.capacity().prefill_tokens) == ([96], 96, 5)
    assert (prefiller.capacity().decode_tokens, reply.last.prompt_tokens, reply.last.cached_tokens) == (0, 101, 0)


async def test_bfloat16_pages_are_the_same_on_both_paths_and_of_no_use_to_float32(start, monkeypatch):
    fast, plain = [use(monkeypatch, path) or start(dtype="bfloat16", **SMALL) for path in (NATIVE, "reference")]
    for tenant, (prefiller, decoder) in enumerate([(fast, plain), (plain, fast)]):
        job = {"prompt": tokens(70), "max_tokens": 1, "logprobs": 0}
        [reply], sent = await run_split(prefiller, decoder, split(tenant=str(tenant), **job))
        own = await ask(decoder, tenant=f"own {tenant}", **job)
        assert (sent, reply.choice.token_ids) == ([64], own.choice.token_ids)
        assert reply.choice.logprobs[0].logprob == pytest.approx(own.choice.logprobs[0].logprob, abs=0.1)
    assert fast.kv_layout() == plain.kv_layout() != start(**SMALL).kv_layout()


async def test_jobs_are_billed_as_without_a_split_and_no_page_is_sent_twice(start, reference):
    prefiller, decoder, alone = start(**SMALL), start(**SMALL), start(**SMALL)
    stem = tokens(75)
    rounds = [
        [{"prompt": stem + tokens(60, 1)}, {"prompt": stem + tokens(60, 2)}, {"prompt": stem + tokens(60, 2)}],
        [{"prompt": stem + tokens(60, 1) + tokens(50, 3)}, {"prompt": stem + tokens(9, 4)}],
        [{"prompt": stem, "tenant": "another"}, {"prompt": tokens(90, 5), "n": 3, "temperature": 1, "seed": 7}],
        [{"prompt": tokens(80, 6), "echo": True}, {"prompt": "a b " * 40, "choices": ["yes", "no way"]}],
    ]
    totals = []
    for jobs in rounds:
        replies, sent = await run_split(prefiller, decoder, *(split(**job) for job in jobs))
        expected = await run(alone, *(dataclasses.replace(split(**job), split=False) for job in jobs))
        totals.append(sent)
        for job, reply, own in zip(jobs, replies, expected, strict=True):
            assert reply.last.prompt_tokens == own.last.prompt_tokens
            assert reply.last.cached_tokens == own.last.cached_tokens
            assert reply.last.scores == (own.last.scores and pytest.approx(own.last.scores, abs=1e-4))
            for index in range(job.get("n", 1)):
                assert join(reply.chunks, index).token_ids == join(own.chunks, index).token_ids
    assert totals[:3] == [[128, 64, 0], [48, 0], [64, 80]]
    assert (totals[3][0], totals[3][1] > 0) == (0, True)
    assert prefiller.capacity().prefill_tokens <= sum(map(sum, totals))


@pytest.mark.parametrize(("tenant", "cached"), [("t", 75), ("another", 0)])
async def test_a_start_shared_with_a_prompt_that_the_decoder_has_yet_to_compute_is_billed_as_cached(
    tenant, cached, start, reference
):
    prefiller, decoder, prompt = start(**SMALL), start(**SMALL), tokens(75) + tokens(90, 1)
    jobs = request(prompt=tokens(75) + tokens(9, 2), max_tokens=1), split(prompt=prompt, tenant=tenant)
    arrived = threading.Event()
    decoder._post(lambda: arrived.wait(WAIT_S))  # so that no step comes between the two
    await until(decoder._inbox.empty)
    running = asyncio.create_task(run_split(prefiller, decoder, *jobs))
    await until(lambda: decoder._inbox.qsize() == 2)
    arrived.set()
    [_, reply], _ = await running
    reference.check_greedy(prompt, reply.choice)
    assert reply.last.cached_tokens == cached


async def test_a_decoder_computes_what_did_not_come_and_the_prefill_worker_keeps_its_own_cache(start, reference):
    prefiller, decoder, second = start(**SMALL), start(**SMALL), start(draft_model=reference.model.name_or_path)
    [reply], sent = await run_split(prefiller, decoder, split(prompt=tokens(150)), most_pieces=2)
    reference.check_greedy(tokens(150), reply.choice)
    assert (sent, decoder.capacity().prefill_tokens, reply.last.cached_tokens) == ([64], 86, 0)
    [reply], sent = await run_split(prefiller, second, split(prompt=tokens(150)))
    reference.check_greedy(tokens(150), reply.choice)
    assert (sent, prefiller.capacity().prefill_tokens, reply.last.cached_tokens) == ([144], 144, 0)
    await pieces_of(prefiller, "another", Missing(tokens(150)[:144]))
    assert prefiller.capacity().prefill_tokens == 2 * 144


async def test_wrong_pieces_and_prompts_are_refused_and_an_abort_frees_the_pages_and_the_followers(start, reference):
    prefiller, decoder = start(**SMALL), start(**SMALL)
    for wrong in (Missing(tokens(33)), Missing([10**6] * 32), Missing(tokens(32), 32), Missing(tokens(1024))):
        with pytest.raises(HandOverFailed, match="not whole pages"):
            await pieces_of(prefiller, "t", wrong)
    job, follower = split(prompt=tokens(100)), split(prompt=tokens(100))
    first, second, *_ = await pieces_of(prefiller, "t", await waiting(decoder, job))
    for wrong in (second, Piece(0, 32, first.data[:-1]), Piece(0, 31, first.data), Piece(0, 0, b"")):
        with pytest.raises(HandOverFailed, match="next whole pages"):
            await decoder.store(job.id, wrong)
    decoder.submit([follower])
    await decoder.store(job.id, first)
    decoder.abort(job.id)
    outputs = {}
    while len(outputs) < 2:
        outputs |= {output.request_id: output for output in await decoder.outputs()}
    assert (outputs[job.id].aborted, outputs[job.id].prompt_tokens, outputs[follower.id].missing.held) == (True, 0, 32)
    with pytest.raises(HandOverFailed, match="no longer waits"):
        await decoder.store(job.id, second)
    decoder.proceed(follower.id)
    [output] = await decoder.outputs()
    reference.check_greedy(tokens(100), join(output.chunks))


@pytest.mark.parametrize("other", [{"prompt": tokens(150, 1)}, {"prompt": [5], "max_tokens": 150, "min_tokens": 150}])
async def test_a_hand_over_gives_its_pages_up_to_a_job_that_could_not_run_otherwise(other, start, reference):
    prefiller, decoder = [start(**SMALL | {"kv_cache_bytes": 16 * PAGE_BYTES}) for _ in range(2)]
    job = split(prompt=tokens(200))
    missing = await waiting(decoder, job)
    assert (await ask(decoder, **other)).choice.finish_reason
    with pytest.raises(HandOverFailed, match="needed the room"):
        await decoder.store(job.id, (await pieces_of(prefiller, "t", missing))[0])
    decoder.proceed(job.id)
    [output] = await decoder.outputs()
    reference.check_greedy(tokens(200), join(output.chunks))

    # Likewise a computed prompt that nobody takes.
    prefiller.prefill(PrefillRequest(untaken := next(_ids), "t", 1, missing))
    assert (await ask(prefiller, **other)).choice.finish_reason
    with pytest.raises(HandOverFailed, match="cache is full"):
        await prefiller.next_piece(untaken)
    prefiller.abort(untaken)


async def test_more_prompts_than_the_cache_holds_take_turns(start, reference):
    prefiller, decoder = start(**SMALL), start(**SMALL | {"kv_cache_bytes": 20 * PAGE_BYTES})
    prompts = [tokens(120, seed) for seed in range(6)]
    replies, sent = await run_split(prefiller, decoder, *(split(prompt=prompt) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.check_greedy(prompt, reply.choice)
    assert (sent, decoder.capacity().prefill_tokens) == ([112] * 6, 8 * 6)


def test_pages_given_up_in_the_middle_of_scheduling_never_reach_another_tenant():
    """They are cached behind a page that the step has yet to compute, and an urgent job then takes that page."""
    scheduler, secret = Scheduler(PagePool(8), slots=4, step_tokens=999), tokens(65)
    job = SimpleNamespace(id=0, priority=2, sequences=[Sequence("t", 2, secret, 64)])
    imports = Imports(scheduler.pool, {0: job}, lambda _: None)
    scheduler.reclaim = imports.reclaim
    imports.add(job)
    imports.waiting[0].stored = 64
    twin, large = add(scheduler, secret[:16]), add(scheduler, tokens(64, 1))
    plan = scheduler.schedule()
    assert (len(plan.spans), imports.waiting[0].table.pages) == (2, [])
    scheduler.suspend()
    assert [scheduler._preempt_last(), scheduler._preempt_last()] == [large, twin]
    scheduler.commit(plan)
    for sequence in (twin, large):
        scheduler.remove(sequence)

    add(scheduler, [2] * 16, tenant="another")  # takes over the page
    advance(scheduler)
    later = add(scheduler, [2] * 16 + secret[16:], tenant="another")
    advance(scheduler)
    assert later.found_cached == 16
