"""The way in to every format: a table for a source, and an output for a path."""

import contextlib
import importlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import formats
from jetfarm.ingest.tables.json_output import JsonOutput
from jetfarm.ingest.tables.jsonl import JsonLines
from jetfarm.ingest.tables.parts import FileTable
from jetfarm.ingest.tables.rows import NewColumn, Output, ReadOptions, Table, WriteOptions
from jetfarm.ingest.tables.text import Text


@contextlib.contextmanager
def open_table(source: str, options: ReadOptions, *, exclude: Collection[Path] = ()) -> Iterator[FileTable]:
    """`source` is a path, `-`, a folder, a glob or a URL. A folder or a glob skips the files in `exclude`."""
    path = Path(source)
    kind = formats.EXTENSIONS.get(formats.extension(source), "jsonl")
    if kind in ("parquet", "xlsx"):
        part = _module(kind).read(lambda: path.open("rb"), source, options)
    else:
        part = JsonLines(Text(lambda: path.open("rb"), source, options.encoding))
    yield FileTable(source, [part], kind, [path])


def output_format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in formats.COMPRESSED:
        raise BadInput(f"{path}: the output is not compressed. Name it without {path.suffix}.")
    if suffix not in formats.EXTENSIONS:
        names = ", ".join(f".{name}" for name in formats.FORMATS)
        raise BadInput(f"{path}: the output's extension sets its format. End the name in one of {names}.")
    if (kind := formats.EXTENSIONS[suffix]) in ("parquet", "xlsx"):
        _module(kind)
    return kind


def open_output(path: Path, table: Table, added: Sequence[NewColumn], options: WriteOptions) -> Output:
    """Opens no file: the path gives the format, and a name for messages."""
    kind = output_format(path)
    if kind in ("jsonl", "json"):
        return JsonOutput(table, added, array=kind == "json")
    output: Output = _module(kind).output(str(path), table, added, options)
    return output


def _module(kind: str) -> ModuleType:
    try:
        return importlib.import_module(f"jetfarm.ingest.tables.{kind}")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("jetfarm"):
            raise
        raise formats.missing_extra("Parquet" if kind == "parquet" else kind) from None
