"""All that the card needs to know of a step, as one array of int32, so that it takes one upload.

    header | a record for each row | page tables | narrow tiles | wide tiles | moves | logit rows

The header has the place and the length of each list. Kernels read them there, so a captured graph serves any step.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.gpu.tiles import Tiles, moves

NARROW_LIST, WIDE_LIST, MOVE_LIST, HEADER = 0, 2, 4, 8
TOKEN, POSITION, SLOT, FIRST_PART, PARTS, ROW_FIELDS = range(6)


@dataclass(frozen=True, slots=True)
class Step:
    """The array, and how many programs to launch for each list. Fewer than it has entries will do."""

    numbers: Tensor
    rows: int  # padding included. A padding row has no slot and no parts
    narrow: int
    wide: int
    moves: int
    merging: bool

    def uploaded(self, device: torch.device) -> "Step":
        return replace(self, numbers=self.numbers.to(device, non_blocking=True))

    def column(self, field: int) -> Tensor:
        return self.numbers[HEADER + field : HEADER + self.rows * ROW_FIELDS : ROW_FIELDS]


def pack(batch: Batch, tiles: Tiles, rows: int, device: torch.device) -> Step:
    """The step in host memory, padded to that many rows.

    For a card it is pinned, and new each time: torch reuses pinned memory only once its upload is over.
    """
    moved, tables_at = moves(batch.copies), HEADER + rows * ROW_FIELDS
    lists = (batch.tables, tiles.narrow, tiles.wide, moved, batch.logit_rows)
    packed = torch.empty(
        tables_at + sum(each.size for each in lists), dtype=torch.int32, pin_memory=device.type == "cuda"
    )
    numbers = packed.numpy()
    numbers[:tables_at] = 0
    records = numbers[HEADER:tables_at].reshape(rows, ROW_FIELDS)
    real, merged = records[: len(batch.tokens)], np.where(tiles.parts > 1, tiles.parts, 0)
    records[len(real) :, SLOT] = -1
    real[:, TOKEN], real[:, POSITION], real[:, SLOT] = batch.tokens, batch.positions, batch.slots
    real[:, FIRST_PART], real[:, PARTS] = np.cumsum(merged) - merged, tiles.parts

    at = tables_at
    for entry, each in zip((None, NARROW_LIST, WIDE_LIST, MOVE_LIST, None), lists, strict=True):
        if entry is not None:
            numbers[entry : entry + 2] = at, len(each)
        placed = numbers[at : at + each.size].reshape(each.shape)
        placed[:] = each
        if entry in (NARROW_LIST, WIDE_LIST):
            placed[:, 2] += tables_at
        at += each.size
    merging = len(real) < rows or bool(merged.any())
    return Step(packed, rows, len(tiles.narrow), len(tiles.wide), len(moved), merging)


def blank(rows: int, device: torch.device) -> Step:
    """A step of padding alone, on the card. It launches every kernel, and touches no page."""
    numbers = torch.zeros(HEADER + rows * ROW_FIELDS, dtype=torch.int32, device=device)
    step = Step(numbers, rows, narrow=1, wide=1, moves=1, merging=True)
    step.column(SLOT).fill_(-1)
    return step
