import asyncio

import pytest

import jetfarm
from jetfarm.broker import jetstream, objects, overview, retention
from jetfarm.errors import JetfarmError
from tests.rig import MODEL, slow
from tests.servers import until

SHORT = {"retention_s": 2}


async def count(rig, stream):
    return (await jetstream.stream_info(rig.operator, stream)).state.messages


async def until_empty(rig, stream):
    async def empty():
        return not await count(rig, stream)

    await until(empty)


async def test_after_retention_everything_is_gone_and_an_id_names_a_new_job(rig, monkeypatch):
    monkeypatch.setattr(retention, "OBJECT_MARGIN_S", 1)
    farm = await rig.start(streams=SHORT)
    arguments = {"model": MODEL, "prompt": "x" * 300_000, "id": "a", "stream": True}
    first = await (await farm.submit(**arguments)).result()
    await farm.cancel("a")
    names = rig.names
    for stream in (
        names.tokens_stream,
        names.results_stream,
        names.cancels_stream,
        objects.bucket_stream(rig.operator, "default"),
    ):
        await until_empty(rig, stream)

    second = await (await farm.submit(**arguments)).result()
    assert (second.status, second.text != first.text) == ("ok", True)
    assert [bill.job_id for bill in await rig.settled()] == ["a", "a"]


async def test_a_result_is_kept_until_it_is_billed(rig):
    farm = await rig.start(streams=SHORT)
    await (await farm.submit(model=MODEL, prompt="x")).result()
    await rig.settled()
    await rig.stop(rig.ledger)
    unbilled = await farm.submit(model=MODEL, prompt="x")
    await unbilled.result()
    for _ in range(3):
        await retention.trim(rig.operator, 0, billed_seq=1)
    assert [result.id async for result in farm.results(follow=False)] == [unbilled.id]


@pytest.mark.parametrize("pressure", [1, 0], ids=["roomy", "pressed"])
async def test_an_unfinished_jobs_log_is_never_trimmed(rig, monkeypatch, pressure):
    monkeypatch.setattr(retention, "LOG_PRESSURE", pressure)
    farm = await rig.start()
    await (await farm.submit(model=MODEL, prompt="x", stream=True)).result()
    job = await farm.submit(model=MODEL, prompt="x", max_tokens=50, stream=True, metadata=slow(0.05))
    first = await anext(job.stream())
    await rig.kill(rig.engines[0].worker)
    kept = await count(rig, rig.names.tokens_stream) - 1
    await rig.add_worker("other")
    await (await farm.submit(model="other", prompt="x", stream=True)).result()
    monkeypatch.setattr(retention, "LOG_KEPT_S", 0)
    await retention.trim(rig.operator, 3600, billed_seq=0)

    assert await count(rig, rig.names.tokens_stream) == kept + pressure
    assert await anext(job.stream()) == first


async def test_a_stream_that_waits_for_a_worker_holds_back_no_other_jobs_result(rig):
    farm = await rig.start(streams=SHORT, worker={"lease_s": 2})
    stuck = await farm.submit(model=MODEL, prompt="x", max_tokens=50, stream=True, metadata=slow(0.05))
    first = await anext(stuck.stream())
    await rig.kill(rig.engines[0].worker)
    await rig.add_worker("other")
    await (await farm.submit(model="other", prompt="x", stream=True)).result()
    await until_empty(rig, rig.names.results_stream)

    await rig.add_worker()
    assert (await stuck.result()).text.startswith(first.text)
    await until_empty(rig, rig.names.tokens_stream)


async def test_a_new_dispatcher_resizes_the_buckets_too(rig):
    farm = await rig.start(streams={"objects_mb": 1})
    await farm.submit(model=MODEL, prompt="x" * 600_000)
    rig.configure(streams={"objects_mb": 2})
    await rig.add_dispatcher()
    await (await rig.client(full_timeout=0)).submit(model=MODEL, prompt="x" * 600_000)
    assert len(await rig.settled()) == 2


async def test_an_overtaken_subscriber_gets_an_error_and_one_that_kept_up_does_not(rig):
    farm = await rig.start(streams=SHORT)
    await (await farm.submit(model=MODEL, prompt="x", run="r")).result()
    assert len([result async for result in farm.results("r", name="late", follow=False)]) == 1
    quiet = asyncio.ensure_future(anext(farm.results("quiet", name="keen")))
    await (await farm.submit(model=MODEL, prompt="x", run="r")).result()
    await until_empty(rig, rig.names.results_stream)

    job = await farm.submit(model=MODEL, prompt="x", run="quiet")
    assert (await quiet).id == job.id
    with pytest.raises(jetfarm.ResultsLost):
        await anext(farm.results("r", name="late"))
    assert [result async for result in farm.results("r", name="late", follow=False, skip_lost=True)] == []
    assert [result async for result in farm.results("r", name="late", follow=False)] == []


async def test_full_results_pause_dispatch_and_then_a_full_queue_pushes_back_with_nothing_dropped(rig):
    farm = await rig.start(streams={"results_mb": 1, "jobs_mb": 1, **SHORT}, worker={"slots": 4})
    await rig.stop(rig.ledger)
    impatient, accepted = await rig.client(full_timeout=1), 0
    with pytest.raises(jetfarm.QueueFull):  # noqa: PT012
        while True:
            await impatient.submit(model=MODEL, prompt="x" * 10_000, max_tokens=10, metadata={"width": "1000"})
            accepted += 1
    assert "RESULTS is full" in await until(lambda: farm.why_waiting(MODEL))
    assert (await overview.overview(rig.operator)).queues[0].jobs > 50

    await rig.add_ledger()
    assert len(await rig.settled()) == accepted


async def test_a_limit_is_not_lowered_below_what_a_stream_holds(rig):
    farm = await rig.start(workers=0)
    await farm.submit_many([{}] * 5, model=MODEL, prompt="x")
    rig.configure(streams={"lane_jobs": 2})
    with pytest.raises(JetfarmError, match="holds more than its new limit"):
        await rig.add_dispatcher()
    assert await count(rig, rig.names.jobs_stream) == 5
