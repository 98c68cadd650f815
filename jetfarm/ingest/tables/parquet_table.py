"""Reading a Parquet file a few megabytes at a time, however it was cut into row groups."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import arrow_values, limits, parquet_pages, spool
from jetfarm.ingest.tables.arrow_metadata import without_stale_types
from jetfarm.ingest.tables.columnar import Block, positions
from jetfarm.ingest.tables.parquet_pacing import BATCH_BYTES, BATCH_ROWS, Pace, pace
from jetfarm.ingest.tables.rows import Row

FOOTER_BYTES = 32 * 1024 * 1024
_HOPELESS_BYTES = 16 * limits.ROW_BYTES  # a demand is an upper bound, so it refuses only what is far past the limits
_REWRITE = "Write the file again with smaller row groups or pages, or without that column."


class ParquetBlock(Block):
    """`group` is the same object for the blocks of one row group."""

    __slots__ = ("group",)

    def __init__(self, batch: pa.RecordBatch, columns: Mapping[str, int], group: object) -> None:
        super().__init__(batch, columns, lambda native, position: arrow_values.values(native.column(position)))
        self.group = group


class ParquetTable:
    def __init__(self, open_file: Callable[[], BinaryIO], name: str) -> None:
        self.name = name
        self._open_file = open_file
        with self._opened("ms") as (_, parquet):
            self._int96_unit = "ns" if _int96_fits_nanoseconds(parquet) else "us"
        with self._opened(self._int96_unit) as (_, parquet):
            self._stored: pa.Schema = parquet.schema_arrow
            self.schema = self._stored
            self.columns: Sequence[str] = self.schema.names
        if len(self.columns) > limits.COLUMNS:
            raise BadInput(f"{name} has more than the limit of {limits.COLUMNS:,} columns. Leave some out.")
        self._positions = positions(name, self.columns)
        self._labels: list[pa.Scalar] = []

    def label(self, cells: Mapping[str, str | None]) -> None:
        """Adds columns of text that are the same in every row."""
        self._labels = [pa.scalar(cell, pa.string()) for cell in cells.values()]
        fields = [*self._stored, *(pa.field(column, pa.string()) for column in cells)]
        self.schema = pa.schema(fields, without_stale_types(self._stored.metadata or {}, set(cells)) or None)
        self.columns = self.schema.names
        self._positions = positions(self.name, self.columns)

    def place(self, row: Row) -> str:
        return f"{self.name}, row {row.line:,}"

    def rows(self) -> Iterator[Row]:
        for line, block in self._blocks():
            yield from block.rows(line)

    def _blocks(self) -> Iterator[tuple[int, Block]]:
        with self._opened(self._int96_unit) as (file, parquet):
            if not parquet.schema_arrow.equals(self._stored):
                raise BadInput(f"{self.name} changed while it was being read. Run the command again.")
            leaves: dict[str, list[int]] = {column: [] for column in self._stored.names}
            for leaf, path in enumerate(parquet.reader.column_paths):
                leaves[path[0]].append(leaf)
            line = 1
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                if group.num_rows == 0 or not leaves:
                    continue
                paced = pace({name: self._demands(file, parquet, number, leaves[name], name) for name in leaves})
                for batch in _joined(self._batches(parquet, number, leaves, paced)):
                    batch.validate(full=True)  # text that is not UTF-8, above all, while no work has been paid for
                    self._check_sizes(batch, line)
                    if self._labels:
                        arrays = [*batch.columns, *(pa.repeat(label, len(batch)) for label in self._labels)]
                        batch = pa.RecordBatch.from_arrays(arrays, schema=self.schema)
                    yield line, ParquetBlock(batch, self._positions, group)
                    line += len(batch)
            if leaves and line - 1 != parquet.metadata.num_rows:
                raise ValueError(f"it has {line - 1:,} rows, and its footer says {parquet.metadata.num_rows:,}")

    @contextlib.contextmanager
    def _opened(self, int96_unit: str) -> Iterator[tuple[BinaryIO, pq.ParquetFile]]:
        with self._open_file() as file, contextlib.ExitStack() as stack:
            self._check_ends(file)
            try:
                yield (
                    file,
                    pq.ParquetFile(
                        stack.enter_context(_native(file)),
                        buffer_size=parquet_pages.READ_BUFFER_BYTES,  # or else it reads a row group whole
                        pre_buffer=False,
                        coerce_int96_timestamp_unit=int96_unit,
                        page_checksum_verification=True,
                    ),
                )
            except BadInput:
                raise
            except (OSError, ValueError, KeyError, pa.ArrowException) as error:
                if isinstance(error, OSError) and error.errno:  # the disk's or the network's, and not the file's
                    raise BadInput(f"{self.name} cannot be read: {error.strerror}.") from None
                cause = ascii(str(error).strip().partition("\n")[0][:200].rstrip("."))[1:-1]
                if "crypt" in cause.lower():
                    raise self._encrypted() from None
                raise BadInput(f"{self.name} is damaged ({cause}). Copy or export it again.") from None

    def _check_ends(self, file: BinaryIO) -> None:
        start = file.read(4)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 8))
        footer_bytes, end = int.from_bytes(file.read(4), "little"), file.read(4)
        if b"PARE" in (start, end):
            raise self._encrypted()
        if start != b"PAR1":
            what = "empty" if size == 0 else "not a Parquet file"
            raise BadInput(f"{self.name} is {what}. Export it again, or name its format with --input-format.")
        if end != b"PAR1" or footer_bytes > size - 12:
            raise BadInput(f"{self.name} is cut short, or is still being written. Copy or export it again.")
        if footer_bytes > FOOTER_BYTES:
            raise BadInput(
                f"{self.name} has a footer past the limit of {FOOTER_BYTES:,} bytes. "
                "Write it again with larger row groups, or as several parts."
            )

    def _encrypted(self) -> BadInput:
        return BadInput(f"{self.name} is encrypted. Export it again without encryption.")

    def _demands(
        self, file: BinaryIO, parquet: pq.ParquetFile, number: int, leaves: Sequence[int], name: str
    ) -> list[parquet_pages.Demand]:
        # `group.column` aborts the process if the column is encrypted or its metadata is damaged. Reading no rows
        # meets the same fault, and raises.
        next(parquet.reader.iter_batches(0, [number], leaves, use_threads=False), None)
        group = parquet.metadata.row_group(number)
        try:
            demands = [
                parquet_pages.demand(file, parquet.schema.column(leaf), group.column(leaf), group.num_rows)
                for leaf in leaves
            ]
        except parquet_pages.PageTooLarge:
            raise BadInput(
                f"{self.name}: the column {name!r} has a page past the limit of {parquet_pages.PAGE_BYTES:,} bytes. "
                f"{_REWRITE}"
            ) from None
        if sum(demand.row_bytes for demand in demands) > _HOPELESS_BYTES:
            raise self._cell_too_large(self.name, name)
        return demands

    def _batches(
        self, parquet: pq.ParquetFile, group: int, leaves: Mapping[str, Sequence[int]], paced: Pace
    ) -> Iterator[pa.RecordBatch]:
        def sweep(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
            # By number: `ParquetFile.iter_batches` takes a dot in a name for a path into a struct.
            numbers = [leaf for column in columns for leaf in leaves[column]]
            yield from parquet.reader.iter_batches(paced.batch_rows, [group], numbers, use_threads=False)

        if not paced.spooled:
            yield from sweep(paced.sweeps[0])
            return
        # Too much to hold while the rows are used. Each set of columns goes through a temporary file, in batches.
        with contextlib.ExitStack() as stack:
            spools = [
                _spooled(sweep(columns), stack.enter_context(tempfile.TemporaryFile(dir=spool.folder())))
                for columns in paced.sweeps
            ]
            for pieces in zip(*spools, strict=True):
                arrays = [array for piece in pieces for array in piece.columns]
                yield pa.RecordBatch.from_arrays(arrays, schema=self._stored)

    def _check_sizes(self, batch: pa.RecordBatch, line: int) -> None:
        if batch.get_total_buffer_size() <= limits.CELL_BYTES:
            return
        sizes = [
            0 if pa.types.is_dictionary(array.type) else array.nbytes  # which would count the whole dictionary
            for array in batch.columns
        ]
        if sum(sizes) <= limits.CELL_BYTES:
            return
        if len(batch) > 1:
            half = len(batch) // 2
            self._check_sizes(batch[:half], line)
            self._check_sizes(batch[half:], line + half)
        elif max(sizes) > limits.CELL_BYTES + 8:  # its offset and its validity are not the cell's own
            raise self._cell_too_large(self.place(Row(line, {})), self.columns[sizes.index(max(sizes))])
        elif sum(sizes) > limits.ROW_BYTES:
            raise BadInput(
                f"{self.place(Row(line, {}))} is past the limit of {limits.ROW_BYTES:,} bytes. Leave some columns out."
            )

    def _cell_too_large(self, place: str, column: str) -> BadInput:
        return BadInput(
            f"{place}: a cell of the column {column!r} is past the limit of {limits.CELL_BYTES:,} bytes. "
            "Shorten it, or leave the column out."
        )


def _native(file: BinaryIO) -> contextlib.AbstractContextManager[object]:
    """Through Python's file, each page would be held once more."""
    raw = getattr(file, "raw", None)
    if type(raw) is io.FileIO and not isinstance(raw.name, int):
        native: contextlib.AbstractContextManager[object] = pa.OSFile(os.fsencode(raw.name))
        return native
    return contextlib.nullcontext(file)


def _spooled(batches: Iterator[pa.RecordBatch], file: BinaryIO) -> Iterable[pa.RecordBatch]:
    if (first := next(batches, None)) is None:
        return []
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    try:
        with pa.ipc.new_stream(file, first.schema, options=options) as stream:
            stream.write_batch(first)
            for batch in batches:
                stream.write_batch(batch)
                pa.default_memory_pool().release_unused()  # the room of a large page that has been replaced
        file.seek(0)
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(
            error.errno, f"{error.strerror}, while unpacking it into a temporary file. TMPDIR names the folder for it"
        ) from None
    pa.default_memory_pool().release_unused()
    again: Iterable[pa.RecordBatch] = pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    return again


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """One long cell makes all its row group's batches small, and every later step pays by the batch."""
    waiting: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        waiting.append(batch)
        rows += len(batch)
        size += batch.get_total_buffer_size()
        if rows >= BATCH_ROWS // 4 or size >= BATCH_BYTES // 2:
            yield from _join(waiting)
            waiting, rows, size = [], 0, 0
    yield from _join(waiting)


def _join(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    try:
        return [pa.concat_batches(batches)] if len(batches) > 1 else batches
    except pa.ArrowException:  # dictionaries that cannot be merged
        return batches


def _int96_fits_nanoseconds(parquet: pq.ParquetFile) -> bool:
    """Spark's and Hive's timestamps. As nanoseconds, pyarrow would silently turn 9999-12-31 into a day in 1816."""
    leaves = [leaf for leaf in range(len(parquet.schema)) if parquet.schema.column(leaf).physical_type == "INT96"]
    for leaf in leaves:
        for batch in parquet.reader.iter_batches(BATCH_ROWS, range(parquet.num_row_groups), [leaf], use_threads=False):
            array = batch.column(0)
            while pa.types.is_nested(array.type):
                array = array.field(0) if pa.types.is_struct(array.type) else array.values
            if (pc.max(pc.abs(array.view(pa.int64()))).as_py() or 0) >= 2**63 // 10**6:
                return False
    return True
