"""Every kernel variant that this CPU can run, against torch."""

import pytest
import torch
from torch.nn import functional

from jetfarm.workers.engines.torch import native
from jetfarm.workers.engines.torch.attention import NativeAttention, ReferenceAttention, Shape
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.linear import NativeLinear
from jetfarm.workers.engines.torch.memory import Arena
from jetfarm.workers.engines.torch.pages import PagePool
from jetfarm.workers.engines.torch.scheduler import Scheduler, Sequence

TOLERANCES = {torch.float32: {"atol": 2e-5, "rtol": 2e-5}, torch.bfloat16: {"atol": 2e-2, "rtol": 2e-2}}


@pytest.fixture(params=[(variant, dtype) for variant in native.variants() for dtype in TOLERANCES], ids=str)
def kernels(request):
    torch.manual_seed(0)
    return native.Kernels(*request.param, threads=2)


def test_the_kernels_were_built():
    assert "plain" in native.variants()


@pytest.mark.parametrize(
    "shape",
    [Shape(9, 3, 64, (0,)), Shape(2, 2, 128, (0,)), Shape(14, 2, 80, (40,)), Shape(4, 1, 6, (1,))],
    ids=str,
)
def test_attention_equals_the_reference(kernels, shape):
    ours = NativeAttention(shape, 64, kernels)
    reference = ReferenceAttention(shape, 64, kernels.dtype, torch.device("cpu"))
    scheduler = Scheduler(PagePool(64), slots=8, step_tokens=100)
    for shared, own in [(150, 0), (149, 7), (21, 40), (22, 1), (23, 2), (0, 1)]:
        scheduler.add(Sequence("t", 0, [*range(shared), *[1000 + own] * own], shared + own - 1))
    copies = 0
    for _ in range(20):
        plan = scheduler.schedule()
        batch = Batch.of(plan.spans, plan.copies)
        heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        states = [torch.randn(len(batch.tokens), count, shape.head_dim).to(kernels.dtype) for count in heads]
        ours.begin(batch)
        reference.begin(batch)
        torch.testing.assert_close(
            ours.attend(0, *states, 0.2), reference.attend(0, *states, 0.2), **TOLERANCES[kernels.dtype]
        )
        scheduler.commit(plan)
        copies += len(plan.copies)
        for sequence in scheduler.running:
            if sequence.computed == len(sequence.tokens):
                sequence.tokens.append(5)
    assert copies >= 3


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2, 1), (5, 64, 4100), (13, 74, 99), (500, 1500, 70)])
def test_a_packed_product_equals_torchs(kernels, rows, inputs, outputs, gated):
    states = torch.randn(rows, inputs).to(kernels.dtype)
    weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(kernels.dtype)
    bias = torch.randn(len(weight))
    expected = functional.linear(states.float(), weight.float(), bias)
    if gated:
        expected = functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    layer = NativeLinear(weight, bias, gated, kernels, Arena())
    torch.testing.assert_close(layer(states).float(), expected, **TOLERANCES[kernels.dtype])
    assert torch.equal(layer(states)[-1], layer(states[-1:])[0])  # a row does not depend on its batch


@pytest.mark.parametrize(("threads", "openmp"), [(1, True), (5, True), (5, False)])
def test_the_result_does_not_depend_on_the_threads(threads, openmp):
    states, weight = torch.randn(100, 300), torch.randn(500, 300)
    first, second = (
        NativeLinear(weight, None, False, native.Kernels("plain", torch.float32, *team), Arena())(states)
        for team in [(2, True), (threads, openmp)]
    )
    assert torch.equal(first, second)
