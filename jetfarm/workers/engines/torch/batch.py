"""A step's spans as flat arrays: one row for each token."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, Copy, Tokens, pages_for
from jetfarm.workers.engines.torch.scheduler import Span

Ints = NDArray[np.int32]


def ranges(starts: Ints, counts: Ints) -> Ints:
    """range(start, start + count) for each pair, joined."""
    offsets = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    joined: Ints = (offsets + np.arange(len(offsets))).astype(np.int32)
    return joined


@dataclass(frozen=True, slots=True)
class Batch:
    # By row.
    tokens: Ints
    positions: Ints
    slots: Ints  # where its key and value go: page * PAGE_TOKENS + place in the page
    # By span.
    first_rows: Ints
    counts: Ints
    logit_counts: Ints  # how many of its last rows need logits
    table_starts: Ints  # in `tables`

    tables: Ints  # the spans' page tables, joined
    copies: Ints  # [copy, (source, target, tokens)]
    logit_rows: Ints

    @classmethod
    def of(cls, spans: Sequence[Span[Any]], copies: Sequence[Copy]) -> Self:
        tokens, pages = array("i"), array("i")
        shapes: list[int] = []
        for span in spans:
            shapes += (span.start, span.stop - span.start, span.logit_rows)
            tokens += span.sequence.tokens[span.start : span.stop]
            tokens.extend(span.draft)
            pages.fromlist(span.sequence.table.pages[: pages_for(span.stop)])
        starts, counts, logit_counts = np.array(shapes, np.int32).reshape(-1, 3).T.copy()
        return cls.joined(tokens, starts, counts, logit_counts, np.array(pages, np.int32), copies)

    @classmethod
    def joined(
        cls, tokens: Tokens, starts: Ints, counts: Ints, logit_counts: Ints, tables: Ints, copies: Sequence[Copy]
    ) -> Self:
        """From the spans' joined tokens and tables, and a number for each span in the other arrays."""
        page_counts = (starts + counts + (PAGE_TOKENS - 1)) // PAGE_TOKENS
        table_starts = page_counts.cumsum(dtype=np.int32) - page_counts
        if len(tokens) == len(counts):
            first_rows, positions, row_tables = np.arange(len(counts), dtype=np.int32), starts, table_starts
            logit_rows = logit_counts.nonzero()[0].astype(np.int32)
        else:
            first_rows = counts.cumsum(dtype=np.int32) - counts
            positions, row_tables = ranges(starts, counts), table_starts.repeat(counts)
            logit_rows = ranges(first_rows + counts - logit_counts, logit_counts)
        pages, places = np.divmod(positions, PAGE_TOKENS)
        return cls(
            tokens=np.array(tokens, np.int32),
            positions=positions,
            slots=tables[row_tables + pages] * PAGE_TOKENS + places,
            first_rows=first_rows,
            counts=counts,
            logit_counts=logit_counts,
            table_starts=table_starts,
            tables=tables,
            copies=np.array([(copy.source, copy.target, copy.tokens) for copy in copies], np.int32).reshape(-1, 3),
            logit_rows=logit_rows,
        )
