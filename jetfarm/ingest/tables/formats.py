"""Which format a file has, by its name and its first bytes."""

import importlib.util
import re

from jetfarm.errors import BadInput

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "xlsx")
EXTENSIONS = {f".{name}": name for name in FORMATS} | {".ndjson": "jsonl", ".tab": "tsv", ".pq": "parquet"}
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
        return "xlsx"
    for magic, what in _UNREADABLE.items():
        if start.startswith(magic):
            raise BadInput(f"{name} is {what}.")
    return None


def text_format(start: bytes, name: str) -> str:
    """For a file whose name says nothing. The readers tell JSON from JSON Lines, and commas from tabs."""
    if start[:4096].count(0) > 16:
        raise BadInput(f"{name} is not a table in a known format ({', '.join(FORMATS)}). See --input-format.")
    return "json" if _JSON.match(start) else "csv"


def require(module: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise missing_extra(purpose)


def missing_extra(purpose: str) -> BadInput:
    return BadInput(f"{purpose} needs the `files` extra: pip install 'jetfarm[files]'")
