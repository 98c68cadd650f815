from datetime import date, datetime, time

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.ingest.tables.xlsx.books import Listed, by_openpyxl, by_xlsxwriter, cells_of, in_openpyxl, read, written

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)


def to_ms(moment):
    return moment.replace(microsecond=moment.microsecond // 1000 * 1000, fold=0)


AWKWARD = [
    "_x000D_",
    "_x005F",
    "_",
    "\r",
    "\n",
    "\0",
    "\x1b",
    "\ufffe",
    "\u2028",
    " ",
    "=",
    "&amp;",
    "]]>",
    "😀",
    "007",
]
any_text = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), max_size=6).map("".join)
escapable_text = any_text.filter(lambda text: "_x005F" not in text)  # XlsxWriter misses escapes that overlap
plain_text = st.text(st.sampled_from("ab07 \n<&é😀\"'"), max_size=8)
exact = (
    st.booleans()
    | st.integers(-(10**15) + 1, 10**15 - 1)
    | st.dates(date(1904, 1, 2))
    | st.datetimes(datetime(1904, 1, 2)).map(to_ms)
    | st.times().map(to_ms)
)
floats = st.floats(allow_nan=False, allow_infinity=False)
short_floats = st.floats(-1e300, 1e300).map(lambda number: float(f"{number:.15g}"))  # the libraries round


def tables(cells):
    rows = st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=5)
    return rows.map(lambda rows: [dict(zip("nabc", (n, *row), strict=True)) for n, row in enumerate(rows)])


def kinds(rows):
    """True equals 1, so equality alone would miss a boolean that became a number."""
    return [[(value, isinstance(value, bool)) for value in row.values()] for row in rows]


@settings(seeded, max_examples=150)
@given(tables(any_text | exact | floats))
@example([{"n": 0, "a": "_x0041\0", "b": "_x0041_x0042_", "c": "_x005F_x000D_"}])
def test_what_is_written_is_read_back_and_written_again(rows):
    data = written(Listed(rows))
    assert kinds(cells_of(data, header_row=1)) == kinds(rows)
    assert kinds(cells_of(written(read(data, header_row=1)), header_row=1)) == kinds(rows)


@seeded
@given(tables(plain_text | exact | floats))
def test_openpyxl_reads_what_is_written(rows):
    def as_openpyxl(value):
        return datetime.combine(value, time()) if type(value) is date else None if value == "" else value

    assert list(in_openpyxl(written(Listed(rows))).values)[1:] == [
        tuple(map(as_openpyxl, row.values())) for row in rows
    ]


@seeded
@given(tables(plain_text | exact | short_floats), st.booleans())
def test_what_openpyxl_wrote_is_read(rows, iso_dates):
    data = by_openpyxl(iso_dates=iso_dates, only=[list("nabc"), *(list(row.values()) for row in rows)])
    assert kinds(cells_of(data, header_row=1)) == kinds(rows)


@seeded
@given(tables(escapable_text | exact | short_floats), st.booleans())
def test_what_xlsxwriter_wrote_is_read(rows, date_1904):
    def fill(book, sheet):
        codes = {date: "d/m/yy", datetime: "d/m/yy h:mm", time: "h:mm"}
        styles = {kind: book.add_format({"num_format": code}) for kind, code in codes.items()}
        sheet.write_row(0, 0, "nabc")
        for index, row in enumerate(rows, 1):
            for column, value in enumerate(row.values()):
                (sheet.write_string if isinstance(value, str) else sheet.write)(
                    index, column, value, styles.get(type(value))
                )

    assert kinds(cells_of(by_xlsxwriter(fill, date_1904=date_1904), header_row=1)) == kinds(rows)
