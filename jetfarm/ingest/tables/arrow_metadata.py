"""What a schema's metadata must forget when a column changes its type."""

import json


def without_stale_types(metadata: dict[bytes, bytes], changed: set[str]) -> dict[bytes, bytes]:
    """pandas would cast such a column back to the type that it had."""
    if not changed or b"pandas" not in metadata:
        return metadata
    try:
        described = json.loads(metadata[b"pandas"])
        for column in described["columns"]:
            if column["field_name"] in changed:
                column.update(pandas_type="object", numpy_type="object", metadata=None)
    except (ValueError, LookupError, TypeError, RecursionError):
        return metadata
    return metadata | {b"pandas": json.dumps(described).encode()}
