import asyncio

import datasets
import pandas
import polars
import pyarrow
import pytest

import jetfarm
from tests.ingest.bulk.runs import prompts
from tests.rig import MODEL

ROWS = [{"id": "007", "text": "a"}, {"id": "1e5", "text": None}, {"id": "NA", "text": "a"}]


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (list, list),
        (pandas.DataFrame, lambda frame: frame.astype(object).where(frame.notna(), None).to_dict("records")),
        (polars.DataFrame, polars.DataFrame.to_dicts),
        (pyarrow.Table.from_pylist, pyarrow.Table.to_pylist),
        (datasets.Dataset.from_list, list),
    ],
    ids=["list", "pandas", "polars", "arrow", "datasets"],
)
async def test_the_rows_come_back_as_what_they_went_in_as(rig, make, read):
    farm, data = await rig.start(), make(ROWS)
    asked = {"model": MODEL, "prompt": "{text}"}
    answered = await farm.run(data, **asked, max_tokens=2)
    scored = await farm.score(answered, **asked, choices=["long", "a"], best_text=True, output_prefix="s_")
    embedded = await farm.embed(scored, **asked, output_prefix="e_")
    assert type(embedded) is type(data)
    first, missing, repeat = rows = read(embedded)
    assert [{name: row[name] for name in ("id", "text")} for row in rows] == ROWS == read(data)
    assert first["output"] == repeat["output"]
    assert (first["completion_tokens"], first["s_best_text"], len(first["e_embedding"])) == (2, "a", 4)
    assert (missing["output"], missing["s_best"], missing["e_embedding"]) == (None, None, None)
    assert "row 1: The row has no value" in missing["error"]


async def test_a_journal_lets_a_stopped_call_resume_and_progress_gives_the_totals(rig, tmp_path):
    farm, tallies = await rig.start(), []
    rows = [{"prompt": f"row {number}"} for number in range(100)]
    asked = {"model": MODEL, "max_tokens": 2, "journal": tmp_path / "journal"}
    with pytest.raises(jetfarm.RunStopped, match="Stopped at `max_cost`"):
        await farm.run(rows, **asked, max_cost="0.001")
    done = len(rig.engines[0].requests)
    assert len(await farm.run(rows, **asked, progress=tallies.append)) == 100
    assert sorted(prompts(rig.engines[0])) == sorted(row["prompt"] for row in rows)
    assert 0 < done == tallies[-1].resumed
    assert tallies[-1].cost_nanos == sum(bill.cost_nanos for bill in await rig.settled())


async def test_the_blocking_client_has_the_same_calls(rig):
    await rig.start()

    def call():
        with jetfarm.connect_blocking(rig.url, prefix=rig.prefix) as farm:
            return farm.embed([{"prompt": "a"}, {"prompt": "b"}], model=MODEL, limit=1, dimensions=1)

    assert await asyncio.to_thread(call) == [{"prompt": "a", "embedding": [1.0], "error": None}]


@pytest.mark.parametrize(
    ("data", "keywords", "error", "cause"),
    [
        ([{"prompt": "a", "output": 1}], {}, jetfarm.BadInput, "Pass `output_prefix`"),
        ([{"prompt": "a"}], {"max_token": 1}, TypeError, "max_token"),
        ([{"prompt": "a"}], {"temperature": 9}, jetfarm.BadInput, "temperature"),
        ([{"prompt": "a"}], {"limit": 0}, jetfarm.BadInput, "`limit`"),
        ("in.csv", {}, jetfarm.BadInput, "list of dicts"),
    ],
)
def test_a_mistake_is_refused_in_pythons_words_before_any_farm_starts(tmp_path, data, keywords, error, cause):
    with pytest.raises(error, match=cause):
        jetfarm.run(data, model="m", home=tmp_path / "home", **keywords)
    assert not (tmp_path / "home").exists()
