"""An input file's lines, and the faults of form that fail a whole batch."""

import contextlib
import hashlib
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from jetfarm.ingest.bulk.batch import MOST_CUSTOM_ID_CHARS
from jetfarm.ingest.gateway import reading
from jetfarm.ingest.gateway.batches.records import Fault
from jetfarm.ingest.gateway.refusals import Refusal

LINE_BYTES = reading.JSON_BYTES
MOST_ROWS = 100_000
MOST_FAULTS = 100

_FIELDS = ("custom_id", "method", "url", "body")
_MARK = b"\xef\xbb\xbf"


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    data: bytes  # cut off soon after LINE_BYTES


class Entry(NamedTuple):
    custom_id: str
    body: dict[str, object]


class BadLine(Exception):
    def __init__(self, line: Line, code: str, message: str, param: str | None = None) -> None:
        self.fault = Fault(code, message, param, line.number)


async def lines_of(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[Line, None]:
    """Without the blank ones."""
    number, begun = 1, bytearray()
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            *ended, rest = piece.split(b"\n")
            for data in ended:
                if begun:
                    data = bytes(begun) + data
                    begun.clear()
                if data and not _is_blank(data):
                    yield Line(number, data)
                number += 1
            if len(begun) <= LINE_BYTES:
                begun += rest
    if not _is_blank(data := bytes(begun)):
        yield Line(number, data)


def _is_blank(data: bytes) -> bool:
    return len(data) <= LINE_BYTES and not data.removeprefix(_MARK).strip()


def entry_of(line: Line, endpoint: str) -> Entry:
    """Raises BadLine."""
    if len(line.data) > LINE_BYTES:
        raise BadLine(line, "line_too_long", f"The line is over the limit of {LINE_BYTES:,} bytes.")
    try:
        fields = reading.parse(line.data)
    except Refusal as refusal:
        raise BadLine(line, "invalid_json_line", str(refusal).replace("The body", "The line", 1)) from None
    if not isinstance(fields, dict):
        raise BadLine(line, "invalid_json_line", "The line must be a JSON object.")
    for name in _FIELDS:
        if fields.get(name) is None:
            raise BadLine(line, "missing_required_parameter", f"`{name}` is required.", name)
    if len(fields) > len(_FIELDS):
        name = next(name for name in fields if name not in _FIELDS)[:80].encode(errors="backslashreplace").decode()
        raise BadLine(line, "unknown_parameter", f"Unsupported parameter `{name}`.", name)
    custom_id, method, url, body = (fields[name] for name in _FIELDS)
    if not (isinstance(custom_id, str) and len(custom_id) <= MOST_CUSTOM_ID_CHARS and is_unicode(custom_id)):
        message = f"`custom_id` must be text, of up to {MOST_CUSTOM_ID_CHARS:,} characters."
        raise BadLine(line, "invalid_value", message, "custom_id")
    if method != "POST":
        raise BadLine(line, "invalid_value", "`method` must be POST.", "method")
    if url != endpoint:
        raise BadLine(line, "mismatched_url", f"`url` must be the batch's endpoint, {endpoint}.", "url")
    if not isinstance(body, dict):
        raise BadLine(line, "invalid_value", "`body` must be a JSON object.", "body")
    return Entry(custom_id, body)


def is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which cannot be written again."""
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


class Survey:
    """One pass over a file, before any row runs. `refusal` says why a model cannot be used, if it cannot."""

    def __init__(self, endpoint: str, refusal: Callable[[str], Refusal | None]) -> None:
        self.rows = 0
        self.models: set[str] = set()
        self._endpoint = endpoint
        self._refusal = refusal
        self._faults: list[Fault] = []
        self._unusable: list[Fault] = []
        self._lines: dict[bytes, int] = {}  # by the hash of each custom_id

    def add(self, line: Line) -> bool:
        """Whether to go on."""
        self.rows += 1
        if self.rows > MOST_ROWS:
            self._faults.append(Fault("too_many_tasks", f"A batch has up to {MOST_ROWS:,} rows.", None, line.number))
            return False
        try:
            self._check(line)
        except BadLine as bad:
            self._faults.append(bad.fault)
        return len(self._faults) < MOST_FAULTS

    def _check(self, line: Line) -> None:
        custom_id, body = entry_of(line, self._endpoint)
        first = self._lines.setdefault(hashlib.blake2b(custom_id.encode(), digest_size=16).digest(), line.number)
        if first != line.number:
            raise BadLine(line, "duplicate_custom_id", f"Line {first:,} has the same `custom_id`.", "custom_id")
        if not isinstance(model := body.get("model"), str) or model in self.models:
            return
        if not (refusal := self._refusal(model[:1000])):
            self.models.add(model)
        elif len(self._unusable) < MOST_FAULTS:
            self._unusable.append(Fault(refusal.code, str(refusal), "body.model", line.number))

    def faults(self) -> list[Fault]:
        """A model that cannot be used costs only its rows, unless that leaves none."""
        if not self.rows:
            return [Fault("empty_file", "The file has only blank lines.")]
        return self._faults or ([] if self.models else self._unusable)
