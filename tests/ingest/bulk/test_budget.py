import pytest

from jetfarm.errors import RunStopped
from tests.budgeting import balanced, budget
from tests.ingest.bulk.runs import prompts


async def test_a_run_stops_at_a_spent_budget_and_resumes_once_it_is_raised(rig, files, monkeypatch):
    monkeypatch.setattr("jetfarm.ingest.bulk.pace.FIRST_JOBS", 20)
    monkeypatch.setattr("jetfarm.ingest.bulk.pace.AHEAD_JOBS", 20)
    farm = await rig.start(tenants=budget(400_000))
    texts = [f"row {number}" for number in range(200)]
    files.write(texts)
    for _ in range(2):
        with pytest.raises(RunStopped, match=r"of 200 rows done\. .*line \d+: .*budget of 0\.0004 has .*resumes"):
            await files(farm)
        assert files.run.tally.failed == 0 < files.run.tally.done
    assert await balanced(rig) <= 400_000
    assert len(await rig.settled()) < 100
    rig.configure(tenants=budget(10**9))
    rig.dispatcher.reconfigure(rig.config)
    tally = await files(farm)
    assert [(row["text"], row["error"]) for row in files.read()] == [(text, None) for text in texts]
    assert sorted(prompts(rig.engines[0])) == sorted(texts)
    assert await balanced(rig) == tally.cost_nanos
