"""Which encoding a file's bytes are in."""

import codecs
import re
from dataclasses import dataclass

from jetfarm.errors import BadInput

ENOUGH_LINES = 1000  # beyond ASCII, to settle it

_PIECE_BYTES = 1024 * 1024

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)

_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]"  # Windows-1252 has no such bytes
    rb"|[\xa1-\xff]{4}|(?:[\x82\x83].){3}"  # a word of another script
    rb"|[a-z][\xc2\xc3]|\xe2\x80|\xf0\x9f"  # UTF-8, cut short
    rb"|\xff[\xfe\xff]|\xfe\xff|(?<![A-Za-z])\xff"
)


def named(encoding: str) -> str:
    """Python's name for what --encoding says."""
    try:
        "".encode(encoding)  # unlike a look-up, this refuses codecs that are not for text
        codecs.getincrementaldecoder(encoding)("replace").decode(b"")
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise BadInput(f"--encoding {encoding} is unknown. Try utf-8, utf-16, windows-1252 or shift-jis.") from None


def evident(start: bytes) -> str | None:
    """By a byte order mark, or by the zeros that UTF-16 has in every delimiter, space and line end."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    start = start[:4096]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) <= 4 * min(even, odd) or max(even, odd) < 2:
        return None
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    if max(even, odd) * 4 > len(start):
        return encoding
    # Other scripts have few zeros, and so has UTF-8 with stray ones, but there a line's end is a single byte.
    wide = start.decode(encoding, "replace")
    return encoding if wide.count("\n") + wide.count("\r") >= 2 else None


def is_utf8(data: bytes) -> bool:
    try:
        if len(data) <= _PIECE_BYTES:
            data.decode()
        else:  # as one string it could take four times the memory
            pieces = (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
            for _ in codecs.iterdecode(pieces, "utf-8"):
                pass
    except UnicodeError:
        return False
    return True


def has_mark(start: bytes) -> bool:
    return start.startswith(tuple(mark for mark, _ in _MARKS))


@dataclass(slots=True)
class Evidence:
    """Lines, counted by what they could be."""

    lines: int = 0
    utf8: int = 0
    western: int = 0
    neither: int = 0

    @property
    def enough(self) -> bool:
        return self.utf8 + self.western + self.neither >= ENOUGH_LINES

    def add(self, line: bytes) -> None:
        self.lines += 1
        if line.isascii():
            return
        if is_utf8(line):
            self.utf8 += 1
        elif _NOT_WESTERN.search(line):
            self.neither += 1
        else:
            self.western += 1

    def verdict(self, name: str) -> str:
        broken = self.western + self.neither
        if self.utf8 >= broken:
            return "utf-8"
        # A line of Windows-1252 is now and then valid UTF-8 by chance, as with `ß“`.
        if self.western >= 20 * self.utf8 and self.western >= 2 * self.neither:
            return "cp1252"
        if broken <= max(1, self.lines // 100) or broken <= min(3, self.lines // 2):
            return "utf-8"
        raise BadInput(
            f"{name}: {broken:,} lines are not UTF-8, and the file does not look like Windows-1252 either. "
            "Pass --encoding, such as utf-8, windows-1252, windows-1251 or shift-jis."
        )
