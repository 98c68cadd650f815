"""Parquet's columns on their way to Parquet. They stay Arrow's arrays, so they arrive exactly as they were."""

from collections.abc import Sequence
from typing import cast

import pyarrow as pa

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.arrow_metadata import without_stale_types
from jetfarm.ingest.tables.columnar import Cells
from jetfarm.ingest.tables.parquet_table import ParquetBlock
from jetfarm.ingest.tables.rows import Row, Table

_WAY_OUT = "Give the parts the same types, or write JSON Lines."


class Copied:
    def __init__(self, table: Table, parts: Sequence[tuple[str, pa.Schema]]) -> None:
        self._table = table
        self._schema = united(parts)
        # Two row groups' dictionaries together may have more entries than their indices' type can count.
        self._keep_groups = any("dictionary<" in str(field.type) for field in self._schema)
        self._noted: object = None
        self._group: object = None
        self._first: Row | None = None
        self._count = 0

    def note(self, row: Row) -> None:
        cells = cast(Cells, row.cells)
        if cells.block is not self._noted:
            self._noted = cells.block
            self._conformed(cells.block.native, row)

    def schema(self) -> pa.Schema:
        self._noted = None
        return self._schema

    def add(self, row: Row) -> bool:
        cells = cast(Cells, row.cells)
        if self._first is None:
            self._first = row
        self._count += 1
        return cells.index + 1 == len(cells.block.native)

    def take(self) -> tuple[list[pa.Array], bool]:
        assert self._first is not None
        cells = cast(Cells, self._first.cells)
        block = cast(ParquetBlock, cells.block)
        arrays = self._conformed(block.native.slice(cells.index, self._count), self._first)
        apart = self._keep_groups and block.group is not self._group
        self._first, self._count, self._group = None, 0, block.group
        return arrays, apart

    def _conformed(self, batch: pa.RecordBatch, first: Row) -> list[pa.Array]:
        own = dict(zip(batch.schema.names, batch.columns, strict=True))
        arrays = []
        for field in self._schema:
            array = own[field.name] if field.name in own else pa.nulls(len(batch), field.type)
            try:
                arrays.append(array if array.type == field.type else array.cast(field.type))
            except pa.ArrowException as error:
                raise BadInput(
                    f"{self._table.place(first)} or soon after: the column {field.name!r} is {array.type}, and does "
                    f"not fit the {field.type} that the other parts need ({error}). {_WAY_OUT}"
                ) from None
        return arrays


def united(parts: Sequence[tuple[str, pa.Schema]]) -> pa.Schema:
    """Every part's columns, each in a type that holds all the parts' own. The metadata is the first part's."""
    first = parts[0][1]
    fields = {field.name: field for field in first}
    for name, schema in parts[1:]:
        if schema.equals(first):
            continue
        for column in fields.keys() - set(schema.names):
            fields[column] = fields[column].with_nullable(True)
        for field in schema:
            known = fields.get(field.name)
            try:
                fields[field.name] = field.with_nullable(True) if known is None else _wider(known, field)
            except pa.ArrowException:
                raise BadInput(
                    f"{name}: the column {field.name!r} is {field.type}, but {fields[field.name].type} in the parts "
                    f"before it. {_WAY_OUT}"
                ) from None
    changed = {field.name for field in first if fields[field.name].type != field.type}
    return pa.schema(fields.values(), without_stale_types(first.metadata or {}, changed) or None)


def _wider(known: pa.Field, field: pa.Field) -> pa.Field:
    if pa.types.is_dictionary(known.type) != pa.types.is_dictionary(field.type) and pa.null() not in (
        known.type,
        field.type,
    ):
        known, field = (
            either.with_type(either.type.value_type) if pa.types.is_dictionary(either.type) else either
            for either in (known, field)
        )
    if known.type != field.type:  # one library writes text as views, and another does not
        known, field = (
            either.with_type(pa.large_string()) if pa.types.is_string_view(either.type) else either
            for either in (known, field)
        )
    return pa.unify_schemas([pa.schema([known]), pa.schema([field])], promote_options="permissive").field(0)
