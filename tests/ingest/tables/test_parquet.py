import base64
import io
import itertools
import json
import random
import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import datasets
import msgspec
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells, limits, parquet, parquet_output, parquet_pacing, parquet_pages, parquet_table
from jetfarm.ingest.tables.opening import open_output, open_table
from jetfarm.ingest.tables.rows import NewColumn, ReadOptions, Row, WriteOptions

LINE = [NewColumn("line", "integer")]
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def saved(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


def opened(data):
    return parquet.read(lambda: io.BytesIO(data), "in.parquet", ReadOptions())


def through(table, added=LINE, values=lambda row: [row.line], limit=None, output=None):
    output = output or parquet.output("out.parquet", table, added, WriteOptions())
    for row in itertools.islice(table.rows(), limit):
        output.note(row)
    file = io.BytesIO()
    with output.writing(file) as write:
        for row in itertools.islice(table.rows(), limit):
            write(row, values(row))
    file.seek(0)
    return file


class Listed:
    name, columns = "in", None

    def __init__(self, rows):
        self._rows = rows

    def rows(self):
        return (Row(line, cells) for line, cells in enumerate(self._rows, 1))

    def place(self, row):
        return f"in, line {row.line}"


def counts(kind, bits=64):
    return st.just((kind, st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)))


SCALARS = st.one_of(
    st.sampled_from(
        [
            (pa.string(), st.text()),
            (pa.large_string(), st.text()),
            (pa.binary(), st.binary()),
            (pa.bool_(), st.booleans()),
            (pa.uint64(), st.integers(0, 2**64 - 1)),
            (pa.float32(), st.floats(width=32)),
            (pa.float64(), st.floats()),
            (pa.decimal128(30, 10), st.decimals(-(10**19), 10**19, places=10)),
            (pa.time64("ns"), st.integers(0, 86_400 * 10**9 - 1)),
            (pa.dictionary(pa.int32(), pa.string()), st.sampled_from(["a", "b", ""])),
        ]
    ),
    *(counts(kind) for kind in (pa.timestamp("ns", "Asia/Kolkata"), pa.timestamp("ms"), pa.duration("ns"))),
    counts(pa.date32(), 32),
)


def nested(inner):
    def items(typed):
        return st.none() | typed[1]

    return st.one_of(
        inner.map(lambda typed: (pa.list_(typed[0]), st.lists(items(typed), max_size=3))),
        inner.map(lambda typed: (pa.struct({"k": typed[0]}), st.fixed_dictionaries({"k": items(typed)}))),
        inner.map(
            lambda typed: (pa.map_(pa.string(), typed[0]), st.lists(st.tuples(st.text("ab"), items(typed)), max_size=3))
        ),
    )


@st.composite
def tables(draw):
    rows = draw(st.integers(0, 12))
    columns = {}
    for name in draw(st.lists(st.text("a.é ", max_size=3), min_size=1, max_size=3, unique=True)):
        kind, values = draw(st.recursive(SCALARS, nested, max_leaves=3))
        columns[name] = pa.array(draw(st.lists(st.none() | values, min_size=rows, max_size=rows)), kind)
    return pa.table(columns)


def comparable(table):
    """NaN is not equal to itself, and `as_py` cannot give every value."""
    return [repr(parquet_table.arrow_values.values(column)) for column in table.columns]


@SEEDED
@given(
    tables(),
    st.fixed_dictionaries(
        {
            "row_group_size": st.integers(1, 13),
            "use_dictionary": st.booleans(),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            "compression": st.sampled_from(["none", "snappy", "zstd", "lz4"]),
        }
    ),
    st.none() | st.integers(0, 12),
    st.booleans(),
)
def test_any_table_is_copied_exactly(table, options, limit, cramped):
    data = saved(table, **options)
    expected = pq.read_table(io.BytesIO(data))[:limit]
    with pytest.MonkeyPatch.context() as patch:
        if cramped:
            patch.setattr(parquet_pacing, "HELD_BYTES", 1)
            patch.setattr(parquet_pacing, "BATCH_BYTES", 64)
        result = pq.read_table(through(opened(data), limit=limit))
        rows = [dict(row.cells) for row in itertools.islice(opened(data).rows(), limit)]
    assert result["line"].to_pylist() == list(range(1, len(expected) + 1))
    assert result.drop_columns("line").schema == expected.schema
    assert comparable(result.drop_columns("line")) == comparable(expected)
    assert [repr([row[name] for row in rows]) for name in table.column_names] == comparable(table[:limit])
    cells.as_json(rows)


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (pa.array([1_700_000_000_123_456_789], pa.timestamp("ns")), "2023-11-14T22:13:20.123456789"),
        (pa.array([1_700_000_000_000_000_001], pa.timestamp("ns", "UTC")), "2023-11-14T22:13:20.000000001Z"),
        (pa.array([1_700_000_000_000], pa.timestamp("ms", "Asia/Kolkata")), "2023-11-15T03:43:20+05:30"),
        (pa.array([1_700_000_000_000], pa.timestamp("ms", "Mars/Olympus")), "2023-11-14T22:13:20Z"),
        (pa.array([253_402_300_800_001], pa.timestamp("ms")), "+10000-01-01T00:00:00.001"),
        (pa.array([-719_163], pa.date32()), "0000-12-31"),
        (pa.array([1], pa.time64("ns")), "00:00:00.000000001"),
        (pa.array([90], pa.duration("s")), "PT90S"),
        (pa.array([86_400 * 10**9 + 1], pa.duration("ns")), "P1DT0.000000001S"),
        (pa.array([2**62], pa.duration("s")), f"PT{2**62}S"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([0.1]).cast(pa.float16()), "0.1"),
        (pa.array([float("nan")]), "NaN"),
        (pa.array([[float("-inf"), 0.7, None]], pa.list_(pa.float32())), '["-Infinity",0.7,null]'),
        (pa.array([Decimal("1.50")]), "1.50"),
        (pa.array([Decimal(0)], pa.decimal128(20, 10)), "0.0000000000"),
        (pa.array([b"\xff\x00"]), "/wA="),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), '{"a":1}'),
        (pa.array([[("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int8())), '[["a",1],["a",2]]'),
        (pa.array([[(5, "x")]], pa.map_(pa.int8(), pa.string())), '[[5,"x"]]'),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), "00000000-0000-0000-0000-000000000001"),
        (pa.array(['{"a": 1}'], pa.json_()), '{"a": 1}'),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), "[1,2]"),
        (pa.array(["long enough to be no inline view"], pa.string_view()), "long enough to be no inline view"),
        (pa.array([None]), None),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_a_value_is_spelled_as_typed_and_copied_with_its_metadata(array, text):
    table = pa.table([array], pa.schema([pa.field("a", array.type, metadata={"unit": "m"})], {"owner": "us"}))
    data = saved(table)
    (row,) = opened(data).rows()
    assert cells.text(row.cells["a"]) == text
    result = pq.read_table(through(opened(data))).drop_columns("line")
    assert result.schema.equals(pq.read_table(io.BytesIO(data)).schema, check_metadata=True)
    assert comparable(result) == comparable(table)


@pytest.mark.parametrize(("last", "unit"), [(datetime(2100, 1, 1), "ns"), (datetime(9999, 12, 31), "us")])
def test_sparks_timestamps_do_not_wrap_around(last, unit):
    table = opened(saved(pa.table({"until": [[], [last]]}), use_deprecated_int96_timestamps=True, store_schema=False))
    assert table.schema.field("until").type.value_type == pa.timestamp(unit)
    assert [row.cells["until"] for row in table.rows()] == [[], [last]]


def test_only_the_columns_that_are_read_become_python_values():
    row = next(opened(saved(pa.table({"a": [1], "b": [2]}))).rows())
    assert ("b" in row.cells, list(row.cells), row.cells["a"]) == (True, ["a", "b"], 1)
    assert list(row.cells.block) == ["a"]


ADDED = [NewColumn(kind, kind) for kind in ("text", "integer", "floats", "vector", "json")]


def new_values(row):
    return ["é", 2**53 + 1, [0.1], [0.5], {"code": "x"}] if row.line == 1 else [None] * 5


def test_the_new_columns_have_their_types():
    result = pq.read_table(through(Listed([{}, {}]), ADDED, new_values))
    assert result.schema.field("vector").type == pa.list_(pa.float32())
    assert [list(row.values()) for row in result.to_pylist()] == [
        ["é", 2**53 + 1, [0.1], [0.5], '{"code":"x"}'],
        [None] * 5,
    ]


@pytest.mark.parametrize("limit", [2, None])
@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"n": pd.array([1, None, 3], "Int8"), "c": pd.Categorical(list("bab"), ["b", "z", "a"], True)}),
        pd.DataFrame({"p": pd.period_range("2024-01", periods=3, freq="M")}, index=range(10, 16, 2)),
        pd.DataFrame({"a": [1, 2, 3]}, index=pd.Index(list("xyz"), name="key")),
        pd.DataFrame({("a", "b"): [1, 2, 3]}),
    ],
)
def test_pandas_loads_its_own_frame_with_the_new_columns(frame, limit):
    result = pd.read_parquet(through(opened(frame.to_parquet()), ADDED, new_values, limit))
    pd.testing.assert_frame_equal(result.iloc[:, :-5], frame.iloc[:limit])
    assert result["integer"].tolist()[:2] == [2**53 + 1, pd.NA]


def test_hugging_face_loads_its_features_with_the_new_columns(tmp_path):
    label = datasets.ClassLabel(names=["no", "yes"])
    datasets.Dataset.from_dict({"label": [1, 0]}, datasets.Features(label=label)).to_parquet(tmp_path / "in.parquet")
    schema = pq.read_schema(through(opened((tmp_path / "in.parquet").read_bytes()), ADDED, new_values))
    stated = datasets.Features.from_dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    assert stated == datasets.Features.from_arrow_schema(schema)
    assert (stated["label"], stated["vector"]) == (label, datasets.List(datasets.Value("float32")))


def test_a_file_from_polars_goes_back_to_polars():
    frame = pl.DataFrame({"s": ["a", None], "l": [["x"], []], "e": pl.Series(["b", "a"], dtype=pl.Enum(["b", "a"]))})
    frame.write_parquet(file := io.BytesIO())
    result = pl.read_parquet(through(opened(file.getvalue()))).drop("line")
    assert result.equals(frame)
    assert result.schema == frame.schema


def from_parts(folder, *parts):
    for number, part in enumerate(parts):
        pq.write_table(part, folder / f"part-{number}.parquet")
    with open_table(str(folder), ReadOptions()) as table:
        return through(table)


def test_parts_that_differ_compatibly_share_the_wider_types(tmp_path):
    first = pa.Table.from_pandas(pd.DataFrame({"n": pd.array([1], "Int8"), "s": [None], "c": pd.Categorical(["x"])}))
    second = pa.table({"c": ["y"], "s": pa.array(["text"], pa.large_string()), "n": [2.5]})
    file = from_parts(tmp_path, first, second)
    assert pq.read_table(file).to_pydict() == {"n": [1, 2.5], "s": [None, "text"], "c": ["x", "y"], "line": [1, 1]}
    assert pd.read_parquet(file)["n"].tolist() == [1, 2.5]


def test_parts_may_have_more_categories_together_than_an_index_counts(tmp_path):
    names = [[f"{part}{number}" for number in range(100)] for part in "ab"]
    parts = [pa.table({"c": pa.array(part, pa.dictionary(pa.int8(), pa.string()))}) for part in names]
    assert pq.read_table(from_parts(tmp_path, *parts))["c"].to_pylist() == names[0] + names[1]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (1, "one", "part-1.parquet: the column 'a' is string, but int64"),
        (0.5, 2**53 + 1, "part-1.parquet, row 1 .*fit"),
    ],
)
def test_parts_that_would_lose_a_value_are_refused(tmp_path, first, second, message):
    with pytest.raises(BadInput, match=message):
        from_parts(tmp_path, pa.table({"a": [first]}), pa.table({"a": [second]}))


def test_json_lines_get_every_value_as_typed(tmp_path):
    table = opened(saved(pa.table({"f": pa.array([0.1, float("nan")], pa.float32()), "d": [Decimal("1.50"), None]})))
    file = through(table, output=open_output(tmp_path / "out.jsonl", table, LINE, WriteOptions()))
    assert file.read() == b'{"f":0.1,"d":1.50,"line":1}\n{"f":"NaN","d":null,"line":2}\n'


def raw(*spelled):
    return [msgspec.Raw(text.encode()) for text in spelled]


@pytest.mark.parametrize(
    ("column", "kind", "expected"),
    [
        (["007", "", "1e5"], pa.string(), ["007", "", "1e5"]),
        (raw("1", "null", "-2"), pa.int64(), [1, None, -2]),
        (raw("1", "2.5", "0.10000000000000001", "Infinity"), pa.float64(), [1, 2.5, 0.1, float("inf")]),
        (raw("18446744073709551615"), pa.uint64(), [2**64 - 1]),
        (raw("98765432109876543210", "-1"), pa.decimal128(38, 0), [98765432109876543210, -1]),
        (raw("9" * 39), pa.string(), ["9" * 39]),
        (raw("9007199254740993", "0.5"), pa.string(), ["9007199254740993", "0.5"]),
        (raw("0.12345678901234567890", "1e999"), pa.string(), ["0.12345678901234567890", "1e999"]),
        (raw("1e-999"), pa.string(), ["1e-999"]),
        (raw("1", '"1"', "true", "null"), pa.string(), ["1", '"1"', "true", None]),
        (raw('"\\ud800"'), pa.string(), ['"\\ud800"']),
        (raw("[]", '[{"a":1}]'), pa.list_(pa.struct({"a": pa.int64()})), [[], [{"a": 1}]]),
        (raw('{"a": null}', '{"b": 1}', "{}"), pa.string(), ['{"a": null}', '{"b": 1}', "{}"]),
        (raw("[" * 50 + "]" * 50), pa.string(), ["[" * 50 + "]" * 50]),
        (raw("null"), pa.string(), [None]),
        ([1, cells.BLANK, 2.5], pa.float64(), [1, None, 2.5]),
        (["a", cells.BLANK], pa.string(), ["a", ""]),
        ([1, "N/A", cells.BLANK, date(2024, 1, 2)], pa.string(), ["1", "N/A", "", "2024-01-02"]),
        ([date(2024, 1, 2), cells.BLANK], pa.date32(), [date(2024, 1, 2), None]),
        (
            [date(2024, 1, 2), datetime(1900, 1, 2, 3)],
            pa.timestamp("us"),
            [datetime(2024, 1, 2), datetime(1900, 1, 2, 3)],
        ),
        ([time(1, 2)], pa.time64("us"), [time(1, 2)]),
        ([timedelta(hours=30)], pa.duration("us"), [timedelta(hours=30)]),
    ],
)
def test_another_formats_column_gets_a_type_that_loses_nothing(column, kind, expected):
    result = pq.read_table(through(Listed([{}, *({"a": cell} for cell in column)])))
    assert result["a"].type == kind
    assert result["a"].to_pylist() == [None, *expected]


def test_the_last_row_has_a_say_in_the_types():
    rows = [{"a": number} for number in range(3000)] + [{"a": 0.5, "late": "x"}]
    assert pq.read_table(through(Listed(rows))).drop_columns("line").to_pylist() == [
        {"late": None} | row for row in rows
    ]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@settings(SEEDED, max_examples=200)
@given(st.lists(JSON, max_size=3))
def test_any_json_column_can_be_had_back(column):
    result = pq.read_table(through(Listed([{"a": cell} for cell in raw("null", *map(json.dumps, column))])))
    back = result["a"].to_pylist()[1:]
    if result["a"].type == pa.string() and not all(isinstance(cell, str | None) for cell in column):
        back = [cell and json.loads(cell) for cell in back]
    assert back == column


def test_rows_that_keep_naming_new_columns_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "COLUMNS", 3)
    with pytest.raises(BadInput, match=r"line 4: .* limit of 3 columns"):
        through(Listed([{f"c{number}": 1} for number in range(9)]))


def peak_bytes(data):
    """Of Arrow's own memory, sampled at each row's turn."""
    before, peak = pa.total_allocated_bytes(), 0

    def values(row):
        nonlocal peak
        peak = max(peak, pa.total_allocated_bytes() - before)
        return [row.line]

    written = pq.read_table(through(opened(data), values=values), columns=["line"])
    assert len(written) == pq.read_metadata(io.BytesIO(data)).num_rows
    return peak


@pytest.mark.parametrize("shape", ["repeated", "late", "wide", "lists"])
def test_one_huge_row_group_streams_in_bounded_memory(shape, monkeypatch):
    """Each unpacks to 32 MB or more, and the bounds are scaled down to match."""
    for module, bound in [
        (parquet_pacing, "BATCH_BYTES"),
        (parquet_table, "BATCH_BYTES"),
        (parquet_pacing, "HELD_BYTES"),
    ]:
        monkeypatch.setattr(module, bound, 2**20)
    monkeypatch.setattr(parquet_output, "GROUP_BYTES", 2**20)
    long = pa.DictionaryArray.from_arrays([0] * 3000 + [1] * 1000, ["short", "x" * 32_000])
    columns, options = {
        "repeated": lambda: ({"a": long}, {"store_schema": False}),
        "late": lambda: ({"a": long.cast(pa.string())}, {"use_dictionary": False, "write_batch_size": 8}),
        "wide": lambda: ({f"c{n}": pa.repeat("x" * 100, 5000) for n in range(64)}, {"use_dictionary": False}),
        "lists": lambda: ({"a": pa.repeat(pa.scalar([0.0] * 2000), 2000)}, {"data_page_version": "1.0"}),
    }[shape]()
    assert peak_bytes(saved(pa.table(columns), **options)) < 8 * 2**20


GOOD = saved(pa.table({"text": [f"row {number}" for number in range(50)], "l": [[1, 2]] * 50}), compression="none")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"id,text\n1,a\n", "is not a Parquet file.*--input-format"),
        (GOOD[:-20], "is cut short"),
        (GOOD[:4] + b"\xff" * 30 + GOOD[34:], "is damaged"),
        (GOOD.replace(b"row 17", b"row \xff\xff"), "is damaged.*UTF8"),
        (saved(pa.table([[1], [2]], ["a", "a"])), "two columns named 'a'"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_is_refused(data, message):
    with pytest.raises(BadInput, match=f"in.parquet .*{message}"):
        list(opened(data).rows())


def test_damage_anywhere_is_refused_or_harmless():
    rng = random.Random(1)
    refused = 0
    for _ in range(300):
        data = bytearray(GOOD)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            rows = [dict(row.cells) for row in opened(bytes(data)).rows()]
        except BadInput:
            refused += 1
        else:
            assert len(rows) == 50
    assert refused > 30


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_an_encrypted_file_is_refused(plaintext_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, master_key):
            return base64.b64encode(key)

    properties = encryption.CryptoFactory(lambda config: Keys()).file_encryption_properties(
        encryption.KmsConnectionConfig(),
        encryption.EncryptionConfiguration("footer", column_keys={"key": ["a"]}, plaintext_footer=plaintext_footer),
    )
    with pytest.raises(BadInput, match=r"in\.parquet is encrypted"):
        list(opened(saved(pa.table({"a": [1]}), encryption_properties=properties)).rows())


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (limits, "CELL_BYTES", "row 3: a cell of the column 'b' is past the limit of 1,000 bytes"),
        (parquet_pages, "PAGE_BYTES", "the column 'b' has a page past the limit of 1,000 bytes"),
        (parquet_table, "FOOTER_BYTES", "footer past the limit of 1,000 bytes"),
    ],
)
def test_what_is_past_a_limit_is_refused(module, limit, message, monkeypatch):
    data = saved(pa.table({"a": [1, 2, 3, 4], "b": ["x" * 1000, "", "y" * 1100, ""]}))
    monkeypatch.setattr(module, limit, 1000)
    with pytest.raises(BadInput, match=message):
        list(opened(data).rows())
