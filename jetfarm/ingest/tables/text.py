"""A text file as UTF-8 with no byte order mark, whatever it was saved as. What cannot be decoded stays invalid."""

import codecs
import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import BinaryIO

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import encodings, limits

BLOCK_BYTES = 256 * 1024

_KEEP_BROKEN = "jetfarm.keep_broken"
codecs.register_error(_KEEP_BROKEN, lambda error: ("\udcff", getattr(error, "end", 0)))


class Text:
    def __init__(self, open_file: Callable[[], BinaryIO], name: str, encoding: str | None) -> None:
        self.name = name
        self._open_file = open_file
        with contextlib.closing(self._raw()) as blocks:
            start = next(blocks, b"")
        evident = encodings.evident(start)
        self._marked = encodings.has_mark(start)
        # None lasts until a byte beyond ASCII is met, so that a plain file is never read for this alone.
        self._encoding = encodings.named(encoding) if encoding else evident
        if self._encoding in ("utf-16", "utf-32"):
            self._encoding = evident if evident and evident.startswith(self._encoding) else f"{self._encoding}-le"

    @property
    def saved_for_windows(self) -> bool:
        """As far as has been read."""
        return self._marked or self._encoding not in (None, "utf-8")

    def undecodable(self, subject: str = "The line") -> str:
        """The fault of a row that is not valid UTF-8 when it comes from here."""
        encoding = {"cp1252": "Windows-1252"}.get(self._encoding or "", (self._encoding or "utf-8").upper())
        return f"{subject} is not {encoding}. If the file has another encoding, pass --encoding."

    def start(self) -> bytes:
        with contextlib.closing(self.blocks()) as blocks:
            return next(blocks, b"")

    def blocks(self) -> Generator[bytes, None, None]:
        decoder = None
        for number, block in enumerate(self._raw()):
            if self._encoding is None and not block.isascii():
                self._encoding = self._weigh()
            if self._encoding not in (None, "utf-8"):
                decoder = decoder or codecs.getincrementaldecoder(self._encoding or "")(_KEEP_BROKEN)
                block = decoder.decode(block).encode(errors="surrogatepass")
            if block := block if number else block.removeprefix(codecs.BOM_UTF8):
                yield block
        if decoder and (rest := decoder.decode(b"", True)):
            yield rest.encode(errors="surrogatepass")

    def lines(self) -> Generator[bytes, None, None]:
        """With their ends: LF, CRLF or CR. One past the limit of a row comes cut, but still too long."""
        for lines in _split(self.blocks()):
            yield from lines

    def _raw(self) -> Generator[bytes, None, None]:
        try:
            with self._open_file() as file:
                while block := file.read(BLOCK_BYTES):
                    yield block
        except OSError as error:
            raise BadInput(f"{self.name}: {error.strerror or 'it cannot be read'}.") from None

    def _weigh(self) -> str:
        evidence = encodings.Evidence()
        for lines in _split(self._raw()):
            if all(map(bytes.isascii, lines)):
                evidence.lines += len(lines)
                continue
            for line in lines:
                evidence.add(line)
            if evidence.enough:
                break
        return evidence.verdict(self.name)


def _split(blocks: Iterator[bytes]) -> Iterator[list[bytes]]:
    begun: list[bytes] = []
    begun_bytes = 0
    held = b""
    for block in blocks:
        block = held + block
        block, held = (block[:-1], b"\r") if block.endswith(b"\r") else (block, b"")  # LF may follow
        lines = block.splitlines(keepends=True)
        rest = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        if lines:
            lines[0] = b"".join([*begun, lines[0]])
            begun, begun_bytes = [], 0
            yield lines
        if rest and begun_bytes <= limits.ROW_BYTES:
            begun.append(rest)
            begun_bytes += len(rest)
    if begun or held:
        yield [b"".join([*begun, held])]
