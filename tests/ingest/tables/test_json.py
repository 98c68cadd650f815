import json

import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import limits, text
from tests.ingest.tables.saved import column, converted, rows, save, texts

ROWS = [{"id": "007", "text": 'é\u2028"}, {'}, {"id": "NA", "text": "{x} {{ y }}\\"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
LAYOUTS = {
    "lines": LINES,
    "lines as Windows saves them": "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "lines ended by CR": LINES.replace("\n", "\r"),
    "joined files": "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "a row on each line": "[\n" + LINES.replace("\n", ",\n") + "]",
    "jq's objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}
TABLES = {
    "wrapped": {"count": 2, "tags": ["a"], "data": ROWS, "next": {"page": [{}]}},
    "wrapped beside other objects": {"fields": [{"name": "text"}], "data": ROWS},
    "by columns": {name: {str(number): row[name] for number, row in enumerate(ROWS)} for name in ROWS[0]},
    "by index": dict(enumerate(ROWS)),
    "split": {"columns": ["id", "text"], "index": [0, 1], "data": [list(row.values()) for row in ROWS]},
    "lists": {name: [row[name] for row in ROWS] for name in ROWS[0]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_rows_reads_alike_under_any_name(tmp_path, layout):
    for name in ("a.json", "a.JSONL", "a.txt", "a"):
        for encoding in ("utf-8", "utf-16-le"):
            assert texts(save(tmp_path, name, LAYOUTS[layout].encode(encoding))) == ROWS, name


@pytest.mark.parametrize("layout", TABLES)
@pytest.mark.parametrize("indent", [None, 2])
def test_an_object_that_holds_a_table_gives_its_rows(tmp_path, layout, indent):
    assert texts(save(tmp_path, "a.json", json.dumps(TABLES[layout], indent=indent))) == ROWS


def test_an_index_of_its_own_is_kept(tmp_path):
    path = save(tmp_path, "a.json", '{"text":{"7":"a","x":"b"}}')
    assert texts(path) == [{"index": "7", "text": "a"}, {"index": "x", "text": "b"}]


def test_an_object_with_the_wanted_column_is_one_row(tmp_path):
    assert column(save(tmp_path, "a.json", '{"text": "a", "messages": [{"role": "user"}]}')) == ["a"]


def test_several_arrays_are_refused_until_one_is_named(tmp_path):
    path = save(tmp_path, "a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}')
    with pytest.raises(BadInput, match=r"'train', 'test'.*--sheet"):
        rows(path)
    assert column(path, sheet="test") == ["b"]


def test_windows_1252_is_read(tmp_path):
    assert column(save(tmp_path, "a.jsonl", '{"text":"café"}\n'.encode("cp1252"))) == ["café"]


@pytest.mark.parametrize("more", ["", ',"é":["é",NaN],"s":"\\ud83d"'])
def test_cells_come_back_as_typed(tmp_path, more):
    line = f'{{"id":12345678901234567890123,"size":1e5,"price":1.50,"text":"\\u00e9","list":[1, 2]{more}}}'
    assert converted(save(tmp_path, "a.jsonl", line), "b.jsonl") == f"{line}\n".encode()
    assert converted(save(tmp_path, "a.json", f"[{line}]"), "b.json") == f"[\n{line}\n]\n".encode()


def test_an_indented_cell_fits_a_line(tmp_path):
    path = save(tmp_path, "a.json", json.dumps([{"text": "a\n  b", "list": [1, {"x": " y"}]}], indent=2))
    assert converted(path, "b.jsonl") == b'{"text":"a\\n  b","list":[1,{"x": " y"}]}\n'


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    "bad",
    [b'{"text":"x', b"[1]", b"junk", b'{"text":"\xff"}', b'{"text":"\0"}', b'{"a":' + b"[" * 500 + b"]" * 500 + b"}"],
)
def test_a_malformed_line_fails_alone_even_if_it_is_the_first(tmp_path, name, bad):
    good = b'{"text":"a"}'
    assert column(save(tmp_path, name, b"\n".join([bad, good, b"", bad, good]))) == [1, "a", 4, "a"]


@pytest.mark.parametrize(
    "bad", ['{"text": "x}', '{"text": "x"', '{"text" "x"}', "5", '{"text": [1}', '{"text": "x\ny"}']
)
def test_a_malformed_row_of_an_array_fails_alone_with_its_line(tmp_path, monkeypatch, bad):
    path = save(tmp_path, "a.json", f'[\r\n {{"text": "a"}},\r\n {bad},\r\n {{"text": "b"}},\r\n {bad}\r\n]')
    for size in (text.BLOCK_BYTES, *range(18, 40)):
        monkeypatch.setattr(text, "BLOCK_BYTES", size)
        assert column(path) == ["a", 2, "b", 4]
        assert rows(path)[1].fault.endswith("on line 3.")


def test_a_malformed_line_has_its_start_in_its_error(tmp_path):
    short, long = rows(save(tmp_path, "a.jsonl", '{"id": 7, "text": "é\x1b\r\n{"id": 8, "text": "' + "é" * 9999))
    assert short.fault.endswith("""Its text is '{"id": 7, "text": "é\\x1b'.""")
    assert long.fault.endswith(f"""Its text is '{{"id": 8, "text": "{"é" * 90}' and more.""")


def test_a_line_past_a_limit_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 300_000)
    lines = [{"text": "a" * 2_000_000}, dict.fromkeys(range(16_385), 0), {"text": "[" * 500}]
    long, wide, good = rows(save(tmp_path, "a.jsonl", "\n".join(map(json.dumps, lines))))
    assert ("300,000 bytes" in long.fault, "16,384 columns" in wide.fault, good.fault) == (True, True, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"text":"a"},\n{"text":"b"}', "line 2: .*cut short"),
        ('[{"text":"a"},\n{"text":"b', "line 2: .*cut short"),
        ('[{"text":"a"}] and more', "outside any row"),
        ('["a", "b"]', "holds no objects"),
        ('{"data" [{}]}', "':' should come here"),
        ("[" * 1_000_000, "nested deeper"),
        ('[{"text":"' + "a" * 1_000_000 + '"}]', "longer than the limit of 300,000"),
        ('{"text":{"0":"' + "a" * 2000 + '"}}', "orient='records'"),
    ],
    ids=range(8),
)
def test_a_fault_of_the_whole_document_is_refused(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(limits, "ROW_BYTES", 300_000)
    monkeypatch.setattr(limits, "FRAME_BYTES", 1000)
    with pytest.raises(BadInput, match=cause):
        rows(save(tmp_path, "a.json", content))
