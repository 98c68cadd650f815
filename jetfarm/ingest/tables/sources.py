"""The files that a source names: a path, standard input, a pipe, a folder, a glob or a URL."""

import glob
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import listing
from jetfarm.ingest.tables.spool import Spool

STANDARD_INPUT = "standard input"

_URL = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*://")
_FILE_URL = re.compile(r"file://(?:localhost(?=/))?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class File:
    name: str  # for messages, and for its extension
    open: Callable[[], BinaryIO]  # fresh and seekable, each time
    path: Path | None = None


@dataclass(frozen=True, slots=True)
class Found:
    name: str
    files: list[File]
    in_folder: bool = False  # nobody chose these files one by one


def find(source: str, spool: Spool, exclude: Collection[Path]) -> Found:
    if source == "-":
        return Found(STANDARD_INPUT, [_standard_input(spool)])
    if not source or "\0" in source:
        raise BadInput("The input's name is empty or invalid. Give a file, a folder, a glob, a URL, or - for a pipe.")
    if scheme := _FILE_URL.match(source):
        source = source[scheme.end() :]
        source = source if os.path.lexists(source) else unquote(source)
    elif _URL.match(source):
        from jetfarm.ingest.tables import urls

        name, in_folder, fetched = urls.fetch(source, spool)
        return Found(name, [File(*file) for file in fetched], in_folder)
    try:
        return _local(source if os.path.lexists(source) else os.path.expanduser(source), spool, exclude)
    except OSError as error:
        raise BadInput(f"{_shown(error.filename or source)}: {error.strerror}.") from None


def _standard_input(spool: Spool) -> File:
    if sys.stdin is None or sys.stdin.isatty():
        raise BadInput("The input is -, but nothing is piped in. Pipe rows in, or name a file.")
    return File(STANDARD_INPUT, spool.keep(lambda file: shutil.copyfileobj(sys.stdin.buffer, file), STANDARD_INPUT))


def _local(source: str, spool: Spool, exclude: Collection[Path]) -> Found:
    name = _shown(source)
    in_folder = os.path.isdir(source)
    if in_folder:
        found = _walk(source, set())
    elif os.path.lexists(source) or not listing.has_wildcard(source):
        # On macOS each opening of /dev/stdin shares one position, even if it is a file.
        if stat.S_ISREG(os.stat(source).st_mode) and not source.startswith(("/dev/stdin", "/dev/fd/")):
            return Found(name, [_file(source)])
        with open(source, "rb") as pipe:
            if stat.S_ISCHR(os.fstat(pipe.fileno()).st_mode):
                raise BadInput(f"{name} is a device, and nothing is piped in. Pipe rows in, or name a file.")
            return Found(name, [File(name, spool.keep(lambda file: shutil.copyfileobj(pipe, file), name))])
    else:
        found = _matches(source)
    seen = {os.path.realpath(path) for path in exclude}
    paths = listing.in_order((path for path in found if os.path.realpath(path) not in seen), name)
    for path in paths:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise BadInput(f"{_shown(path)} is not a plain file. Choose the parts with a glob that leaves it out.")
    return Found(name, [_file(path) for path in paths], in_folder)


def _matches(pattern: str) -> Iterator[str]:
    # A folder that exists is meant as it is spelled, brackets and all.
    steps = pattern.split("/")
    known = max(count for count in range(len(steps)) if not count or os.path.isdir("/".join([*steps[:count], ""])))
    root = "/".join([*steps[:known], ""])
    walked: set[str] = set()
    for match in glob.iglob("/".join(steps[known:]), root_dir=root or None, recursive=True):
        if not any(map(listing.is_skipped, match.split("/"))):
            yield from _walk(root + match, walked) if os.path.isdir(root + match) else [root + match]


def _walk(folder: str, walked: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in walked:
        return
    walked.add(real)
    for name in sorted(os.listdir(folder)):
        if not listing.is_skipped(name):
            path = os.path.join(folder, name)
            yield from _walk(path, walked) if os.path.isdir(path) else [path]


def _file(path: str) -> File:
    def open_file() -> BinaryIO:
        try:
            return open(path, "rb")
        except OSError as error:
            raise BadInput(f"{_shown(path)}: {error.strerror}.") from None

    return File(_shown(path), open_file, Path(path))


def _shown(path: str) -> str:
    """A name need not be valid Unicode, but the error column that quotes it must."""
    return os.fsencode(path).decode(errors="backslashreplace")
