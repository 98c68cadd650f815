import io
import tracemalloc
from datetime import date, datetime, time

import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import xlsx
from jetfarm.ingest.tables.cells import BLANK
from jetfarm.ingest.tables.rows import ReadOptions
from jetfarm.ingest.tables.xlsx import strings
from tests.ingest.tables.xlsx.books import (
    SHEET,
    by_openpyxl,
    by_xlsxwriter,
    cells_of,
    in_openpyxl,
    read,
    with_parts,
    with_rows,
    written,
)

FORMATTED = [
    (7, "General", 7),
    (0.1, "General", 0.1),
    (1234.5, '#,##0.00 "days";[Red]-#,##0.00', 1234.5),
    (5, "0 \\d", 5),
    (12345, "0.00E+00", 12345),
    (7, "000", "007"),
    (12345, "000", "12345"),
    (7.5, "000", 7.5),
    (7.5, "00.00", "07.50"),
    (12345678, "000\\-00\\-0000", "012-34-5678"),
    (42, '"ID"0000', "ID0042"),
    (0.07, "0%", "7%"),
    (1, "0%", "100%"),
    (0.25, "0.00%", "25.00%"),
    (-0.12345, "0%", "-12.345%"),
    (25, '0"%"', 25),
    (45351, 14, date(2024, 2, 29)),
    (45351, 31, date(2024, 2, 29)),
    (45351, "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", date(2024, 2, 29)),
    (45351.5, "dd.mm.yyyy", datetime(2024, 2, 29, 12)),
    (45351, 22, datetime(2024, 2, 29)),
    (45351.9999999999, "yyyy-mm-dd", date(2024, 3, 1)),
    (59, 14, date(1900, 2, 28)),
    (60, 14, "1900-02-29"),
    (61, 14, date(1900, 3, 1)),
    (-1, 14, -1),
    (1e9, 14, 10**9),
    (0.75, "h:mm AM/PM", time(18)),
    (1.5 / 86400, "mm:ss.0", time(0, 0, 1, 500_000)),
    (1.5, "[h]:mm", "36:00:00"),
    (1.5, "h:mm", "36:00:00"),
]


def formatted(rows, **options):
    def fill(book, sheet):
        sheet.write(0, 0, "a")
        for index, (number, code, *_) in enumerate(rows, 1):
            sheet.write_number(index, 0, number, book.add_format({"num_format": code}))

    return by_xlsxwriter(fill, **options)


def test_a_number_comes_back_as_its_format_says_it_was_typed():
    values = [row["a"] for row in cells_of(formatted(FORMATTED))]
    assert [(type(value), value) for value in values] == [(type(typed), typed) for *_, typed in FORMATTED]


@pytest.mark.filterwarnings("ignore:Cell .* is marked as a date")
def test_another_workbook_gets_the_same_numbers_and_formats():
    before = formatted(FORMATTED)
    after = written(read(before))
    assert cells_of(after) == cells_of(before)
    seen = [[(cell.value, cell.number_format) for cell in in_openpyxl(data)["A"]] for data in (before, after)]
    assert seen[0] == seen[1]


def test_dates_from_the_epoch_of_1904_are_the_same_days_in_the_output():
    rows = [(0, 14), (43889.5, 22), (0.5, "h:mm"), (43889.5, "h:mm"), (1.5, "[h]:mm"), (3, "0")]
    expected = [date(1904, 1, 1), datetime(2024, 2, 29, 12), time(12), datetime(2024, 2, 29, 12), "36:00:00", 3]
    before = formatted(rows, date_1904=True)
    for data in (before, written(read(before))):
        assert [row["a"] for row in cells_of(data)] == expected


def test_text_booleans_errors_rich_text_and_saved_formulas():
    def fill(book, sheet):
        sheet.write_row(0, 0, "abcdefgh")
        sheet.write_string(1, 0, "007")
        sheet.write_boolean(1, 1, False)
        sheet.write_formula(1, 2, "=1/0", None, "#DIV/0!")
        sheet.write_formula(1, 3, "=1+1", None, 2)
        sheet.write_formula(1, 4, '="x"', None, "x")
        sheet.write_rich_string(1, 5, "plain ", book.add_format({"bold": True}), "bold")
        sheet.write_string(1, 6, "a\r\nb_x000D_")

    data = by_xlsxwriter(fill)
    (row,) = cells_of(data)
    assert list(row.values()) == ["007", False, "#DIV/0!", 2, "x", "plain bold", "a\r\nb_x000D_", ""]
    assert row["h"] is BLANK
    assert [cell.data_type for cell in in_openpyxl(written(read(data)))[2]][:5] == ["s", "b", "e", "n", "s"]


@pytest.mark.parametrize("library", ["openpyxl", "xlsxwriter"])
def test_a_formula_that_was_never_calculated_fails_its_row_alone(library):
    rows = [["a", "b"], ["x", "=1+1"], ["y", 0]]
    fill = lambda _, sheet: [sheet.write_row(index, 0, row) for index, row in enumerate(rows)]  # noqa: E731
    table = read(by_openpyxl(only=rows) if library == "openpyxl" else by_xlsxwriter(fill))
    first, second = table.rows()
    assert (table.place(first), first.cells) == ("in.xlsx, row 2", {"a": "x", "b": "=1+1"})
    assert "formula in B2 has no saved value" in first.fault
    assert (second.fault, second.cells["b"]) == (None, 0)


def test_titles_merged_cells_and_empty_rows_are_passed_over():
    def fill(book, sheet):
        sheet.merge_range("A1:C2", "Survey, 2024", book.add_format())
        sheet.write_row(3, 0, ["id", " Review ", "stars"])
        sheet.write_row(4, 0, [1, "good", 5])
        sheet.write_blank(6, 0, None, book.add_format({"bold": True}))
        sheet.write_row(999, 0, [2, "bad"])

    for options in ({}, {"wanted": ("review",)}, {"header_row": 4}):
        rows = list(read(by_xlsxwriter(fill), **options).rows())
        assert [row.line for row in rows] == [5, 1000]
        assert rows[1].cells == {"id": 2, " Review ": "bad", "stars": ""}


def test_what_other_programs_write_prefixes_no_places_and_a_wrong_dimension():
    sheet = (
        '<x:worksheet xmlns:x="y"><x:dimension ref="A1"/><x:sheetData>'
        '<x:row>\n<x:c t="s">\n<x:v>0</x:v>\n</x:c><x:c t="str"><x:v>b</x:v></x:c></x:row>'
        '<x:row><x:c t="d"><x:v>2024-02-29</x:v></x:c><x:c t="str"><x:f>""</x:f><x:v/></x:c></x:row>'
        "<x:row><x:c/><x:c><x:f>1-1</x:f><x:v>0.0</x:v></x:c></x:row></x:sheetData></x:worksheet>"
    )
    assert cells_of(with_parts({SHEET: sheet.encode("utf-16")})) == [
        {"a": date(2024, 2, 29), "b": ""},
        {"a": "", "b": 0},
    ]


def test_phonetic_hints_are_left_out_and_escapes_make_whole_characters():
    text = "<r><t>東京_xD83D__xDE00_</t></r><rPh><t>トウキョウ</t></rPh><r><t>_xD83D_</t></r>"
    rows = f'<row><c t="s"><v>0</v></c></row><row><c t="inlineStr"><is>{text}</is></c></row>'
    assert cells_of(with_rows(rows, strings=f"<si>{text}</si>")) == [{"a": "東京😀_xD83D_"}] * 2


def test_a_note_beside_the_table_is_kept_or_else_reported():
    rows = "<row><c><v>1</v></c></row>" * 200 + '<row><c><v>2</v></c><c t="str"><v>note</v></c></row>'
    assert cells_of(with_rows(rows, before='<dimension ref="A1:Z202"/>'))[-1] == {"a": 2, "column 2": "note"}
    assert "B202 is under no heading" in list(read(with_rows(rows)).rows())[-1].fault


def test_a_damaged_cell_fails_its_row_alone():
    rows = read(with_rows("<row><c><v>nan</v></c></row><row><c><v>1</v></c></row>")).rows()
    assert [row.fault for row in rows] == ["The cell A2 is damaged. Type it again.", None]


def test_one_of_several_sheets_is_chosen_by_its_columns_or_by_name():
    sheets = {"Notes": [["About"], ["text"]], "Empty": [], "Data": [["id", "review"], [1, "x"]]}
    data = by_openpyxl(hidden=["Old"], Old=[["id", "review"], [0, "y"]], **sheets)
    assert cells_of(data, wanted=("Review",)) == cells_of(data, sheet="data ") == [{"id": 1, "review": "x"}]
    assert cells_of(data, sheet="Old") == cells_of(data, sheet="2") == [{"id": 0, "review": "y"}]
    table = read(data, sheet="Data")
    assert table.place(next(table.rows())) == "in.xlsx, sheet 'Data', row 2"
    for options, words in [
        ({}, "several sheets hold data. Pass --sheet with one of: 'Notes', 'Data'"),
        ({"wanted": ("reveiw",)}, r"none has the columns that the run reads \('reveiw'\)"),
        ({"sheet": "Date"}, r"no sheet is named 'Date'.*'Old' \(hidden\)"),
    ]:
        with pytest.raises(BadInput, match=words):
            read(data, **options)


def test_a_hidden_sheet_is_never_read_unasked():
    with pytest.raises(BadInput, match=r"only hidden sheets hold data.*--sheet"):
        read(by_openpyxl(hidden=["Old"], Old=[["a"], [1]]))
    with pytest.raises(BadInput, match="is empty"):
        read(by_openpyxl(Empty=[]))


def test_a_workbook_that_is_saved_between_the_passes_is_noticed():
    versions = iter([by_openpyxl(only=[["a"], [text]]) for text in "xy"])
    table = xlsx.read(lambda: io.BytesIO(next(versions)), "in.xlsx", ReadOptions())
    with pytest.raises(BadInput, match="changed while"):
        list(table.rows())


def test_memory_does_not_grow_with_rows_or_shared_strings(monkeypatch):
    monkeypatch.setattr(strings, "MEMORY_BYTES", 10_000)

    def peak_bytes(count):
        texts = "".join(f"<si><t>é{index:0500}</t></si>" for index in range(count))
        data = with_rows("".join(f'<row><c t="s"><v>{index}</v></c></row>' for index in range(count)), strings=texts)
        tracemalloc.start()
        try:
            assert [int(row.cells["a"][1:]) - row.line for row in read(data).rows()] == [-2] * count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(8000) < peak_bytes(4000) + 500_000
