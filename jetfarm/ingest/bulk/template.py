"""Prompts with `{column}` in them. A cell's own braces are text, and are never expanded."""

import re
from collections.abc import Sequence

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.columns import cell
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.rows import Row

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self.columns = tuple(dict.fromkeys(match[1] for match in _FIELD.finditer(text) if match[1]))
        if not self.columns:
            raise BadInput("The prompt names no column, so every row would be the same. Write one as {column}.")
        # A lone brace is text here, and is doubled for `str.format`.
        self._format = re.sub(rf"{_FIELD.pattern}|[{{}}]", self._respell, text).format

    def _respell(self, match: re.Match[str]) -> str:
        return f"{{{self.columns.index(match[1])}}}" if match[1] else match[0][0] * 2

    def texts(self, row: Row) -> list[str]:
        """One for each of its columns, in the order that they first stand in it."""
        return [cell_text(row, column) for column in self.columns]

    def render(self, texts: Sequence[str]) -> str:
        return self._format(*texts)


def cell_text(row: Row, column: str) -> str:
    found = cell(row, column)
    try:
        text = cells.text(found)
    except BadInput as error:
        raise BadInput(f"The column {column!r} holds {error}.") from None
    if text is None:
        raise BadInput(f"The row has no value in the column {column!r}.")
    return text
