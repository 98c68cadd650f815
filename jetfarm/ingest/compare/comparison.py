"""One pass over two files."""

from pathlib import Path

from jetfarm.errors import BadInput
from jetfarm.ingest.compare.labels import Labels
from jetfarm.ingest.compare.outputs import Output, Record
from jetfarm.ingest.compare.pairing import paired
from jetfarm.ingest.compare.tally import Pair, Report, Tally

_COLUMNS_LISTED = 20


def compare(path_a: Path, path_b: Path, labels: Labels, *, prefix: str | None = None, examples: int = 5) -> Report:
    a, b = Output(path_a, prefix), Output(path_b, prefix)
    tally, has_labels = Tally(a.kind, examples), False
    for first, second in paired(a, b):
        holders = [record for record in (first, second) if labels.are_in(record.row)]
        has_labels = has_labels or bool(holders)
        answered = first.answer.error is None and second.answer.error is None
        label = _label(holders[0], labels) if holders and answered else None
        tally.add(Pair(first.row.line, first.answer, second.answer, label))
    if labels.column and not has_labels:
        columns = ", ".join(repr(name[:80]) for name in list(first.row.cells)[:_COLUMNS_LISTED])
        raise BadInput(
            f"No row of {path_a} or {path_b} has the column {labels.column!r}. "
            f"Pass --label-column with one that they have; {first.place} has {columns}."
        )
    return tally.report()


def _label(record: Record, labels: Labels) -> str | frozenset[int] | None:
    scores = record.answer.scores
    try:
        return labels.right_choices(record.row, len(scores)) if scores else labels.text(record.row)
    except BadInput as error:
        raise BadInput(f"{record.place}: {error}") from None
