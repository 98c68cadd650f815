"""Reading through gzip, within a limit on how far it expands."""

import gzip
import io
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import limits

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAGIC = b"\x1f\x8b"


def unpacking(open_file: Callable[[], BinaryIO], name: str) -> Callable[[], BinaryIO]:
    """The files that the result gives cannot seek."""
    # Unpacking alone is a hundred times as fast as reading rows, so a file that starts out too dense fails here.
    with open_file() as packed, _Unpacked(packed, name) as file:
        while packed.tell() * limits.GZIP_RATIO < 2 * limits.GZIP_FREE_BYTES and file.read(1024 * 1024):
            pass
    return lambda: io.BufferedReader(_Unpacked(open_file(), name))


class _Unpacked(io.RawIOBase):
    def __init__(self, packed: BinaryIO, name: str) -> None:
        self._packed = packed
        self._gzip = gzip.GzipFile(fileobj=packed, mode="rb")
        self._name = name
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        try:
            size = self._gzip.readinto(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise BadInput(f"{self._name}: the gzip data is cut short or damaged. Fetch or pack it again.") from None
        self._size += size
        if self._size > max(limits.GZIP_FREE_BYTES, limits.GZIP_RATIO * self._packed.tell()):
            raise BadInput(
                f"{self._name} expands past the limit of {limits.GZIP_RATIO} times its size. "
                "If you trust it, unpack it with gunzip first."
            )
        return size

    def close(self) -> None:
        self._gzip.close()
        self._packed.close()
        super().close()
