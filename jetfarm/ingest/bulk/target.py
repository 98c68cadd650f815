"""The output file. It appears complete or not at all, and takes the place only of this run's own earlier output."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from jetfarm.errors import BadInput, JetfarmError
from jetfarm.ingest.bulk.journal import SUFFIX, Journal

MOST_NAME_BYTES = 255 - len(f"{SUFFIX}-partial")


class _Written(msgspec.Struct, frozen=True):
    origin: str
    size: int
    sha256: str


def journal_path(output: Path) -> Path:
    return output.with_name(output.name + SUFFIX)


def check_writable(path: Path) -> None:
    if len(os.fsencode(path.name)) > MOST_NAME_BYTES:
        raise BadInput(f"{path.name[:40]}...: the name is longer than {MOST_NAME_BYTES} bytes.")
    if path.is_dir():
        raise BadInput(f"{path} is a folder, and a file is to be written there.")
    if not path.parent.is_dir():
        raise BadInput(f"{path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise BadInput(f"{path}: the folder {path.parent} cannot be written to.")


class Target:
    def __init__(self, path: Path, journal: Journal, origin: str, *, overwrite: bool) -> None:
        """`origin` stands for the command and its input. Raises BadInput if another's file is in the way."""
        self._path = path
        self._journal = journal
        self._origin = hashlib.sha256(origin.encode(errors="backslashreplace")).hexdigest()  # a URL may hold a secret
        self._overwrite = overwrite
        self._found = self._state()
        self._earlier = self._own_file()

    def _state(self) -> tuple[int, int] | None:
        try:
            found = self._path.stat()
        except FileNotFoundError:
            return None
        return found.st_size, found.st_mtime_ns

    def _own_file(self) -> _Written | None:
        if not self._found or not self._found[0]:
            return None
        written = self._journal.note("outputs", list[_Written]) or []
        sha256 = sha256_of(self._path) if any(each.size == self._found[0] for each in written) else ""
        same = [each for each in written if each.sha256 == sha256]
        if self._overwrite or any(each.origin == self._origin for each in same):
            return same[-1] if same else None
        why = "is not this run's output"
        if written:
            why = "is the output of another command or input" if same else "has been changed since it was written"
        raise BadInput(f"{self._path} exists, and {why}. Name another output, or pass --overwrite.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        path = self._path.resolve()  # through a link, as any other program would write
        partial = path.with_name(f"{path.name}{SUFFIX}-partial")
        try:
            partial.unlink(missing_ok=True)
            with partial.open("xb") as file:
                if self._found and path.exists():
                    partial.chmod(path.stat().st_mode & 0o777)
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not self._overwrite and self._state() not in (None, self._found):
                raise BadInput(
                    f"Something else wrote {self._path} during the run. Move it or pass --overwrite, "
                    "and run the command again: no row will be paid for twice."
                )
            written = _Written(self._origin, partial.stat().st_size, sha256_of(partial))
            with self._journal.writing(durably=True):  # with both, since a kill may come before or after the renaming
                self._journal.set_note("outputs", [*filter(None, [self._earlier]), written])
            partial.replace(path)
        except OSError as error:
            if isinstance(error, JetfarmError):
                raise
            raise JetfarmError(
                f"Cannot write {self._path}: {error.strerror or error}. "
                "The results are in its journal, so the same command writes it again without running any row."
            ) from None
        finally:
            partial.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
