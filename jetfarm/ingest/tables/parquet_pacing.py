"""How to read a row group in bounded memory, given what its columns demand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jetfarm.ingest.tables.parquet_pages import Demand

BATCH_BYTES = 8 * 1024 * 1024
BATCH_ROWS = 4096
UNEVEN_BATCH_ROWS = 64
HELD_BYTES = 64 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Pace:
    batch_rows: int
    sweeps: Sequence[Sequence[str]]  # the columns, in order, in sets that can be read at once
    spooled: bool  # whether the sets go through temporary files


def pace(columns: Mapping[str, Sequence[Demand]]) -> Pace:
    """A nested column has a demand for each of its leaves."""
    leaves = [leaf for column in columns.values() for leaf in column]
    batch_rows = BATCH_ROWS
    if sum(leaf.total_bytes for leaf in leaves) > BATCH_BYTES:
        most = UNEVEN_BATCH_ROWS if any(leaf.uneven for leaf in leaves) else BATCH_ROWS
        batch_rows = max(1, min(most, BATCH_BYTES // max(1, sum(leaf.row_bytes for leaf in leaves))))
    sweeps: list[list[str]] = []
    held = 0
    for name, column in columns.items():
        more = sum(leaf.held_bytes for leaf in column)
        if not sweeps or held + more > HELD_BYTES:
            sweeps.append([])
            held = 0
        sweeps[-1].append(name)
        held += more
    return Pace(batch_rows, sweeps, sum(leaf.held_bytes for leaf in leaves) > HELD_BYTES)
