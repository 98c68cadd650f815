"""Cuts a step's attention into tiles for the card. Policy only: no tensors, I/O or clock.

A query is one head of one row. A tile is some neighbouring queries of a KV head against a range of tokens:

             tokens ──▶
    span 0   ┌────────────┬────────────┐┌─────┐
    span 1   │ the shared │ prefix, in │├─────┴──┐      each span's own tokens
    span 2   └────────────┴─two pieces─┘└────────┘

A row that lies in several tiles gets a part from each, and the parts are merged.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jetfarm.workers.engines.torch.batch import Batch, Ints, ranges
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS

NARROW, WIDE = 16, 64  # the queries in a tile
SHARED_LEVELS = 2  # a prefix, and a longer one for some of the spans behind it
_FEWEST_SHARED_PAGES = 8  # a shorter prefix saves less than its merging costs
_PIECE_TOKENS = 128  # a range is split at multiples of this
_MOST_PIECES = 32


@dataclass(frozen=True, slots=True)
class Tiles:
    # [tile, (first query, queries, table start, first token, stop token, part)], the longest first
    narrow: Ints
    wide: Ints
    parts: Ints  # by row. A row of one part needs no merging, and no place in the buffer of parts


def cut(batch: Batch, group: int, wanted: int, most_parts: int) -> Tiles:
    """Ranges are split until there are about `wanted` tiles, as far as `most_parts` allows.

    `group` is the query heads of a KV head. `most_parts` must be at least SHARED_LEVELS + 1 for each row.
    """
    starts = batch.positions[batch.first_rows]
    shared = list(_prefixes(_common_pages(batch, starts, batch.counts * group < WIDE), 0, len(starts), 0, 0))
    covered = np.zeros_like(starts)
    for first, stop, _, pages in shared:
        covered[first:stop] = pages * PAGE_TOKENS

    # A block is a run of rows with a range of tokens: first the shared ones, then each span's own.
    firsts, stops, low_pages, high_pages = np.array(shared, np.int32).reshape(-1, 4).T
    spans: Ints = np.concatenate((firsts, np.arange(len(starts), dtype=np.int32)))
    rows = np.concatenate(((batch.first_rows + batch.counts)[stops - 1] - batch.first_rows[firsts], batch.counts))
    lows = np.concatenate((low_pages * PAGE_TOKENS, covered))
    highs = np.concatenate((high_pages * PAGE_TOKENS, starts + batch.counts))
    lengths, heights = highs - lows, -(-rows * group // WIDE)

    size = max(int(lengths.astype(np.int64) @ heights) // wanted, int(lengths.max()) // _MOST_PIECES)
    size = (size // _PIECE_TOKENS + 1) * _PIECE_TOKENS
    while True:
        pieces = -(-lengths // size)
        first_parts, earlier = np.zeros_like(pieces), np.zeros_like(starts)
        for block, (first, stop, _, _) in enumerate(shared):
            first_parts[block] = earlier[first]
            earlier[first:stop] += pieces[block]
        first_parts[len(shared) :] = earlier
        parts = np.repeat(earlier + pieces[len(shared) :], batch.counts)
        if parts[parts > 1].sum() <= most_parts:
            break
        assert pieces.max() > 1, "the step has more rows than its runner was built for"
        size *= 2

    counts = heights * pieces
    blocks: Ints = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    piece, above = np.divmod(ranges(np.zeros_like(counts), counts), heights[blocks])
    low = lows[blocks] + piece * size
    tiles = np.empty((len(blocks), 6), np.int32)
    tiles[:, 0] = batch.first_rows[spans[blocks]] * group + above * WIDE
    tiles[:, 1] = np.minimum(WIDE, rows[blocks] * group - above * WIDE)
    tiles[:, 2] = batch.table_starts[spans[blocks]]
    tiles[:, 3] = low
    tiles[:, 4] = np.minimum(low + size, highs[blocks])
    tiles[:, 5] = first_parts[blocks] + piece
    seen: Ints = np.minimum(tiles[:, 4], batch.positions[(tiles[:, 0] + tiles[:, 1] - 1) // group] + 1)
    tiles = tiles[np.argsort(low - seen)]
    narrow = tiles[:, 1] <= NARROW
    return Tiles(tiles[narrow], tiles[~narrow], parts.astype(np.int32))


def moves(copies: Ints) -> Ints:
    """A step's copies as [move, (source slot, target slot)], in any order.

    A copy may read what an earlier one wrote, so each token is traced back to where it was stored. None overwrites
    an earlier one's source, which stays held for the step.
    """
    origins: dict[int, int] = {}
    for source, target, tokens in copies.tolist():
        for place in range(tokens):
            slot = source * PAGE_TOKENS + place
            origins[target * PAGE_TOKENS + place] = origins.get(slot, slot)
    return np.array((list(origins.values()), list(origins)), np.int32).T


def _common_pages(batch: Batch, starts: Ints, small: NDArray[np.bool_]) -> Ints:
    """How many whole pages each span shares with the next. Large spans fill their own tiles, so they share none.

    Whoever holds a page holds its ancestors too, so two tables that have parted stay apart, and bisection finds where.
    """
    whole = np.where(small, starts // PAGE_TOKENS, 0)
    limits = np.minimum(whole[:-1], whole[1:])
    left, right = batch.table_starts[:-1], batch.table_starts[1:]
    common = np.zeros(len(limits), np.int32)
    if (batch.tables[left] == batch.tables[right]).any():
        for bit in reversed(range(int(limits.max()).bit_length())):
            last = np.minimum(common + ((1 << bit) - 1), limits)
            common[(last < limits) & (batch.tables[left + last] == batch.tables[right + last])] += 1 << bit
    return common


def _prefixes(common: Ints, first: int, stop: int, covered: int, level: int) -> Iterator[tuple[int, int, int, int]]:
    """(first span, stop span, first page, stop page) of what runs of spans share beyond `covered`, outer runs first."""
    joined = common[first : stop - 1] >= covered + _FEWEST_SHARED_PAGES
    if level < SHARED_LEVELS and joined.any():
        edges = first + np.flatnonzero(np.diff(joined, prepend=False, append=False))
        for start, last in edges.reshape(-1, 2).tolist():
            pages = int(common[start:last].min())
            yield start, last + 1, covered, pages
            yield from _prefixes(common, start, last + 1, pages, level + 1)
