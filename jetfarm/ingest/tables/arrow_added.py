"""A run's new columns in Arrow: their types, their arrays, and their entries in other libraries' metadata."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa

from jetfarm.ingest.tables.rows import Kind, NewColumn

TYPES: dict[Kind, pa.DataType] = {
    "text": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "texts": pa.list_(pa.string()),
    "floats": pa.list_(pa.float64()),
    "vector": pa.list_(pa.float32()),
    "json": pa.string(),
}
_IN_PANDAS: dict[Kind, tuple[str, str]] = {
    "text": ("unicode", "object"),
    "integer": ("int64", "Int64"),  # or else one failed row turns the column into floats
    "number": ("float64", "float64"),
    "boolean": ("bool", "boolean"),
    "texts": ("list[unicode]", "object"),
    "floats": ("list[float64]", "object"),
    "vector": ("list[float32]", "object"),
    "json": ("unicode", "object"),
}
_TEXT_NAMES = {"name": None, "field_name": None, "pandas_type": "unicode", "numpy_type": "object", "metadata": None}


def array(column: NewColumn, cells: Sequence[object]) -> pa.Array:
    if column.kind == "json":
        cells = [None if cell is None else msgspec.json.encode(cell) for cell in cells]
    return pa.array(cells, TYPES[column.kind])


def extended(schema: pa.Schema, added: Sequence[NewColumn], rows: int) -> pa.Schema:
    """The schema of the first `rows` rows with the new columns after their own."""
    metadata = dict(schema.metadata or {})
    for key, extend in ((b"pandas", _extend_pandas), (b"huggingface", _extend_hugging_face)):
        if key in metadata:
            try:
                described = json.loads(metadata[key])
                extend(described, added, rows)
                metadata[key] = json.dumps(described).encode()
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                del metadata[key]  # its own library could not load it either
    for key in (
        b"org.apache.spark.sql.parquet.row.metadata",
        b"parquet.avro.schema",
        b"avro.schema",
        b"iceberg.schema",
    ):
        metadata.pop(key, None)  # their readers trust them over the file's own schema, and would hide the new columns
    return pa.schema([*schema, *(pa.field(column.name, TYPES[column.kind]) for column in added)], metadata or None)


def _extend_pandas(described: Any, added: Sequence[NewColumn], rows: int) -> None:
    for index in described["index_columns"]:
        if isinstance(index, dict) and index["kind"] == "range":
            index["stop"] = index["start"] + rows * index["step"]
    # pandas casts every column's name to the type of the old names, which the new ones need not fit.
    levels = described["column_indexes"] = [
        level if level["pandas_type"] == "unicode" else _TEXT_NAMES | {"name": level["name"]}
        for level in described.get("column_indexes", [])
    ]
    for column in added:
        pandas_type, numpy_type = _IN_PANDAS[column.kind]
        name = str((column.name, *[""] * (len(levels) - 1))) if len(levels) > 1 else column.name
        described["columns"].append(
            {
                "name": name,
                "field_name": column.name,
                "pandas_type": pandas_type,
                "numpy_type": numpy_type,
                "metadata": None,
            }
        )


def _extend_hugging_face(described: Any, added: Sequence[NewColumn], rows: int) -> None:
    described.pop("fingerprint", None)  # it names the input's cached results
    for column in added:
        kind = TYPES[column.kind]
        item = kind.value_type if pa.types.is_list(kind) else kind
        value = {"dtype": {"double": "float64", "float": "float32"}.get(str(item), str(item)), "_type": "Value"}
        described["info"]["features"][column.name] = value if item is kind else {"feature": value, "_type": "Sequence"}
