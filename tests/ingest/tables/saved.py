"""Reading and converting files, as a run does."""

import io
from pathlib import Path

from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.opening import open_output, open_table
from jetfarm.ingest.tables.rows import ReadOptions, WriteOptions


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows(source, wanted=("text",), exclude=(), **options):
    with open_table(str(source), ReadOptions(wanted=wanted, **options), exclude=exclude) as table:
        first = list(table.rows())
        assert list(table.rows()) == first
        return first


def texts(source, **options):
    """A malformed row stands as its line's number."""
    return [
        row.line if row.fault else {column: cells.text(cell) for column, cell in row.cells.items()}
        for row in rows(source, **options)
    ]


def column(source, **options):
    return [row if isinstance(row, int) else row["text"] for row in texts(source, **options)]


def converted(source, name, added=(), values=(), guard=True, wanted=("text",)):
    file = io.BytesIO()
    with open_table(str(source), ReadOptions(wanted=wanted)) as table:
        output = open_output(Path(name), table, added, WriteOptions(formula_guard=guard))
        for row in table.rows():
            output.note(row)
        with output.writing(file) as write:
            for row in table.rows():
                write(row, values)
    return file.getvalue()
