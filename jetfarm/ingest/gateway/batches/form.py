"""An upload's multipart form, read as it arrives. The fields may come before the file or after it."""

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from jetfarm.ingest.gateway.refusals import Refusal

FIELDS = ("purpose", "expires_after[anchor]", "expires_after[seconds]")
FIELD_BYTES = 256
FILENAME_BYTES = 1024


def _invalid(param: str | None, message: str) -> Refusal:
    return Refusal(400, "invalid_value", message, param=param)


class Form:
    """Every method raises Refusal."""

    def __init__(self, content_type: str) -> None:
        self.fields: dict[str, str] = {}
        self.filename = ""
        self.data = bytearray()  # of the file, until the caller takes it
        self._values: dict[str, bytearray] = {}
        self._name = ""
        self._header, self._header_value, self._disposition = b"", b"", b""
        self._ended = False
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise _invalid("file", "The body must be multipart/form-data, with the fields `file` and `purpose`.")
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as error:
            raise _invalid(None, f"The form cannot be read: {error}.") from None

    def feed(self, piece: bytes) -> None:
        try:
            self._parser.write(piece)
        except FormParserError as error:
            raise _invalid(None, f"The form cannot be read: {error}.") from None

    def finish(self) -> None:
        if not self._ended:
            raise _invalid("file", "The form stops before its last boundary, so the file may be cut short.")
        for name in ("file", "purpose"):
            if name not in self._values:
                raise _invalid(name, f"`{name}` is required.")
        self.fields = {name: value.decode(errors="replace") for name, value in self._values.items() if name != "file"}

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header = self._header_value = b""

    def _on_part(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        self._name = name = options.get(b"name", b"").decode(errors="replace")[:80]
        if name != "file" and name not in FIELDS:
            raise Refusal(400, "unsupported_parameter", f"Unsupported parameter `{name}`.", param=name)
        if name in self._values:
            raise _invalid(name, f"`{name}` is given twice.")
        self._values[name] = self.data if name == "file" else bytearray()
        if name == "file":
            if not 0 < len(filename := options.get(b"filename", b"")) <= FILENAME_BYTES:
                raise _invalid("file", f"`file` must be a file, with a name of 1 to {FILENAME_BYTES:,} bytes.")
            self.filename = filename.decode(errors="replace")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        value = self._values[self._name]
        value += data[start:end]
        if self._name != "file" and len(value) > FIELD_BYTES:
            raise _invalid(self._name, f"`{self._name}` is over {FIELD_BYTES} bytes.")

    def _on_end(self) -> None:
        self._ended = True
