import asyncio
import json
import math

import pandas
import pytest
from msgspec.structs import replace

from jetfarm.errors import BadInput, RunStopped
from jetfarm.protocol.results import TokenLogprob
from tests.budgeting import balanced, budget
from tests.ingest.bulk.runs import Gated, prompts
from tests.ingest.pipeline.piped import step
from tests.rig import MODEL, PRICES
from tests.scripted import ScriptedEngine
from tests.servers import until

LARGE = "scripted/large"
TEXTS = [f"{'slow' if number % 2 else 'fast'} {number}" for number in range(20)]
CHAIN = (
    step("one", prompt="one {text}"),
    step("two", prompt="{text} two {one.output}"),
    step("three", prompt="three {two.output} {text}"),
)


class Saying(ScriptedEngine):
    """It answers with the prompt's text, in two tokens whose probabilities are 0.9 and 0.4."""

    def _report(self, request, unreported, **fields):
        logprobs = [TokenLogprob(0, "", math.log(each)) for each in (0.9, 0.4)] if request.body.logprobs else None
        unreported[:] = [replace(each, text=request.body.messages[-1].text, logprobs=logprobs) for each in unreported]
        super()._report(request, unreported, **fields)


async def test_only_doubtful_rows_reach_the_large_model_and_each_step_has_its_own_cost(rig, piped):
    farm = await rig.start(models={MODEL: PRICES, LARGE: {"input_price": "70"}})
    large = await rig.add_worker(LARGE)
    sure, doubtful = ["a", "a long way off"], ["ab", "abc"]
    piped.rows([{"text": str(n), "options": doubtful if n % 3 == 0 else sure} for n in (*range(9), 3)])
    piped.steps(
        step("final", "first", of=["large.best_text", "small.best_text"]),
        step("large", "score", model=LARGE, choices=["big", "bigger"], when="{small.confidence} < 0.9"),
        step("small", "score", choices_column="options"),
        step("why", prompt="{large.best_text} {text}"),
    )
    tally, rows, bills = await piped(farm), piped.read(), await rig.settled()
    assert [row["final.output"] for row in rows] == ["big", "a", "a"] * 3 + ["big"]
    assert [row["final.source"] for row in rows[:2]] == ["large.best_text", "small.best_text"]
    assert rows[0]["small.confidence"] == pytest.approx(1 / (1 + math.exp(-1)))
    assert (rows[1]["large.best"], rows[1]["why.output"], rows[1]["error"]) == (None, None, None)
    assert sorted(request.body.prompt for request in large.requests) == ["0", "3", "6"]
    assert [(each.name, each.done, each.skipped) for each in tally.steps] == [
        ("final", 10, 0),
        ("large", 4, 6),
        ("small", 10, 0),
        ("why", 4, 6),
    ]
    assert tally.steps[1].cost_nanos == sum(bill.cost_nanos for bill in bills if bill.model == LARGE) > 0
    assert sum(each.cost_nanos for each in tally.steps) == tally.cost_nanos == sum(bill.cost_nanos for bill in bills)
    assert (tally.done, tally.duplicates, len(bills)) == (10, 1, 15)


async def test_an_empty_cell_is_null_both_to_a_condition_and_to_first(rig, piped):
    farm = await rig.start()
    piped.rows([{"text": "a", "label": "given"}, {"text": "b", "label": ""}, {"text": "c"}])
    piped.steps(
        step("guess", "score", choices=["guessed"], when="{label} == null"),
        step("final", "first", of=["label", "guess.best_text"]),
    )
    await piped(farm)
    assert [row["final.output"] for row in piped.read()] == ["given", "guessed", "guessed"]


@pytest.fixture
async def halfway(rig, piped):
    """Half of the rows have passed all three steps, while the others are held at the second. Then comes a kill."""
    piped.write(TEXTS)
    piped.steps(*CHAIN)
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(engine=Gated())
    async with piped.killed(farm):
        await until(lambda: len(engine.held) == 10 and piped.run.tally.done == 10)
    return farm, engine


@pytest.mark.parametrize("meanwhile", [True, False])
async def test_killed_halfway_and_run_again_every_step_is_billed_once(rig, piped, halfway, meanwhile):
    farm, engine = halfway
    if meanwhile:
        engine.open()
        await rig.settled()
    killed, running = piped.run, asyncio.create_task(piped(farm))
    await until(lambda: piped.run is not killed and piped.run.stage in ("running", "writing"))
    engine.open()
    tally, bills, rows = await running, await rig.settled(), piped.read()
    assert [(row["text"], row["error"]) for row in rows] == [(text, None) for text in TEXTS]
    templates = ("one {0[text]}", "{0[text]} two {1}", "three {2} {0[text]}")
    asked = [each.format(row, row["one.output"], row["two.output"]) for row in rows for each in templates]
    assert sorted(prompts(engine)) == sorted(asked)
    assert (len(bills), tally.resumed, [each.done for each in tally.steps]) == (60, 20, [20] * 3)
    assert sum(each.cost_nanos for each in tally.steps) == tally.cost_nanos == sum(bill.cost_nanos for bill in bills)


async def test_a_farm_that_has_forgotten_the_run_gets_only_the_unfinished_steps(rig, piped, halfway):
    rig.prefix += "b"
    await piped(await rig.start())
    assert sorted(prompt.split()[0] for prompt in prompts(rig.engines[0])) == ["slow"] * 10 + ["three"] * 10
    assert [row["error"] for row in piped.read()] == [None] * 20


async def test_an_interrupted_run_cancels_its_jobs_and_counts_their_cost_later(rig, piped):
    piped.write(TEXTS)
    piped.steps(*CHAIN)
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(engine=Gated())
    running = asyncio.create_task(piped(farm))
    await until(lambda: len(engine.held) == 10 and piped.run.tally.done == 10)
    running.cancel()
    assert sorted(bill.status for bill in await rig.settled()) == ["cancelled"] * 10 + ["ok"] * 40
    engine.open()
    tally, bills = await piped(farm), await rig.settled()
    assert sum(bill.status == "ok" for bill in bills) == 60
    assert sum(each.cost_nanos for each in tally.steps) == sum(bill.cost_nanos for bill in bills)


async def test_editing_a_step_reruns_it_and_what_follows_from_it_even_where_rows_are_sampled(rig, piped):
    farm = await rig.start()
    [engine], sampled = rig.engines, step("one", prompt="one {text}", temperature=1)
    piped.write(["a", "b", "a"])
    piped.steps(sampled, *CHAIN[1:], step("aside", prompt="aside {one.output}"))
    await piped(farm, limit=2)
    assert len(piped.read()) == 2
    await piped(farm)
    assert len(engine.requests) == 12
    assert len({row["one.output"] for row in piped.read()}) == 3

    engine.requests.clear()
    piped.rows([{"text": text, "more": "!"} for text in "baa"])
    piped.steps(
        sampled, step("two", prompt="edited {more}{one.output}"), CHAIN[2], step("x", prompt="aside {one.output}")
    )
    await piped(farm)
    assert sorted(prompt.split()[0] for prompt in prompts(engine)) == ["edited"] * 3 + ["three"] * 3
    await piped(farm, restart=True)
    assert len(engine.requests) == 6 + 12


async def test_a_failed_step_fails_its_row_alone_and_keeps_the_earlier_outputs(rig, piped):
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(context_tokens=50)
    piped.rows([{"text": "a", "more": "x"}, {"text": "b", "more": "x" * 1000}, {"text": "c"}])
    piped.source.write_text(piped.source.read_text() + "{broken\n")
    piped.steps(CHAIN[0], step("two", prompt="{one.output} {more}"), CHAIN[2])
    tally, (good, long, lacking, broken) = await piped(farm), piped.read()
    assert good["error"] is None
    assert long["error"] == f"context_length_exceeded: {piped.source}, line 2: step 'two': The prompt is too long."
    assert lacking["error"].endswith("line 3: step 'two': The row has no value in the column 'more'.")
    assert "line 4" in broken["error"]
    assert [bool(long[f"{name}.output"]) for name in ("one", "two", "three")] == [True, False, False]
    assert (tally.failed, [(each.done, each.failed) for each in tally.steps]) == (3, [(3, 0), (3, 2), (1, 0)])

    engine.requests.clear()
    assert (await piped(farm)).failed == 3
    assert (await piped(farm, truncate=True)).failed == 2
    assert len(engine.requests) == 2


async def test_a_schemas_fields_and_a_confidence_feed_later_steps_from_a_frame(rig, piped):
    farm = await rig.start(workers=0)
    await rig.add_worker(engine=Saying())
    fields = {"stars": {"type": "integer"}, "tags": {"type": "array", "items": {"type": "string"}}}
    (piped.folder / "s.json").write_text(json.dumps({"properties": fields}))
    when = ["{read.stars} >= 4", "{read.confidence} > 0.5"]
    piped.steps(step("read", schema="s.json", confidence=True), step("thank", prompt="{read.tags}", when=when))
    frame = pandas.DataFrame({"text": ['{"stars": 5, "tags": ["a", "b"]}', '{"stars": 1}', '{"stars": "x"}']})
    tallies = []
    done = await farm.run(frame, pipeline=piped.path, output_prefix="p_", progress=tallies.append)
    assert done["p_read.stars"].tolist()[:2] == [5, 1]
    assert done["p_read.confidence"][0] == pytest.approx(0.6)
    assert done["p_thank.output"].dropna().tolist() == ["a\n\nb"]
    assert "row 2: step 'read'" in done["p_error"][2]
    assert [each.cost > 0 for each in tallies[-1].steps] == [True, True]
    with pytest.raises(BadInput, match="`max_tokens` does not go with `pipeline`"):
        await farm.run(frame, pipeline=piped.path, max_tokens=3)


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr("jetfarm.ingest.bulk.pace.FIRST_JOBS", 10)
    monkeypatch.setattr("jetfarm.ingest.bulk.pace.AHEAD_JOBS", 10)
    monkeypatch.setattr("jetfarm.ingest.pipeline.plan.HOPELESS_JOBS", 15)


async def test_rows_under_way_go_first_and_a_cost_limit_and_a_budget_stop_them(rig, piped, small_window):
    farm = await rig.start(tenants=budget(2_500_000))
    piped.write([f"row {number}" for number in range(100)])
    piped.steps(*CHAIN)
    with pytest.raises(RunStopped, match="--max-cost"):
        await piped(farm, max_cost_nanos=1_500_000)
    assert 0 < await balanced(rig) <= 1_500_000
    assert piped.run.tally.done > 0 < piped.run.tally.steps[0].done < 100
    with pytest.raises(RunStopped, match="budget"):
        await piped(farm)
    rig.configure(tenants=budget(10**9))
    rig.dispatcher.reconfigure(rig.config)
    tally = await piped(farm)
    assert len(set(prompts(rig.engines[0]))) == len(rig.engines[0].requests) == 300
    assert await balanced(rig) == tally.cost_nanos
    assert rig.engines[0].most_running <= 10


async def test_a_step_that_fails_every_row_stops_the_run_early(rig, piped, small_window):
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(context_tokens=50)
    piped.write([f"row {number}" for number in range(100)])
    piped.steps(CHAIN[0], step("two", prompt="{text}{one.output}" + "x" * 1000))
    with pytest.raises(RunStopped, match=r"The step 'two' failed all \d+ rows .* The first: .*line \d+: .*too long"):
        await piped(farm)
    assert len(engine.requests) < 100
    assert (await piped(farm, keep_going=True)).failed == 100


async def test_a_model_of_the_wrong_sort_is_refused_before_any_job(rig, piped):
    farm = await rig.start(workers=0)
    await rig.add_worker(kinds=("chat",))
    piped.write(["a"])
    piped.steps(CHAIN[0], step("two", "embed", prompt="{one.output}"))
    with pytest.raises(BadInput, match=r"steps.toml, line 9, step 'two': no worker .* offers embed jobs"):
        await piped(farm)
    assert not await rig.settled()
