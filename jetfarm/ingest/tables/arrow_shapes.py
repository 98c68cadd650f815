"""The narrowest Arrow type that holds all of a column's values with nothing lost, if there is one."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

MAX_DEPTH = 16
MAX_FIELDS = 256  # in a column, at all depths: each becomes a column of the file

_SCALARS = {
    bool: pa.bool_(),
    float: pa.float64(),
    str: pa.string(),
    bytes: pa.binary(),
    date: pa.date32(),
    datetime: pa.timestamp("us"),
    time: pa.time64("us"),
    timedelta: pa.duration("us"),
}


class Inexact:
    """Stands for a value that only its own spelling keeps."""


def exact_float(spelled: str) -> object:
    """A float if, printed with as many digits, it is the same number. For a JSON decoder."""
    number = float(spelled)
    if (len(spelled) <= 15 and 1e-300 < abs(number) < 1e300) or repr(number) == spelled:
        return number
    try:
        written = Decimal(spelled)
    except ArithmeticError:  # an exponent of twenty digits
        return Inexact()
    return number if Decimal(f"{number:.{len(written.as_tuple().digits)}g}") == written else Inexact()


class Shape:
    """What has been seen at one place: in a column, in its lists, or under one key of its objects."""

    __slots__ = ("fields", "greatest", "item", "kinds", "least")

    def __init__(self) -> None:
        self.kinds: set[type] = set()
        self.least = self.greatest = 0
        self.item: Shape | None = None
        self.fields: dict[str, Shape] | None = None

    def see(self, value: Any, depth: int = 0, room: int = MAX_FIELDS) -> None:
        if value is None:
            return
        kind = type(value)
        self.kinds.add(kind)
        if kind is str or kind is float:
            return
        if kind is int:
            if value > self.greatest:
                self.greatest = value
            elif value < self.least:
                self.least = value
        elif kind is list and depth < MAX_DEPTH:
            self.item = self.item or Shape()
            for item in value:
                self.item.see(item, depth + 1, room)
        elif kind is dict and depth < MAX_DEPTH and 0 < len(value) <= room:
            self.fields = self.fields or {key: Shape() for key in value}
            if value.keys() != self.fields.keys():  # a struct cannot tell an absent key from a null
                self.kinds.add(Inexact)
                return
            for key, item in value.items():
                self.fields[key].see(item, depth + 1, room // len(value))
        elif kind in (list, dict) or getattr(value, "tzinfo", None):
            self.kinds.add(Inexact)

    def arrow_type(self) -> pa.DataType | None:
        kinds = self.kinds
        if kinds == {int}:
            if self.least >= -(2**63) and self.greatest < 2**63:
                return pa.int64()
            if self.least >= 0 and self.greatest < 2**64:
                return pa.uint64()
            return pa.decimal128(38, 0) if max(-self.least, self.greatest) < 10**38 else None
        if kinds == {int, float}:
            return pa.float64() if max(-self.least, self.greatest) <= 2**53 else None
        if kinds == {date, datetime}:
            return _SCALARS[datetime]
        if kinds == {list} and self.item:
            item = self.item.arrow_type()
            return None if item is None else pa.list_(item)
        if kinds == {dict} and self.fields:
            fields = [(key, shape.arrow_type()) for key, shape in self.fields.items()]
            return None if any(kind is None for _, kind in fields) else pa.struct(fields)
        return _SCALARS.get(next(iter(kinds), str)) if len(kinds) <= 1 else None
