import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.header import find_header, heading
from jetfarm.ingest.tables.rows import ReadOptions


def header(text, wanted=("text",), **options):
    rows = [(number, line.split(",")) for number, line in enumerate(text.split("|"), 1)]
    return find_header(rows, "in.csv", ReadOptions(wanted=wanted, **options))


@pytest.mark.parametrize("wanted", [("text",), ("txet",), ()])
@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("id,text|1,a", 0),
        ("id,text", 0),
        ("|,|id,text|1,a", 2),
        ("Reviews|id,text|1,a|2,b", 1),
        ("Reviews,,|,,|id, TEXT ,stars|1,a,5", 2),
        ("Text,|id,text|1,a|2,b", 1),
        (",,Reviews,|id,text,a,b|1,a,b,c", 1),
        ("Reviews,,|Exported,2024-01-05,|id,text,stars|1,a,5|2,b,4", 2),
        (",text|0,a|1,b", 0),
        ("text,2023,2024|a,1,2", 0),
        ("id,text|1,text|2,b", 0),
        ("text|a|text", 0),
        ("id,text,note,more|1,a,,|2,b,,", 0),
    ],
)
def test_the_header_is_found_below_titles_with_or_without_a_known_column(text, index, wanted):
    assert header(text, wanted).index == index


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("Reviews|text|It broke|Works well", 1),
        ("Reviews||text|a|b", 2),
        ("Reviews of 2024|By Ann|text|a|b", 2),
        ("Author:,Ann|id,text|1,a", 1),
        ("Exported,2024-01-05|id,text|1,a", 1),
        ("Author,Ann||id,text|1,a", 2),
        ("text,|a,b|c,d", 0),
    ],
)
def test_a_wanted_column_settles_what_the_shape_cannot(text, index):
    assert header(text).index == index


def test_a_value_that_equals_a_mistyped_name_is_no_header():
    assert header("id,kind|1,image|2,text|3,image").index == 0


@pytest.mark.parametrize(
    "text",
    [
        "name,kind|a,text|b,image",
        "kind|a|b|c|text|d",
        "kind|text|image",
        "Kind of file|image|text|video",
        "kind|image||text|video",
        "kind|text|moving image|text|still image",
        "kind|text",
    ],
)
def test_two_plausible_headers_are_refused_until_the_flag_settles_it(text):
    with pytest.raises(BadInput, match=r"--header-row 1 or --header-row \d"):
        header(text)
    assert header(text, header_row=2).index == 1


@pytest.mark.parametrize("row", [2, 9])
def test_a_header_row_with_nothing_in_it_is_refused(row):
    with pytest.raises(BadInput, match=f"row {row} is empty or absent"):
        header("Title|,|id,text", header_row=row)


def test_blank_and_repeated_names_get_keys_and_keep_their_headings():
    columns = header(",a,a,a (2),text, ,,|0,1,2,3,4,5,,").columns
    assert columns == ("column 1", "a", "a (2)_", "a (2)", "text", "column 6")
    assert list(map(heading, columns)) == ["", "a", "a", "a (2)", "text", " "]


def test_a_repeated_name_that_the_run_reads_must_be_told_apart():
    with pytest.raises(BadInput, match=r"2 columns named 'text'.*'text \(1\)'"):
        header("text,text|a,b")
    assert header("text,text|a,b", ("text (1)",)).columns == ("text (1)", "text (2)")


def test_too_many_columns_are_refused():
    with pytest.raises(BadInput, match="16,385 columns"):
        header(",".join(f"c{number}" for number in range(16_385)))
