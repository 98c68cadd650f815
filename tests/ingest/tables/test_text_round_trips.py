"""Python's own csv and json write what is read here, and read what is written."""

import contextlib
import csv
import gzip
import io
import json
from unittest import mock

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import cells, text
from tests.ingest.tables.saved import converted, rows, save, texts

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=HealthCheck)

TEXT = st.text(st.sampled_from("ab1 ,;\t|\"'\\\r\n{}[]:=é€😀\u2028\x85"), max_size=12)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
OBJECTS = st.lists(st.fixed_dictionaries({"text": TEXT}, optional={"a\n": VALUE, "": VALUE}), min_size=1, max_size=5)
END = st.sampled_from(["\n", "\r\n", "\r"])
STORAGE = st.tuples(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans(), st.integers(64, 100))


@contextlib.contextmanager
def stored(folder, name, content, storage):
    encoding, packed, block_bytes = storage
    with mock.patch.object(text, "BLOCK_BYTES", block_bytes):
        yield save(folder, name, (gzip.compress if packed else bytes)(content.encode(encoding)))


@seeded
@given(
    st.lists(st.lists(TEXT, min_size=3, max_size=3), max_size=5),
    st.integers(1, 3),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    END,
    STORAGE,
)
def test_csv_and_tsv_round_trip(tmp_path, table, width, delimiter, quoting, end, storage):
    table = [["text", "id", "a note"][:width], *(row[:width] for row in table if "".join(row[:width]).strip())]
    lines = []
    for row in table:
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n") + end)
    kind, mark = ("tsv", "\t") if delimiter == "\t" else ("csv", ",")
    with stored(tmp_path, f"a.{kind}", "".join(lines), storage) as path:
        assert texts(path) == [dict(zip(table[0], row, strict=True)) for row in table[1:]]
        written = converted(path, f"b.{kind}").decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(written, newline=""), delimiter=mark)) == table


@seeded
@given(OBJECTS, st.booleans(), END, STORAGE)
def test_json_lines_round_trip(tmp_path, objects, escaped, end, storage):
    with stored(
        tmp_path, "a.jsonl", end.join(json.dumps(row, ensure_ascii=escaped) for row in objects), storage
    ) as path:
        assert [{name: cells.value(cell) for name, cell in row.cells.items()} for row in rows(path)] == objects
        assert json.loads(converted(path, "b.json")) == objects


@seeded
@given(OBJECTS, st.booleans(), st.sampled_from([None, 0, 2]), END, STORAGE)
def test_json_round_trips(tmp_path, objects, wrapped, indent, end, storage):
    content = json.dumps({"rows": objects, "n": 1} if wrapped else objects, ensure_ascii=False, indent=indent)
    with stored(tmp_path, "a.json", content.replace("\n", end), storage) as path:
        assert list(map(json.loads, converted(path, "b.jsonl").splitlines())) == objects


PIECES = [*(bytes([byte]) for byte in b'{}[]",;:\t\n\r \\1a\0\xff\xe9'), b"text", b'"text":', b"NaN", b"\xef\xbb\xbf"]


@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=30), st.sampled_from(["a.csv", "a.json", "a.jsonl", "a"]))
def test_any_bytes_give_rows_or_a_message(tmp_path, pieces, name):
    with contextlib.suppress(BadInput):
        path = save(tmp_path, name, b"".join(pieces))
        assert len(converted(path, "b.jsonl").splitlines()) == len(rows(path))
        converted(path, "b.csv").decode()
