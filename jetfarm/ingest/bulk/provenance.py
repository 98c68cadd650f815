"""Which model wrote a file of embeddings. The record lies beside the file, since most formats have no place for it."""

from pathlib import Path

import msgspec

from jetfarm.errors import BadInput, JetfarmError
from jetfarm.ingest.bulk.journal import SUFFIX
from jetfarm.ingest.bulk.shapes import EmbedTable
from jetfarm.ingest.bulk.target import sha256_of

FORMAT = 1
MOST_BYTES = 1024 * 1024

_AGAIN = "Run `jetfarm embed` again: the rows that its journal has are free."


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """It is stored, so a field may be added, but never changed. docs/pipelines.md describes them."""

    format: int
    model: str
    editions: dict[str, list[str]]  # by the model that served, which differs from `model` under an alias
    dimensions: int | None
    column: str
    sha256: str


def record_path(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f"{path.name}{SUFFIX}-model")


def write(path: Path, shape: EmbedTable, editions: dict[str, list[str]]) -> None:
    try:
        record = Provenance(
            format=FORMAT,
            model=shape.model_name,
            editions=editions,
            dimensions=shape.dimensions,
            column=shape.added[0].name,
            sha256=sha256_of(path),
        )
        record_path(path).write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    except OSError as error:
        raise JetfarmError(f"Cannot write {record_path(path)}: {error.strerror}. {_AGAIN}") from None


def read(path: Path) -> Provenance:
    """Raises BadInput unless the record is of the file as it is now."""
    beside = record_path(path)
    try:
        sha256 = sha256_of(path)
        if not beside.exists():
            raise BadInput(
                f"Nothing says which model embedded {path}. `jetfarm embed` records that in {beside.name}, "
                "which must stay beside it."
            )
        with beside.open("rb") as file:
            record = msgspec.json.decode(file.read(MOST_BYTES), type=Provenance)
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise BadInput(f"{beside} is damaged. {_AGAIN}") from None
    if record.format > FORMAT:
        raise BadInput(f"{beside} is of format {record.format}, and this jetfarm reads {FORMAT}. Upgrade jetfarm.")
    if record.sha256 != sha256:
        raise BadInput(f"{path} has changed since it was embedded. {_AGAIN}")
    return record
