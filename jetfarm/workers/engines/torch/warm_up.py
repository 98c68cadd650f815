"""Runs a model for the first time, and measures what its passes cost."""

import time

from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.pages import pages_for
from jetfarm.workers.engines.torch.runner import Runner
from jetfarm.workers.engines.torch.scheduler import Sequence, Span

# Where the cost stops being flat, the most telling first. A CPU's kernels work in tiles of six rows.
_CPU_ROWS = (48, 1, 6, 12, 7, 4, 24, 2, 18, 13)
_GPU_ROWS = (512, 1, 16, 64, 128, 256, 32, 8)
_DETAIL_S = 4.0
_REPEATING_S = 1.0


def measure(runner: Runner, most_rows: int, on_gpu: bool, detailed: bool) -> dict[int, float]:
    """Seconds by rows, each with its logits. Without detail, only for one row and for many."""
    counts = [min(count, most_rows) for count in (_GPU_ROWS if on_gpu else _CPU_ROWS)[: None if detailed else 2]]
    started_s, measured = time.perf_counter(), dict[int, float]()
    for number, count in enumerate(counts):
        if number < 4 or time.perf_counter() - started_s < _DETAIL_S:
            measured[count] = _seconds(runner, count)
    # A first run is slow for reasons of its own, which a large model's arithmetic drowns.
    for count in counts[:4]:
        if measured[count] < _REPEATING_S:
            measured[count] = min(measured[count], _seconds(runner, count))
    return measured


def _seconds(runner: Runner, rows: int) -> float:
    sequence = Sequence("", 0, [row % 16 for row in range(rows)], logits_from=0)  # unlike tokens reach unlike experts
    sequence.table.pages = list(range(pages_for(rows)))
    started_s = time.perf_counter()
    for _, logits in runner.logits(runner.forward(Batch.of([Span(sequence, 0, rows)], []))):
        logits[0, 0].item()  # waits for a GPU
    return time.perf_counter() - started_s
