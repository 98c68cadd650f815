"""Prompts with `{column}` in them. A cell's own braces are text, and are never expanded."""

import re

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.jsonl import Row

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = tuple(dict.fromkeys(match[1] for match in _FIELD.finditer(text) if match[1]))
        if not self.columns:
            raise BadInput("The prompt names no column, so every row would be the same. Write one as {column}.")

    def render(self, row: Row) -> str:
        return _FIELD.sub(lambda match: _cell_text(row, match[1]) if match[1] else match[0][0], self._text)


def _cell_text(row: Row, column: str) -> str:
    value = row.get(column)
    if value is None:
        raise BadInput(f"The row has no value in the column {column!r}.")
    return value if isinstance(value, str) else bytes(row.cells[column]).decode()
