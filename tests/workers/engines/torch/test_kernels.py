"""Every kernel variant that this CPU can run, against torch."""

import pytest
import torch
from torch.nn import functional

from jetfarm.workers.engines.torch import native
from jetfarm.workers.engines.torch.attention import NativeAttention, ReferenceAttention, Shape
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.native import Format
from jetfarm.workers.engines.torch.native_linear import NativeLinear, Store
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
    [
        Shape(9, 3, 64, (0,)),
        Shape(2, 2, 128, (0,)),
        Shape(14, 2, 80, (40,)),
        Shape(4, 1, 6, (1,)),
        Shape(4, 2, 32, (70,), 1.5),
    ],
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


@pytest.mark.parametrize("shape", [Shape(9, 3, 64, (0,)), Shape(2, 2, 80, (100,))], ids=str)
def test_reading_a_prefix_together_changes_no_bit(kernels, shape):
    """Sixty sequences behind one long prefix and a few shorter ones, against each of them alone."""
    attention, scheduler = NativeAttention(shape, 256, kernels), Scheduler(PagePool(256), slots=64, step_tokens=9999)
    for number in range(60):
        tokens = [*range(600), *[700 + number % 4] * 40, *[800 + number] * (1 + number % 19)]
        scheduler.add(Sequence("t", 0, tokens, len(tokens) - 1))

    def attend(spans, copies, states):
        attention.begin(Batch.of(spans, copies))
        return attention.attend(0, *states, 0.2)

    for _ in range(2):  # the prompts, then a token each
        plan = scheduler.schedule()
        plan.spans.sort(key=lambda span: span.sequence.table.pages)
        counts = [span.stop - span.start for span in plan.spans]
        heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        states = [torch.randn(sum(counts), count, shape.head_dim).to(kernels.dtype) for count in heads]
        together = attend(plan.spans, plan.copies, states)
        own_states = zip(*(state.split(counts) for state in states), strict=True)
        alone = [attend([span], [], own) for span, own in zip(plan.spans, own_states, strict=True)]
        assert torch.equal(together, torch.cat(alone))
        scheduler.commit(plan)
        for sequence in scheduler.running:
            sequence.tokens.append(5)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 2, 1), (5, 64, 4100), (13, 74, 99), (500, 1500, 70)])
def test_a_packed_product_equals_torchs(kernels, rows, inputs, outputs, gated):
    states = torch.randn(rows, inputs).to(kernels.dtype)
    weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(kernels.dtype)
    bias = torch.randn(len(weight))
    expected = functional.linear(states.float(), weight.float(), bias)
    if gated:
        expected = functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    layer = NativeLinear(weight, bias, gated, kernels, Store(), Format.AS_STORED)
    torch.testing.assert_close(layer(states).float(), expected, **TOLERANCES[kernels.dtype])
    assert torch.equal(layer(states)[-1], layer(states[-1:])[0])  # a row does not depend on its batch


@pytest.mark.parametrize(("threads", "openmp"), [(1, True), (5, True), (5, False)])
def test_the_result_does_not_depend_on_the_threads(threads, openmp):
    states, weight = torch.randn(100, 300), torch.randn(500, 300)
    first, second = (
        NativeLinear(weight, None, False, native.Kernels("plain", torch.float32, *team), Store(), Format.AS_STORED)(
            states
        )
        for team in [(2, True), (threads, openmp)]
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize("variant", native.variants())
@pytest.mark.parametrize("rows", [1, 5, 13, 200])
def test_weights_kept_in_bfloat16_give_the_same_bits_in_half_the_memory(variant, rows):
    kernels, states, weight = native.Kernels(variant, torch.float32, 2), torch.randn(rows, 74), torch.randn(99, 74)
    narrow = NativeLinear(weight.bfloat16(), None, False, kernels, Store(), Format.NARROW)
    wide = NativeLinear(weight.bfloat16().float(), None, False, kernels, Store(), Format.AS_STORED)
    assert torch.equal(narrow(states), wide(states))
    assert narrow.weight_bytes * 2 == wide.weight_bytes
    assert torch.equal(narrow.weight_rows(torch.tensor([98, 0])), weight.bfloat16().float()[[98, 0]])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("form", "error"), [(Format.INT8, 0.017), (Format.INT4, 0.1)], ids=["int8", "int4"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 4100), (5, 129, 99), (14, 77, 99), (100, 1500, 70)])
def test_a_quantised_product_stays_near_the_exact_one(kernels, rows, inputs, outputs, form, error, gated):
    states = torch.randn(rows, inputs).to(kernels.dtype)
    weight, bias = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5, torch.randn(outputs * (1 + gated)) / 4
    expected = functional.linear(states.float(), weight, bias)
    if gated:
        expected = functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    layer = NativeLinear(weight, bias, gated, kernels, Store(), form)
    assert (layer(states).float() - expected).norm() < error * (1 + gated) * expected.norm()
    assert torch.equal(layer(states)[-1], layer(states[-1:])[0])
    plain = NativeLinear(weight, bias, gated, native.Kernels("plain", kernels.dtype, 1), Store(), form)
    # The same integers, but for a rare near-tie that a CPU without fused multiply-add rounds the other way.
    assert (layer(states) - plain(states)).float().norm() < 0.002 * expected.norm()


@pytest.mark.parametrize("form", [Format.INT8, Format.INT4], ids=["int8", "int4"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_integers_do_not_overflow(kernels, form, sign):
    """A lone first input is rotated into equal ones, which all round to the limit."""
    states, weight = torch.zeros(1, 4096, dtype=kernels.dtype), torch.zeros(2, 4096)
    states[:, ::64], weight[0, ::64], weight[1, ::64] = sign, 1, -1
    product = NativeLinear(weight, None, False, kernels, Store(), form)(states)
    assert product[0].tolist() == pytest.approx([64 * sign, -64 * sign], rel=0.02)


def test_a_huge_input_does_not_round_the_others_away(kernels):
    states, weight = torch.randn(4, 1024).to(kernels.dtype), torch.randn(64, 1024)
    states[:, 5], weight[:, 5] = 300, 0  # unrotated, every other input would round to 0 or 1 step
    expected = states.float() @ weight.T
    product = NativeLinear(weight, None, False, kernels, Store(), Format.INT8)(states)
    assert (product - expected).norm() < 0.25 * expected.norm()


@pytest.mark.parametrize("form", [Format.INT8, Format.INT4], ids=["int8", "int4"])
def test_a_broken_or_empty_row_keeps_to_itself_when_quantised(kernels, form):
    states = torch.randn(4, 100).to(kernels.dtype)
    layer = NativeLinear(torch.randn(20, 100), None, False, kernels, Store(), form)
    healthy = layer(states)[3]
    states[0, 7], states[1, 70], states[2] = torch.nan, torch.inf, 0
    product = layer(states)
    assert product[:2].isnan().all()
    assert not product[2].any()
    assert torch.equal(product[3], healthy)


def test_rows_of_an_int8_head_serve_as_embeddings(kernels):
    weight, tokens = torch.randn(99, 72), torch.tensor([[98, 0, 17]])
    rows = NativeLinear(weight, None, False, kernels, Store(), Format.INT8).weight_rows(tokens)
    torch.testing.assert_close(rows.float(), weight[tokens], atol=0.06, rtol=0)


def test_gelu_equals_torchs_far_into_both_tails(kernels):
    values = torch.cat([torch.linspace(-12, 12, 1999), torch.tensor([-1e30, 1e30, torch.nan])])
    layer = NativeLinear(torch.zeros(len(values), 2), values, False, kernels, Store(), Format.AS_STORED)
    source, target = (torch.zeros(1, columns, dtype=kernels.dtype) for columns in (2, len(values)))
    kernels.run(native.OpList(layer.gelu_stages(source, target)), native.Step(rows=1))
    expected = functional.gelu(values.double()).to(kernels.dtype)
    rounding = torch.finfo(kernels.dtype).eps
    torch.testing.assert_close(target[0], expected, atol=2e-7, rtol=rounding, equal_nan=True)
