"""Reading CSV and TSV. Every cell is text, as it was typed."""

import contextlib
from collections.abc import Iterator
from itertools import islice

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import delimiters, limits
from jetfarm.ingest.tables.header import FIRST_ROWS, find_header, heading
from jetfarm.ingest.tables.records import UNDECODABLE, Record, Records
from jetfarm.ingest.tables.rows import ReadOptions, Row
from jetfarm.ingest.tables.text import Text

_SAMPLE_LINES = 10 * FIRST_ROWS
_SAMPLE_BYTES = 1024 * 1024


class Delimited:
    def __init__(self, text: Text, options: ReadOptions, likely_delimiter: str) -> None:
        self.name = text.name
        self.text = text
        sample = self._sample(1)
        declared = delimiters.declared(sample[0]) if sample else None
        first = max(options.header_row or 1, 2 if declared else 1)
        if first > 1:
            sample = self._sample(first)
        if options.delimiter is not None:
            self._delimiter = delimiters.given(options.delimiter)
        else:
            self._delimiter = declared or delimiters.detect(sample, self.name, options, likely_delimiter)

        records = list(islice(Records(sample, self._delimiter, self.name, first=first), FIRST_ROWS))
        # Excel does not show the `sep=` line, so its row 1 is the next.
        rows = [
            (options.header_row if options.header_row and line == first else line, cells) for line, cells, _ in records
        ]
        header = find_header(rows, self.name, options)
        self._header_line, headings, fault = records[header.index]
        if fault:
            cause = text.undecodable() if fault == UNDECODABLE else f"{fault} Mend it, or see --header-row."
            raise BadInput(f"{self.name}, line {self._header_line:,}, the header: {cause}")
        self._most = len(headings)
        self._least = max(count for count, column in enumerate(header.columns, 1) if heading(column).strip())
        if len(header.columns) < len(headings):
            header = find_header(rows, self.name, options, width=self._widest(len(header.columns)))
        self.columns = header.columns
        # Some programs end each row but the header with a delimiter.
        below = [cells for _, cells, _ in records[header.index + 1 :] if any(cells)]
        if 2 * sum(len(cells) == len(headings) + 1 and not cells[-1] for cells in below) > max(len(below), 1):
            self._most += 1

    def rows(self) -> Iterator[Row]:
        columns, width = self.columns, len(self.columns)
        for line, cells, fault in self._records():
            if fault is None and len(cells) == width and cells[0].strip():
                yield Row(line, dict(zip(columns, cells, strict=False)))
            elif fault or any(map(str.strip, cells)):
                yield self._uneven(line, cells, fault)

    def place(self, row: Row) -> str:
        return f"{self.name}, line {row.line:,}"

    def _records(self) -> Iterator[Record]:
        lines = islice(self.text.lines(), self._header_line - 1, None)
        return islice(Records(lines, self._delimiter, self.name, first=self._header_line, width=self._most), 1, None)

    def _sample(self, first: int) -> list[bytes]:
        sample: list[bytes] = []
        size = 0
        with contextlib.closing(self.text.lines()) as lines:
            for line in islice(lines, first - 1, first - 1 + _SAMPLE_LINES):
                if len(line) > _SAMPLE_BYTES and not any(map(bytes.strip, sample)):
                    raise BadInput(
                        f"{self.name}: the first line is longer than the limit of {_SAMPLE_BYTES:,} bytes for a "
                        "header. If the file is not CSV, pass --input-format."
                    )
                size += len(line)
                if size > 2 * _SAMPLE_BYTES:
                    break
                sample.append(line)
        return sample

    def _widest(self, width: int) -> int:
        """Blank headings at the end are a spreadsheet's padding, unless some row far down has a cell there."""
        most = min(self._most, limits.COLUMNS)
        for _, cells, _ in self._records():
            if len(cells) <= most and any(cells[width:]):
                width = max([width, *(count for count, cell in enumerate(cells, 1) if cell.strip())])
        return width

    def _uneven(self, line: int, cells: list[str], fault: str | None) -> Row:
        width, count = len(self.columns), len(cells)
        if fault == UNDECODABLE:
            fault = self.text.undecodable()
        if count > self._most or any(map(str.strip, cells[width:])):
            cells[width - 1 :] = [self._delimiter.join(cells[width - 1 :])]
            fault = fault or (
                f"The row has {count:,} cells and the header {width:,}. Put quotes around a cell that holds "
                f"{self._delimiter!r}."
            )
        elif count < self._least:
            fault = fault or f"The row has only {count:,} of the header's {width:,} cells."
        cells += [""] * (width - len(cells))
        return Row(line, dict(zip(self.columns, cells, strict=False)), fault)
