"""Which format a file has, by its name and its first bytes."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.rows import ReadOptions

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "xlsx")
EXTENSIONS = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".tab": "tsv", ".pq": "parquet"}
BINARY = ("parquet", "xlsx")
COMPRESSED = (".gz", ".gzip", ".zst", ".bz2", ".xz", ".zip")

_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password. Save it as .xlsx with none",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or pipe it in: zstdcat FILE | jetfarm ... -",
    b"\xfd7zXZ\x00": "compressed with xz. Unpack it, or pipe it in: xzcat FILE | jetfarm ... -",
    b"%PDF-": "a PDF document, not a table",
    b"\x89PNG": "an image, not a table",
    b"\xff\xd8\xff": "an image, not a table",
    b"ARROW1\x00": "an Arrow file. Save it as Parquet",
    b"SQLite format 3\x00": "a database. Export a table as CSV",
} | {
    b"BZh%d1AY" % level: "compressed with bzip2. Unpack it, or pipe it in: bzcat FILE | jetfarm ... -"
    for level in range(10)
}

_FLAGS = {
    "encoding": ("jsonl", "json", "csv", "tsv"),
    "delimiter": ("csv", "tsv"),
    "header_row": ("csv", "tsv", "xlsx"),
    "sheet": ("json", "xlsx"),
}
_FAMILIES = {"json": "jsonl", "tsv": "csv"}
_PAGE = re.compile(rb"\s*<(?:!doctype html|html[\s>]|\?xml )", re.IGNORECASE)
_JSON = re.compile(rb'\s*(?:\{\s*["}]|\[\s*(?:[][{]|"[^"]*"\s*[],]|$))')


def extension(name: str) -> str:
    """In lower case, and without gzip's."""
    stem = name.rpartition("/")[2].lower().removesuffix(".gz").removesuffix(".gzip")
    return stem[stem.rindex(".") :] if "." in stem else ""


def given(input_format: str) -> str:
    if (known := EXTENSIONS.get("." + input_format.lower().lstrip("."))) is None:
        raise BadInput(f"--input-format {input_format} is unknown. It takes {', '.join(FORMATS)}.")
    return known


def binary_format(start: bytes, name: str) -> str | None:
    """These bytes outrank a file's name."""
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if start.startswith(b"PK\x03\x04"):
        if extension(name) == ".zip":
            raise BadInput(f"{name} is a zip archive. Unpack it, and name the file or the folder.")
        return "xlsx"
    for magic, what in _UNREADABLE.items():
        if start.startswith(magic):
            raise BadInput(f"{name} is {what}.")
    return None


def text_format(start: bytes, name: str, named: str | None) -> str:
    """The readers tell JSON from JSON Lines, and commas from tabs."""
    if _PAGE.match(start):
        raise BadInput(f"{name} is a web page or XML, not a table. Give the file itself, such as a link's raw form.")
    if named:
        return named
    if start[:4096].count(0) > 16:
        raise BadInput(f"{name} is not a table in a known format ({', '.join(FORMATS)}). See --input-format.")
    return "json" if _JSON.match(start) else "csv"


def check_flags(kind: str, options: ReadOptions, name: str) -> None:
    for option, kinds in _FLAGS.items():
        if getattr(options, option) is not None and kind not in kinds:
            flag = "--" + option.replace("_", "-")
            raise BadInput(f"{name} is read as {kind}, to which {flag} does not apply. Drop it, or see --input-format.")
    if options.header_row is not None and options.header_row < 1:
        raise BadInput("--header-row counts from 1.")


def flags_for(name: str, options: ReadOptions) -> ReadOptions:
    """Without those that this file's extension rules out, for a command that reads files of two formats."""
    kind = None if options.input_format else EXTENSIONS.get(extension(name))
    unset: dict[str, Any] = {option: None for option, kinds in _FLAGS.items() if kind and kind not in kinds}
    return dataclasses.replace(options, **unset)


def check_part(name: str) -> None:
    """A stray file in a folder is neither read as rows nor passed over."""
    suffix = extension(name)
    if suffix not in EXTENSIONS and suffix not in ("", ".txt") and not suffix[1:].isdigit():
        raise BadInput(
            f"{name} is in the input folder, and its format is unknown. Choose the parts with a glob in quotes, "
            "such as 'FOLDER/*.csv', or pass --input-format."
        )


def check_alike(first_files: Mapping[str, str], source: str) -> None:
    """Takes the first file of each format."""
    if len({_FAMILIES.get(kind, kind) for kind in first_files}) > 1:
        first, *_, last = first_files
        raise BadInput(
            f"{source} has parts in several formats: {first_files[first]} is {first} and {first_files[last]} is "
            f"{last}. Choose one kind with a glob in quotes, such as 'FOLDER/*.{first}'."
        )


def missing_extra(purpose: str) -> BadInput:
    return BadInput(f"{purpose} needs jetfarm's `files` extra: run `pip install '.[files]'` in jetfarm's folder.")
