"""Reading a cell, whichever format it came from.

JSON's cells are `msgspec.Raw`, so that `1e5` and a 20-digit id come back as typed. CSV's are text. The others are
Python's own values: numbers, Decimal, dates and times, bytes, lists and dicts.
"""

import msgspec

from jetfarm.errors import BadInput


class Blank(str):
    """A spreadsheet's empty cell: empty text in a prompt, as in CSV, but no text in a column of numbers."""

    __slots__ = ()


BLANK = Blank()

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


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
    spelled = _encode(held)
    return str(_decode(spelled)) if spelled.startswith(b'"') else spelled.decode()
