"""A file from `jetfarm embed`, and exact search in it. It lies in a temporary database on disk, whatever its size."""

import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from jetfarm.errors import BadInput, JetfarmError, RunStopped
from jetfarm.ingest.bulk import provenance
from jetfarm.ingest.bulk.columns import ColumnCheck, cell
from jetfarm.ingest.bulk.shapes import utf8
from jetfarm.ingest.bulk.template import Template, cell_text
from jetfarm.ingest.tables import cells, formats
from jetfarm.ingest.tables.opening import open_table
from jetfarm.ingest.tables.rows import ReadOptions, Row, Table

try:
    import numpy as np
    from usearch.compiled import MetricKind
    from usearch.index import search
except ModuleNotFoundError:
    raise formats.missing_extra("A retrieve step") from None

if TYPE_CHECKING:
    from numpy.typing import NDArray

BLOCK_ROWS = 4096  # usearch holds a distance for each pair of a query and a row


class Ranking(NamedTuple):
    """The best first."""

    documents: list[str]
    ids: list[str]
    scores: list[float]


class Corpus:
    def __init__(self, path: Path, model: str, document: Template, id_column: str | None) -> None:
        self.path = path
        self.record = provenance.read(path)
        if self.record.model != model:
            raise BadInput(
                f"{path} was embedded by {self.record.model}, and the step's model is {model}. "
                "Their vectors cannot be compared: name the same model, or embed the corpus again."
            )
        self._document = document
        self.id_column = id_column
        self._width = 0
        self._db = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._db.close)

    def check(self, served_model: str, edition: str) -> None:
        """One name can come to stand for other weights."""
        if edition not in self.record.editions.get(served_model, ()):
            raise BadInput(
                f"{self.path} was not embedded by {served_model} as the farm has it now: its files, dtype or "
                "quantisation differ. Use the same settings, or embed the corpus again."
            )

    def load(self, halted: threading.Event) -> None:
        """Rows that `embed` failed are left out."""
        needs = (self.record.column, *self._document.columns, *filter(None, [self.id_column]))
        db = self._db
        db.execute("CREATE TABLE documents (number INTEGER PRIMARY KEY, id TEXT, document TEXT)")
        db.execute("CREATE TABLE blocks (first INTEGER PRIMARY KEY, vectors BLOB)")
        try:
            with open_table(str(self.path), ReadOptions(wanted=needs)) as table, db:
                block, count = list[bytes](), 0
                for vector, id, document in self._entries(table, needs):
                    _stop_if(halted)
                    db.execute("INSERT INTO documents VALUES (?, ?, ?)", (count, id, document))
                    block.append(vector)
                    if (count := count + 1) % BLOCK_ROWS == 0:
                        self._keep(block, count)
                self._keep(block, count)
        except sqlite3.DatabaseError as error:
            raise JetfarmError(f"Cannot copy {self.path} to the temporary folder (TMPDIR): {error}.") from None
        if not count:
            raise BadInput(f"No row of {self.path} has an embedding.")

    def _keep(self, block: list[bytes], end: int) -> None:
        if block:
            self._db.execute("INSERT INTO blocks VALUES (?, ?)", (end - len(block), b"".join(block)))
            block.clear()

    def _entries(self, table: Table, needs: Sequence[str]) -> Iterator[tuple[bytes, str, str]]:
        columns, fault = ColumnCheck(table, needs, []), None
        for number, row in enumerate(table.rows()):
            columns.note(row)
            try:
                if not fault and (vector := self._vector(row)):
                    id = cell_text(row, self.id_column) if self.id_column else str(number)
                    utf8([id, document := self._document.render(self._document.texts(row))])
                    yield vector, id, document
            except BadInput as error:
                fault = BadInput(f"{table.place(row)}: {error}")  # it waits, since a misspelt column explains more
        columns.finish()
        if fault:
            raise fault

    def _vector(self, row: Row) -> bytes | None:
        if row.fault:
            raise BadInput(row.fault)
        if not (held := cells.value(cell(row, self.record.column))):
            return None
        try:
            vector = np.array(msgspec.json.decode(held) if isinstance(held, str) else held, np.float32)
        except (msgspec.DecodeError, TypeError, ValueError):
            raise BadInput(f"The column {self.record.column!r} holds no vector.") from None
        self._width = self._width or vector.size
        if vector.shape != (self._width,):
            raise BadInput(f"Its vector has {vector.size:,} numbers, and the first row's has {self._width:,}.")
        return vector.tobytes()

    def nearest(self, queries: Sequence[Any], top: int, halted: threading.Event) -> list[Ranking]:
        """By cosine. A query's answer must not depend on its company, or a resumed run would make other jobs of it."""
        asked = np.array(queries, np.float32)
        if asked.shape[1] != self._width:
            raise BadInput(f"{self.path} has vectors of {self._width:,} numbers, and the model's {asked.shape[1]:,}.")
        numbers: NDArray[Any] = np.empty((len(asked), 0), np.int64)
        distances: NDArray[Any] = np.empty((len(asked), 0), np.float32)
        for first, data in self._db.execute("SELECT * FROM blocks"):
            _stop_if(halted)
            block = np.frombuffer(data, np.float32).reshape(-1, self._width)
            found = search(block, asked, min(top, len(block)), MetricKind.Cos, exact=True)
            numbers = np.hstack([numbers, found.keys.reshape(len(asked), -1).astype(np.int64) + first])
            distances = np.hstack([distances, found.distances.reshape(len(asked), -1)])
            best = np.lexsort((numbers, distances))[:, :top]
            numbers, distances = np.take_along_axis(numbers, best, 1), np.take_along_axis(distances, best, 1)
        return list(map(self._ranking, numbers.tolist(), (1 - distances).tolist()))

    def _ranking(self, numbers: Sequence[int], scores: list[float]) -> Ranking:
        query = "SELECT document, id FROM documents WHERE number = ?"
        found = [self._db.execute(query, (number,)).fetchone() for number in numbers]
        return Ranking([each[0] for each in found], [each[1] for each in found], scores)


def _stop_if(halted: threading.Event) -> None:
    if halted.is_set():
        raise RunStopped("The run was interrupted.")
