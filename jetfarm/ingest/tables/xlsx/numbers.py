"""A spreadsheet keeps dates, percentages and codes such as 007 as numbers. Their format says what was typed."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal

Number = int | float
Code = int | str  # of a number format: a built-in one's id, which each language shows its own way, or its own text

GENERAL = 0
EPOCH = datetime(1899, 12, 30)
FIRST_TRUE_DAY = 61  # 1 March 1900: the days before it are counted as if 1900 had been a leap year
_DAYS_TO_1904 = 1462
_DAY_MS = 86_400_000
_LAST_DAY = (datetime.max - EPOCH).days
_CODE_CHARACTERS = 255  # Excel's own limit

# What the built-in ids that matter here amount to. Those from 27 to 36 and from 50 on are East Asian and Thai.
_BUILT_IN = {
    **dict.fromkeys([*range(14, 18), *range(27, 32), 36, *range(50, 59), *range(71, 75), 81], "y-m-d"),
    **dict.fromkeys([*range(18, 22), *range(32, 36), 45, 47, 75, 76, 78, 80], "h:mm"),
    **dict.fromkeys([22, 77], "y-m-d h:mm"),
    **dict.fromkeys([46, 79], "[h]:mm:ss"),
    **dict.fromkeys([9, 67], "0%"),
    **dict.fromkeys([10, 68], "0.00%"),
}
_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|.', re.IGNORECASE | re.DOTALL)
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")


@dataclass(frozen=True, slots=True)
class Format:
    code: Code
    typed: Callable[[Number], object] | None = None  # None where the number is just a number
    offset_days: int = 0  # which takes a date to the epoch of 1900


PLAIN = Format(GENERAL)


def format_of(code: Code, from_1904: bool) -> Format:
    tokens = _TOKEN.findall(_BUILT_IN.get(code, "") if isinstance(code, int) else code[:_CODE_CHARACTERS])
    if ";" in tokens:
        tokens = tokens[: tokens.index(";")]
    marks = "".join(token for token in tokens if len(token) == 1).lower()
    if any(_ELAPSED.fullmatch(token.lower()) for token in tokens):
        return Format(code, _duration)
    has_time = "h" in marks or "s" in marks
    has_day = "d" in marks or "y" in marks or ("m" in marks and not has_time)
    if (has_day or has_time) and "#" not in marks and "0" not in re.sub(r"s[.,]0+", "", marks):
        offset = _DAYS_TO_1904 if from_1904 else 0
        return Format(code, functools.partial(_moment, has_day, has_time, offset), offset)
    decimals = marks.partition(".")[2].count("0")
    if "%" in marks:
        return Format(code, functools.partial(_percentage, decimals))
    if padded := re.fullmatch(r"(00+)\.0+", "".join(tokens)):
        return Format(code, functools.partial(_zeros_before_point, len(padded[1]), decimals))
    if marks.count("0") > 1 and not set(marks) & set("#?.,/e"):
        return Format(code, functools.partial(_digits, [None if each == "0" else _literal(each) for each in tokens]))
    return Format(code)


def serial(moment: date | time) -> Number | None:
    """In days from the epoch of 1900, or None for what a spreadsheet cannot hold exactly."""
    if isinstance(moment, datetime | time) and (moment.tzinfo or moment.microsecond % 1000):
        return None
    if isinstance(moment, time):
        return (datetime.combine(EPOCH, moment) - EPOCH) / timedelta(days=1)
    days = (moment - EPOCH) / timedelta(days=1) if isinstance(moment, datetime) else (moment - EPOCH.date()).days
    return days if days >= FIRST_TRUE_DAY else None


def _literal(token: str) -> str:
    if len(token) == 1:
        return token
    return {'"': token[1:-1], "\\": token[1:]}.get(token[0], "")


def _moment(has_day: bool, has_time: bool, offset_days: int, number: Number) -> object:
    if not 0 <= number < _LAST_DAY + 1:
        return number
    days, ms = divmod(round(number * _DAY_MS), _DAY_MS)
    clock = (EPOCH + timedelta(milliseconds=ms)).time()
    if not days and not (has_day and offset_days):
        return clock if has_time else number
    if not has_day and days < FIRST_TRUE_DAY:  # hours that were added up past a day
        return _duration(number)
    days += offset_days
    if days == FIRST_TRUE_DAY - 1:
        return f"1900-02-29T{clock}" if ms or has_time else "1900-02-29"
    if days > _LAST_DAY:
        return number
    day = EPOCH.date() + timedelta(days + (days < FIRST_TRUE_DAY))
    return datetime.combine(day, clock) if ms or has_time else day


def _duration(number: Number) -> object:
    if abs(number) > _LAST_DAY:
        return number
    seconds, ms = divmod(round(abs(number) * _DAY_MS), 1000)
    text = f"{'-' if number < 0 else ''}{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{text}.{ms:03}" if ms else text


def _fixed(number: Number, decimals: int, shift: int = 0) -> str:
    """With the format's decimals, and more where it would hide some of the 15 digits that a spreadsheet keeps."""
    whole, _, fraction = f"{Decimal(f'{number:.15g}').scaleb(shift):f}".partition(".")
    return f"{whole}.{fraction.rstrip('0').ljust(decimals, '0')}".rstrip(".")


def _percentage(decimals: int, number: Number) -> str:
    return _fixed(number, decimals, shift=2) + "%"


def _zeros_before_point(width: int, decimals: int, number: Number) -> object:
    whole, _, fraction = _fixed(number, decimals).partition(".")
    return number if number < 0 else f"{whole.zfill(width)}.{fraction}"


def _digits(slots: list[str | None], number: Number) -> object:
    """Such as 00000 or 000-00-0000, where each None is a digit's place. The first takes the digits left over."""
    if not isinstance(number, int) or number < 0:
        return number
    places = slots.count(None)
    digits = str(number).zfill(places)
    first = len(digits) - places + 1
    filling = iter([digits[:first], *digits[first:]])
    return "".join(next(filling) if slot is None else slot for slot in slots)
