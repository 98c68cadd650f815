"""A captured forward pass for each of some sizes. A small step is padded to the next size, and replayed."""

import functools
from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from jetfarm.workers.engines.torch.gpu.attention import TritonAttention
from jetfarm.workers.engines.torch.gpu.capture import Recorder
from jetfarm.workers.engines.torch.gpu.step import Step, blank
from jetfarm.workers.engines.torch.gpu.tiles import NARROW, WIDE

# In rows. Beyond the last, the card takes longer over a layer than the host takes to launch one.
SIZES = (1, 2, 4, 8, 16, 32, 48, *range(64, 513, 32))
_STEP_NUMBERS = 1 << 22  # holds the page tables of 256 sequences of over 200,000 tokens


class Graphs:
    """One set serves a suspended step and the one that interrupts it: a replay is queued whole, with its upload."""

    def __init__(
        self, forward: Callable[[Step], Tensor], attention: TritonAttention, width: int, max_rows: int
    ) -> None:
        """Captures `forward`, whose result is [row, width]."""
        device = attention.cache.device
        self.sizes = SIZES[: bisect_left(SIZES, max_rows) + 1]
        self._numbers = torch.zeros(_STEP_NUMBERS, dtype=torch.int32, device=device)
        self._hidden = torch.zeros(self.sizes[-1], width, dtype=attention.cache.dtype, device=device)
        padding = blank(self.sizes[-1], device).numbers
        self._numbers[: len(padding)] = padding
        recorder = Recorder(device)
        # The largest first, so that the others fit in its memory.
        self._replays = {
            rows: recorder.record(functools.partial(_fill, self._hidden, forward, self._launches(rows, attention)))
            for rows in reversed(self.sizes)
        }

    def padded(self, rows: int) -> int:
        return self.sizes[bisect_left(self.sizes, rows)] if rows <= self.sizes[-1] else rows

    def serves(self, step: Step) -> bool:
        return step.rows in self._replays and len(step.numbers) <= len(self._numbers)

    def replay(self, step: Step) -> tuple[Tensor, Tensor]:
        """For a step in host memory: hidden states, and its numbers on the card. The next replay overwrites both."""
        numbers = self._numbers[: len(step.numbers)].copy_(step.numbers, non_blocking=True)
        self._replays[step.rows]()
        return self._hidden[: step.rows], numbers

    def _launches(self, rows: int, attention: TritonAttention) -> Step:
        """Every kernel that any step of that size could need. A program with no tile ends at once."""
        queries, spare = rows * attention.group, attention.wanted_tiles
        wide = -(-queries // WIDE) + spare if queries > NARROW else 0
        return Step(self._numbers, rows, narrow=rows + spare, wide=wide, moves=2 * spare, merging=True)


def _fill(hidden: Tensor, forward: Callable[[Step], Tensor], step: Step) -> None:
    hidden[: step.rows].copy_(forward(step))
