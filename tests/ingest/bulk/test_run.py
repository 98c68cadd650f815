import asyncio
import itertools
import json
import math
import random

import pytest

from jetfarm.errors import BadInput, RunStopped
from jetfarm.ingest.bulk import pace
from jetfarm.ingest.bulk.batch import BatchFile
from jetfarm.ingest.bulk.shapes import EmbedTable, ScoreTable
from jetfarm.ingest.bulk.template import Template
from jetfarm.ingest.compare.labels import Labels
from jetfarm.protocol.fleet import Origin
from tests.ingest.bulk.runs import Gated, asking, batch_line, prompts
from tests.rig import MODEL
from tests.servers import until


def scoring(**settings):
    return ScoreTable(model_name=MODEL, template=Template("{text}"), **settings)


async def test_cells_come_back_as_typed_and_are_never_expanded(rig, files):
    cells = '"id":12345678901234567890123,"size":1e5,"code":"007","text":"{id} {{ y }} {0} a\u2028b"'
    files.source.write_bytes(f'\ufeff{{{cells}}}\r\n\r\n  \r\n{{"text":1.50}}'.encode())
    await files(await rig.start(), asking("} {{Say}} {text} {"))
    assert files.output.read_text().startswith(f'{{{cells},"output":')
    assert set(prompts(rig.engines[0])) == {"} {Say} {id} {{ y }} {0} a\u2028b {", "} {Say} 1.50 {"}


async def test_a_column_is_found_in_another_case_or_among_spaces(rig, files):
    files.source.write_text('{" TEXT ": "a"}\n{"text": "b", "Text": "not this"}\n')
    await files(await rig.start())
    assert prompts(rig.engines[0]) == ["a", "b"]
    assert files.read()[0][" TEXT "] == "a"


async def test_a_bad_line_fails_alone_with_its_number_and_errors_are_grouped_by_cause(rig, files):
    lines = b'{"text":"a"}\n{"text":\n[1]\n{"text":null}\n{"other":1}\n{"text":"\\ud83d"}\n{"text":"b"}\n'
    files.source.write_bytes(lines)
    tally = await files(await rig.start())
    errors = [row["error"] for row in files.read()]
    assert (errors[0], errors[-1], len(errors), tally.failed) == (None, None, 7, 5)
    assert all(f"in.jsonl, line {number}: " in error for number, error in enumerate(errors[1:-1], 2))
    assert [cause.rows for cause in tally.errors] == [2, 2, 1]
    assert tally.errors[1].example.endswith("line 4: The row has no value in the column 'text'.")


async def test_a_slow_first_row_holds_nothing_back_and_the_output_keeps_its_order(rig, files, monkeypatch):
    monkeypatch.setattr(pace, "AHEAD_JOBS", 10)
    monkeypatch.setattr(pace, "FIRST_JOBS", 4)
    texts = ["slow", *(f"the fast row {number}" for number in range(40))]
    files.write(texts)
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(engine=Gated())
    running = asyncio.create_task(files(farm))
    await until(lambda: files.run and files.run.tally.done == 40)
    assert not files.output.exists()
    engine.open()
    await running
    assert [row["text"] for row in files.read()] == texts
    assert engine.most_running <= 10


async def test_rows_that_share_a_prefix_go_together_however_far_apart(rig, files, monkeypatch):
    monkeypatch.setattr(pace, "AHEAD_JOBS", 8)
    monkeypatch.setattr(pace, "FIRST_JOBS", 8)
    files.write(f"{number % 10} is this row's document. Question {number}" for number in range(200))
    await files(farm := await rig.start())
    sent = sorted([result async for result in farm.results(follow=False)], key=lambda result: result.queued_ns)
    document = {row["output"]: row["text"][0] for row in files.read()}
    assert len(list(itertools.groupby(document[result.text] for result in sent))) == 10


@pytest.mark.parametrize(("temperature", "jobs"), [(0, 3), (0.5, 30)])
async def test_identical_rows_are_computed_once_unless_they_sample(rig, files, temperature, jobs):
    files.write("abc" * 10)
    tally = await files(await rig.start(), asking(temperature=temperature))
    bills = await rig.settled()
    assert len(bills) == len({(row["text"], row["output"]) for row in files.read()}) == jobs
    assert (tally.rows, tally.done, tally.duplicates) == (30, 30, 30 - jobs)
    assert tally.cost_nanos == sum(bill.cost_nanos for bill in bills) > 0


async def test_a_run_stops_early_when_every_row_fails_and_tries_them_again_later(rig, files):
    files.write(f"row {number}" for number in range(1000))
    farm = await rig.start(workers=0)
    await rig.add_worker(context_tokens=1)
    with pytest.raises(RunStopped, match=r"All 288 rows .* stopped early.* The first: .*line \d+: .* too long"):
        await files(farm)
    assert len(await rig.settled()) == 288
    assert not files.output.exists()

    await rig.add_worker(context_tokens=100)
    assert (await files(farm)).failed == 0


async def test_failures_that_sort_first_do_not_stop_the_run(rig, files):
    files.write([*(f"a long row {number}" for number in range(600)), *(f"b{number}" for number in range(100))])
    farm = await rig.start(workers=0)
    await rig.add_worker(context_tokens=1)
    tally = await files(farm)
    assert (tally.done, tally.failed, [cause.rows for cause in tally.errors]) == (700, 600, [600])


async def test_a_cost_limit_is_never_passed_and_holds_over_tries(rig, files):
    rng = random.Random(0)
    files.write(f"{number} " + "word " * rng.randrange(50) for number in range(200))
    farm, limit = await rig.start(), 3_000_000
    for _ in range(2):
        with pytest.raises(RunStopped, match=r"Stopped at --max-cost 0\.003, with \d+ of 200 rows done"):
            await files(farm, max_cost_nanos=limit)
        assert limit * 0.7 < sum(bill.cost_nanos for bill in await rig.settled()) <= limit
        assert not files.output.exists()
    tally, bills = await files(farm, max_cost_nanos=100 * limit), await rig.settled()
    assert [bill.status for bill in bills] == ["ok"] * 200
    assert tally.cost_nanos == sum(bill.cost_nanos for bill in bills)


async def test_a_cost_limit_needs_a_price_and_allows_for_an_answer_with_no_end(rig, files):
    files.write("a")
    farm = await rig.start()
    with pytest.raises(RunStopped, match=r"could cost up to 6\.000\d+, since it has no --max-tokens"):
        await files(farm, asking(max_tokens=None), max_cost_nanos=10**9)
    with pytest.raises(BadInput, match="free has no price"):
        await files(farm, asking(model="free"), max_cost_nanos=10**9)
    assert not await rig.settled()


@pytest.mark.parametrize("embeds", [True, False])
async def test_a_model_of_the_wrong_sort_stops_the_run(rig, files, embeds):
    files.write("ab")
    farm = await rig.start(workers=0)
    await rig.add_worker(kinds=("chat", "completion") if embeds else ("embed",))
    shape = EmbedTable(model_name=MODEL, template=Template("{text}")) if embeds else asking()
    with pytest.raises(BadInput, match="Name an embedding model" if embeds else "Name a model that generates"):
        await files(farm, shape)


async def test_rerank_lines_list_what_each_asks_for(rig, files):
    asked = {"prompt": None, "query": "fox", "documents": ["hen", {"text": "fox"}], "rank_fields": ["text"]}
    listings = {"all": {}, "best": {"top_n": 1, "return_documents": True}, "bad": {"top_n": "1"}}
    files.source.write_text("".join(batch_line(name, "/v1/rerank", **asked, **each) for name, each in listings.items()))
    await files(await rig.start(), BatchFile(max_tokens=3))
    whole, best, bad = files.read()
    assert [each["index"] for each in whole["response"]["body"]["results"]] == [1, 0]
    assert best["response"]["body"]["results"] == [{"index": 1, "relevance_score": 1, "document": {"text": "fox"}}]
    assert "`top_n`" in bad["error"]["message"]


async def test_batch_lines_have_openais_shapes(rig, files):
    chat = {"prompt": None, "messages": [{"role": "user", "content": "x"}], "n": 2}
    files.source.write_text(
        batch_line("chat", "/v1/chat/completions", **chat)
        + batch_line("embed", "/v1/embeddings", prompt=None, input=["a", "bc"], encoding_format="float")
        + batch_line("image", "/v1/images")
        + batch_line("sneaky", priority="interactive")
        + batch_line("mixed", "/v1/chat/completions")
    )
    await files(await rig.start(), BatchFile(max_tokens=3))
    good, embedded, *bad = lines = files.read()
    assert [line["custom_id"] for line in lines] == ["chat", "embed", "image", "sneaky", "mixed"]
    assert len({line["id"] for line in lines}) == 5
    body = good["response"]["body"]
    assert (good["error"], good["response"]["status_code"], body["object"]) == (None, 200, "chat.completion")
    assert [(choice["index"], choice["message"]["role"]) for choice in body["choices"]] == [
        (0, "assistant"),
        (1, "assistant"),
    ]
    assert body["usage"]["total_tokens"] == body["usage"]["prompt_tokens"] + 6
    assert [(each["index"], len(each["embedding"])) for each in embedded["response"]["body"]["data"]] == [
        (0, 4),
        (1, 4),
    ]
    for line, cause in zip(bad, ("`url`", "`priority`", "chat job"), strict=True):
        assert line["response"] is None
        assert cause in line["error"]["message"]


async def test_the_same_custom_id_may_stand_in_two_files(rig, files, tmp_path):
    files.source = tmp_path / "parts"
    files.source.mkdir()
    for name in "ab":
        (files.source / f"{name}.jsonl").write_text(batch_line("same", prompt=name))
    await files(await rig.start(), BatchFile())
    assert [(line["custom_id"], line["error"]) for line in files.read()] == [("same", None)] * 2
    assert len({line["id"] for line in files.read()}) == 2


async def test_scores_name_the_best_choice_under_a_prefix(rig, files):
    files.source.write_text(
        '{"text":"x","best":"mine","choices":["long","a"]}\n'
        '{"text":"y","choices":"[\\"a\\", \\"long\\"]"}\n'
        '{"text":"x","choices":"a,b"}\n'
    )
    await files(await rig.start(), scoring(prefix="m_"))
    good, spelled, bad = files.read()
    assert good.items() >= {"best": "mine", "m_logprobs": [-4, -1], "m_best": 1, "m_error": None}.items()
    assert spelled["m_best"] == 0
    assert "must hold a list" in bad["m_error"]


async def test_scores_give_probabilities_the_best_text_and_the_accuracy(rig, files):
    rows = [{"text": "x", "Label": "no"}, {"text": "y", "Label": "maybe"}, {"text": "z"}, {"Label": "no"}]
    files.source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    farm, choices = await rig.start(), [" maybe", " no"]
    extras = {"choices": choices, "probabilities": True, "best_text": True, "chat": True, "system": "Be brief."}
    tally = await files(farm, scoring(**extras), labels=Labels("label", choices))
    row = files.read()[0]
    assert (row["logprobs"], row["best"], row["best_text"]) == ([-6, -3], 1, "no")
    assert row["probabilities"] == pytest.approx([1 / (1 + math.e**3), 1 / (1 + math.e**-3)])
    assert (tally.labelled, tally.accuracy) == (2, 0.5)
    assert [message.text for message in rig.engines[0].requests[0].body.messages] == ["Be brief.", "x"]

    await files(farm, scoring(**extras, normalize_by="characters"))
    row = files.read()[0]
    assert (row["logprobs"], row["best"], row["best_text"]) == ([-6, -3], 0, "maybe")
    assert row["probabilities"][0] / row["probabilities"][1] == pytest.approx(math.exp(3 / 2 - 6 / 5))
    assert len(await rig.settled()) == 3  # the scores are the same, so they are not paid for again


async def test_scores_can_be_divided_by_their_tokens(rig, files):
    files.write("x")
    await files(
        farm := await rig.start(), scoring(choices=["a b c d", "efg"], normalize_by="tokens", probabilities=True)
    )
    [row], [result] = files.read(), [result async for result in farm.results(follow=False)]
    means = [score / tokens for score, tokens in zip(result.scores, result.score_tokens, strict=True)]
    assert result.score_tokens[0] > 1
    assert row["probabilities"][0] / row["probabilities"][1] == pytest.approx(math.exp(means[0] - means[1]))


async def test_embeddings_come_back_and_an_empty_text_fails_alone(rig, files):
    files.write(["a", "", "bc"])
    farm = await rig.start()
    await files(farm, EmbedTable(model_name=MODEL, template=Template("{text}"), dimensions=3))
    first, empty, _ = files.read()
    expected = await (await farm.submit(model=MODEL, input="a", dimensions=3)).result()
    assert first["embedding"] == pytest.approx(expected.embeddings[0])
    assert "line 2: The text is empty" in empty["error"]


async def test_an_input_that_changes_during_the_run_gives_no_output(rig, files):
    files.write(["a", "slow"])
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(engine=Gated())
    running = asyncio.create_task(files(farm))
    await until(lambda: engine.held)
    files.write(["b", "slow"])
    engine.open()
    with pytest.raises(RunStopped, match="line 1: the input has changed"):
        await running
    assert sorted(path.name for path in files.output.parent.glob("out*")) == ["out.jsonl.jetfarm"]
    await files(farm)
    assert prompts(engine) == ["a", "slow", "b"]


@pytest.mark.parametrize(
    ("text", "shape", "cause"),
    [
        (batch_line("a") + "\n" + batch_line("b") + batch_line("a", url=""), BatchFile(), "lines 1 and 4"),
        (batch_line("a", model=None), BatchFile(), "names no model"),
        ("".join(batch_line(str(n), model=str(n)) for n in range(65)), BatchFile(), "more than 64 models"),
        ('{"text":"a"}\n{"text":"a","Error":1}\n', asking(), "line 2: .* column 'Error'"),
        ('{"question":"a"}\n', asking(), "no row has the column 'text'; there are 'question'"),
        ('{"Texts":"a"}\n', asking(), "Did you mean 'Texts'"),
        ('{"Text":"a","TEXT":"b"}\n', asking(), "could be 'Text' or 'TEXT'"),
        ('{"text":null}\n{"text":null}\n', asking(), "line 1: .* No other row"),
    ],
    ids=range(8),
)
async def test_a_mistake_in_the_whole_file_is_refused_before_any_work(files, text, shape, cause):
    files.source.write_text(text)
    with pytest.raises(BadInput, match=cause):
        await files(None, shape)
    assert list(files.source.parent.iterdir()) == [files.source]


async def test_large_rows_and_a_full_queue_only_slow_a_run(rig, files):
    files.write(["x" * 300_000, "y" * 17_000_000, *(f"row {number}" for number in range(30))])
    tally = await files(await rig.start(streams={"lane_jobs": 4}))
    large, too_large, *_ = files.read()
    assert (large["prompt_tokens"], tally.failed, len(await rig.settled())) == (75_001, 1, 31)
    assert too_large["error"].startswith("too_large: ")


async def test_local_only_rows_never_reach_an_outside_provider(rig, files):
    files.write("ab")
    farm = await rig.start(workers=0)
    outside = await rig.add_worker(origin=Origin("them", outside=True))
    running = asyncio.create_task(files(farm, local_only=True))
    await until(lambda: farm.why_waiting(MODEL))
    await rig.add_worker()
    assert ((await running).failed, outside.requests) == (0, [])


async def test_a_run_whose_rows_all_fail_can_be_made_to_keep_going(rig, files):
    files.write(f"a long row {number}" for number in range(400))
    farm = await rig.start(workers=0)
    await rig.add_worker(context_tokens=1)
    assert (await files(farm, keep_going=True)).failed == len(files.read()) == 400
