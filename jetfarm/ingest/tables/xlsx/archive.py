"""The zip file and the XML in it, within limits that a crafted file cannot stretch."""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO
from xml.parsers import expat

from jetfarm.errors import BadInput, JetfarmError

MEMBERS = 10_000
DIRECTORY_BYTES = 4 << 20
EXPANDED_BYTES = 16 << 30
RATIO = 500  # a table shrinks some 5 to 30 times, rows that repeat a long text up to 300, and a bomb 1,000
RATIO_FROM_BYTES = 32 << 20  # less than this is harmless at any ratio
SMALL_PART_BYTES = 64 << 20  # the list of sheets, and the styles
SMALL_PART_ELEMENTS = 100_000
TAG_BYTES = 4 << 20
DEPTH = 64
NAMES = 2_000  # of distinct elements and attributes, each of which expat keeps to the end

SAVE_AGAIN = "Open it in a spreadsheet and save it again as xlsx or CSV."
_CHUNK_BYTES = 64 << 10
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
_DAMAGE = (zipfile.BadZipFile, zlib.error, expat.ExpatError, struct.error, EOFError, NotImplementedError, UnicodeError)

Attributes = dict[str, str]


class Refused(Exception):
    """Why a workbook cannot be read, as sentences that follow its name."""


def damaged(cause: object) -> Refused:
    return Refused(f"the workbook is damaged ({str(cause)[:200]}). {SAVE_AGAIN}")


def past_limit(what: str) -> Refused:
    return Refused(f"{what}. If you trust the file, save its sheet as CSV.")


class Handler:
    """Takes a part's events. `start` and `end` keep `depth`, by which the parser's own stack is bounded."""

    def __init__(self) -> None:
        self.depth = 0
        self.local = _LocalNames()

    def start(self, tag: str, attributes: Attributes) -> None:
        self.depth += 1

    def end(self, tag: str) -> None:
        self.depth -= 1

    def text(self, piece: str) -> None:
        pass


class _LocalNames(dict[str, str]):
    """Writers differ in their prefixes, and Strict OOXML in its namespaces, so neither is looked at."""

    def __missing__(self, tag: str) -> str:
        local = self[tag] = tag.rpartition(":")[2]
        return local


class _Collector(Handler):
    def __init__(self, paths: tuple[str, ...]) -> None:
        super().__init__()
        self.found: dict[str, list[Attributes]] = {path: [] for path in paths}
        self._open = [""]

    def start(self, tag: str, attributes: Attributes) -> None:
        self.depth += 1
        self._open.append(self.local[tag])
        if (found := self.found.get("/".join(self._open[-2:]))) is not None:
            if len(found) == SMALL_PART_ELEMENTS:
                raise past_limit(f"the workbook has over {SMALL_PART_ELEMENTS:,} sheets, styles or number formats")
            found.append({self.local[name]: value for name, value in attributes.items()})

    def end(self, tag: str) -> None:
        self.depth -= 1
        self._open.pop()


class _Guarded:
    """zipfile loads an archive's whole directory, in one read, before its members can be counted."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1, /) -> bytes:
        if size > DIRECTORY_BYTES:
            raise past_limit(f"the archive's list of members is over the limit of {DIRECTORY_BYTES >> 20} MiB")
        return self._file.read(size)


class Archive:
    def __init__(self, file: BinaryIO) -> None:
        _check_kind(file)
        size = file.seek(0, io.SEEK_END)
        self._zip = zipfile.ZipFile(_Guarded(file))
        members = self._zip.infolist()
        _check_sizes(members, size)
        self._members = {member.filename.replace("\\", "/").lstrip("/").lower(): member for member in members}
        self.fingerprint = hash(tuple((member.CRC, member.file_size) for member in members))

    def __contains__(self, part: str) -> bool:
        return part.lower() in self._members

    def elements(self, part: str, *paths: str) -> list[list[Attributes]]:
        """Of a small part: for each `parent/child`, the attributes of every such child."""
        if self._member(part).file_size > SMALL_PART_BYTES:
            raise past_limit(f"the part {part[:80]!r} expands past the limit of {SMALL_PART_BYTES >> 20} MiB")
        collector = _Collector(paths)
        for _ in self.parse(part, collector):
            pass
        return list(collector.found.values())

    def parse(self, part: str, handler: Handler) -> Iterator[None]:
        """Pauses after each chunk, for the caller to take what the handler has gathered."""
        names: dict[str, str] = {}
        parser = expat.ParserCreate(intern=names)
        parser.buffer_text, parser.buffer_size = True, _CHUNK_BYTES
        parser.StartDoctypeDeclHandler = _refuse_doctype
        parser.StartElementHandler, parser.EndElementHandler = handler.start, handler.end
        parser.CharacterDataHandler = handler.text
        fed = 0
        with self._zip.open(self._member(part)) as file:
            while True:
                chunk = file.read(_CHUNK_BYTES)
                try:
                    parser.Parse(chunk, not chunk)
                except (LookupError, ValueError) as error:  # an unknown encoding, or no number where one belongs
                    raise damaged(error) from None
                fed += len(chunk)
                if fed - parser.CurrentByteIndex > TAG_BYTES:
                    raise past_limit(f"the workbook has an XML tag over the limit of {TAG_BYTES >> 20} MiB")
                if handler.depth > DEPTH or len(names) > NAMES:
                    raise past_limit(f"the workbook's XML is over {DEPTH} levels deep, or has over {NAMES:,} names")
                yield
                if not chunk:
                    return

    def _member(self, part: str) -> zipfile.ZipInfo:
        if (member := self._members.get(part.lower())) is None:
            raise damaged(f"it lacks {part!r}")
        if member.flag_bits & 1:
            raise Refused("the archive is encrypted. Save a copy without the password.")
        # zipfile bounds what deflate expands to in one step, and not what the other methods do.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.header_offset < 0:
            raise damaged(f"{part!r} is packed in a way that xlsx does not allow")
        return member


@contextlib.contextmanager
def opened(open_file: Callable[[], BinaryIO], name: str) -> Iterator[Archive]:
    """Whatever goes wrong with the workbook inside the block becomes a BadInput that names it."""
    try:
        with open_file() as file:
            yield Archive(file)
    except Refused as refusal:
        raise BadInput(f"{name}: {refusal}") from None
    except _DAMAGE as error:
        raise BadInput(f"{name}: {damaged(str(error) or 'it ends early')}") from None
    except JetfarmError:
        raise
    except OSError as error:
        raise BadInput(f"{name}: {error.strerror or error}.") from None


def _check_kind(file: BinaryIO) -> None:
    start = file.read(4)
    if not start:
        raise Refused("the file is empty.")
    if start == _COMPOUND_FILE:
        if _ENCRYPTED in file.read(1 << 20):
            raise Refused("the workbook is encrypted. Save a copy without the password.")
        raise Refused("this is an old .xls workbook, or one with a password. Save it as xlsx or CSV, with no password.")
    if not start.startswith(b"PK"):
        raise Refused("this is no xlsx workbook. If it is text under that name, pass --input-format csv.")


def _check_sizes(members: list[zipfile.ZipInfo], file_bytes: int) -> None:
    """The sizes can be relied on: zipfile reads no more of a member than it declares."""
    if len(members) > MEMBERS:
        raise past_limit(f"the archive has {len(members):,} members, and the limit is {MEMBERS:,}")
    total = sum(member.file_size for member in members)
    if total > EXPANDED_BYTES:
        raise past_limit(f"the archive expands to {total:,} bytes, and the limit is {EXPANDED_BYTES >> 30} GiB")
    for expanded, packed in [(total, file_bytes), *((member.file_size, member.compress_size) for member in members)]:
        if expanded > max(RATIO_FROM_BYTES, RATIO * packed):
            raise past_limit(f"the archive expands {expanded // max(packed, 1):,} times, and the limit is {RATIO}")


def _refuse_doctype(*_: object) -> None:
    raise Refused(f"the workbook declares an XML document type or entities, which xlsx does not allow. {SAVE_AGAIN}")
