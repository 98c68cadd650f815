"""Reading a cell, whichever format it came from.

JSON's cells are `msgspec.Raw`, so that `1e5` and a 20-digit id come back as typed. CSV's are text. The others are
Python's own values: numbers, Decimal, dates and times, bytes, lists and dicts.
"""

import math
from decimal import Decimal

import msgspec

from jetfarm.errors import BadInput


class Blank(str):
    """A spreadsheet's empty cell: empty text in a prompt, as in CSV, but no text in a column of numbers."""

    __slots__ = ()


BLANK = Blank()

_decode = msgspec.json.Decoder().decode


def _plain(held: object) -> object:
    """What stands in JSON for a value that msgspec does not know, such as NumPy's and pandas'."""
    if isinstance(held, Blank):
        return None
    for method in ("isoformat", "tolist"):
        if hasattr(held, method):
            return getattr(held, method)()
    return str.__str__(held) if isinstance(held, str) else str(held)


_encode = msgspec.json.Encoder(decimal_format="number", enc_hook=_plain).encode


def as_json(cell: object) -> bytes:
    """Raises as `value` does."""
    try:
        return _encode(cell)
    except (TypeError, ValueError, OverflowError, RecursionError):
        raise BadInput("broken Unicode, or a value that JSON cannot express") from None


def value(cell: object) -> object:
    """As Python's own. Raises BadInput with what the cell holds, to follow the words `The column holds`."""
    if not isinstance(cell, msgspec.Raw):
        return cell
    try:
        return _decode(cell)
    except (msgspec.DecodeError, RecursionError):
        raise BadInput("NaN, a number out of range or broken Unicode") from None


def text(cell: object) -> str | None:
    """As it stands in a prompt or a CSV file; None for a null. Raises as `value` does."""
    held = value(cell)
    if held is None or isinstance(held, str):
        return held
    if isinstance(cell, msgspec.Raw):
        return bytes(cell).decode()
    if isinstance(held, Decimal) and held.is_finite() and -100 < held.adjusted() < 0:
        return f"{held:f}"  # 0.0000000000, and not 0E-10
    if isinstance(held, float) and not math.isfinite(held):
        return None if math.isnan(held) else str(float(held))  # pandas' missing value is NaN
    spelled = as_json(held)
    return str(_decode(spelled)) if spelled.startswith(b'"') else spelled.decode()
