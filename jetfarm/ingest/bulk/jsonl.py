"""JSON Lines in and out. Cells stay as they were typed, so `1e5` and a 20-digit id come back unchanged."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from jetfarm.errors import BadInput, JetfarmError
from jetfarm.protocol import limits
from jetfarm.protocol.jobs import decode_lenient_json

EXTENSIONS = (".jsonl", ".ndjson")
LINE_BYTES = 4 * limits.BODY_BYTES  # JSON's escapes make text longer

_decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: Mapping[str, msgspec.Raw]
    fault: str | None = None  # why the line is not a row

    def get(self, column: str) -> object:
        try:
            return msgspec.json.decode(self.cells[column]) if column in self.cells else None
        except (msgspec.DecodeError, RecursionError):
            raise BadInput(f"The column {column!r} holds NaN, a number out of range or broken Unicode.") from None


def check_extension(path: Path) -> None:
    if path.suffix.lower() not in EXTENSIONS:
        raise BadInput(f"{path}: only JSON Lines is supported, in a file named {' or '.join(EXTENSIONS)}.")


def read_rows(path: Path) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            start = file.read(3)
            if start[:2] in (b"\xff\xfe", b"\xfe\xff"):
                raise BadInput(f"{path}: the file is UTF-16. Save it as UTF-8.")
            file.seek(3 if start == b"\xef\xbb\xbf" else 0)
            for number, line in enumerate(iter(lambda: file.readline(LINE_BYTES + 1), b""), 1):
                if len(line) > LINE_BYTES:
                    while line and not line.endswith(b"\n"):
                        line = file.readline(LINE_BYTES)
                    yield Row(number, {}, f"The line is longer than the limit of {LINE_BYTES:,} bytes.")
                elif line.strip():
                    yield _row(number, line)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None


def _row(number: int, line: bytes) -> Row:
    try:
        line.decode()
        return Row(number, _decode(line))
    except UnicodeError:
        return Row(number, {}, "The line is not UTF-8.")
    except (msgspec.DecodeError, RecursionError) as error:
        if (cells := decode_lenient_json(line)) is not None and all(name.isprintable() for name in cells):
            return Row(number, {name: msgspec.Raw(json.dumps(value).encode()) for name, value in cells.items()})
        return Row(number, {}, f"The line is not a JSON object: {error}.")


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise BadInput(f"{path} is a folder, and a file is to be written there.")
    if not path.parent.is_dir():
        raise BadInput(f"{path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise BadInput(f"{path}: the folder {path.parent} cannot be written to.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Callable[[Mapping[str, object]], object]]:
    """The file appears complete or not at all."""
    partial = path.with_name(f".{path.name[:40]}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield lambda row: file.write(msgspec.json.encode(row) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if isinstance(error, JetfarmError):
            raise
        raise JetfarmError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)
