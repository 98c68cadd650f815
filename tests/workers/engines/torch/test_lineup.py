"""What a step reuses from the last changes nothing, and a job costs nothing while it decodes or once it has ended."""

import dataclasses
import gc
import random
import sys
import threading

import pytest
import torch

from jetfarm.workers.engines.choices import ChoiceWriter
from jetfarm.workers.engines.interface import EngineFailed, EngineOptions
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.engine import TorchEngine
from jetfarm.workers.engines.torch.generation import Answer
from jetfarm.workers.engines.torch.lineup import Lineup
from tests.workers.engines.driving import ask, collect, request
from tests.workers.engines.torch.test_interruption import PAGE_BYTES, Stepper

KNOBS = [
    {},
    {"stream": True},
    {"temperature": 1, "top_p": 0.9, "n": 2},
    {"stop": "e", "stream": True},
    {"logprobs": 1},
    {"frequency_penalty": 0.5, "min_tokens": 1},
    {"temperature": 1, "logit_bias": {2: 5}},  # the end token
]


def history(stepper, seed):
    """Jobs come, end and are aborted. Returns what each was told, and the counters."""
    rng, replies = random.Random(seed), {}
    for _ in range(70):
        for _ in range(rng.choice([0, 0, 0, 1, 2])):
            common = {"priority": rng.choice([0, *[1] * 9, 2, 2] if seed % 2 else [seed % 3])}
            prompt = [rng.randrange(5, 8)] * rng.randrange(40) + rng.choices(range(10, 300), k=2)
            job = request(prompt=prompt, max_tokens=rng.randrange(1, 45), seed=1, **rng.choice(KNOBS), **common)
            if rng.random() < 0.1:
                job = request(prompt="The quick", choices=[" brown fox", " dog"], **common)
            replies[job.id] = stepper.add(job)
        if replies and rng.random() < 0.1:
            stepper.take(stepper.core.abort(rng.choice(list(replies))))
        if not stepper.core.scheduler.idle:
            stepper.step()
    stepper.finish()
    told = [[dataclasses.replace(news, request_id=0, busy_s=0) for news in own.outputs] for own in replies.values()]
    return told, dataclasses.replace(stepper.core.counters, busy_s=0), stepper.core.scheduler.preemptions


@pytest.mark.parametrize(("seed", "slots", "pages"), [(0, 32, 200), (1, 32, 200), (2, 4, 200), (3, 6, 14), (4, 32, 14)])
def test_keeping_spans_from_step_to_step_changes_no_batch_and_no_output(seed, slots, pages, start, monkeypatch):
    lay_out, carried = Lineup.lay_out, []

    def checked(self, plan):
        batch, draws = lay_out(self, plan)
        expected = Batch.of(plan.spans, plan.copies)
        for field in dataclasses.fields(Batch):
            assert getattr(batch, field.name).tolist() == getattr(expected, field.name).tolist(), field.name
        tables = [span.sequence.table.pages for span in plan.spans if isinstance(span.sequence, Answer)]
        assert (tables, plan.rows) == (sorted(tables), len(batch.tokens))
        assert draws.generated.tolist() == [draw.generated for draw in draws]
        carried.append(plan.carried)
        return batch, draws

    def fresh():
        return Stepper(start(slots=slots, kv_cache_bytes=pages * PAGE_BYTES, speculation="off", threads=1))

    monkeypatch.setattr(Lineup, "lay_out", checked)
    kept = history(fresh(), seed)
    assert sum(carried) > 50
    monkeypatch.setattr(Lineup, "steady", None)
    assert kept == history(fresh(), seed)


def test_a_step_of_plain_decoding_makes_no_call_for_any_job(start):
    stepper = Stepper(start(speculation="off", threads=1))

    def calls(jobs):
        for _ in range(jobs):
            stepper.add(request(prompt=[7, 8], temperature=1, top_p=0.9, max_tokens=9, min_tokens=9))
        for _ in range(3):
            stepper.step()
        events = []
        with torch.inference_mode():
            sys.setprofile(lambda frame, event, _: events.append(event))
            stepper.core.step()
            sys.setprofile(None)
        stepper.finish()
        return events.count("call") + events.count("c_call")

    assert calls(200) < calls(8) + 50


def test_a_job_that_has_been_reported_leaves_nothing_behind(start):
    stepper = Stepper(start(speculation="off", threads=1, kv_cache_bytes=16 * PAGE_BYTES))
    rng = random.Random(0)

    def blocks_after(rounds):
        for _ in range(rounds):
            for _ in range(20):
                stepper.add(request(tenant=str(rng.random()), prompt=rng.choices(range(9, 99), k=20), max_tokens=2))
            stepper.finish()
            stepper.replies.clear()
        return sys.getallocatedblocks()

    gc.disable()
    try:
        before = blocks_after(10)
        assert blocks_after(30) - before < 30 * 20
    finally:
        gc.enable()


async def test_steps_go_on_while_text_is_written_and_an_interactive_job_does_not_wait_for_it(start, monkeypatch):
    engine, released, extend = start(speculation="off"), threading.Event(), ChoiceWriter.extend
    job = {"prompt": [7, 8], "max_tokens": 6, "min_tokens": 6, "stream": True}
    held, entered = request(**job), threading.Event()

    def extend_slowly(self, tokens):
        if not entered.is_set():
            entered.set()
            released.wait()
        extend(self, tokens)

    monkeypatch.setattr(ChoiceWriter, "extend", extend_slowly)
    engine.submit([held])
    entered.wait()
    urgent = await ask(engine, priority=0, **job)
    released.set()
    [reply] = await collect(engine, [held])
    assert [len(chunk.token_ids) for chunk in reply.chunks] == [1] * 6
    assert reply.choice == urgent.choice


async def test_a_fault_in_writing_text_fails_the_engine(tiny_llama, monkeypatch):
    engine = TorchEngine(EngineOptions(tiny_llama, device="cpu"))
    monkeypatch.setattr(ChoiceWriter, "extend", lambda *_: 1 / 0)
    with pytest.raises(EngineFailed, match="ZeroDivisionError"):
        await ask(engine, prompt=[7], max_tokens=1)
    engine.close()


def test_a_draft_may_add_a_page_to_a_prompt_that_another_extends(start, reference, always_drafting):
    stepper, stem = Stepper(start(threads=1)), [5, 6, 7, 8] * 8
    prompts = [stem, [*stem, 20, 21, 22]]
    replies = [stepper.add(request(prompt=prompt, max_tokens=12, logprobs=0)) for prompt in prompts]
    stepper.step()
    assert stepper.core.counters.drafted_tokens
    stepper.finish()
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.check_greedy(prompt, reply.choice)


def test_a_prompt_whose_last_tokens_go_one_at_a_time_is_answered(start, reference, monkeypatch):
    monkeypatch.setattr("jetfarm.workers.engines.torch.sizing.step_tokens", lambda *_: 40)
    stepper, prompt = Stepper(start(speculation="off", threads=1)), list(range(10, 53))
    reply = stepper.add(request(prompt=prompt, max_tokens=4, logprobs=0, priority=2))
    stepper.step()
    stepper.add(request(prompt=list(range(100, 300)), max_tokens=4, priority=1))  # it takes the steps' budget
    stepper.finish()
    reference.check_greedy(prompt, reply.choice)
