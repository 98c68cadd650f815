"""The dispatcher and workers on a real broker, fed as a producer in another language would."""

import asyncio
import json

import msgpack
import pytest

import jetfarm
from jetfarm.broker import consumers, jobs, overview
from jetfarm.protocol.subjects import Lane
from tests.rig import MODEL, slow
from tests.servers import until


def job(id, **fields):
    return {"v": 1, "id": id, "kind": "completion", "body": {"prompt": "x"}, **fields}


@pytest.mark.parametrize("encode", [msgpack.packb, lambda fields: json.dumps(fields).encode()], ids=["msgpack", "json"])
async def test_any_nats_client_can_publish_a_job(rig, encode):
    farm = await rig.start()
    await rig.publish(encode(job("a", colour="ignored", reply="elsewhere")), headers={"Status": "404"})
    result = await farm.job("a").result()
    assert result.usage.completion_tokens == 16
    assert await (await farm.submit(model=MODEL, prompt="x", id="a")).result() == result


async def test_a_json_job_near_the_payload_limit_is_passed_on_by_reference(rig):
    farm = await rig.start()
    await rig.publish(json.dumps(job("a", body={"prompt": "x" * 1_040_000})).encode())
    assert (await farm.job("a").result()).usage.prompt_tokens == 260_001


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"v": 99}, "unsupported_version", "99"),
        ({"kind": "paint"}, "unsupported_kind", "paint"),
        ({"requires": ["colour"], "colour": "red"}, "unsupported_feature", "colour"),
        ({"body": {"prompt": "x", "tools": []}}, "invalid_job", "tools"),
        ({"body": {"prompt": "x", "model": "other"}}, "invalid_job", "another model"),
        ({"body": {"prompt": [-1]}}, "invalid_job", "prompt"),
        ({"body": None}, "invalid_job", "body_ref"),
        ({"deadline": "soon"}, "invalid_job", "deadline"),
        ({"body": None, "body_ref": {"name": "nothing"}}, "missing_object", "nothing"),
    ],
)
async def test_a_bad_job_gets_an_error_that_names_the_cause_and_its_neighbours_run(rig, fields, code, cause):
    farm = await rig.start()
    for each in (job("before"), job("bad", **fields), job("after")):
        await rig.publish(msgpack.packb(each))
    with pytest.raises(jetfarm.JobFailed, match=cause) as failed:
        await farm.job("bad").result()
    assert failed.value.error.code == code
    assert {bill.job_id: bill.status for bill in await rig.settled()} == {"before": "ok", "bad": "error", "after": "ok"}


async def test_bytes_that_are_not_a_job_become_dead_letters_and_the_queue_moves_on(rig):
    await rig.start()
    junk = [b"", b"\xc1\xff", b"[1]", b'{"id":' + b"[" * 100_000, msgpack.packb(job(7)), msgpack.packb(job("a\0"))]
    for data in junk:
        await rig.publish(data)
    await rig.publish(msgpack.packb(job("good")))
    assert [bill.job_id for bill in await rig.settled()] == ["good"]
    assert sorted(letter.start for letter in await rig.dead_letters()) == sorted(data[:4096] for data in junk)


@pytest.mark.parametrize("tokens", ["my_model.default", "*.default", "m.>", ">.default", f"{'m' * 300}.default"])
async def test_a_subject_that_names_no_lane_is_cleared_without_touching_others(rig, tokens):
    farm = await rig.start(workers=0)
    waiting = await farm.submit(model=MODEL, prompt="x")
    await rig.publish(msgpack.packb(job("lost")), rig.names.under("jobs.standard", tokens))
    [letter] = await until(rig.dead_letters)
    assert letter.subject.endswith(tokens)

    async def cleared():
        return len(await jobs.subjects_in_use(rig.operator)) == 1

    await until(cleared)
    await rig.add_worker()
    assert (await waiting.result()).status == "ok"


async def test_odd_model_names_work_and_reach_no_other_subject(rig):
    farm = await rig.start(workers=0)
    models = ["org/model", "org.model", "org model", "*", ">", "org_2Fmodel", "模型/" + "é" * 120]
    engines = [await rig.add_worker(model) for model in models]
    for model in models:
        assert (await (await farm.submit(model=model, prompt=model)).result()).model == model
    assert [[request.body.prompt for request in engine.requests] for engine in engines] == [[name] for name in models]


async def test_a_generation_that_lasts_three_ack_waits_runs_once_as_does_a_job_that_waits_behind_it(rig):
    farm = await rig.start(streams={"ack_wait_s": 1}, worker={"slots": 1})
    long = await farm.submit(model=MODEL, prompt="x", max_tokens=35, metadata=slow(0.1))
    behind = await farm.submit(model=MODEL, prompt="x")
    await asyncio.gather(long.result(), behind.result())
    assert len(await rig.settled()) == len(rig.engines[0].requests) == rig.dispatcher.counts["deliveries"] == 2


async def test_after_many_idle_pulls_a_job_goes_out_on_the_open_one(rig, monkeypatch):
    monkeypatch.setattr(consumers, "PULL_S", 0.02)
    pulls = []
    farm = await rig.start()
    await (await farm.submit(model=MODEL, prompt="x")).result()
    lane = Lane("standard", MODEL, "default")
    async with rig.operator.listen(f"$JS.API.CONSUMER.MSG.NEXT.*.{jobs.consumer_name(lane)}", pulls.append):
        await until(lambda: len(pulls) > 50)
        # From here no timer that looks for work can fire, so only the pull can bring the job.
        monkeypatch.setattr("jetfarm.dispatcher.service.SURVEY_S", 3600)
        monkeypatch.setattr("jetfarm.dispatcher.feed.RECHECK_S", 3600)
        monkeypatch.setattr(consumers, "PULL_S", 3600)
        await until(lambda: b"3600000000000" in pulls[-1].data)
    await rig.publish(msgpack.packb(job("late")))
    assert (await farm.job("late").result(timeout=60)).status == "ok"


async def test_a_deleted_consumer_is_made_again(rig):
    farm = await rig.start()
    await (await farm.submit(model=MODEL, prompt="x")).result()
    await jobs.forget_lane(rig.operator, Lane("standard", MODEL, "default"))
    assert (await (await farm.submit(model=MODEL, prompt="x")).result()).status == "ok"


async def test_the_dispatcher_pulls_only_its_window_and_never_overfills_a_worker(rig):
    farm = await rig.start(workers=0, dispatcher={"window_jobs": 16}, worker={"slots": 8})
    await farm.submit_many([{}] * 300, model=MODEL, prompt="x", max_tokens=2, metadata=slow(0.005))
    await until(lambda: rig.dispatcher.counts["deliveries"] >= 12)
    assert (await jobs.lane_info(rig.operator, Lane("standard", MODEL, "default"))).num_ack_pending <= 16

    engines = [await rig.add_worker(), await rig.add_worker()]
    assert len(await rig.settled()) == sum(len(engine.requests) for engine in engines) == 300
    assert all(0 < engine.most_running <= 10 for engine in engines)


async def test_an_interactive_job_passes_a_bulk_backlog_and_so_does_another_tenant(rig):
    farm = await rig.start(worker={"slots": 2})
    await farm.submit_many([{}] * 5000, model=MODEL, prompt="x", priority="bulk", metadata=slow(0.002))
    other = await rig.client(tenant="other")
    await (await farm.submit(model=MODEL, prompt="x", priority="interactive")).result()
    await (await other.submit(model=MODEL, prompt="x", priority="bulk")).result()
    assert len(rig.engines[0].requests) < 2500


async def test_two_messages_under_one_key_make_one_result(rig):
    farm = await rig.start(workers=2)
    for prompt in ("x", "x", "another"):  # with no Nats-Msg-Id, so the broker keeps all three
        await rig.publish(msgpack.packb(job("a", stream=True, body={"prompt": prompt, "metadata": slow()})))
    text = "".join([chunk.text async for chunk in farm.job("a").stream()])
    assert text == (await farm.job("a").result()).text
    assert len(await rig.settled()) == sum(len(engine.requests) for engine in rig.engines) == 1
    assert [letter.code for letter in await rig.dead_letters()] == ["id_conflict"]


async def test_with_no_dispatcher_status_still_lists_workers_and_says_why_jobs_wait(rig):
    farm = await rig.start()
    await rig.stop(rig.dispatcher)
    job = await farm.submit(model=MODEL, prompt="x")
    seen = await overview.overview(rig.operator)
    assert (len(seen.workers), seen.dispatchers) == (1, [])
    assert "no dispatcher" in seen.queues[0].reason
    assert await farm.why_waiting(MODEL) == seen.queues[0].reason

    await rig.add_dispatcher()
    assert (await job.result()).status == "ok"


async def test_a_bad_job_does_not_take_the_result_of_a_running_one_with_its_id(rig):
    farm = await rig.start()
    await rig.publish(msgpack.packb(job("a", body={"prompt": "x", "metadata": slow(0.05)})))
    await until(lambda: rig.engines[0].requests)
    await rig.publish(msgpack.packb(job("a", body={"prompt": "x", "colour": "red"})))
    assert (await farm.job("a").result()).status == "ok"
    assert [letter.code for letter in await until(rig.dead_letters)] == ["id_conflict"]


@pytest.mark.parametrize(("body", "cause"), [({"prompt": "\ud83d"}, "Unicode"), ({"top_p": float("nan")}, "top_p")])
async def test_json_that_only_a_lenient_reader_takes_is_refused_by_a_result(rig, body, cause):
    farm = await rig.start()
    await rig.publish(json.dumps(job("a", body={"prompt": "x", **body})).encode())
    with pytest.raises(jetfarm.JobFailed, match=cause):
        await farm.job("a").result()


async def test_a_worker_that_does_not_know_of_its_lapse_has_its_late_result_dropped(rig, monkeypatch):
    farm = await rig.start(worker={"lease_s": 1})
    [stale] = rig.engines
    late = asyncio.Event()

    async def outputs(take=stale.outputs):
        await late.wait()
        return await take()

    monkeypatch.setattr(stale, "outputs", outputs)
    await (await farm.submit(model=MODEL, prompt="x")).result()  # ends the call that was already waiting
    job = await farm.submit(model=MODEL, prompt="x")
    await until(lambda: len(stale.requests) == 2)
    monkeypatch.setattr(stale.worker._connection, "send", lambda *_: asyncio.sleep(0))  # no leases, and no acks
    fresh = await rig.add_worker()
    first = await job.result()
    late.set()
    await until(lambda: not stale.worker.lease().held)

    assert (first.worker, await job.result()) == (fresh.worker.name, first)
    assert len(await rig.settled()) == 2
