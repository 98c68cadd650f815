"""Arrow's arrays as cells, with nothing rounded, and the same whether or not pandas is installed."""

import math
import struct
from collections.abc import Sequence
from datetime import date, timedelta
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from jetfarm.ingest.tables.columnar import INFINITIES
from jetfarm.ingest.tables.nanoseconds import finer

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAYS_IN_400_YEARS = 146_097


def values(array: pa.Array, *, nan_as_null: bool = False) -> list[Any]:
    """What Python or JSON has no type for comes as text: NaN, a nanosecond, the year 10000."""
    if isinstance(array, pa.ChunkedArray):
        return [cell for chunk in array.chunks for cell in values(chunk, nan_as_null=nan_as_null)]
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name not in ("arrow.uuid", "arrow.bool8"):
            return values(array.storage, nan_as_null=nan_as_null)
    elif types.is_dictionary(kind):
        return _decoded(array, nan_as_null)
    elif types.is_run_end_encoded(kind):
        return values(pc.run_end_decode(array), nan_as_null=nan_as_null)
    elif types.is_floating(kind):
        if pc.all(pc.is_finite(array.cast(pa.float64()))).as_py():
            return _floats(array)
        nan = None if nan_as_null else "NaN"
        return [INFINITIES.get(cell, cell) if cell == cell else nan for cell in _floats(array)]
    elif types.is_temporal(kind) and not types.is_interval(kind):
        return _times(array)
    elif types.is_nested(kind) and not types.is_union(kind):
        nested = _structs(array, nan_as_null) if types.is_struct(kind) else _lists(array, nan_as_null)
        if array.null_count:
            return [cell if valid else None for cell, valid in zip(nested, array.is_valid().to_pylist(), strict=True)]
        return nested
    plain: list[Any] = array.to_pylist()
    return plain


def _decoded(array: pa.DictionaryArray, nan_as_null: bool) -> list[Any]:
    """Each entry that is used is converted once, so a long text that many rows share takes its room once."""
    used = array.indices.unique().drop_null()
    dictionary = array.dictionary
    if types.is_string_view(dictionary.type):  # `take` has no kernel for views
        dictionary = dictionary.cast(pa.large_string())
    entries = dict(zip(used.to_pylist(), values(dictionary.take(used), nan_as_null=nan_as_null), strict=True))
    return [entries.get(index) for index in array.indices.to_pylist()]


def _floats(array: pa.Array) -> list[Any]:
    if types.is_float32(array.type):
        array = array.cast(pa.string()).cast(pa.float64())  # 0.1, and not 0.10000000149011612
    elif types.is_float16(array.type):
        return [_half(cell) for cell in array.cast(pa.float64()).to_pylist()]
    floats: list[Any] = array.to_pylist()
    return floats


def _half(exact: float | None) -> float | None:
    if exact is None or not math.isfinite(exact):
        return exact
    shorter = (float(f"{exact:.{digits}g}") for digits in range(1, 6))
    return next(near for near in shorter if abs(near) < 65_520 and struct.pack("e", near) == struct.pack("e", exact))


def _structs(array: pa.StructArray, nan_as_null: bool) -> list[Any]:
    names = [field.name for field in array.type]
    fields = [values(field, nan_as_null=nan_as_null) for field in array.flatten()]
    if not fields:
        return [{} for _ in range(len(array))]
    return [_mapping(list(zip(names, cells, strict=True))) for cells in zip(*fields, strict=True)]


def _lists(array: pa.Array, nan_as_null: bool) -> list[Any]:
    is_map = types.is_map(array.type)
    if is_map:
        array = array.view(pa.list_(array.type.field(0)))
    flat = array.flatten()
    ends = accumulate((length or 0 for length in pc.list_value_length(array).to_pylist()), initial=0)
    if is_map:
        keys, items = (values(field, nan_as_null=nan_as_null) for field in flat.flatten())
        pairs = list(zip(keys, items, strict=True))
        return [_mapping(pairs[start:end]) for start, end in pairwise(ends)]
    cells = values(flat, nan_as_null=nan_as_null)
    return [cells[start:end] for start, end in pairwise(ends)]


def _mapping(pairs: Sequence[tuple[object, object]]) -> object:
    """A dict where JSON's object can hold it, and pairs where a key is repeated or is no text."""
    named = {key: item for key, item in pairs if isinstance(key, str)}
    return named if len(named) == len(pairs) else [list(pair) for pair in pairs]


def _times(array: pa.Array) -> list[Any]:
    kind = array.type
    counts = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    try:
        if getattr(kind, "unit", None) != "ns":
            times: list[Any] = array.to_pylist()
            return times
        parts = [None if count is None else divmod(count, 1000) for count in counts.to_pylist()]
        coarse = pa.array([part and part[0] for part in parts], pa.int64()).view(_in_microseconds(kind)).to_pylist()
        return [part and finer(cell, part[1]) for cell, part in zip(coarse, parts, strict=True)]
    except (OverflowError, ValueError, KeyError):  # out of Python's range, or in a zone that this machine lacks
        if len(array) > 1:
            half = len(array) // 2
            return _times(array[:half]) + _times(array[half:])
        return [_spelled(counts[0].as_py(), kind)]


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if types.is_duration(kind) else pa.time64("us")


def _spelled(count: int, kind: pa.DataType) -> str:
    if types.is_date(kind):
        return _day(count if types.is_date32(kind) else count // 86_400_000)
    per_second = _PER_SECOND[kind.unit]
    seconds, fraction = divmod(count if types.is_timestamp(kind) else abs(count), per_second)
    decimals = f".{fraction:0{len(str(per_second)) - 1}}" if fraction else ""
    if not types.is_timestamp(kind):
        return f"{'-' if count < 0 else ''}PT{seconds}{decimals}S"
    days, seconds = divmod(seconds, 86_400)
    return f"{_day(days)}T{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimals}{'Z' * bool(kind.tz)}"


def _day(since_epoch: int) -> str:
    eras, days = divmod(since_epoch, _DAYS_IN_400_YEARS)  # after which the calendar repeats
    day = date(1970, 1, 1) + timedelta(days)
    year = day.year + 400 * eras
    return f"{year:04}-{day:%m-%d}" if 0 <= year <= 9999 else f"{year:+05}-{day:%m-%d}"
