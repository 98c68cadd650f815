"""Writing Parquet: the input's own columns, and the new ones after them."""

import contextlib
from collections.abc import Iterator, Sequence
from operator import length_hint
from typing import BinaryIO, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import arrow_added
from jetfarm.ingest.tables.rows import NewColumn, Row, Write

GROUP_BYTES = 32 * 1024 * 1024
GROUP_ROWS = 256 * 1024
_WAITING_ROWS = 1024
_WAITING_ITEMS = 256 * 1024  # characters, or floats at 32 bytes each, that are still Python's objects


class Kept(Protocol):
    """The input's own columns, on their way to the output."""

    def note(self, row: Row) -> None: ...

    def schema(self) -> pa.Schema:
        """Once every row has been noted."""

    def add(self, row: Row) -> bool:
        """Whether it is time to `take`."""

    def take(self) -> tuple[list[pa.Array], bool]:
        """The rows added since the last time, and whether they must start a row group."""


class ParquetOutput:
    def __init__(self, name: str, kept: Kept, added: Sequence[NewColumn]) -> None:
        self._name = name
        self._kept = kept
        self._added = added
        self._rows = 0

    def note(self, row: Row) -> None:
        self._kept.note(row)
        self._rows += 1

    @contextlib.contextmanager
    def writing(self, file: BinaryIO) -> Iterator[Write]:
        own = self._kept.schema()
        if taken := [column.name for column in self._added if column.name in own.names]:
            raise BadInput(f"{self._name} would have two columns named {taken[0]!r}. Rename the input's.")
        waiting: list[Sequence[object]] = []
        items = 0

        def flush() -> None:
            nonlocal items
            arrays, apart = self._kept.take()
            new = map(arrow_added.array, self._added, zip(*waiting, strict=True))
            groups.add(pa.RecordBatch.from_arrays([*arrays, *new], schema=schema), apart)
            waiting.clear()
            items = 0

        def write(row: Row, values: Sequence[object]) -> None:
            nonlocal items
            waiting.append(tuple(values))
            items += sum(map(length_hint, values))
            if self._kept.add(row) or items >= _WAITING_ITEMS or len(waiting) >= _WAITING_ROWS:
                flush()

        schema = arrow_added.extended(own, self._added, self._rows)
        with pq.ParquetWriter(file, schema, write_page_checksum=True) as writer:
            groups = _Groups(writer)
            yield write
            if waiting:
                flush()
            groups.finish()


class _Groups:
    """Gathers batches into row groups."""

    def __init__(self, writer: pq.ParquetWriter) -> None:
        self._writer = writer
        self._batches: list[pa.RecordBatch] = []
        self._rows = self._bytes = 0
        self._dictionaries: dict[int, pa.Array] = {}

    def add(self, batch: pa.RecordBatch, apart: bool) -> None:
        if apart or self._rows >= GROUP_ROWS or self._bytes >= GROUP_BYTES:
            self.finish()
        arrays = batch.columns
        for position, array in enumerate(arrays):
            if isinstance(array, pa.DictionaryArray):
                # Each batch comes with a copy of the whole dictionary, and one is enough.
                known = self._dictionaries.get(position)
                if known is None or not known.equals(array.dictionary):
                    self._bytes += 0 if known is None else known.nbytes
                    known = self._dictionaries[position] = array.dictionary
                arrays[position] = pa.DictionaryArray.from_arrays(array.indices, known, ordered=array.type.ordered)
                array = array.indices
            self._bytes += array.nbytes + 512  # the array's own, which counts in a wide table
        self._batches.append(pa.RecordBatch.from_arrays(arrays, schema=batch.schema))
        self._rows += len(batch)

    def finish(self) -> None:
        if self._batches:
            self._writer.write_table(pa.Table.from_batches(self._batches))
        self._batches, self._dictionaries = [], {}
        self._rows = self._bytes = 0
