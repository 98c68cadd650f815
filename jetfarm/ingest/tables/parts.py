"""One table out of one file or several."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from jetfarm.ingest.tables.rows import Row, Table


class FileTable:
    """`parts` has each file's own table, also where there is only one. `paths` has the local ones among the files."""

    def __init__(self, name: str, parts: Sequence[Table], format: str, paths: Sequence[Path]) -> None:
        self.name = name
        self.parts = parts
        self.format = format
        self.paths = paths
        self.columns = parts[0].columns

    def rows(self) -> Iterator[Row]:
        return self.parts[0].rows()

    def place(self, row: Row) -> str:
        return self.parts[0].place(row)
