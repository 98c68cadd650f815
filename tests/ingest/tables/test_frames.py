import itertools
import subprocess
import sys
from datetime import UTC, datetime

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.frames import adopt
from jetfarm.ingest.tables.rows import NewColumn

ADDED = [
    NewColumn("answer", "text"),
    NewColumn("tokens", "integer"),
    NewColumn("scores", "floats"),
    NewColumn("embedding", "vector"),
    NewColumn("error", "json"),
]
VALUES = [["a", 2**53 + 1, [0.1], [0.5, 0.25], None], [None, None, None, None, {"code": "too_long"}]]
RECORDS = [{"id": number, "text": f"text {number}"} for number in range(2500)]
KINDS = {
    "dicts": (list, list),
    "pandas": (pd.DataFrame, lambda frame: frame.to_dict("records")),
    "polars": (pl.DataFrame, pl.DataFrame.to_dicts),
    "lazy": (pl.LazyFrame, lambda frame: frame.collect().to_dicts()),
    "table": (pa.Table.from_pylist, pa.Table.to_pylist),
    "batch": (pa.RecordBatch.from_pylist, pa.RecordBatch.to_pylist),
    "dataset": (datasets.Dataset.from_list, datasets.Dataset.to_list),
}


def texts(data):
    return [{name: cells.text(cell) for name, cell in row.cells.items()} for row in adopt(data).rows()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("limit", [0, 3, len(RECORDS)])
def test_the_same_kind_comes_back_with_the_new_column(kind, limit):
    make, records = KINDS[kind]
    data = make([dict(record) for record in RECORDS])
    frame = adopt(data)
    for _ in range(2):
        rows = list(frame.rows())
        assert [dict(row.cells) for row in rows] == RECORDS
    assert frame.place(rows[1204]) == "row 1,204"

    result = frame.with_columns(ADDED[:1], ([row.cells["text"].upper()] for row in rows[:limit]))

    assert type(result) is type(data)
    assert records(result) == [record | {"answer": record["text"].upper()} for record in RECORDS[:limit]]
    assert records(data) == RECORDS


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_new_column_keeps_its_values_beside_a_failed_row(kind):
    result = adopt(KINDS[kind][0](RECORDS[:2])).with_columns(ADDED, VALUES)
    assert [[row[column.name] for column in ADDED] for row in texts(result)] == [
        ["a", "9007199254740993", "[0.1]", "[0.5,0.25]", None],
        [None, None, None, None, '{"code":"too_long"}'],
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_column_with_a_new_columns_name_gives_way(kind):
    result = adopt(KINDS[kind][0]([{"text": "t", "answer": 1}])).with_columns(ADDED[:1], [["new"]])
    assert KINDS[kind][1](result) == [{"text": "t", "answer": "new"}]


@pytest.mark.parametrize(
    "make",
    [lambda table: table, pl.from_arrow, lambda table: table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)],
)
def test_every_library_gives_the_same_cells(make):
    table = pa.table(
        {
            "id": pa.array([2**62 + 1, None]),
            "ratio": pa.array([0.1, float("nan")], pa.float32()),
            "at": pa.array([-1, None], pa.timestamp("ns", "Europe/Paris")),
            "took": pa.array([-1_000_000_001, None], pa.duration("ns")),
            "tag": pa.array(["x", None]).dictionary_encode(),
            "vector": pa.array([[0.1, 0.7], None], pa.list_(pa.float32())),
            "who": pa.array(
                [{"name": "n", "seen": []}, None], pa.struct({"name": pa.string(), "seen": pa.list_(pa.int8())})
            ),
        }
    )
    assert texts(make(table)) == [
        {
            "id": "4611686018427387905",
            "ratio": "0.1",
            "at": "1970-01-01T00:59:59.999999999+01:00",
            "took": "-PT1.000000001S",
            "tag": "x",
            "vector": "[0.1,0.7]",
            "who": '{"name":"n","seen":[]}',
        },
        dict.fromkeys(table.column_names),
    ]


def test_pandas_keeps_its_index_dtypes_and_column_names():
    data = pd.DataFrame({0: pd.array([1, None], "Int8"), "tag": pd.Categorical(["x", "y"]), 2.5: ["a", "b"]})
    data.index = pd.Index(["same", "same"], name="key")
    assert texts(data)[0] == {"0": "1", "tag": "x", "2.5": "a"}
    result = adopt(data).with_columns(ADDED, VALUES)
    pd.testing.assert_frame_equal(result.iloc[:, :3], data)
    assert result["tokens"].dtype == "Int64"
    assert result["embedding"].iloc[0].dtype == np.float32


def test_the_levels_of_a_pandas_column_name_are_joined():
    data = pd.DataFrame({("review", "text"): ["good"], ("id", ""): [1]})
    assert texts(data) == [{"review text": "good", "id": "1"}]
    assert adopt(data).with_columns(ADDED[:1], [["a"]])["answer"].tolist() == ["a"]


def test_an_arrow_table_from_pandas_goes_back_to_pandas():
    table = pa.Table.from_pandas(pd.DataFrame({0: list("abc")}, index=range(10, 16, 2)))
    back = adopt(table).with_columns(ADDED, VALUES).to_pandas()
    assert back.index.tolist() == [10, 12]
    assert back["tokens"].tolist() == [2**53 + 1, pd.NA]


def test_a_shuffled_dataset_keeps_its_order_features_and_format():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    whole = datasets.Dataset.from_dict({"text": list("abcdef"), "label": [0, 1] * 3}, features)
    picked = whole.shuffle(seed=1).select([4, 0, 2])
    data = picked.with_format("numpy", ["label"])
    frame = adopt(data)

    result = frame.with_columns(ADDED[:1], [[row.cells["text"]] for row in frame.rows()][:2])

    assert result.features["label"] == features["label"]
    assert result.format == data.format | {"columns": ["label", "answer"]}
    assert result.with_format(None).to_list() == [row | {"answer": row["text"]} for row in picked.to_list()[:2]]
    assert data.column_names == ["text", "label"]


def test_a_datasets_transform_is_kept_and_not_stored():
    data = datasets.Dataset.from_dict({"n": [1, 2]}).select([1, 0])
    data.set_transform(lambda batch: batch | {"n": [n * 10 for n in batch["n"]]})
    assert adopt(data).with_columns(ADDED[:1], [["a"], ["b"]])[0] == {"n": 20, "answer": "a"}


def test_dicts_may_hold_any_object():
    item = {
        1: np.int64(7),
        "nulls": [float("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "ns")],
        "vector": np.array([0.1], np.float32),
        "at": pd.Timestamp(datetime(2024, 1, 2, tzinfo=UTC)),
        "fine": np.datetime64(1, "ns"),
        "tags": {"b", "a"},
        "other": range(3),
    }
    assert texts([item]) == [
        {
            "1": "7",
            "nulls": "[null,null,null,null]",
            "vector": "[0.1]",
            "at": "2024-01-02T00:00:00Z",
            "fine": "1970-01-01T00:00:00.000000001",
            "tags": '["a","b"]',
            "other": "range(0, 3)",
        }
    ]
    assert adopt([item]).with_columns(ADDED[:1], [["a"]])[0]["vector"] is item["vector"]


def test_an_endless_generator_is_read_twice_under_a_limit():
    frame = adopt({"n": n} for n in itertools.count())
    for _ in range(2):
        assert [row.cells["n"] for row in itertools.islice(frame.rows(), 3)] == [0, 1, 2]
    assert frame.with_columns(ADDED[:1], [["a"]]) == [{"n": 0, "answer": "a"}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["one", "two"], r'Row 0 .* type str.*\{"text": text\}'),
        ([{"a": 1}, None], "Row 1 .* type NoneType"),
        ("reviews.csv", "type str. Pass a list of dicts"),
        ({"text": ["a"]}, "type dict. Pass a list of dicts"),
        (None, "type NoneType"),
        (pd.Series(["a"]), r"to_frame\(\)"),
        (datasets.DatasetDict(test=datasets.Dataset.from_dict({"a": [1]})), r"data\['test'\]"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "two columns named '1'"),
    ],
)
def test_other_data_is_refused_with_the_way_out(data, message):
    with pytest.raises(BadInput, match=message):
        texts(data)


def test_a_cell_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(BadInput, match="holds itself"):
        texts([{"loop": loop}])


def test_dicts_import_no_library_and_the_frames_need_no_pyarrow():
    script = """
import sys
from jetfarm.ingest.tables.frames import adopt
from jetfarm.ingest.tables.rows import NewColumn

def use(data):
    frame = adopt(data)
    assert len(frame.with_columns([NewColumn("b", "text")], [[row.cells["a"]] for row in frame.rows()])) == 1

use([{"a": "x"}])
assert not {"numpy", "pandas", "polars", "pyarrow", "datasets"} & set(sys.modules)
sys.modules["pyarrow"] = None
import pandas, polars
use(pandas.DataFrame({"a": ["x"]}))
use(polars.DataFrame({"a": ["x"]}))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
