"""Reads a schedule's days and hours, and tells whether they cover a moment."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
DAY_MINUTES = 24 * 60


def days_of(text: str) -> set[int]:
    """Monday is 0. Raises ValueError, whose message continues a sentence that begins with the key."""
    days: set[int] = set()
    for part in text.lower().split(","):
        ends = [end.strip() for end in part.split("-")]
        if len(ends) > 2 or not all(end in DAYS for end in ends):
            raise ValueError(f'must be days such as "mon-fri" or "sat,sun", of: {", ".join(DAYS)}')
        first, last = DAYS.index(ends[0]), DAYS.index(ends[-1])
        days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    return days


def minutes_of(text: str) -> tuple[int, int]:
    """The minute of the day at which it begins, and how many it lasts. Raises ValueError likewise."""
    found = re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9]) ?- ?([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])", text)
    if not found:
        raise ValueError('must be two times of a 24-hour clock, such as "08:00-18:30"')
    start, end = (int(found[group]) * 60 + int(found[group + 1]) for group in (1, 3))
    if start == end:
        raise ValueError("begins when it ends. Leave it out to cover the whole day")
    return start, (end - start) % DAY_MINUTES or DAY_MINUTES


def zone_of(name: str) -> ZoneInfo | None:
    """None is UTC, which needs no time zone database. Raises ValueError likewise."""
    try:
        return None if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = "" if available_timezones() else ". This machine knows none: run `pip install tzdata`"
        raise ValueError(f'must be a time zone such as "Europe/Berlin" or "UTC"{hint}') from None


def covers(days: str, hours: str, zone: str, unix_s: float) -> bool:
    """By the wall clock. Hours that pass midnight belong to the day on which they begin."""
    start, length = minutes_of(hours)
    moment = datetime.fromtimestamp(unix_s, zone_of(zone) or UTC) - timedelta(minutes=start)
    return moment.weekday() in days_of(days) and moment.hour * 60 + moment.minute < length
