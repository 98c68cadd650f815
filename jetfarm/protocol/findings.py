"""What one of `jetfarm doctor`'s checks found."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct, frozen=True):
    check: str
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    fix: str = ""


def failed(check: str, error: Exception, fix: str) -> Finding:
    """Our errors end with the way out. `fix` is for one that has only a cause."""
    cause, stop, advice = " ".join(str(error).split()).partition(". ")
    return Finding(check, "fail", f"{cause}." if stop else cause, advice or fix)
