"""Whether two cells came from the same cell of an input, when each output's format has had its way with it."""

import json

import msgspec

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells


def same(a: object, b: object, *, one_format: bool) -> bool:
    if a == b:
        return True
    first, second = _text(a), _text(b)
    if first == second:
        return True
    if one_format and _is_text(a) and _is_text(b):
        return False
    try:
        return _meaning(first) == _meaning(second)
    except (ValueError, RecursionError):
        return False


def _is_text(cell: object) -> bool:
    return bytes(cell).startswith(b'"') if isinstance(cell, msgspec.Raw) else isinstance(cell, str)


def _text(cell: object) -> str:
    try:
        return cells.text(cell) or ""
    except BadInput:
        return bytes(cell).decode(errors="replace") if isinstance(cell, msgspec.Raw) else repr(cell)


def _meaning(text: str) -> object:
    """JSON has no NaN, so it may have become a null; and Parquet gives a struct's absent fields as nulls."""
    return json.loads(text or "null", parse_constant=lambda _: None, object_hook=_without_nulls)


def _without_nulls(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}
