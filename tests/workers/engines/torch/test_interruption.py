"""Interactive jobs run in the middle of a bulk step, and nobody's answer changes."""

import itertools
import threading

import pytest
import torch

from jetfarm.workers.engines.prompts import PromptBuilder
from jetfarm.workers.engines.torch import native
from jetfarm.workers.engines.torch.alarm import Alarm
from jetfarm.workers.engines.torch.engine import TorchEngine
from tests.workers.engines.driving import Reference, Reply, ask, collect, request
from tests.workers.engines.tiny import save_tiny_model
from tests.workers.engines.torch.test_parity import use

PAGE_BYTES = 8192  # of the tiny Llama in float32
STEM = list(range(10, 47))
ANSWER = {"max_tokens": 3, "min_tokens": 3, "logprobs": 0}
STREAM = {"prompt": [5], "max_tokens": 9, "min_tokens": 9, "stream": True}


class Stepper:
    """Takes an engine's steps on the test's thread, with the alarm ringing all the time and no timer."""

    def __init__(self, engine):
        engine.close()
        self.engine, self.core, self.alarm = engine, engine._core, engine._alarm
        self.builder = PromptBuilder(engine._parts.tokenizer, engine._parts.bounds)
        self.alarm.set_timer = lambda seconds: None
        self.replies = {}

    def add(self, job):
        self.replies[job.id] = Reply()
        self.core.add(self.engine._prepare(job, self.builder))
        return self.replies[job.id]

    def take(self, reports):
        for report in reports:
            self.replies[report.job.id].outputs.append(report.write())

    def interject(self):
        self.core.suspend()
        while (reports := self.core.interject()) is not None:
            self.take(reports)

    @torch.inference_mode()
    def step(self, at_point=lambda number: None):
        """Returns how many safe points the step had."""
        points = itertools.count()
        self.alarm.handler = lambda: at_point(next(points))
        self.alarm.ring()
        self.take(self.core.step())
        self.alarm.silence()
        return next(points)

    @torch.inference_mode()
    def finish(self):
        while not self.core.scheduler.idle:
            self.take(self.core.step())
        self.engine._publish([])
        assert self.core.scheduler.pool.held == 0


def outcome(reply):
    """The tokens, and the logprobs or scores."""
    if reply.last.scores:
        return [], reply.last.scores
    return reply.choice.token_ids, [entry.logprob for entry in reply.choice.logprobs]


def mixed_step(stepper, tenant, interrupt_at):
    """A step that decodes, drafts, prefills, shares, copies and scores. The urgent jobs start like its prompts."""
    bulk = {"tenant": tenant, "priority": 2}
    urgent = {"tenant": tenant, "priority": 0, "stream": True}
    replies = [
        stepper.add(request(prompt=[7, 8] * 9, **ANSWER, **bulk)),
        stepper.add(request(prompt=[9] * 50, temperature=1, top_p=0.9, seed=1, **ANSWER, **bulk)),
    ]
    stepper.step()
    replies += [
        stepper.add(request(prompt=STEM, **ANSWER, **bulk)),
        stepper.add(request(prompt=[*STEM[:21], 5], **ANSWER, **bulk)),
        stepper.add(request(prompt="The quick", choices=[" brown fox", " brown dog"], **bulk)),
    ]

    def at_point(number):
        if number == interrupt_at:
            replies.append(stepper.add(request(prompt=[*STEM, 6, 6], **ANSWER, **urgent)))
            replies.append(stepper.add(request(prompt=[9] * 20, temperature=1, seed=2, **ANSWER, **urgent)))
            stepper.interject()
            assert [len(reply.chunks) for reply in replies[-2:]] == [1, 1]

    points = stepper.step(at_point)
    stepper.finish()
    return points, [outcome(reply) for reply in replies]


@pytest.mark.parametrize("pages", [13, 64])
@pytest.mark.parametrize(
    ("family", "path"),
    [
        *(("llama", path) for path in [*native.variants()[:1], "library", "reference"]),
        *(("gpt2", path) for path in native.variants()[:1]),
    ],
)
def test_an_interruption_at_any_point_changes_no_answer(
    family, path, pages, start, tmp_path, monkeypatch, always_drafting
):
    use(monkeypatch, path)
    # Small, since there is a point after every few tasks; on one thread they are the same in each run.
    sizes = {"intermediate_size": 32, "num_attention_heads": 2} if family == "llama" else {"num_attention_heads": 2}
    model = save_tiny_model(tmp_path, family, hidden_size=32, **sizes)
    stepper = Stepper(start(model, threads=1, slots=5, kv_cache_bytes=pages * PAGE_BYTES))
    points, undisturbed = mixed_step(stepper, "undisturbed", None)
    assert points > 8
    assert stepper.core.scheduler.preemptions == 0
    alone = [
        stepper.add(request(prompt=[*STEM, 6, 6], **ANSWER)),
        stepper.add(request(prompt=[9] * 20, temperature=1, seed=2, **ANSWER)),
    ]
    stepper.finish()
    reference = Reference(model)
    assert undisturbed[2][1] == pytest.approx(reference.logprobs(STEM, undisturbed[2][0]), abs=1e-3)
    expected = undisturbed + [outcome(reply) for reply in alone]
    tolerance = 0 if path in native.variants() and family == "llama" else 1e-4
    for point in range(points):
        _, outcomes = mixed_step(stepper, f"tenant-{point}", point)
        assert outcomes == [(tokens, pytest.approx(numbers, abs=tolerance)) for tokens, numbers in expected], point
    assert (stepper.core.scheduler.preemptions > 0) == (pages == 13)


def test_a_job_aborted_in_the_middle_of_its_step_ends_with_the_step(engine):
    stepper, job = Stepper(engine), request(prompt=STEM, priority=2, max_tokens=9, min_tokens=9)
    reply = stepper.add(job)

    def at_point(number):
        if number == 3:
            stepper.core.suspend()
            assert stepper.core.abort(job.id) == []

    stepper.step(at_point)
    assert (len(reply.outputs), reply.last.aborted, len(reply.choice.token_ids)) == (1, True, 1)
    stepper.finish()


def test_a_stream_that_began_in_a_long_step_gains_a_token_whenever_the_timer_is_due(engine):
    stepper, counts = Stepper(engine), []
    stepper.core._controller = None
    stepper.add(request(prompt=STEM, priority=2, max_tokens=1))
    streams = []

    def at_point(number):
        if number == 0:
            streams.append(stepper.add(request(priority=0, **STREAM)))
        if number < 5:
            stepper.alarm.signals.due_ns = number % 2
            stepper.interject()
            counts.append(len(streams[0].chunks))

    stepper.alarm.set_timer = lambda seconds: Alarm.set_timer(stepper.alarm, 3600)
    stepper.step(at_point)
    assert counts == [1, 2, 2, 3, 3]
    stepper.finish()


@pytest.mark.skipif(not native.variants(), reason="needs the kernels")
@pytest.mark.parametrize("openmp", [True, False])
def test_kernels_stopped_by_the_timer_on_several_threads_do_each_task_once(openmp):
    kernels, stops = native.Kernels(native.variants()[0], torch.float32, 3, openmp), []
    rows, columns = 200, 4 * kernels.panel_columns
    total = torch.zeros(rows, columns)
    sources = {"input": torch.ones(rows, 8), "weight": torch.ones(8 * columns)}
    add = native.Op(kind=native.Kind.LINEAR_ADD, inputs=8, outputs=columns, output=total, **sources)
    kernels.alarm.handler = lambda: stops.append(total.sum().item())
    with kernels.alarm.arming(True):
        kernels.alarm.set_timer(0)
        kernels.run(native.OpList([add, add]), native.Step(rows=rows))
    assert 0 < stops[0] < rows * columns * 8
    assert total.unique().tolist() == [16]


async def test_an_interactive_job_is_answered_while_bulk_work_has_every_slot_and_page(start, reference, monkeypatch):
    engine = start(slots=2, kv_cache_bytes=8 * PAGE_BYTES, speculation="off")
    forward, rung, ring = engine._core.runner.forward, threading.Event(), engine._alarm.ring
    monkeypatch.setattr(engine._alarm, "ring", lambda: (ring(), rung.set()))
    bulk = [request(prompt=[token] * 50, priority=2, stream=True, max_tokens=12, logprobs=0) for token in (7, 8)]
    urgent, order = request(prompt=STEM[:20], priority=0, max_tokens=1, logprobs=0), []

    def forward_and_note(batch):
        if len(batch.tokens) == 2 and not rung.is_set():
            assert engine._core.scheduler.pool.available == 0
            engine.submit([urgent])
            rung.wait()
            hidden = forward(batch)
            order.append("bulk")
            return hidden
        order.extend(["urgent"] * (len(batch.tokens) == 20))
        return forward(batch)

    monkeypatch.setattr(engine._core.runner, "forward", forward_and_note)
    engine.submit(bulk)
    replies = await collect(engine, [*bulk, urgent])
    assert order[:2] == ["urgent", "bulk"]
    for job, reply in zip([*bulk, urgent], replies, strict=True):
        reference.check_greedy(job.body.prompt, reply.choice)
    capacity = engine.capacity()
    assert capacity.preemptions == 1
    assert sum(reply.last.busy_s for reply in replies) == pytest.approx(capacity.busy_s)


async def test_an_interactive_job_is_tokenised_while_a_bulk_one_holds_its_lane(start, monkeypatch):
    released, prepare = threading.Event(), TorchEngine._prepare

    def prepare_slowly(self, job, builder):
        if job.priority:
            released.wait()
        return prepare(self, job, builder)

    monkeypatch.setattr(TorchEngine, "_prepare", prepare_slowly)
    engine = start()
    bulk = request(prompt=STEM, priority=2, max_tokens=1)
    engine.submit([bulk])
    assert (await ask(engine, prompt=STEM, priority=0, max_tokens=1)).choice.token_ids
    released.set()
    await collect(engine, [bulk])
