"""Holds each stage of the GPU path against what it replaces, on this card and with this model's shapes.

Each check raises if its stage is wrong or cannot run. They use the runner's cache, which must have TRIAL_PAGES.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from jetfarm.workers.engines.torch import picking
from jetfarm.workers.engines.torch.attention import ReferenceAttention, Shape
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.gpu.attention import TritonAttention
from jetfarm.workers.engines.torch.gpu.codes import Codes
from jetfarm.workers.engines.torch.gpu.graphs import Graphs
from jetfarm.workers.engines.torch.gpu.kernels import quantised, sampling
from jetfarm.workers.engines.torch.gpu.layers import run_fused
from jetfarm.workers.engines.torch.gpu.runner import GpuRunner
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, Copy
from jetfarm.workers.engines.torch.scheduler import Sequence, Span

_PREFIX_PAGES = 8  # enough to be shared, and with a little more, to be split
_FUSED_LAYERS = 2  # all run the same code, and rounding grows with each
_WINDOW = 21


class Mismatch(Exception):
    """A stage ran, and gave other numbers than its reference."""


def check_attention(shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
    """Prefill, copies, a shared prefix, decodes and a draft; with a window and without; and a value that is NaN."""
    shape, pages = replace(shape, windows=(0, _WINDOW)), _PREFIX_PAGES + 5
    reference = ReferenceAttention(shape, pages, dtype, device)
    ours = TritonAttention(shape, torch.zeros_like(reference.cache), max_rows=0)
    generator = torch.Generator().manual_seed(0)
    for batch in _probe(vocabulary_size=1):
        reference.begin(batch)
        ours.begin(batch)
        for layer in range(2):
            query, key, value = (
                torch.randn(len(batch.tokens), heads, shape.head_dim, generator=generator).to(device, dtype)
                for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
            )
            value[-1, 0, 0] = torch.nan
            given = (layer, query, key, value, 2 * shape.head_dim**-0.5)
            _compare("attention", ours.attend(*given), reference.attend(*given), _tolerance(dtype))


def check_products(runner: GpuRunner) -> None:
    weights = [product.weight for product in runner.products if isinstance(product.weight, Codes)]
    generator = torch.Generator().manual_seed(0)
    for weight in {(len(weight.codes), weight.inputs): weight for weight in weights}.values():
        plain = weight.expanded()
        for count in (1, quantised.FEW_ROWS + 1, quantised.MOST_ROWS + 1):
            rows = torch.randn(count, weight.inputs, generator=generator).to(runner.device, runner.dtype)
            _compare("a product", quantised.multiply(rows, weight), rows.float() @ plain.T, _tolerance(runner.dtype))


def check_fused(runner: GpuRunner) -> None:
    """The first layers, against transformers' own with the reference attention."""
    shape = replace(runner.shape, windows=runner.shape.windows[:_FUSED_LAYERS])
    reference = ReferenceAttention(shape, _PREFIX_PAGES + 5, runner.dtype, runner.device)
    ours, layers = TritonAttention(shape, torch.zeros_like(reference.cache), max_rows=0), runner.decoder.layers
    # As a whole, and loosely: in half precision transformers rounds more often, and a single row can stray far.
    tolerance = 3 * _tolerance(runner.dtype)
    try:
        runner.decoder.layers = nn.ModuleList(layers[:_FUSED_LAYERS])
        for batch in _probe(runner.config.vocab_size):
            reference.begin(batch)
            ours.begin(batch)
            tokens, positions = (torch.from_numpy(each).to(runner.device) for each in (batch.tokens, batch.positions))
            expected = runner.run_plain(tokens, positions, reference)
            hidden = run_fused(runner.decoder, runner.joined, ours, lambda: None)
            _compare("the hidden states", hidden.flatten(), expected.flatten(), tolerance)
        _compare("the cache", ours.cache.flatten(2), reference.cache.flatten(2), tolerance)
    finally:
        runner.decoder.layers = layers


def check_graphs(runner: GpuRunner, graphs: Graphs) -> None:
    """Each graph, on a step that it was not captured with, against the same launches made one by one."""
    assert runner.kernels
    cache, context = runner.kernels.cache, runner.config.max_position_embeddings
    shared = max(0, min(_PREFIX_PAGES, context // PAGE_TOKENS - 1))
    start, most = shared * PAGE_TOKENS, min(PAGE_TOKENS, context)
    cache.normal_(generator=torch.Generator(runner.device).manual_seed(0))
    for size in graphs.sizes:
        spans: list[Span[Sequence]] = []
        left = size - (size > 2)  # so that there is a padding row
        while left and shared + len(spans) < cache.shape[2]:
            count = min(left, most if len(spans) % 4 else 1)
            table = [*range(shared), shared + len(spans)]
            spans.append(_span(table, start, count, runner.config.vocab_size, salt=size + len(spans)))
            left -= count
        batch = Batch.of(spans, [])
        step, rows = runner.kernels.pack(batch, size), len(batch.tokens)
        replayed = graphs.replay(step)[0][:rows]  # first, or it could lean on keys that the other has stored
        expected = runner.run(step.uploaded(runner.device))[:rows]
        _compare(f"the graph of {size} rows", replayed.flatten(), expected.flatten(), 3 * _tolerance(runner.dtype))


def check_sampling(device: torch.device) -> None:
    """Rows that are drawn, filtered, won in the last block, greedy with a tie, NaN, infinite and wholly masked."""
    logits = torch.randn(8, sampling.BLOCK_TOKENS + 77, generator=torch.Generator().manual_seed(0))
    logits[3, -50:] += 20
    logits[4, [9, sampling.BLOCK_TOKENS + 2]] = 20
    logits[5, 3], logits[6, 3], logits[7] = torch.nan, torch.inf, -torch.inf
    temperatures = np.array([1, 0.6, 5, 1, 0, 1, 1, 1], np.float32)
    filters = np.array([(20, 0.9, 0) if row == 2 else (0, 1, 0) for row in range(len(logits))], np.float32)
    keys = np.random.default_rng(0).integers(2**64, size=len(logits), dtype=np.uint64)
    expected = picking.pick(logits.clone(), temperatures, filters, keys).tolist()
    if (ours := sampling.pick(logits.to(device), temperatures, filters, keys).tolist()) != expected:
        raise Mismatch(f"the tokens are {ours}, and the reference's are {expected}")


def _probe(vocabulary_size: int) -> Iterator[Batch]:
    """Two steps of four sequences. Three share a prefix, and the third copies from the second what that has copied."""
    prefix, end = list(range(_PREFIX_PAGES, 0, -1)), _PREFIX_PAGES * PAGE_TOKENS
    first, second, third, fourth = range(_PREFIX_PAGES + 1, _PREFIX_PAGES + 5)
    tables = ([*prefix, first], [*prefix, second], [*prefix, third], [fourth])
    steps: tuple[tuple[list[tuple[int, int]], list[Copy]], ...] = (
        ([(0, end + 6), (end + 3, 4), (end + 5, 1), (0, 3)], [Copy(first, second, 3), Copy(second, third, 5)]),
        ([(end + 6, 1), (end + 7, 3), (end + 6, 1), (3, 1)], []),
    )
    for places, copies in steps:
        spans = [
            _span(table, start, count, vocabulary_size, salt=table[-1])
            for table, (start, count) in zip(tables, places, strict=True)
        ]
        yield Batch.of(spans, copies)


def _span(pages: list[int], start: int, count: int, vocabulary_size: int, salt: int) -> Span[Sequence]:
    sequence = Sequence("", 0, ((7919 * place + 31 * salt) % vocabulary_size for place in range(start + count)), start)
    sequence.table.pages = pages
    return Span(sequence, start, start + count)


def _tolerance(dtype: torch.dtype) -> float:
    return 1e-4 if dtype == torch.float32 else 2.5e-2  # TF32 would be off by more than the first


def _compare(what: str, ours: Tensor, expected: Tensor, tolerance: float) -> None:
    """By the relative error of each vector along the last axis."""
    ours, expected = ours.float(), expected.float()
    if not torch.equal(ours.isfinite(), expected.isfinite()):
        raise Mismatch(f"{what} and the reference are not finite in the same places")
    ours, expected = ours.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    error = float(((ours - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-20)).max())
    if error > tolerance:
        raise Mismatch(f"{what} is off by {error:.2g} of the reference, where {tolerance:.2g} is allowed")
