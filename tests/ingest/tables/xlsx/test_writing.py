import io
import json
import random
import struct
import tempfile
import zipfile
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest
from msgspec import Raw

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import xlsx
from jetfarm.ingest.tables.cells import BLANK
from jetfarm.ingest.tables.rows import NewColumn, Row, WriteOptions
from jetfarm.ingest.tables.xlsx import package, writer
from tests.ingest.tables.xlsx.books import SHEET, Listed, by_openpyxl, cells_of, in_openpyxl, read, written

OUTPUT = [NewColumn("output", "text"), NewColumn("error", "text")]

STORED = [
    ("007", "007"),
    (Raw(b'"a\\u00e9"'), "aé"),
    (Raw(b"12"), 12),
    (Raw(b"1.50"), 1.5),
    (Raw(b"1e-07"), 1e-7),
    (Raw(b"1e5"), "1e5"),
    (Raw(b"1e999"), "1e999"),
    (Raw(b"12345678901234567890"), "12345678901234567890"),
    (Raw(b"NaN"), "NaN"),
    (Raw(b'{"a": [1, 2.0]}'), '{"a": [1, 2.0]}'),
    (Raw(b"true"), True),
    (Raw(b"null"), None),
    (BLANK, None),
    (10**15 - 1, 10**15 - 1),
    (-(10**15), "-1000000000000000"),
    (0.1 + 0.2, 0.1 + 0.2),
    (float("nan"), "NaN"),
    (float("-inf"), "-Infinity"),
    (Decimal("19.90"), 19.9),
    (Decimal("0.12345678901234567890"), "0.12345678901234567890"),
    (date(2024, 2, 29), datetime(2024, 2, 29)),
    (date(1899, 1, 1), "1899-01-01"),
    (time(1, 2, 3), time(1, 2, 3)),
    (datetime(2024, 1, 2, 3, 4, 5, 6000), datetime(2024, 1, 2, 3, 4, 5, 6000)),
    (datetime(2024, 1, 2, 3, 4, 5, 6), "2024-01-02T03:04:05.000006"),
    (datetime(2024, 1, 2, tzinfo=UTC), "2024-01-02T00:00:00Z"),
    (b"\x00\xff", "AP8="),
    ([1, "é", None], '[1,"é",null]'),
]


def test_a_cell_is_a_number_or_a_date_only_where_that_changes_nothing():
    sheet = in_openpyxl(written(Listed([{"n": 1, "a": cell} for cell, _ in STORED])))
    assert [(type(cell.value), cell.value) for cell in sheet["B"][1:]] == [(type(seen), seen) for _, seen in STORED]
    assert sheet["B5"].number_format == "0.00"


def test_text_never_becomes_a_formula_a_link_or_markup():
    texts = ["=1+1", "{=A1}", "+1", "-1", "@A1", "#N/A", "https://example.com", "<r><t>x</t></r>", "'a", " a\r\n"]
    data = written(Listed([{"=A2": text} for text in texts]), OUTPUT, [(text, None) for text in texts])
    rows = list(in_openpyxl(data).iter_rows(max_col=2))
    assert [[cell.value for cell in row] for row in rows] == [["=A2", "output"], *([text, text] for text in texts)]
    assert {(cell.data_type, cell.hyperlink) for row in rows for cell in row} == {("s", None)}
    assert rows[1][1].quotePrefix


def test_rows_that_name_their_own_columns_share_one_header():
    data = written(Listed([{"a": 1}, {"b": 2, "a": 3}, {}]), OUTPUT, [("x", None), ("y", None), (None, "bad")])
    assert list(in_openpyxl(data).values) == [
        ("a", "b", "output", "error"),
        (1, None, "x", None),
        (3, 2, "y", None),
        (None, None, None, "bad"),
    ]


def test_blank_and_repeated_headings_stay_as_typed():
    rows = [("a", None, "a", "b"), (1, 2, 3, 4)]
    assert list(in_openpyxl(written(read(by_openpyxl(only=rows)))).values) == rows


def test_a_new_value_too_long_for_a_cell_goes_on_in_further_columns_and_is_read_back_whole():
    values = [("short", "e" * 40_000), ("a" * 32_767, None), ("😀" * 20_000 + "_x0041_" * 3000, "=" * 70_000)]
    data = written(Listed([{"n": number} for number in range(3)]), OUTPUT, values)
    header, *rows = in_openpyxl(data).values
    assert header[3:] == ("error (continued 2)", "output (continued 2)", "output (continued 3)", "error (continued 3)")
    assert rows[1][1:] == ("a" * 32_767, *[None] * 5)
    assert len(rows[2][1].encode("utf-16-le")) <= 2 * 32_767
    for again in (data, written(read(data))):
        assert cells_of(again) == [
            {"n": n, "output": text, "error": error or ""} for n, (text, error) in enumerate(values)
        ]


@pytest.mark.parametrize("size", [384, 4096])
def test_an_embedding_loses_nothing(size):
    rng, floats = random.Random(size), struct.Struct(f"{size}f")
    packed = floats.pack(*(rng.gauss(0, 0.02) for _ in range(size)))
    values = [(list(floats.unpack(packed)),), (None,)]
    first, second = cells_of(written(Listed([{"n": 1}, {"n": 2}]), [NewColumn("embedding", "vector")], values))
    assert floats.pack(*json.loads(first["embedding"])) == packed
    assert second["embedding"] is BLANK


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"a": 1}] * 4, "line 4: out.xlsx can hold 3 rows"),
        ([{"a": "x" * 32_767}, {"a": "x" * 32_768}], "line 2: the column 'a' holds 32,768 characters"),
        ([{"a": "😀" * 16_384}], "holds 32,768 characters"),
        ([{"a": Raw(json.dumps("é" * 32_767).encode())}, {"a": [0] * 20_000}], "line 2: the column 'a' holds 40,001"),
        ([dict.fromkeys(map(str, range(16_382))), {"a": 1}], "line 2: .*over 16,384 columns"),
        ([{"a" * 40_000: 1}], "name is too long"),
    ],
)
def test_what_a_sheet_cannot_hold_is_refused_before_any_work(rows, words, monkeypatch):
    monkeypatch.setattr(writer, "ROWS", 4)
    table = Listed(rows)
    output = xlsx.output("out.xlsx", table, OUTPUT, WriteOptions())
    *fitting, last = table.rows()
    for row in fitting:
        output.note(row)
    with pytest.raises(BadInput, match=f"{words}.*Write another format"):
        output.note(last)


def test_a_value_is_not_cut_even_where_no_column_is_left(monkeypatch):
    monkeypatch.setattr(writer, "COLUMNS", 3)
    with pytest.raises(BadInput, match=r"line 1: 'output' is too long.*another format"):
        written(Listed([{"a": 1}]), OUTPUT, [("x" * 40_000, None)])


def test_a_sheet_past_the_old_zip_formats_size_is_written_as_zip64(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 5000)
    monkeypatch.setattr(package, "_ZIP64_FROM_BYTES", 4000)
    rows = [{"a": number} for number in range(500)]
    data = written(Listed(rows))
    assert zipfile.ZipFile(io.BytesIO(data)).getinfo(SHEET).extract_version == zipfile.ZIP64_VERSION
    assert cells_of(data) == rows


def test_no_temporary_file_is_there_for_a_kill_to_leave_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with xlsx.output("out.xlsx", Listed([], ["a"]), OUTPUT, WriteOptions()).writing(io.BytesIO()) as write:
        write(Row(1, {"a": 1}), ("x" * 500_000, None))
        assert list(tmp_path.iterdir()) == []
