import asyncio
import signal

import pytest

import jetfarm
from jetfarm.broker.jobs import lane_info
from jetfarm.dispatcher.planner import CRASHES_ALONE, CRASHES_BEFORE_ALONE
from jetfarm.protocol.subjects import Lane
from tests.faults.watching import Streams, check_billed_once
from tests.rig import MODEL, slow
from tests.servers import until

# With an ack wait of an hour, only the lease can have moved a job.
NO_BACKSTOP = {"ack_wait_s": 3600}
SHORT_LEASE = {"lease_s": 2}


async def lease_of(farm, worker):
    return (await farm.leases())[worker.process.pid]


async def test_when_one_of_two_workers_is_killed_the_other_finishes_its_jobs(farm):
    await farm.start(workers=2, streams=NO_BACKSTOP)
    client = await farm.client()
    plain = await client.submit_many([{}] * 20, model=MODEL, prompt="x", max_tokens=60, metadata=slow(0.05))
    streams = await Streams.start(client, 20)
    assert (await lease_of(farm, farm.workers[0])).running
    survivor = await lease_of(farm, farm.workers[1])
    farm.workers[0].kill()

    results = await streams.check() + [await job.result() for job in plain]
    assert {(result.worker, result.usage.completion_tokens) for result in results} == {(survivor.worker, 60)}
    check_billed_once(await farm.bills(), results)


async def test_a_new_dispatcher_moves_the_jobs_that_the_old_one_sent_to_a_worker_that_then_dies(farm):
    await farm.start(streams=NO_BACKSTOP, worker=SHORT_LEASE)
    old, asked = farm.dispatcher, []
    [new] = await farm.add("dispatcher")  # before the streams, which could end while a process starts
    async with farm.operator.listen(farm.operator.names.holdings("*"), asked.append):
        with farm.frozen(new):
            streams = await Streams.start(await farm.client(), 5, max_tokens=200)
            old.kill()
            asked.clear()
        await until(lambda: asked)
    await farm.add("worker")
    farm.workers[0].kill()
    results = await streams.check()
    check_billed_once(await farm.bills(), results)


async def test_a_killed_workers_jobs_come_back_ahead_of_a_backlog(farm):
    await farm.start(streams=NO_BACKSTOP, worker={"slots": 4, **SHORT_LEASE}, dispatcher={"window_jobs": 8})
    client = await farm.client()
    streams = await Streams.start(client, 5)
    await client.submit_many([{}] * 100, model=MODEL, prompt="x", max_tokens=100_000, metadata=slow(1), run="backlog")
    farm.workers[0].kill()

    async def all_back():
        lane = await lane_info(farm.operator, Lane("standard", MODEL, "default"))
        return await farm.dispatcher.metric("dispatcher_deliveries_total") == lane.num_ack_pending + 5

    await until(all_back)
    await farm.add("worker")
    await streams.check()


async def test_a_worker_frozen_past_its_lease_has_its_late_results_dropped_and_carries_on(farm):
    await farm.start(streams=NO_BACKSTOP, worker=SHORT_LEASE)
    client, [frozen] = await farm.client(), farm.workers
    name = (await lease_of(farm, frozen)).worker
    plain = await client.submit(model=MODEL, prompt="x", max_tokens=60, metadata=slow(0.05))
    streams = await Streams.start(client, 5)
    with farm.frozen(frozen):
        [other] = await farm.add("worker")
        results = [*await streams.check(), await plain.result()]
    other.kill()
    later = await (await client.submit(model=MODEL, prompt="x")).result()

    assert name == later.worker != results[0].worker
    assert [await job.result() for job in (*streams.jobs, plain)] == results
    assert (await lease_of(farm, frozen)).epoch == 1
    check_billed_once(await farm.bills(), [*results, later])


async def test_a_hung_engine_loses_its_lease_and_its_jobs_move(farm):
    await farm.start(streams=NO_BACKSTOP, worker={"stall_s": 1})
    client, [hung] = await farm.client(), farm.workers
    streams = await Streams.start(client, 5)
    culprit = await client.submit(model=MODEL, prompt="x", metadata={"fault": "hang"})
    assert await asyncio.to_thread(hung.process.wait) == 1
    assert "took no step" in hung.log.read_text()
    assert "took no step" in await farm.command("status")

    await culprit.cancel()
    cancelled = await culprit.result()
    await farm.add("worker")
    results = [*await streams.check(), cancelled]
    check_billed_once(await farm.bills(), results)


async def test_a_job_that_crashes_every_worker_fails_alone(farm):
    await farm.start(workers=0, streams=NO_BACKSTOP, worker=SHORT_LEASE)
    client = await farm.client()
    scripts = [slow(0.01)] * 3 + [slow(0.01, fault="crash")] + [slow(0.01)] * 3
    jobs = await client.submit_many([{"metadata": script} for script in scripts], model=MODEL, prompt="x", in_flight=1)
    poison = jobs.pop(3)
    worker, crashes = farm.spawn("worker"), 0

    async def restart_until_failed():
        nonlocal crashes
        if not worker.alive:
            crashes += 1
            worker.start()
        return await poison.peek()

    await until(restart_until_failed)
    with pytest.raises(jetfarm.JobFailed, match="worker_crashed") as failed:
        await poison.result()
    results = [await job.result() for job in jobs]
    assert crashes == CRASHES_BEFORE_ALONE + CRASHES_ALONE
    check_billed_once(await farm.bills(), [*results, failed.value.result])


async def test_sigterm_finishes_what_it_can_takes_nothing_new_and_hands_the_rest_back(farm):
    await farm.start(streams=NO_BACKSTOP, worker={"drain_s": 3, "lease_s": 3600})
    client, [leaving] = await farm.client(), farm.workers
    name = (await lease_of(farm, leaving)).worker
    long = await Streams.start(client, 3, max_tokens=120)
    short = await Streams.start(client, 3, max_tokens=10)
    leaving.signal(signal.SIGTERM)
    await leaving.until_status(503)
    new = await client.submit(model=MODEL, prompt="x")
    assert await asyncio.to_thread(leaving.process.wait) == 0

    await farm.add("worker")
    finished, moved = await short.check(), [*await long.check(), await new.result()]
    assert {result.worker for result in finished} == {name}
    assert name not in {result.worker for result in moved}
    check_billed_once(await farm.bills(), finished + moved)


@pytest.mark.parametrize(("fault", "count", "why"), [("oom", 1, "out of memory"), ("error", 30, "20 jobs in a row")])
async def test_a_failing_worker_stops_leasing_and_says_why(farm, fault, count, why):
    await farm.start()
    client, [failing] = await farm.client(), farm.workers
    await client.submit_many([{}] * count, model=MODEL, prompt="x", metadata={"fault": fault})
    assert await asyncio.to_thread(failing.process.wait) == 1
    assert why in failing.log.read_text()
    assert why in await until(lambda: client.why_waiting(MODEL))


async def test_cancelling_a_dead_workers_stream_keeps_and_bills_what_was_streamed(farm):
    await farm.start(streams=NO_BACKSTOP, worker=SHORT_LEASE)
    streams = await Streams.start(await farm.client(), 1, max_tokens=10_000)
    farm.workers[0].kill()
    [job] = streams.jobs
    await job.cancel()
    result = await job.result()
    await streams.reading

    assert (result.status, result.usage.prompt_tokens) == ("cancelled", 11)
    assert result.text == "".join(chunk.text for chunk in streams.chunks[job]) != ""
    check_billed_once(await farm.bills(), [result])
