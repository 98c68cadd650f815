"""Times that are finer than Python's own."""

from datetime import datetime, time, timedelta

import msgspec


def finer(coarse: datetime | time | timedelta, nanos: int) -> object:
    """`coarse` and 0 to 999 nanoseconds more: itself if it can be, or else ISO 8601 text, spelled like its peers."""
    if not nanos:
        return coarse
    if isinstance(coarse, timedelta):
        whole = coarse // timedelta(microseconds=1) * 1000 + nanos
        seconds, fraction = divmod(abs(whole), 10**9)
        days, seconds = divmod(seconds, 86_400)
        return f"{'-' if whole < 0 else ''}P{f'{days}D' if days else ''}T{seconds}.{fraction:09}S"
    spelled = str(msgspec.to_builtins(coarse.replace(microsecond=1)))
    return spelled.replace(".000001", f".{coarse.microsecond:06}{nanos:03}", 1)
