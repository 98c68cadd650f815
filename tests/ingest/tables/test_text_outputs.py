import codecs
import csv
import io
import json
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.opening import output_format
from jetfarm.ingest.tables.rows import NewColumn
from tests.ingest.tables.saved import converted, save, texts

FORMATS = ["jsonl", "json", "csv", "tsv", "parquet", "xlsx"]


@pytest.mark.parametrize("first", FORMATS)
def test_any_format_goes_to_any_other_with_cells_as_typed(tmp_path, first):
    source = save(tmp_path, "a.csv", 'id,text\n007,"a,\n""b"""\n1e5,=1+1\nNA,é\t\n12345678901234567890, x \n')
    middle = save(tmp_path, f"b.{first}", converted(source, f"b.{first}"))
    for second in FORMATS:
        assert texts(save(tmp_path, f"c.{second}", converted(middle, f"c.{second}"))) == texts(source), second


def test_csv_has_every_column_that_any_row_names(tmp_path):
    lines = '{"text":"a","n":1e5}\n{"list":[1,"x"],"text":null,"n":NaN}\n{broken\n'
    added, values = [NewColumn("scores", "floats"), NewColumn("best", "integer")], [[-0.5, -2.0], -1]
    assert converted(save(tmp_path, "a.jsonl", lines), "b.csv", added, values).decode().splitlines() == [
        "text,n,list,scores,best",
        'a,1e5,,"[-0.5,-2.0]",-1',
        ',NaN,"[1,""x""]","[-0.5,-2.0]",-1',
        ',,,"[-0.5,-2.0]",-1',
    ]


def test_blank_and_repeated_headings_come_back(tmp_path):
    source = save(tmp_path, "a.csv", ",text,x,x\n0,a,b,c\n")
    assert converted(source, "b.csv") == source.read_bytes()
    assert json.loads(converted(source, "b.json")) == [{"column 1": "0", "text": "a", "x": "b", "x (2)": "c"}]


@pytest.mark.parametrize(
    ("encoding", "marked"), [("utf-8", False), ("utf-8-sig", True), ("utf-16", True), ("cp1252", True)]
)
def test_csv_is_utf8_with_commas_and_marked_only_for_excel(tmp_path, encoding, marked):
    source = save(tmp_path, "a.csv", "id;text\r\n1,5;é\r\n".encode(encoding))
    assert converted(source, "b.csv") == codecs.BOM_UTF8 * marked + 'id,text\n"1,5",é\n'.encode()


@pytest.mark.parametrize(
    ("answer", "guarded"),
    [*((text, True) for text in ("=A1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", "\r=A1", " =A1", "- a"))]
    + [(text, False) for text in ("-5", "+1.5e3", "-12%", "a=b", " good", "'a", "")],
)
def test_only_new_text_that_looks_like_a_formula_is_guarded(tmp_path, answer, guarded):
    source = save(tmp_path, "a.csv", "text\n=B2\n")
    for guard in (True, False):
        written = converted(source, "b.csv", [NewColumn("output", "text")], [answer], guard).decode()
        assert list(csv.reader(io.StringIO(written, newline="")))[1] == ["=B2", "'" * (guard and guarded) + answer]


def test_an_array_of_no_rows_is_valid(tmp_path):
    assert json.loads(converted(save(tmp_path, "a.csv", "text\n"), "b.json")) == []


def test_pythons_values_have_a_text():
    held = [date(2024, 1, 5), Decimal("1.50"), True, [1, None], float("nan"), float("-inf"), cells.BLANK]
    assert list(map(cells.text, held)) == ["2024-01-05", "1.50", "true", "[1,null]", None, "-inf", ""]


def test_the_extension_sets_the_format():
    assert [output_format(Path(name)) for name in ("a.CSV", "a.b.ndjson")] == ["csv", "jsonl"]
    for name, cause in {"a.csv.gz": "not compressed", "a.xls": r"\.xlsx", "a": "extension"}.items():
        with pytest.raises(BadInput, match=cause):
            output_format(Path(name))


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("jetfarm.ingest.tables.parquet", "pyarrow."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(BadInput, match="`files` extra"):
        output_format(Path("a.parquet"))
