"""What a column of a row group will take in memory, found from its pages' headers before pyarrow unpacks them.

The footer cannot say: a few bytes of a page may stand for one long text a million times, and pyarrow holds a whole
page of every column at once. Field numbers and codes are those of parquet.thrift.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa

READ_BUFFER_BYTES = 64 * 1024
PAGE_BYTES = 128 * 1024 * 1024

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_DICTIONARY_CODED = (2, 8)
_PREFIX_CODED = 7
_HEADER_BYTES = (512, 16 * 1024, 16 * 1024 * 1024)  # a header may hold two whole cells, as its least and greatest
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}
_CODECS = {
    "SNAPPY": "snappy",
    "GZIP": "gzip",
    "BROTLI": "brotli",
    "ZSTD": "zstd",
    "LZ4": "lz4_raw",
    "LZ4_RAW": "lz4_raw",
}
_length = struct.Struct("<I").unpack_from


class PageTooLarge(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Demand:
    held_bytes: int  # all the while that the column is being read
    row_bytes: int  # where its rows are at their largest
    total_bytes: int
    uneven: bool  # lists in pages that do not count their rows, so `row_bytes` assumes lists of the average length


@dataclass(frozen=True, slots=True)
class _Page:
    kind: int
    packed_bytes: int
    unpacked_bytes: int
    values: int
    rows: int | None
    encoding: int
    offset: int


def demand(file: BinaryIO, column: Any, chunk: Any, rows: int) -> Demand:
    """`column` and `chunk` are pyarrow's metadata. Raises ValueError for a header that makes no sense."""
    width = column.length if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY" else _WIDTHS.get(chunk.physical_type, 8)
    varies, repeated = chunk.physical_type == "BYTE_ARRAY", column.max_repetition_level > 0
    values_per_row = max(1.0, chunk.num_values / rows)
    dictionary = longest = largest_page = row_bytes = total = 0
    uneven = False
    for page in _pages(file, chunk):
        if max(page.packed_bytes, page.unpacked_bytes) > PAGE_BYTES:
            raise PageTooLarge
        largest_page = max(largest_page, page.packed_bytes + page.unpacked_bytes)
        if page.kind == _DICTIONARY:
            dictionary = page.unpacked_bytes + 16 * page.values * varies
            longest = _longest(file, page, chunk.compression) if varies else 0
        elif page.values:
            decoded = page.values * (width + 4 * repeated)  # a list's value has two levels beside it
            if varies and page.encoding in _DICTIONARY_CODED:
                decoded += page.values * longest
            elif varies:
                decoded += page.unpacked_bytes * (page.values if page.encoding == _PREFIX_CODED and not repeated else 1)
            uneven |= repeated and page.rows is None
            row_bytes = max(row_bytes, int(decoded / max(1.0, page.rows or page.values / values_per_row)))
            total += decoded
    return Demand(dictionary + largest_page + READ_BUFFER_BYTES, row_bytes, total, uneven)


def _pages(file: BinaryIO, chunk: Any) -> Iterator[_Page]:
    offset = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < offset:
        offset = chunk.dictionary_page_offset
    left = chunk.num_values
    while left > 0:
        header, offset = _header(file, offset)
        kind, unpacked, packed = (_count(header, field) for field in (1, 2, 3))
        if kind in (_DATA, _DICTIONARY, _DATA_V2):
            inner = header.get(5 if kind == _DATA else 5 + kind)
            values = _count(inner, 1)
            rows, encoding = (_count(inner, 3), _count(inner, 4)) if kind == _DATA_V2 else (None, _count(inner, 2))
            left -= values if kind != _DICTIONARY else 0
            yield _Page(kind, packed, unpacked, values, rows, encoding, offset)
        offset += packed


def _longest(file: BinaryIO, page: _Page, compression: str) -> int:
    """The longest entry of a dictionary, or a bound on it."""
    bound = max(0, page.unpacked_bytes - 4 * page.values)
    if bound <= 4096 or compression not in (*_CODECS, "UNCOMPRESSED"):
        return bound
    file.seek(page.offset)
    data = file.read(page.packed_bytes)
    longest = at = 0
    try:
        if compression in _CODECS:
            data = pa.decompress(data, page.unpacked_bytes, _CODECS[compression], asbytes=True)
        for _ in range(page.values):
            (length,) = _length(data, at)
            at += 4 + length
            if length > longest:
                longest = length
    except (OSError, struct.error, pa.ArrowException):  # Hadoop's framing of LZ4, or damage that pyarrow will name
        return bound
    return min(longest, bound)


def _count(fields: object, number: int) -> int:
    if not isinstance(fields, dict) or not isinstance(count := fields.get(number), int) or count < 0:
        raise ValueError("a page's header is incomplete")
    return count


def _header(file: BinaryIO, offset: int) -> tuple[dict[int, object], int]:
    """With the offset of what follows it."""
    for size in _HEADER_BYTES:
        file.seek(offset)
        thrift = _Thrift(file.read(size))
        try:
            return thrift.fields(), offset + thrift.at
        except IndexError:
            continue
    raise ValueError("a page's header has no end")


class _Thrift:
    """As much of Thrift's compact protocol as a page's header uses. Raises IndexError at the end of the data."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def fields(self, depth: int = 0) -> dict[int, object]:
        found: dict[int, object] = {}
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._signed()
            kind = head & 15
            if kind in (4, 5, 6):
                found[number] = self._signed()
            elif kind == 8:
                length = self._unsigned()
                self.at += length
            elif kind == 12 and depth < 4:
                found[number] = self.fields(depth + 1)
            elif kind not in (1, 2):  # true and false, which have no bytes of their own
                raise ValueError("a page's header cannot be read")
        return found

    def _byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def _unsigned(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("a page's header cannot be read")

    def _signed(self) -> int:
        number = self._unsigned()
        return (number >> 1) ^ -(number & 1)
