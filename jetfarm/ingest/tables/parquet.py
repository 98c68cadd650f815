"""Parquet's way in, for `opening.py`."""

from collections.abc import Callable, Sequence
from typing import BinaryIO

from jetfarm.ingest.tables.arrow_copied import Copied
from jetfarm.ingest.tables.arrow_inferred import Inferred
from jetfarm.ingest.tables.parquet_output import ParquetOutput
from jetfarm.ingest.tables.parquet_table import ParquetTable
from jetfarm.ingest.tables.rows import NewColumn, Output, ReadOptions, Table, WriteOptions


def read(open_file: Callable[[], BinaryIO], name: str, options: ReadOptions) -> Table:
    return ParquetTable(open_file, name)


def output(name: str, table: Table, added: Sequence[NewColumn], options: WriteOptions) -> Output:
    parts = getattr(table, "parts", [table])
    if all(isinstance(part, ParquetTable) for part in parts):
        return ParquetOutput(name, Copied(table, [(part.name, part.schema) for part in parts]), added)
    return ParquetOutput(name, Inferred(table), added)
