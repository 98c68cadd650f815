"""The way in to every format: a table for a source, and an output for a path."""

import contextlib
import dataclasses
import importlib
import io
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import IO

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import formats, gzipped, json_documents, listing, sources
from jetfarm.ingest.tables.delimited import Delimited
from jetfarm.ingest.tables.delimited_output import DelimitedOutput
from jetfarm.ingest.tables.json_output import JsonOutput
from jetfarm.ingest.tables.jsonl import JsonLines
from jetfarm.ingest.tables.parts import FileTable
from jetfarm.ingest.tables.rows import NewColumn, Output, ReadOptions, Table, WriteOptions
from jetfarm.ingest.tables.spool import Spool
from jetfarm.ingest.tables.text import Text


@contextlib.contextmanager
def open_table(source: str, options: ReadOptions, *, exclude: Collection[Path] = ()) -> Iterator[FileTable]:
    """`source` is a path, `-`, a folder, a glob or a URL. A folder or a glob skips the files in `exclude`."""
    given = formats.given(options.input_format) if options.input_format else None
    with contextlib.closing(Spool()) as spool:
        found = sources.find(source, spool, exclude)
        kinds: dict[str, str] = {}
        parts, labels = [], []
        for file in found.files:
            if found.in_folder and not given:
                formats.check_part(file.name)
            if opened := _part(file, given, options, spool):
                kinds.setdefault(opened[0], file.name)
                formats.check_alike(kinds, found.name)
                parts.append(opened[1])
                labels.append(listing.partition(file.name, found.name))
        paths = [file.path for file in found.files if file.path]
        if parts:
            yield FileTable(found.name, parts, next(iter(kinds)), paths, labels)
        elif all((given or formats.EXTENSIONS.get(formats.extension(file.name))) == "jsonl" for file in found.files):
            # Only in this format is an empty file a well-formed table.
            yield FileTable(found.name, [JsonLines(Text(io.BytesIO, found.name, None))], "jsonl", paths, [{}])
        else:
            raise BadInput(f"{found.name} is empty: it has no header and no rows. Export it again.")


def _part(file: sources.File, given: str | None, options: ReadOptions, spool: Spool) -> tuple[str, Table] | None:
    """With its format. None for a file with nothing in it, such as Spark writes among its parts."""
    name = file.name
    if packed := _start(file).startswith(gzipped.MAGIC):
        file = dataclasses.replace(file, open=gzipped.unpacking(file.open, name))
    named = formats.EXTENSIONS.get(formats.extension(name))
    binary = given if given in formats.BINARY else formats.binary_format(_start(file), name)
    if not binary and not given and named in formats.BINARY:
        binary = named
    if binary and not _start(file):
        return None
    if binary:
        formats.check_flags(binary, options, name)

        def unpack(into: IO[bytes]) -> None:
            with file.open() as unpacked:
                shutil.copyfileobj(unpacked, into)

        return binary, _module(binary).read(spool.keep(unpack, name) if packed else file.open, name, options)

    text = Text(file.open, name, options.encoding)
    if not any(map(bytes.strip, text.blocks())):
        return None
    kind = given or formats.text_format(text.start(), name, named)
    formats.check_flags(kind, options, name)
    if kind in ("csv", "tsv"):
        return kind, Delimited(text, options, "," if kind == "csv" else "\t")
    table = JsonLines(text) if given == "jsonl" else json_documents.read(text, options, named_lines=kind == "jsonl")
    return "jsonl" if isinstance(table, JsonLines) else "json", table


def _start(file: sources.File) -> bytes:
    with file.open() as opened:
        return opened.read(32)


def output_format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in formats.COMPRESSED:
        raise BadInput(f"{path}: the output is not compressed. Name it without {path.suffix}.")
    if suffix not in formats.EXTENSIONS:
        names = ", ".join(f".{name}" for name in formats.FORMATS)
        raise BadInput(f"{path}: the output's extension sets its format. End the name in one of {names}.")
    if (kind := formats.EXTENSIONS[suffix]) in formats.BINARY:
        _module(kind)
    return kind


def open_output(path: Path, table: Table, added: Sequence[NewColumn], options: WriteOptions) -> Output:
    """Opens no file: the path gives the format, and a name for messages."""
    kind = output_format(path)
    if kind in ("jsonl", "json"):
        return JsonOutput(table, added, array=kind == "json")
    if kind in ("csv", "tsv"):
        return DelimitedOutput(table, added, options, "," if kind == "csv" else "\t")
    output: Output = _module(kind).output(str(path), table, added, options)
    return output


def _module(kind: str) -> ModuleType:
    try:
        return importlib.import_module(f"jetfarm.ingest.tables.{kind}")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("jetfarm"):
            raise
        raise formats.missing_extra("Parquet" if kind == "parquet" else kind) from None
