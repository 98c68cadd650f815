"""The rows that both sides send, the input file that holds them, and the check of the output file."""

import csv
import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.load.jobs import CHARS_PER_TOKEN, Shape, answer
from benchmarks.load.processes import Failed

FORMATS = ("parquet", "jsonl", "csv")
PROMPT = "{text}"
GROUP_ROWS = 1024 * 1024  # pyarrow's default, so a million rows are one row group
SPREAD = 8  # tokens, either way


class Uneven(Shape):
    """Every answer is the same, so a prompt's length is what shows that a result went to its own row."""

    def tokens(self, number: int) -> int:
        return self.prompt - SPREAD + number % (2 * SPREAD + 1)

    def text(self, number: int) -> str:
        return hashlib.md5(b"%d" % number).hexdigest().ljust(self.tokens(number) * CHARS_PER_TOKEN, ".")

    def body(self, number: int) -> dict[str, Any]:
        messages = [{"role": "user", "content": self.text(number)}]
        return {"messages": messages, "max_tokens": self.answer, "temperature": 0}


SHAPE = Uneven()


def write_input(path: Path, rows: int) -> None:
    records = ({"id": number, "text": SHAPE.text(number)} for number in range(rows))
    if path.suffix == ".parquet":
        schema = pa.schema({"id": pa.int64(), "text": pa.string()})
        with pq.ParquetWriter(path, schema) as writer:
            while group := list(islice(records, GROUP_ROWS)):
                writer.write_table(pa.Table.from_pylist(group, schema))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            lines = csv.DictWriter(file, ["id", "text"])
            lines.writeheader()
            lines.writerows(records)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records)


def check_output(path: Path, rows: int) -> None:
    """Every row is there, once and in order, with its own cells and its own result."""
    text = answer(SHAPE.answer)[1]
    for number, found in zip_longest(range(rows), _records(path)):
        if number is None or found is None:
            raise Failed(f"The output has {'more' if number is None else 'fewer'} rows than the input's {rows:,}.")
        expected: dict[str, object] = {
            "id": number,
            "text": SHAPE.text(number),
            "output": text,
            "finish_reason": "stop",
            "prompt_tokens": SHAPE.tokens(number),
            "completion_tokens": SHAPE.answer,
            "error": None,
        }
        if path.suffix == ".csv":
            expected = {column: "" if cell is None else str(cell) for column, cell in expected.items()}
        if found != expected:
            raise Failed(f"Row {number + 1:,} of the output is {found}, and should be {expected}.")


def _records(path: Path) -> Iterator[Mapping[str, object]]:
    """Not with jetfarm's own readers, which could hide a fault that they share with its writers."""
    if path.suffix == ".parquet":
        with pq.ParquetFile(path) as parquet:
            for batch in parquet.iter_batches():
                yield from batch.to_pylist()
        return
    with path.open(newline="", encoding="utf-8-sig") as file:
        yield from csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
