"""One pass over two files."""

from pathlib import Path

from jetfarm.errors import BadInput
from jetfarm.ingest.compare.labels import Labels
from jetfarm.ingest.compare.outputs import Output, Record
from jetfarm.ingest.compare.pairing import paired
from jetfarm.ingest.compare.tally import Pair, Report, Tally
from jetfarm.ingest.tables.formats import flags_for
from jetfarm.ingest.tables.opening import open_table
from jetfarm.ingest.tables.rows import ReadOptions

_COLUMNS_LISTED = 20


def compare(
    a: str | Path,
    b: str | Path,
    labels: Labels,
    *,
    prefix: str | None = None,
    examples: int = 5,
    options: ReadOptions | None = None,
) -> Report:
    options = options or ReadOptions()
    with (
        open_table(str(a), flags_for(str(a), options)) as table_a,
        open_table(str(b), flags_for(str(b), options)) as table_b,
    ):
        return _compare(Output(table_a, prefix), Output(table_b, prefix), labels, examples)


def _compare(a: Output, b: Output, labels: Labels, examples: int) -> Report:
    if a.kind == "embed":
        if labels.column:
            raise BadInput(f"{a.name} holds embeddings, which are neither right nor wrong. Leave --label-column out.")
        labels = Labels("")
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
            f"No row of {a.name} or {b.name} has the column {labels.column!r}. "
            f"Pass --label-column with one that they have; {first.place} has {columns}."
        )
    return tally.report()


def _label(record: Record, labels: Labels) -> str | frozenset[int] | None:
    scores = record.answer.scores
    try:
        return labels.right_choices(record.row, len(scores)) if scores else labels.text(record.row)
    except BadInput as error:
        raise BadInput(f"{record.place}: {error}") from None
