"""Tiny models end to end on the GPU path, and what its start-up does when a stage is broken or missing."""

import logging
import sys
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.torch import picking, sizing
from jetfarm.workers.engines.torch.gpu.capture import Recorder, refusing_to_wait
from jetfarm.workers.engines.torch.gpu.start import stages_of
from tests.workers.engines.driving import Reference, ask, request, run
from tests.workers.engines.tiny import save_tiny_model
from tests.workers.engines.torch.gpu.conftest import CUDA, Repeater
from tests.workers.engines.torch.gpu.test_tiles import batch_of
from tests.workers.engines.torch.test_handover import run_split, split
from tests.workers.engines.torch.test_interruption import Stepper

GPU = "jetfarm.workers.engines.torch.gpu"
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter's time goes by the head
FEW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ALL = ["kernels", "fused", "graphs", "sampling"]
PROMPT = [5, 6, 7, 8] * 3
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, at a NaN


@pytest.fixture(scope="module")
def small_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("small"), num_hidden_layers=1, **SMALL)


@pytest.fixture
def unchecked(device, monkeypatch):
    """Leaves out the checks that a test is not about, which take most of its time."""

    def leave_out(*names):
        for name in names:
            monkeypatch.setattr(f"{GPU}.checks.check_{name}", lambda *_: None)

    return leave_out


def stages(engine):
    return stages_of(engine._core.runner)


async def check_answer(engine, model):
    reply = await ask(engine, prompt=PROMPT, max_tokens=2, logprobs=0)
    Reference(model).check_greedy(PROMPT, reply.choice)


async def test_a_model_passes_its_checks_and_answers_as_transformers_does(start_on_card, tmp_path, caplog):
    window = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    model = save_tiny_model(tmp_path, "qwen3", attention_bias=True, **window, **SMALL)
    engine, stem = start_on_card(model), list(range(10, 145))
    assert stages(engine) == ALL
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    prompts, reference = [[*stem, 3], [*stem, 4, 4], [*stem, 4, 5]], Reference(model)
    replies = await run(engine, *(request(prompt=prompt, max_tokens=3, logprobs=0) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        reference.check_greedy(prompt, reply.choice)
    assert [reply.last.cached_tokens for reply in replies] == [0, 135, 136]


@pytest.mark.parametrize(("family", "settings"), [("gemma2", {"sliding_window": 5}), ("qwen3_moe", FEW_EXPERTS)])
async def test_other_families_run_in_their_own_layers_with_our_attention(
    start_on_card, unchecked, tmp_path, family, settings
):
    unchecked("attention", "graphs", "sampling")
    model = save_tiny_model(tmp_path, family, **settings, **SMALL)
    engine = start_on_card(model)
    assert stages(engine) in (["kernels", "sampling"], ["kernels", "graphs", "sampling"])
    await check_answer(engine, model)


async def test_a_draft_model_gets_a_runner_of_its_own_and_changes_no_answer(
    start_on_card, unchecked, small_llama, always_drafting
):
    unchecked("attention", "fused", "graphs", "sampling")
    engine = start_on_card(small_llama, draft_model=small_llama)
    assert stages_of(engine._core._speculator.model.runner) == ALL
    reply = await ask(engine, prompt=[5, 6, 7], max_tokens=4, logprobs=0)
    Reference(small_llama).check_greedy([5, 6, 7], reply.choice)
    assert engine.capacity().accepted_tokens > 0


async def test_a_card_and_a_cpu_use_each_others_pages(start, request, unchecked, small_llama):
    cpu = start(small_llama, threads=1, kv_cache_bytes=1 << 22)
    start_on_card = request.getfixturevalue("start_on_card")  # which, with no card, takes over every later start
    unchecked("attention", "fused", "graphs", "sampling")
    card = start_on_card(small_llama)
    assert (stages(card), card.kv_layout()) == (ALL, cpu.kv_layout())
    for first, pair in enumerate([(card, cpu), (cpu, card)]):
        prompt = list(range(10 + first, 44))
        [reply], sent = await run_split(*pair, split(prompt=prompt, max_tokens=1))
        Reference(small_llama).check_greedy(prompt, reply.choice)
        assert sent == [32]


def test_a_step_in_the_middle_of_another_changes_neither(start_on_card, unchecked, tmp_path):
    unchecked("attention", "fused", "graphs", "sampling")
    model = save_tiny_model(tmp_path, **SMALL)
    stepper, prompts = Stepper(start_on_card(model)), [PROMPT, [9] * 10, [4, 3], [7]]
    jobs = [request(prompt=each, priority=0 if each != PROMPT else 2, max_tokens=2, logprobs=0) for each in prompts]
    replies, waiting = [stepper.add(jobs[0])], jobs[1:]

    def interrupt(point):
        if waiting:
            replies.append(stepper.add(waiting.pop(0)))
            stepper.interject()

    assert stepper.step(interrupt) >= 1
    assert len(replies) > 1
    stepper.finish()
    for prompt, reply in zip(prompts, replies, strict=False):
        Reference(model).check_greedy(prompt, reply.choice)


@pytest.mark.parametrize("rows", [3, 600 if CUDA else 20], ids=["replayed", "launched"])
def test_a_forward_pass_never_waits_for_the_card(start_on_card, unchecked, small_llama, rows):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), operator
            return operator(*arguments, **(options or {}))

    unchecked("attention", "fused", "graphs", "sampling")
    runner, batch = start_on_card(small_llama)._core.runner, batch_of(([], 0, rows))
    batch.tables[:] -= 1000
    batch.slots[:] -= 16000
    with torch.inference_mode(), refusing_to_wait() if CUDA else Watcher():
        assert len(runner.forward(batch)) == rows


@pytest.mark.parametrize(("interruptible", "awaited"), [(False, [1, 1, 0, 0]), (True, [1, 1, 1, 0])])
def test_steps_without_logits_do_not_pile_up_on_the_card(
    start_on_card, unchecked, small_llama, monkeypatch, interruptible, awaited
):
    unchecked("attention", "fused", "graphs", "sampling")
    runner, batch, ends = start_on_card(small_llama)._core.runner, batch_of(([], 0, 1)), [Mock() for _ in awaited]
    batch.tables[:] -= 1000
    batch.slots[:] -= 16000
    monkeypatch.setattr(f"{GPU}.backlog._mark", Mock(side_effect=ends))
    with torch.inference_mode(), runner.alarm.arming(interruptible):
        for _ in ends:
            runner.forward(batch)
    assert [end.synchronize.call_count for end in ends] == awaited


def test_no_two_recorders_share_a_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    assert Recorder(torch.device("cuda", 0))._stream is not Recorder(torch.device("cuda", 0))._stream


async def test_the_sampling_stage_is_used_and_changes_no_answer(start_on_card, unchecked, small_llama, monkeypatch):
    unchecked("attention", "fused", "graphs", "sampling")
    monkeypatch.setattr(picking, "floors", floors := Mock(wraps=picking.floors))
    answers = []
    for skipped in ("", "sampling"):
        monkeypatch.setenv("JETFARM_GPU_SKIP", skipped)
        floors.reset_mock()
        reply = await ask(start_on_card(small_llama), prompt=[5, 6], max_tokens=2, temperature=2, seed=1)
        assert floors.called == (not skipped)
        answers.append(reply.choice.token_ids)
    assert answers[0] == answers[1]


def forget_the_copies(monkeypatch):
    monkeypatch.setattr(f"{GPU}.step.moves", lambda copies: copies[:0, :2])


def swap_gate_and_up(monkeypatch):
    from jetfarm.workers.engines.torch.gpu.layers import gate

    monkeypatch.setattr(f"{GPU}.layers.gate", lambda rows: gate(rows.roll(rows.shape[1] // 2, 1)))


def replay_nothing(monkeypatch):
    monkeypatch.setattr(f"{GPU}.graphs.Recorder", type("Idle", (Repeater,), {"record": lambda *_: lambda: None}))


def refuse_the_capture(monkeypatch):
    def record(*_):
        raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(f"{GPU}.graphs.Recorder.record", record)


def forget_the_filters(monkeypatch):
    monkeypatch.setattr(picking, "floors", lambda logits, *_: logits.new_full((len(logits),), -torch.inf))


def remove_the_compiler(monkeypatch):
    def run(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(f"{GPU}.kernels.cache._store.run", run)
    monkeypatch.setattr(f"{GPU}.kernels.quantised._multiply.run", run)


def remove_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delattr(f"{GPU}.checks")
    for name in ("checks", "attention", "kernels.attention"):
        monkeypatch.delitem(sys.modules, f"{GPU}.{name}")


@pytest.mark.parametrize(
    ("plant", "others", "left", "warning"),
    [
        (forget_the_copies, [], [], "Triton kernels failed their start-up check (Mismatch: attention is off"),
        (remove_the_compiler, [], [], "Failed to find C compiler"),
        (remove_triton, [], [], "They need Triton"),
        (
            swap_gate_and_up,
            ["attention", "graphs", "sampling"],
            ["kernels", "graphs", "sampling"],
            "fused layers failed",
        ),
        (
            replay_nothing,
            ["attention", "fused", "sampling"],
            ["kernels", "fused", "sampling"],
            "the graph of 1 rows is off",
        ),
        (refuse_the_capture, ["attention", "fused", "sampling"], ["kernels", "fused", "sampling"], "synchronizing"),
        (forget_the_filters, ["attention", "fused", "graphs"], ALL[:3], "sampling kernels failed"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_broken_stage_is_left_out_with_a_warning(
    start_on_card, unchecked, small_llama, monkeypatch, caplog, plant, others, left, warning
):
    unchecked(*others)
    plant(monkeypatch)
    engine = start_on_card(small_llama)
    assert stages(engine) == left
    assert [warning in record.getMessage() for record in caplog.records if record.levelno == logging.WARNING] == [True]
    await check_answer(engine, small_llama)


def test_stages_can_be_skipped_by_name(start_on_card, small_llama, monkeypatch):
    monkeypatch.setenv("JETFARM_GPU_SKIP", "kernels")
    assert stages(start_on_card(small_llama)) == []
    monkeypatch.setenv("JETFARM_GPU_SKIP", "graphs, fusion")
    with pytest.raises(Misconfigured, match="names 'fusion', which is not one of: kernels, fused, graphs"):
        start_on_card(small_llama)


@pytest.mark.parametrize(("family", "quantize", "most"), [("llama", "int4", 2.0), ("gpt2", "int8", 0.1)])
async def test_a_quantised_model_stays_near_the_original(start_on_card, unchecked, tmp_path, family, quantize, most):
    unchecked("attention", "fused", "graphs", "sampling")
    model = save_tiny_model(tmp_path, family, num_hidden_layers=1, num_attention_heads=2)
    choice = (await ask(start_on_card(model, quantize=quantize), prompt=PROMPT, max_tokens=3, logprobs=0)).choice
    pairs = zip(choice.logprobs, Reference(model).logprobs(PROMPT, choice.token_ids), strict=True)
    assert 1e-3 < max(abs(ours.logprob - theirs) for ours, theirs in pairs) < most


@pytest.mark.parametrize(("plant", "reason"), [(remove_triton, "install Triton"), (remove_the_compiler, "C compiler")])
def test_quantising_is_refused_where_its_kernels_cannot_run(start_on_card, small_llama, monkeypatch, plant, reason):
    plant(monkeypatch)
    with pytest.raises(Misconfigured, match=f"--quantize int8 cannot run on .*{reason}"):
        start_on_card(small_llama, quantize="int8")


def test_quantising_a_mixture_of_experts_is_refused(start_on_card, tmp_path):
    with pytest.raises(Misconfigured, match="a mixture of experts is quantised only on a CPU"):
        start_on_card(save_tiny_model(tmp_path, "qwen3_moe", **FEW_EXPERTS), quantize="int4")


def test_the_cache_takes_what_is_left_once_all_else_is_in_place(start_on_card, small_llama, monkeypatch):
    monkeypatch.setenv("JETFARM_GPU_SKIP", "kernels")
    monkeypatch.setattr(f"{GPU}.start._spare_bytes", lambda runner: 100 * 2048)
    engine = start_on_card(small_llama, kv_cache_bytes=None)
    assert engine.capacity().kv_bytes == engine._core.runner.attention.cache.nbytes == 90 * 2048
    with pytest.raises(Misconfigured, match="leave 204,800 bytes of the GPU's memory, and the KV cache needs 206,848"):
        start_on_card(small_llama, kv_cache_bytes=101 * 2048)
    with pytest.raises(Misconfigured, match="leave 0 bytes"):
        sizing.pages_that_fit(1000, False, -5, 2048)
