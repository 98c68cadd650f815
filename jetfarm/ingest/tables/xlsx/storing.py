"""How a sheet holds any format's cell: as a number where that changes nothing, and otherwise as text."""

import math
import re
from datetime import date, datetime, time
from decimal import Decimal

import msgspec

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.xlsx import numbers
from jetfarm.ingest.tables.xlsx.numbers import GENERAL, Code, Number

CELL_UNITS = 32_767  # of UTF-16, in which an emoji takes two
_DIGITS = 15  # that a spreadsheet shows, and keeps when the cell is edited
_WHOLE = 1  # the built-in format `0`; General would show 12 digits or more as 1.2E+11
_FIXED = re.compile(r"-?(?:0|[1-9][0-9]*)\.([0-9]+)")

Storable = str | bool | tuple[Number, Code] | None


def storable(cell: object) -> Storable:
    if cell is None or isinstance(cell, str | bool):
        return cell
    if isinstance(cell, int):
        if abs(cell) >= 10**_DIGITS:
            return str(Decimal(cell))
        return int(cell), GENERAL if abs(cell) < 10**11 else _WHOLE
    if isinstance(cell, float):
        if math.isfinite(cell):
            return float(cell), GENERAL
        return "NaN" if math.isnan(cell) else "Infinity" if cell > 0 else "-Infinity"
    if isinstance(cell, msgspec.Raw):
        return _json(cell)
    if isinstance(cell, Decimal):
        return _spelled(f"{cell:f}" if cell.is_finite() and abs(cell.adjusted()) < 100 else str(cell))
    # Subclasses, as pandas has them, may hold nanoseconds or no time at all.
    exact = type(cell) in (date, datetime, time)
    if exact and isinstance(cell, date | time) and (days := numbers.serial(cell)) is not None:
        return days, _moment_format(cell)
    return cells.text(cell)


def units(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-16-le", "surrogatepass")) // 2


def pieces(text: str) -> list[str]:
    step = CELL_UNITS if units(text) == len(text) else CELL_UNITS // 2
    return [text[start : start + step] for start in range(0, len(text), step)]


def _json(cell: msgspec.Raw) -> Storable:
    try:
        value = cells.value(cell)
    except BadInput:  # NaN, or half a surrogate pair: it stays as it was spelled
        return bytes(cell).decode(errors="backslashreplace")
    if value is None or isinstance(value, str | bool):
        return value
    return _spelled(bytes(cell).decode())


def _spelled(text: str) -> Storable:
    """A number only if it would read the same: 1.50 is one, with two decimals, and 1e5 or a 20-digit id is not."""
    try:
        number = float(text)
    except ValueError:
        return text
    if abs(number) < 10**_DIGITS and text == str(int(number)):
        return storable(int(number))
    if math.isfinite(number) and text == repr(number) and not text.endswith(".0"):
        return number, GENERAL
    if (fixed := _FIXED.fullmatch(text)) and len(text.lstrip("-")) - 1 <= _DIGITS:
        return number, "0." + "0" * len(fixed[1])
    return text


def _moment_format(moment: date | time) -> str:
    if not isinstance(moment, datetime | time):
        return "yyyy-mm-dd"
    return ("yyyy-mm-dd " if isinstance(moment, datetime) else "") + "hh:mm:ss" + (".000" if moment.microsecond else "")
