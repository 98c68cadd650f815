import codecs

import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import limits, text
from tests.ingest.tables.saved import column, rows, save, texts

CLEAN = [{"id": "007", "text": "café, 5 €"}, {"id": "1e5", "text": "a; b\u2019s"}, {"id": "NA", "text": "{x} {{ y }}"}]
COMMAS = 'id,text\n007,"café, 5 €"\n1e5,a; b\u2019s\nNA,{x} {{ y }}\n'
SEMICOLONS = 'id;text\n007;café, 5 €\n1e5;"a; b\u2019s"\nNA;{x} {{ y }}\n'
TABS = "id\ttext\n007\tcafé, 5 €\n1e5\ta; b\u2019s\nNA\t{x} {{ y }}"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, encoding, end):
    for name, content in {
        "commas.CSV": COMMAS,
        "semicolons.csv": SEMICOLONS,
        "tabs.TSV": TABS,
        "tabs.csv": TABS,
        "unicode.txt": TABS,
        "declared.csv": f"sep=;\n{SEMICOLONS}",
        "titled.csv": f"Reviews, by month\n\n{SEMICOLONS}",
        "padded.csv": f"Reviews;;\n;;\n{SEMICOLONS.replace(chr(10), ';' + chr(10))};;\n",
        "gaps.csv": COMMAS.replace("\n", "\n\n  \n,\n"),
    }.items():
        path = save(tmp_path, name, content.replace("\n", end).encode(encoding))
        assert texts(path) == texts(path, wanted=()) == CLEAN, name


def test_names_stay_as_typed(tmp_path):
    assert texts(save(tmp_path, "a.csv", "Title\nid, Text \n1,a\n")) == [{"id": "1", " Text ": "a"}]


def test_only_line_ends_end_a_line(tmp_path):
    cell = "a\u2028b\x85c\x0cd\x1ce\x00f"
    assert column(save(tmp_path, "a.csv", f'id,text\n1,{cell}\n2,"{cell}"\n')) == [cell, cell]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_quoted_line_break_that_straddles_a_read_block_stays_in_its_row(tmp_path, monkeypatch, encoding):
    path = save(tmp_path, "a.csv", 'id,text\r\n1,"é\r\n""😀""\r\nb"\r\n2,c\r\n'.encode(encoding))
    for size in range(4, 70):
        monkeypatch.setattr(text, "BLOCK_BYTES", size)
        assert [(row.line, row.cells["text"]) for row in rows(path)] == [(2, 'é\r\n"😀"\r\nb'), (5, "c")]


@pytest.mark.parametrize("wanted", [("text",), ()])
def test_decimal_commas_are_no_delimiter(tmp_path, wanted):
    path = save(tmp_path, "a.csv", "text;net;gross\na;1,5;2,5\nb;3,25;4,0\n")
    assert texts(path, wanted=wanted)[1] == {"text": "b", "net": "3,25", "gross": "4,0"}


def test_in_a_file_of_one_column_a_line_is_a_cell(tmp_path):
    path = save(tmp_path, "a.csv", 'text\nHello, world\nsound, text, film\n"a\n""b"""\nx; y\nYes, no\n')
    assert column(path) == ["Hello, world", "sound, text, film", 'a\n"b"', "x; y", "Yes, no"]


@pytest.mark.parametrize(
    ("values", "wanted"), [("a, b\nc, d", ()), ("a, b\nc, d", ("prompt",)), ("a; b\nc; d", ("reveiw",))]
)
def test_one_column_keeps_its_name_when_the_run_asks_for_another(tmp_path, values, wanted):
    found = texts(save(tmp_path, "a.csv", f"review\n{values}\n"), wanted=wanted)
    assert found == [{"review": value} for value in values.split("\n")]


def test_one_column_whose_value_could_be_a_header_is_refused_until_the_flag_settles_it(tmp_path):
    path = save(tmp_path, "a.csv", "text\ncall,text\nmail,fax\n")
    with pytest.raises(BadInput, match="--header-row 1 or --header-row 2"):
        rows(path)
    assert column(path, header_row=1) == ["call,text", "mail,fax"]
    assert column(path, header_row=2) == ["fax"]


def test_stray_quotes_in_one_column_do_not_swallow_the_numbered_rows_between(tmp_path):
    assert column(save(tmp_path, "a.csv", 'id,text\nr1,"open\nr2,b\nr3,size 5"\n')) == [2, "b", 'size 5"']
    assert column(save(tmp_path, "a.tsv", 'id\ttext\n9\t"Hello.\n10\tBye."\n')) == ['"Hello.', 'Bye."']
    assert column(save(tmp_path, "b.csv", 'id,text\n1,"Add\n2,3\n4,5"\n')) == ["Add\n2,3\n4,5"]


def test_two_delimiters_that_fit_alike_are_refused_until_the_flag_settles_it(tmp_path):
    path = save(tmp_path, "a.csv", "a,b;c\n1,2;3\n")
    with pytest.raises(BadInput, match="--delimiter comma or --delimiter semicolon"):
        rows(path)
    assert texts(path, delimiter="semicolon") == texts(path, wanted=("c",)) == [{"a,b": "1,2", "c": "3"}]


@pytest.mark.parametrize(("flag", "mark"), [("tab", "\t"), ("\\t", "\t"), ("§", "§"), ("space", " ")])
def test_any_delimiter_can_be_given(tmp_path, flag, mark):
    assert column(save(tmp_path, "a.csv", f'id{mark}text\n1{mark}"a\nb"\n'), delimiter=flag) == ["a\nb"]


def test_the_header_row_may_lie_far_down(tmp_path):
    path = save(tmp_path, "a.csv", "note,a,b\n" * 2000 + "id;text\n1;a\n")
    assert [(row.line, row.cells) for row in rows(path, header_row=2001)] == [(2002, {"id": "1", "text": "a"})]
    assert column(save(tmp_path, "b.csv", "sep=;\nid;text\n1;a\n"), header_row=1) == ["a"]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("3,c,z\n4,d,z\n", ["c", "d"]),
        ('3,c,z\n4,"d, e",z\n', ["c", "d, e"]),
        ('3,"c\nd",z\n4,"",z\n', ["c\nd", ""]),
        ('3,c,z\n4,d,z\n5,e,12"\n', ["c", "d", "e"]),
        ("", []),
    ],
)
def test_an_unclosed_quote_fails_alone_and_keeps_its_text(tmp_path, after, expected):
    path = save(tmp_path, "a.csv", f'id,text,tag\n1,a,z\n2,"open,z\n{after}')
    assert column(path) == ["a", 3, *expected]
    assert rows(path)[1].cells == {"id": "2", "text": '"open', "tag": "z"}
    assert "quote" in rows(path)[1].fault


def test_an_unclosed_quote_is_told_from_a_huge_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CELL_BYTES", 100)
    assert column(save(tmp_path, "a.csv", 'id,text\n1,"open\n' + "2,b\n" * 200)) == [2, *["b"] * 200]
    with pytest.raises(BadInput, match="line 3: a quoted cell runs past the limit of 100"):
        rows(save(tmp_path, "b.csv", 'id,text\n0,a\n1,"' + "word\n" * 200 + '"\n'))


def test_quotes_that_quote_nothing_stay(tmp_path):
    path = save(tmp_path, "a.tsv", 'id\ttext\n1\t"Great" value\n2\t"Never closed\n3\ta 5" disk\n')
    assert column(path) == ['"Great" value', '"Never closed', 'a 5" disk']


def test_a_row_of_too_many_or_too_few_cells_fails_alone_and_keeps_its_text(tmp_path):
    path = save(tmp_path, "a.csv", 'id,text\n1,"a\nb"\n2,c, d\n3\n4,e\n')
    assert column(path) == ["a\nb", 4, 5, "e"]
    _, many, few, _ = rows(path)
    assert (many.cells, few.cells) == ({"id": "2", "text": "c, d"}, {"id": "3", "text": ""})
    assert "3 cells and the header 2" in many.fault


def test_a_delimiter_at_the_end_is_forgiven_only_as_a_habit(tmp_path):
    assert column(save(tmp_path, "a.csv", "id,text\n1,a,\n2,b,\n")) == ["a", "b"]
    assert column(save(tmp_path, "b.csv", "id,text,tag\n1,a,\n2,b, c,\n3,d,\n")) == ["a", 3, "d"]


def test_a_cell_far_down_under_a_blank_heading_is_kept(tmp_path):
    found = texts(save(tmp_path, "a.csv", "id,text,,\n" + "1,a,,\n" * 300 + "2,b,note,\n"))
    assert found[-1] == {"id": "2", "text": "b", "column 3": "note"}


def test_a_cell_or_a_row_past_its_limit_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CELL_BYTES", 200_000)
    monkeypatch.setattr(limits, "ROW_BYTES", 600_000)
    lines = [
        "id,text",
        f'1,"{"a" * 150_000}"',
        "2," + "b" * 200_001,
        "3," + "c" * 3_000_000,
        "," * 200_000 + "x",
        "5,e",
    ]
    found = rows(save(tmp_path, "a.csv", "\n".join(lines)))
    assert [bool(row.fault) for row in found] == [False, True, True, True, False]
    assert ("cell is longer" in found[1].fault, "row is longer" in found[2].fault, found[4].line) == (True, True, 6)


def test_windows_1252_is_found_however_late_it_shows(tmp_path):
    content = "id,text\n" + f"1,{'a' * 1000}\n" * 600 + "2,déjà vu\n"
    assert column(save(tmp_path, "a.csv", content.encode("cp1252")))[-1] == "déjà vu"


def test_windows_1252_that_begins_as_valid_utf8_by_chance_is_still_found(tmp_path):
    content = "id,text\n1,groß“\n" + "2,schön\n" * 30
    assert column(save(tmp_path, "a.csv", content.encode("cp1252")))[:2] == ["groß“", "schön"]


@pytest.mark.parametrize(
    ("others", "broken"), [("café", b"caf\xe9"), ("plain", b"\xff\xfe"), ("plain", b"caf\xc3"), ("plain", b"\x81")]
)
def test_one_broken_row_of_utf8_fails_alone(tmp_path, others, broken):
    path = save(tmp_path, "a.csv", b"id,text\n1," + broken + f"\n2,{others}\n".encode())
    assert column(path) == [2, others]
    assert "--encoding" in rows(path)[0].fault


def test_broken_utf16_fails_alone(tmp_path):
    content = codecs.BOM_UTF16_LE + "id,text\n1,\ud83d\n2,b\n3,c".encode("utf-16-le", "surrogatepass") + b"x"
    assert column(save(tmp_path, "a.csv", content)) == [2, "b", 4]


@pytest.mark.parametrize(
    ("encoding", "cell"), [("windows-1251", "привет"), ("gbk", "你好世界"), ("shift-jis", "こんばんは")]
)
def test_another_encoding_is_refused_until_the_flag_names_it(tmp_path, encoding, cell):
    path = save(tmp_path, "a.csv", f"id,text\n1,{cell}\n2,{cell}\n".encode(encoding))
    with pytest.raises(BadInput, match="--encoding"):
        rows(path)
    assert column(path, encoding=encoding) == [cell, cell]


def test_utf16_of_another_script_needs_no_mark(tmp_path):
    cell = "你好世界" * 30
    assert column(save(tmp_path, "a.txt", f"id\ttext\n1\t{cell}\n".encode("utf-16-le"))) == [cell]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (" \n", {}, "is empty"),
        ("sep=,\n,,\n", {}, "no header"),
        ('id,"text\n1,a\n', {}, "line 1, the header: A quote"),
        ("x" * 2_000_000, {}, "limit of 1,048,576 bytes for a header"),
        (COMMAS, {"delimiter": ";;"}, "--delimiter takes one character"),
        (COMMAS, {"encoding": "base64"}, "--encoding base64 is unknown"),
        (COMMAS, {"header_row": 0}, "counts from 1"),
        (COMMAS, {"sheet": "a"}, "--sheet does not apply"),
    ],
    ids=range(8),
)
def test_a_fault_of_the_whole_file_is_refused(tmp_path, content, options, cause):
    with pytest.raises(BadInput, match=cause):
        rows(save(tmp_path, "a.csv", content), **options)
