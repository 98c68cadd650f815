"""The kernels against the reference. The interpreter has no bfloat16 arithmetic, so float16 stands in there."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from jetfarm.workers.engines.torch import picking
from jetfarm.workers.engines.torch.attention import ReferenceAttention, Shape
from jetfarm.workers.engines.torch.gpu.codes import Codes
from tests.workers.engines.torch.gpu.conftest import CUDA, TRITON_FOLDER
from tests.workers.engines.torch.gpu.test_tiles import batch_of

HALF = torch.bfloat16 if CUDA else torch.float16
TOLERANCES = {torch.float32: {"atol": 1e-4, "rtol": 1e-5}, HALF: {"atol": 3e-2, "rtol": 3e-2}}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, at a NaN


def pair(shape, batch, dtype, device):
    """Our attention and the reference, over equal caches of random numbers. Renumbers the batch's pages."""
    from jetfarm.workers.engines.torch.gpu.attention import TritonAttention

    pages, tables = torch.from_numpy(batch.tables).unique(return_inverse=True)
    own = torch.searchsorted(pages, torch.from_numpy(batch.slots // 16)).int().numpy()
    batch = replace(batch, tables=tables.int().numpy(), slots=own * 16 + batch.slots % 16)
    reference = ReferenceAttention(shape, len(pages), dtype, device)
    ours = TritonAttention(shape, reference.cache.normal_().clone(), max_rows=64)
    heads = (shape.heads, shape.kv_heads, shape.kv_heads)
    states = [torch.randn(len(batch.tokens), count, shape.head_dim).to(device, dtype) for count in heads]
    return ours, reference, batch, states


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (Shape(4, 2, 128, (0,)), HALF),
        (Shape(3, 1, 80, (150,), score_cap=2.0), HALF),
        (Shape(1, 1, 7, (1,)), torch.float32),
        (Shape(5, 1, 16, (0,), score_cap=50.0), torch.float32),
    ],
    ids=str,
)
def test_prefill_drafts_decodes_and_nested_prefixes_equal_the_reference(card, shape, dtype):
    short, long = [*range(8)], [*range(17)]
    batch = batch_of(([], 0, 70), (short, 3, 1), (long, 0, 5), (long, 20, 1), ([], 0, 1))
    ours, reference, batch, states = pair(shape, batch, dtype, card)
    ours.begin(batch)
    reference.begin(batch)
    torch.testing.assert_close(ours.attend(0, *states, 0.2), reference.attend(0, *states, 0.2), **TOLERANCES[dtype])
    assert torch.equal(ours.cache, reference.cache)


def test_a_split_context_and_padding_and_too_few_programs_change_nothing(card):
    ours, reference, batch, states = pair(Shape(2, 1, 16, (0,)), batch_of(([], 1200, 2)), HALF, card)
    ours.wanted_tiles = 100
    step = ours.pack(batch, rows=4).uploaded(card)
    assert step.narrow == 10  # more than are merged at a time
    padded = [torch.cat((each, torch.full_like(each, torch.nan))) for each in states]
    output = ours.at(replace(step, narrow=3, wide=1, moves=1)).attend(0, *padded, 0.5)
    reference.begin(batch)
    torch.testing.assert_close(output[:2], reference.attend(0, *states, 0.5), **TOLERANCES[HALF])
    assert not output[2:].any()
    assert torch.equal(ours.cache, reference.cache)


@pytest.mark.parametrize(("broken", "spoilt"), [(0, [1]), (1, [1, 2]), (2, [1, 2])], ids=["query", "key", "value"])
def test_a_nan_spoils_only_the_rows_that_see_it(card, broken, spoilt):
    prefix = [*range(8)]
    ours, _, batch, states = pair(Shape(2, 1, 16, (0,)), batch_of((prefix, 2, 3), (prefix, 1, 1)), HALF, card)
    states[broken][1, 0, 3] = torch.nan
    ours.begin(batch)
    assert ours.attend(0, *states, 0.2).isnan().flatten(1).any(1).nonzero().flatten().tolist() == spoilt


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_product_equals_that_of_the_weights_it_stands_for(card, bits, dtype):
    from jetfarm.workers.engines.torch.gpu.kernels.quantised import multiply

    for outputs, inputs in [(70, 300), (9, 72)]:
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(card, dtype)
        codes = Codes.of(weight, bits)
        assert (codes.expanded() - weight).abs().max() < 1.1 * codes.scales.max()
        assert (codes.expanded() - weight).norm() < {8: 0.008, 4: 0.1}[bits] * weight.norm()
        for count in (1, 17, 65):
            rows = torch.randn(count, inputs).to(card, dtype)
            expected = rows.float() @ codes.expanded()[3:].T
            torch.testing.assert_close(multiply(rows, codes[3:]).float(), expected, **TOLERANCES[dtype])


@pytest.mark.parametrize("size", [50, 9001])
def test_the_sampling_kernel_picks_the_tokens_of_plain_torch(card, monkeypatch, size):
    from jetfarm.workers.engines.torch.gpu.kernels.sampling import pick

    monkeypatch.setattr(picking, "_PIECE_LOGITS", 5 * size)
    logits, rng = torch.randn(24, size).bfloat16().float(), np.random.default_rng(0)
    logits[1, -1], logits[2, 0], logits[4, 7], logits[5], logits[6, ::2] = np.nan, np.nan, np.inf, -np.inf, -np.inf
    temperatures = np.array([0.7, 1, 0, 4] * 6, np.float32)
    filters = np.array([(0, 1, 0), (5, 1, 0), (0, 0.5, 0), (9, 0.8, 0), (0, 1, 0.7), (0, 1, 0)] * 4, np.float32)
    keys = rng.integers(2**64, size=24, dtype=np.uint64)
    expected = picking.pick(logits.clone(), temperatures, filters, keys).tolist()
    assert [row for row, token in enumerate(expected) if token < 0] == [1, 2, 4, 5]
    assert pick(logits.to(card), temperatures, filters, keys).tolist() == expected


def test_spreading_a_histograms_zeros_changes_no_bin():
    digits, weights = torch.randint(2, (2, 5000)) * 2047, torch.randint(100, (2, 5000)) // 98 * 7
    spread, empty = picking._spread(digits, weights), torch.zeros(2, 2048, dtype=torch.int64)
    assert torch.equal(empty.scatter_add(1, spread, weights), empty.scatter_add(1, digits, weights))
    assert spread[0].bincount().max() < 200


def test_int4_takes_four_and_a_half_bits_a_weight():
    codes = Codes.of(torch.randn(8, 512, dtype=torch.bfloat16), 4)
    assert 8 * codes.nbytes == 4.5 * 8 * 512


def test_the_kernels_compile_for_sm_80_and_sm_90_and_fit_their_shared_memory(device, tmp_path):
    path = os.pathsep.join([*sys.path, str(TRITON_FOLDER)])
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    kernels = json.loads(subprocess.check_output([sys.executable, script], env=environment))
    names = {"_store", "_move", "_attend", "_merge", "_add_and_norm", "_gate", "_multiply", "_expand", "_pick"}
    for capability in (80, 90):
        assert {kernel["name"] for kernel in kernels if kernel["capability"] == capability} == names
    for kernel in kernels:
        assert kernel["shared_bytes"] <= 99 << 10, kernel  # the least of any card from sm_80 on
        assert not kernel["tf32"], kernel
        assert kernel["matrix_units"] == (kernel["name"] in ("_attend", "_multiply") and kernel["half"]), kernel


@pytest.mark.parametrize(
    ("knobs", "kept"),
    [
        ((1, 1, 0), {7}),
        ((2, 1, 0), {7, 1, 4}),  # a tie with the kth stays
        ((99, 1, 0), {7, 1, 4, 0, 5}),
        ((0, 0.25, 0), {7}),
        ((0, 0.75, 0), {7, 1, 4, 0}),
        ((2, 0.55, 0), {7}),  # but does not count
        ((0, 1, 0.6), {7, 1, 4}),
    ],
    ids=str,
)
def test_a_filter_keeps_just_its_tokens(card, knobs, kept):
    from jetfarm.workers.engines.torch.gpu.kernels.sampling import pick

    logits = torch.tensor([0.16, 0.2, 0, 0, 0.2, 0.14, 0, 0.3]).log() + 1.7  # some below 0 and some above
    keys = np.random.default_rng(0).integers(2**64, size=12, dtype=np.uint64)
    given = (np.ones(12, np.float32), np.array([knobs] * 12, np.float32), keys)
    assert set(pick(logits.repeat(12, 1).to(card), *given).tolist()) == kept
