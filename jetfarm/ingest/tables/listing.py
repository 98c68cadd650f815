"""Which of a folder's files are parts of the table, and in what order."""

import re
from collections.abc import Iterable
from itertools import dropwhile, zip_longest
from urllib.parse import unquote

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import formats, limits

_JOURNAL = re.compile(rf"(?:{'|'.join(map(re.escape, formats.EXTENSIONS))})\.jetfarm", re.IGNORECASE)
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_temporary"}
_NOTE = re.compile(r"(?:readme|licen[cs]e)(?:\.txt|\.rst)?|.*\.(?:md|crc)", re.IGNORECASE)
_MARKER = re.compile(r"_(?:success|metadata|common_metadata|(?:started|committed)_\w+)", re.IGNORECASE)
_PARTITION = re.compile(r"([^=]+)=(.*)", re.DOTALL)
_NULL = "__HIVE_DEFAULT_PARTITION__"
_DIGITS = re.compile(r"([0-9]+)")


def has_wildcard(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def is_skipped(name: str) -> bool:
    """A file or a folder that, by its name alone, holds no rows."""
    if name.startswith((".", "~$")) or name.lower() in _LITTER:
        return True
    return bool(_JOURNAL.search(name) or _NOTE.fullmatch(name) or _MARKER.fullmatch(name))


def in_order(found: Iterable[str], source: str) -> list[str]:
    """`part-2` comes before `part-10`."""
    paths = set()
    for path in found:
        paths.add(path)
        if len(paths) > limits.PARTS:
            raise BadInput(f"{source} has more than the limit of {limits.PARTS:,} files. Choose some with a glob.")
    if not paths:
        raise BadInput(f"{source}: no file of rows is there. Hidden files, notes and this run's output do not count.")
    return sorted(paths, key=lambda path: ([_natural(step) for step in path.split("/")], path))


def partition(path: str, source: str) -> dict[str, str | None]:
    """The columns that pandas and Spark move into folder names, as `year=2024`, below what `source` spells out."""
    steps = zip_longest(path.split("/")[:-1], source.split("/"), fillvalue="")
    found = (_PARTITION.fullmatch(step) for step, _ in dropwhile(lambda pair: pair[0] == pair[1], steps))
    return {unquote(each[1]): None if each[2] == _NULL else unquote(each[2]) for each in found if each}


def _natural(name: str) -> list[tuple[str, int]]:
    pieces = _DIGITS.split(name.casefold())
    return list(zip(pieces[::2], [*map(int, pieces[1::2]), -1], strict=True))
