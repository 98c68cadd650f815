import csv
import json

import openpyxl
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pydantic
import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.extraction import generating
from jetfarm.ingest.bulk.fields import FILE_BYTES, Fields
from jetfarm.ingest.bulk.template import Template
from jetfarm.protocol.results import Chunk
from tests.rig import MODEL
from tests.scripted import ScriptedEngine

PROPERTIES = {
    "title": {"type": "string"},
    "count": {"type": "integer"},
    "price": {"type": ["number", "null"]},
    "sold": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "maker": {"type": "object"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["title"]}
ANSWER = {"title": "=1+1", "count": 3, "price": 2.5, "sold": False, "tags": ["a", "é"], "maker": {"id": 1}}
TEXTS = [json.dumps(ANSWER), '{"title": "cut o']


class Parrot(ScriptedEngine):
    """It answers with the prompt, cut off unless that ends in a brace."""

    def _schedule(self, request):
        self.requests.append(request)
        text = request.body.messages[-1].text
        self._running[request.id][2].append(Chunk(0, 0, [1, 2], text, "stop" if text.endswith("}") else "length"))
        self._end(request.id)


@pytest.fixture
async def farm(rig):
    farm = await rig.start(workers=0)
    farm.asked = (await rig.add_worker(engine=Parrot())).requests
    return farm


def extracting(schema=SCHEMA, **settings):
    return generating(schema=schema, model_name=MODEL, template=Template("{text}"), **settings)


async def test_each_format_holds_the_fields_in_its_own_types(farm, files):
    files.write(TEXTS)
    for suffix in (".jsonl", ".json", ".csv", ".parquet", ".xlsx"):
        files.output = files.output.with_suffix(suffix)
        assert (await files(farm, extracting())).failed == 1

    def path(suffix):
        return files.output.with_suffix(suffix)

    def picked(row):
        return [row[name] for name in PROPERTIES]

    lines = [json.loads(line) for line in path(".jsonl").read_bytes().splitlines()]
    assert lines == [
        row | {"error": line["error"]} for row, line in zip(json.loads(path(".json").read_bytes()), lines, strict=True)
    ]
    assert list(map(picked, lines)) == [picked(ANSWER), [None] * 6]
    with path(".csv").open(encoding="utf-8") as file:
        assert picked(next(csv.DictReader(file))) == ["'=1+1", "3", "2.5", "false", '["a","é"]', '{"id":1}']
    table = pyarrow.parquet.read_table(path(".parquet")).select(list(PROPERTIES))
    assert [str(kind).partition("<")[0] for kind in table.schema.types] == [
        "string",
        "int64",
        "double",
        "bool",
        "list",
        "string",
    ]
    assert table.to_pylist()[0] == ANSWER | {"maker": '{"id":1}'}
    names, cells, _ = openpyxl.load_workbook(path(".xlsx")).active.rows
    row = {name.value: (cell.value, cell.data_type) for name, cell in zip(names, cells, strict=True)}
    assert picked(row) == [("=1+1", "s"), (3, "n"), (2.5, "n"), (False, "b"), ('["a","é"]', "s"), ('{"id":1}', "s")]


async def test_frames_get_typed_columns(farm):
    rows, asked = [{"prompt": text} for text in TEXTS], {"model": MODEL, "schema": SCHEMA}
    assert (await farm.run(rows, **asked))[0].items() >= ANSWER.items()
    frame = await farm.run(pandas.DataFrame(rows), **asked)
    assert [str(frame[name].dtype) for name in ("count", "price", "sold")] == ["Int64", "float64", "boolean"]
    assert frame["sold"].isna().tolist() == [False, True]
    for make, read in ((polars.DataFrame, "to_dicts"), (pyarrow.Table.from_pylist, "to_pylist")):
        assert (
            getattr(await farm.run(make(rows), **asked), read)()[0].items() >= (ANSWER | {"maker": '{"id":1}'}).items()
        )


async def test_an_answer_that_cannot_fill_the_columns_fails_its_row_and_is_still_paid_for(farm, files):
    faults = {
        '{"title": "cut o': "cut off after 2 tokens",
        "Here: {}": "cannot be read as a JSON object",
        '{"count": 1}': "lacks the field 'title'",
        '{"title": 5}': "'title' does not fit its column",
        '{"title": "", "count": 9223372036854775808}': "beyond 64 bits",
        '{"title": "", "price": 1e999}': "cannot be read",
        '{"title": "\\ud800"}': "cannot be read",
    }
    files.write(['{"title": "a", "count": 2.0, "price": 1}', *faults])
    tally = await files(farm, extracting())
    good, *failed = files.read()
    assert repr([good[name] for name in ("count", "price", "sold", "error")]) == "[2, 1.0, None, None]"
    for line, (row, cause) in enumerate(zip(failed, faults.values(), strict=True), 2):
        assert f"line {line}" in row["error"]
        assert cause in row["error"]
    assert (tally.failed, tally.completion_tokens) == (7, 16)


async def test_answers_are_reused_only_under_the_same_schema(farm, files):
    files.write(TEXTS)

    async def sent(shape, **options):
        before = len(farm.asked)
        assert (await files(farm, shape, **options)).failed == 1
        return len(farm.asked) - before

    assert await sent(extracting()) == 2
    assert await sent(extracting(json.dumps(SCHEMA, indent=4), prefix="new_")) == 0
    assert files.read()[0]["new_count"] == 3
    assert await sent(extracting(), retry_failed=True) == 1
    assert await sent(extracting(SCHEMA | {"properties": dict(reversed(PROPERTIES.items()))})) == 2
    assert list(json.loads(farm.asked[-1].body.answer_schema)["properties"]) == list(reversed(PROPERTIES))


async def test_a_field_with_an_inputs_name_needs_a_prefix(farm, files):
    files.write(['{"Text": "a"}'])
    schema = {"properties": {"Text": {"type": "string"}}}
    with pytest.raises(BadInput, match=r"has a column 'text'.*--output-prefix"):
        await files(farm, extracting(schema))
    assert not farm.asked
    await files(farm, extracting(schema, prefix="x_"))
    assert files.read()[0]["x_Text"] == "a"


def test_types_are_found_through_references_and_alternatives():
    class Part(pydantic.BaseModel):
        size: int | None
        weight: int | float
        either: int | str
        marks: list[float]
        parts: "list[Part]"

    assert [column.kind for column in Fields.of(Part).columns] == ["integer", "number", "json", "floats", "json"]
    fields = {"a": {"$ref": "#/$defs/mood"}, "b": {"const": True}, "c": {"anyOf": [{"$ref": "#/properties/c"}] * 99}}
    found = Fields.of({"properties": fields, "$defs": {"mood": {"enum": ["calm", None]}}})
    assert [column.kind for column in found.columns] == ["text", "boolean", "json"]
    assert json.loads(found.schema).items() >= {"type": "object", "additionalProperties": False}.items()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Cannot read the schema .*s.json: No such file"),
        (b'{"type": object}', "s.json: The schema is not JSON .*line 1 column 10"),
        (b"\xe9\xe9{}", "not UTF-8"),
        (b" " * (FILE_BYTES + 1), "over the limit"),
        (b"[" * 9999, "nested over the limit"),
        (b'{"type": "array"}', "must be of an object, with `properties`"),
        (b'{"name": "a", "schema": {}}', "not the `response_format` around it"),
        (b'{"properties": {"a": "string"}}', "The field 'a' must be described by a schema"),
        (b'{"properties": {"a": {"type": "str"}}}', "The field 'a' has the type 'str'"),
        (b'{"properties": {"": {}}}', "no name"),
        (b'{"properties": {"a": {}}, "required": true}', "`required` must be a list"),
        (b'{"properties": {"Error": {}}}', "clashes with the column 'error'"),
        (b'{"properties": {"a": {}, "A": {}}}', "clashes with its field 'a'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_schema_is_refused_with_its_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "s.json").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        extracting(tmp_path / "s.json")
