"""An output says the same in every format."""

import json
from array import array

import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.compare.comparison import compare
from jetfarm.ingest.compare.labels import Labels
from jetfarm.ingest.tables.opening import open_output, open_table
from jetfarm.ingest.tables.rows import NewColumn, ReadOptions, WriteOptions

FORMATS = ["json", "csv", "tsv", "xlsx", "parquet"]
INPUT = [
    '{"id": "007", "price": 1.50, "choices": [" yes", " no"], "label": "no", "more": {"a": 1}, "ok": true}',
    '{"id": "=1", "price": null, "choices": [" yes", " no"], "label": "yes", "more": {"b": "é"}, "ok": false}',
    '{"id": "", "price": 1e2, "choices": ["a", "b"], "label": null}',
    "no JSON",
]
COUNTS = {"finish_reason": "text", "prompt_tokens": "integer", "completion_tokens": "integer"}
VECTOR = array("f", (1 / number for number in range(3, 4099))).tolist()
NEW = {
    "run": ({"output": "text"} | COUNTS, [(text, "stop", 1, 1) for text in ("no", "- a\n=b", "")]),
    "score": ({"logprobs": "floats", "best": "integer"}, [([-2.5, -0.1], 1), ([-1.0, -2.0], 1), ([-1.0, -2.0], 0)]),
    "embed": ({"embedding": "vector"}, [(VECTOR,)] * 3),
}


def saved(folder, command, extension, lines=INPUT):
    kinds, answers = NEW[command]
    added = [NewColumn(name, kind) for name, kind in (kinds | {"error": "text"}).items()]
    values = [*((*answer, None) for answer in answers), (*[None] * len(kinds), "malformed")]
    source, path = folder / "in.jsonl", folder / f"out.{extension}"
    source.write_text("\n".join(lines))
    with open_table(str(source), ReadOptions()) as table, path.open("wb") as file:
        output = open_output(path, table, added, WriteOptions())
        for row in table.rows():
            output.note(row)
        with output.writing(file) as write:
            for row, new in zip(table.rows(), values, strict=True):
                write(row, new)
    return path


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("command", NEW)
def test_an_output_agrees_with_itself_in_another_format(command, extension, tmp_path):
    report = compare(saved(tmp_path, command, extension), saved(tmp_path, command, "jsonl"), Labels())
    assert (report.kind, report.rows, report.compared, report.agreeing, report.examples) == (command, 4, 3, 3, [])
    assert report.errors_a.first_message == "malformed"
    assert command == "embed" or (report.accuracy.rows, report.accuracy.a) == (2, 0.5)


@pytest.mark.parametrize("extension", FORMATS)
def test_another_input_is_noticed_in_any_format(extension, tmp_path):
    other = [json.dumps(json.loads(INPUT[0]) | {"id": "7"}), *INPUT[1:]]
    with pytest.raises(BadInput, match="differ in the input's column 'id'"):
        compare(saved(tmp_path, "run", extension), saved(tmp_path, "run", "jsonl", other), Labels())
