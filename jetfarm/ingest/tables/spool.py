"""A place on disk for bytes that can be had only once, such as a pipe's, and must be read twice."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, BinaryIO

from jetfarm.errors import BadInput

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_ON_DISK = "/var/tmp"  # /tmp is often memory


class Spool:
    """One file with no name holds every piece, so a kill leaves nothing behind and parts use no more descriptors."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def keep(self, fill: Callable[[IO[bytes]], object], name: str) -> Callable[[], BinaryIO]:
        """Each call of the result gives a fresh seekable file of what `fill` wrote."""
        try:
            file = self._file = self._file or tempfile.TemporaryFile(dir=folder())  # noqa: SIM115
            start = file.tell()
            fill(file)
            file.flush()
        except OSError as error:
            raise BadInput(
                f"{name} cannot be copied to a temporary file: {error.strerror}. TMPDIR names the folder for it."
            ) from None
        size = file.tell() - start
        return lambda: io.BufferedReader(_Piece(file, start, size))

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # a full disk has been reported
                self._file.close()


def folder() -> str | None:
    return _ON_DISK if not os.environ.get("TMPDIR") and os.access(_ON_DISK, os.W_OK) else None


class _Piece(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if at < 0:
            raise OSError("negative position")
        self._at = at
        return at

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = os.pread(self._file.fileno(), max(min(len(view), self._size - self._at), 0), self._start + self._at)
        view[: len(data)] = data
        self._at += len(data)
        return len(data)
