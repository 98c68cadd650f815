"""Lines up the rows of two outputs, and refuses two that did not come from one input."""

import itertools
from collections.abc import Iterator

from jetfarm.errors import BadInput
from jetfarm.ingest.compare.inputs import same
from jetfarm.ingest.compare.outputs import KIND_NAMES, Output, Record
from jetfarm.ingest.tables import cells

# Batch lines that wait for their match. jetfarm writes in input order, and OpenAI in any.
WAITING_ROWS = 100_000
WAITING_BYTES = 256 * 1024 * 1024
_ADVICE = "Compare two outputs of the same input."


def paired(a: Output, b: Output) -> Iterator[tuple[Record, Record]]:
    if a.kind != b.kind:
        raise BadInput(f"{a.name} is {KIND_NAMES[a.kind]}, and {b.name} is {KIND_NAMES[b.kind]}. {_ADVICE}")
    pairs, new_columns = _in_step(a, b), a.new_columns | b.new_columns
    for first, second in _by_custom_id(pairs) if a.kind == "batch" else pairs:
        if a.kind != "batch":
            _check_inputs(first, second, new_columns, one_format=a.format == b.format)
        counts = [len(record.answer.scores or record.answer.texts) for record in (first, second)]
        if all(counts) and counts[0] != counts[1]:
            raise BadInput(f"{first.place} has {counts[0]} choices, and {second.place} has {counts[1]}. {_ADVICE}")
        sizes = [len(record.answer.vector) for record in (first, second)]
        if all(sizes) and sizes[0] != sizes[1]:
            raise BadInput(
                f"{first.place} has {sizes[0]:,} dimensions, and {second.place} has {sizes[1]:,}. "
                "Embeddings can be compared only between variants of one model."
            )
        yield first, second


def _in_step(a: Output, b: Output) -> Iterator[tuple[Record, Record]]:
    for rows, (first, second) in enumerate(itertools.zip_longest(a.records(), b.records())):
        if first is None or second is None:
            extra, shorter = (second, a) if first is None else (first, b)
            raise BadInput(f"{extra.place} has no match: {shorter.name} ends after row {rows:,}. {_ADVICE}")
        yield first, second


def _check_inputs(first: Record, second: Record, new_columns: set[str], *, one_format: bool) -> None:
    """A column that only one file has, such as a label added later, is no difference."""
    a, b = first.row, second.row
    shared = [name for name in a.cells if name in b.cells and name not in new_columns]
    if not shared and a.cells.keys() - new_columns and b.cells.keys() - new_columns:
        raise BadInput(f"{first.place} and {second.place} have no input column in common. {_ADVICE}")
    for name in shared:
        if not same(a.cells[name], b.cells[name], one_format=one_format):
            raise BadInput(f"{first.place} and {second.place} differ in the input's column {name[:80]!r}. {_ADVICE}")


def _by_custom_id(pairs: Iterator[tuple[Record, Record]]) -> Iterator[tuple[Record, Record]]:
    waiting: tuple[dict[str | None, Record], ...] = ({}, {})
    waiting_bytes = 0
    for pair in pairs:
        if pair[0].custom_id == pair[1].custom_id:
            yield pair
            continue
        for side, record in enumerate(pair):
            if match := waiting[1 - side].pop(record.custom_id, None):
                waiting_bytes -= _size(match)
                yield (match, record) if side else (record, match)
            elif (twin := waiting[side].setdefault(record.custom_id, record)) is not record:
                raise BadInput(f"{record.place} has the same custom_id as line {twin.row.line:,}. Each must be unique.")
            else:
                waiting_bytes += _size(record)
        if sum(map(len, waiting)) > WAITING_ROWS or waiting_bytes > WAITING_BYTES:
            raise BadInput(
                f"{pair[0].place}: over {WAITING_ROWS:,} lines or {WAITING_BYTES >> 20} MiB still wait for their "
                "custom_id in the other file. If both come from the same input, sort them by it."
            )
    for record in waiting[0].values():
        raise BadInput(f"{record.place}: the other file lacks the custom_id {str(record.custom_id)[:80]!r}. {_ADVICE}")


def _size(record: Record) -> int:
    return sum(len(cells.as_json(cell)) for cell in record.row.cells.values())
