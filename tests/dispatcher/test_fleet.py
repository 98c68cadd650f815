"""A mixed fleet on a real broker: what reaches which worker, and what the result and the bill then say."""

import asyncio

import pytest

import jetfarm
from jetfarm.broker import overview, signals
from jetfarm.protocol.fleet import Origin
from jetfarm.workers.engines.interface import Misconfigured
from tests.dispatcher.planning import PROVIDER, lease
from tests.rig import MODEL, PRICES, slow
from tests.scripted import vector_of
from tests.servers import until

ENDLESS = {"prompt": "x", "max_tokens": 10_000, "metadata": slow(0.02)}


async def answer(farm, model=MODEL, **arguments):
    return await (await farm.submit(model=model, **({"prompt": "x"} | arguments))).result()


async def test_an_alias_changes_without_a_restart_and_the_result_and_the_bill_name_what_served(rig):
    models = {"v1": PRICES, "v2": {"output_price": "1000"}}
    farm = await rig.start(workers=0, models=models, aliases={"chat": {"split": {"v1": 1}}})
    assert "no worker serves the model 'v1'" in await farm.why_waiting("chat")
    await rig.add_worker("v1")
    await rig.add_worker("v2", origin=PROVIDER)
    assert await farm.why_waiting("chat") is None
    first = await answer(farm, "chat", id="a")
    rig.configure(models=models, aliases={"chat": {"split": {"v2": 1}}})
    rig.dispatcher.reconfigure(rig.config)
    second = await answer(farm, "chat", id="b")

    assert await answer(farm, "chat", id="a") == first
    assert (second.model, second.served_model, second.provider, second.cost_nanos) == (
        "chat",
        "v2",
        "cloud",
        16 * 10**6,
    )
    bills = {bill.job_id: (bill.model, bill.served_model, bill.provider) for bill in await rig.settled()}
    assert bills == {"a": ("chat", "v1", ""), "b": ("chat", "v2", "cloud")}
    assert (await overview.overview(rig.operator)).aliases == {"chat": "v2 100%"}


async def test_a_job_spills_to_the_provider_at_its_wait_limit_unless_it_forbids_that(rig):
    farm = await rig.start(worker={"slots": 1}, dispatcher={"wait_limit_s": {"standard": 1}})
    cloud = await rig.add_worker(origin=PROVIDER)
    hog = await farm.submit(model=MODEL, **ENDLESS)
    private = await farm.submit(model=MODEL, prompt="secret", local_only=True)
    spilled = await answer(farm)
    assert spilled.provider == "cloud"
    assert spilled.finished_ns - spilled.queued_ns > 0.7e9
    await hog.cancel()
    assert (await private.result()).provider == ""
    assert [request.body.prompt for request in cloud.requests] == ["x"]


async def test_an_interactive_job_runs_while_endless_bulk_jobs_fill_every_slot(rig):
    farm = await rig.start(worker={"slots": 4})
    await farm.submit_many([{}] * 20, model=MODEL, priority="bulk", run="bulk", **ENDLESS)
    await until(lambda: len(rig.engines[0].requests) == 5)
    assert (await answer(farm, priority="interactive")).status == "ok"
    assert [request.priority for request in rig.engines[0].requests] == [2] * 5 + [0]


@pytest.mark.parametrize("truncate", [False, True])
async def test_a_job_that_proves_too_long_for_one_worker_runs_whole_on_another(rig, truncate):
    farm = await rig.start(workers=0)
    short = await rig.add_worker(context_tokens=1000)
    long = await rig.add_worker(origin=Origin(cost=PROVIDER.cost), context_tokens=2000)
    result = await answer(farm, prompt="x" * 4400, stream=True, truncate=truncate)
    assert (len(short.requests), result.worker) == (1, long.worker.name)
    with pytest.raises(jetfarm.JobFailed, match="context_length_exceeded"):
        await answer(farm, prompt="x" * 8400)
    assert len(await rig.settled()) == 2


async def test_a_job_waits_for_a_feature_and_only_its_tenant_is_told_why(rig):
    farm = await rig.start(workers=0)
    await rig.add_worker(features=frozenset())
    picky = await farm.submit(model=MODEL, prompt="x", min_p=0.1)
    assert "`min_p`" in await until(lambda: farm.why_waiting(MODEL))
    assert await (await rig.client(tenant="other")).why_waiting(MODEL) is None
    assert (await answer(farm)).status == "ok"
    able = await rig.add_worker()
    assert (await picky.result()).worker == able.worker.name


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_is_scored_only_by_a_worker_that_can_apply_the_template(rig, stream):
    farm = await rig.start(workers=0)
    await rig.add_worker(features=frozenset())
    chat = [{"role": "user", "content": "Well?"}]
    job = await farm.submit(model=MODEL, messages=chat, choices=["Yes", "Not at all"], stream=stream)
    assert "`chat_scores`" in await until(lambda: farm.why_waiting(MODEL))
    able = await rig.add_worker()
    result = await job.result()
    assert (result.kind, result.worker) == ("score", able.worker.name)
    assert (result.scores, result.score_tokens) == ([-3, -10], [1, 3])


async def test_a_paused_worker_hands_its_jobs_to_the_fallback_and_later_serves_again(rig):
    farm = await rig.start(aliases={MODEL: {"fallback": ["spare"]}}, streams={"ack_wait_s": 600})
    [primary] = rig.engines
    job = await farm.submit(model=MODEL, prompt="x", max_tokens=1, metadata=slow(1))
    await until(lambda: primary.requests)
    primary.paused = "the provider answers 503"
    assert "503" in await until(lambda: farm.why_waiting(MODEL))
    await rig.add_worker("spare")
    assert (await job.result()).served_model == "spare"
    primary.paused = ""
    await until(lambda: all(each.state == "serving" for each in rig.dispatcher.fleet().workers))
    assert (await answer(farm)).served_model == MODEL


async def test_a_wrong_key_stops_each_worker_with_the_cause_and_never_counts_against_a_job(rig):
    farm = await rig.start(workers=0)
    job = await farm.submit(model=MODEL, prompt="x", max_tokens=1, metadata=slow(0.5))
    for _ in range(5):
        engine = await rig.add_worker()
        await until(lambda engine=engine: engine.requests)
        engine.fail(Misconfigured("The provider refused the key."))
        await until(lambda: not rig.dispatcher.fleet().workers)
        with pytest.raises(Misconfigured):
            await rig.kill(engine.worker)
    assert "refused the key" in await farm.why_waiting(MODEL)
    await rig.add_worker()
    assert (await job.result()).status == "ok"


async def test_a_stream_is_not_continued_by_another_model(rig):
    farm = await rig.start(aliases={MODEL: {"fallback": ["spare"]}}, worker={"drain_s": 0})
    spare = await rig.add_worker("spare")
    job, texts = await farm.submit(model=MODEL, stream=True, **ENDLESS), []

    async def read():
        async for chunk in job.stream():
            texts.append(chunk.text)

    reading = asyncio.create_task(read())
    await until(lambda: texts)
    await rig.stop(rig.engines[0].worker)
    with pytest.raises(jetfarm.JobFailed, match="interrupted") as failed:
        await reading
    assert (failed.value.error.retryable, failed.value.result.text) == (True, "".join(texts))
    assert (failed.value.result.cost_nanos, spare.requests) == (0, [])


@pytest.mark.parametrize("dimensions", [3, 40_000])
async def test_embeddings_come_back_in_order_also_by_reference(rig, dimensions):
    farm = await rig.start()
    result = await (await farm.submit(model=MODEL, input=["a", "bbb"], dimensions=dimensions)).result()
    assert (result.kind, result.embeddings) == ("embed", [vector_of("a", dimensions), vector_of("bbb", dimensions)])


async def test_the_status_of_thousands_of_workers_comes_whole(rig):
    await rig.start(workers=0)
    for number in range(3000):
        await signals.announce(rig.operator, rig.names.leases, lease(f"w{number}", ttl_s=600))
    await until(lambda: len(rig.dispatcher.fleet().workers) == 3000)
    assert len({each.worker for each in (await overview.fleet(rig.operator)).workers}) == 3000
