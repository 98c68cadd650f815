"""A first pass over the input, which refuses a mistake in the whole file before any row is paid for."""

import contextlib
import difflib
from dataclasses import dataclass
from pathlib import Path

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.jsonl import Row, read_rows
from jetfarm.ingest.bulk.shapes import BatchFile, Shape
from jetfarm.protocol import limits
from jetfarm.protocol.subjects import check_name

MOST_COLUMNS_KEPT = 1000
MOST_MODELS = 64


@dataclass(frozen=True)
class Survey:
    rows: int
    models: tuple[str, ...]


def first_row(path: Path) -> Row | None:
    """The first well-formed row, or None if the file is empty."""
    first_fault = None
    for row in read_rows(path):
        if not row.fault:
            return row
        first_fault = first_fault or f"{path}, line {row.line:,}: {row.fault}"
    if first_fault:
        raise BadInput(f"{first_fault} No other line can be read either: JSON Lines holds one object on each line.")
    return None


def survey(path: Path, shape: Shape) -> Survey:
    rows, missing, adds = 0, set(shape.needs), set(shape.adds)
    columns: set[str] = set()
    models: dict[str, None] = {}
    custom_ids: dict[str, int] = {}
    for row in read_rows(path):
        rows += 1
        if clash := adds & row.cells.keys():
            raise BadInput(
                f"{path}, line {row.line:,}: the input has a column {min(clash)!r}, and so does the output. "
                "Pass --output-prefix to name the new columns apart."
            )
        missing -= row.cells.keys()
        if missing and len(columns) < MOST_COLUMNS_KEPT:
            columns |= row.cells.keys()
        custom_id = None
        with contextlib.suppress(BadInput):  # the row fails alone, when its turn comes
            custom_id = row.get("custom_id") if isinstance(shape, BatchFile) else None
            models[check_name("model", shape.model(row), limits.MODEL_BYTES)] = None
        if isinstance(custom_id, str) and custom_ids.setdefault(custom_id, row.line) != row.line:
            lines = f"lines {custom_ids[custom_id]:,} and {row.line:,}"
            raise BadInput(f"{path}, {lines}: both have the custom_id {custom_id[:80]!r}. Each must be unique.")
        if len(models) > MOST_MODELS:
            raise BadInput(f"{path}, line {row.line:,}: the file names more than {MOST_MODELS} models.")
    if rows and missing:
        raise BadInput(f"{path}: {_unknown_column(min(missing), columns)}")
    if rows and not models:
        raise BadInput(f"{path}: no line names a usable model. Put `model` in each body, or pass --model.")
    return Survey(rows, tuple(models))


def _unknown_column(name: str, columns: set[str]) -> str:
    if near := difflib.get_close_matches(name, columns, 1):
        return f"no row has the column {name!r}. Did you mean {near[0]!r}?"
    listed = ", ".join(map(repr, sorted(columns)[:20]))
    return (
        f"no row has the column {name!r}; there are {listed}. "
        "In --prompt, name a column as {column}, and write {{ and }} for braces."
    )
