import asyncio
import json

import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk import run as bulk_run
from jetfarm.ingest.bulk.run import BulkRun
from jetfarm.ingest.bulk.shapes import BatchFile, GenerateTable, ScoreTable
from jetfarm.ingest.bulk.survey import first_row, survey
from jetfarm.ingest.bulk.template import Template
from tests.rig import MODEL, slow
from tests.servers import until

TABLE = GenerateTable(model_name=MODEL, template=Template("{{Say}} {text}"), max_tokens=2)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


async def run_file(farm, source, shape):
    output = source.with_name("out.jsonl")
    await BulkRun(farm, source, shape).to(output)
    return output.read_bytes().splitlines()


def batch_line(custom_id, url="/v1/completions", **body):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": MODEL, "prompt": "x", **body}}
    return json.dumps(line) + "\n"


async def test_cells_come_back_as_typed_and_are_never_expanded(rig, source):
    cells = '"id":12345678901234567890123,"size":1e5,"code":"007","text":"{id} {{ y }} a\u2028b"'
    source.write_bytes(f'\ufeff{{{cells}}}\r\n\r\n  \r\n{{"text":1.50}}'.encode())
    first, _ = await run_file(await rig.start(), source, TABLE)
    assert first.decode().startswith(f'{{{cells},"output":')
    prompts = {request.body.messages[0].content for request in rig.engines[0].requests}
    assert prompts == {"{Say} {id} {{ y }} a\u2028b", "{Say} 1.50"}


async def test_a_bad_line_fails_alone_with_its_number(rig, source):
    source.write_bytes(
        b'{"text":"a"}\n{"text":\n[1]\n{"text":null}\n{"text":"\xff"}\n{"text":"\\ud83d"}\n{"text":"b"}\n'
    )
    errors = [json.loads(line)["error"] for line in await run_file(await rig.start(), source, TABLE)]
    assert (errors[0], errors[-1], len(errors)) == (None, None, 7)
    assert all(f"in.jsonl, line {number}: " in error for number, error in enumerate(errors[1:-1], 2))


async def test_nan_in_an_unused_column_stays(rig, source):
    source.write_text('{"text": "a", "size": NaN}\n')
    [line] = await run_file(await rig.start(), source, TABLE)
    assert line.startswith(b'{"text":"a","size":NaN,"output":" ')


async def test_a_slow_first_row_holds_back_the_input_and_the_output_keeps_its_order(rig, source, monkeypatch):
    monkeypatch.setattr(bulk_run, "AHEAD_ROWS", 10)
    source.write_text(batch_line("slow", metadata=slow()) + "".join(batch_line(str(n)) for n in range(40)))
    farm = await rig.start()
    lines = [json.loads(line) for line in await run_file(farm, source, BatchFile())]
    assert [line["custom_id"] for line in lines] == ["slow", *map(str, range(40))]
    ended = [result.id async for result in farm.results(follow=False)]
    assert 0 < ended.index("line-1") <= 9


async def test_batch_lines_have_openais_shapes(rig, source):
    chat = {"prompt": None, "messages": [{"role": "user", "content": "x"}], "n": 2}
    source.write_text(
        batch_line("chat", "/v1/chat/completions", **chat)
        + batch_line("embed", "/v1/embeddings")
        + batch_line("sneaky", priority="interactive")
        + batch_line("mixed", "/v1/chat/completions")
    )
    good, *bad = [json.loads(line) for line in await run_file(await rig.start(), source, BatchFile(max_tokens=3))]
    body = good["response"]["body"]
    assert (good["error"], good["response"]["status_code"], body["object"]) == (None, 200, "chat.completion")
    assert [(choice["index"], choice["message"]["role"]) for choice in body["choices"]] == [
        (0, "assistant"),
        (1, "assistant"),
    ]
    assert body["usage"]["total_tokens"] == body["usage"]["prompt_tokens"] + 6
    for line, cause in zip(bad, ("`url`", "`priority`", "chat job"), strict=True):
        assert line["response"] is None
        assert cause in line["error"]["message"]


async def test_scores_name_the_best_choice_under_a_prefix(rig, source):
    source.write_text('{"prompt":"x","best":"mine","choices":["long","a"]}\n{"prompt":"x","choices":"a,b"}\n')
    shape = ScoreTable(model_name=MODEL, template=Template("{prompt}"), prefix="m_")
    good, bad = [json.loads(line) for line in await run_file(await rig.start(), source, shape)]
    assert good.items() >= {"best": "mine", "m_logprobs": [-4, -1], "m_best": 1, "m_error": None}.items()
    assert "must hold a list" in bad["m_error"]


async def test_an_interrupted_run_cancels_its_jobs_and_keeps_the_earlier_output(rig, source):
    source.write_text("".join(batch_line(str(n), max_tokens=100_000, metadata=slow()) for n in range(5)))
    source.with_name("out.jsonl").write_text("earlier")
    running = asyncio.create_task(run_file(await rig.start(), source, BatchFile()))
    await until(lambda: len(rig.engines[0].requests) == 5)
    running.cancel()
    assert [bill.status for bill in await rig.settled()] == ["cancelled"] * 5
    assert source.with_name("out.jsonl").read_text() == "earlier"


@pytest.mark.parametrize(
    ("text", "shape", "cause"),
    [
        (batch_line("a") + "\n" + batch_line("b") + batch_line("a"), BatchFile(), "lines 1 and 4"),
        (batch_line("a", model=None), BatchFile(), "no line names a usable model"),
        ('{"text":"a"}\n{"text":"a","error":1}\n', TABLE, "line 2: .* column 'error'"),
        ('{"question":"a"}\n', TABLE, "no row has the column 'text'; there are 'question'"),
    ],
)
def test_a_mistake_in_the_whole_file_is_refused_before_any_work(source, text, shape, cause):
    source.write_text(text)
    with pytest.raises(BadInput, match=cause):
        survey(source, shape)


@pytest.mark.parametrize(("data", "cause"), [(b"a,b\n1,2\n", "line 1"), ('{"a":1}'.encode("utf-16"), "UTF-16")])
def test_a_file_in_another_format_is_refused(source, data, cause):
    source.write_bytes(data)
    with pytest.raises(BadInput, match=cause):
        first_row(source)
