import asyncio
import shutil

import pytest

from jetfarm.broker import jetstream, overview
from jetfarm.errors import JetfarmError, RunStopped
from jetfarm.ingest.bulk.batch import BatchFile
from jetfarm.ingest.bulk.exchange import Exchange
from jetfarm.ingest.bulk.line import ask_about
from jetfarm.ingest.bulk.target import journal_path
from tests.ingest.bulk.runs import Files, Gated, asking, batch_line, prompts
from tests.rig import MODEL
from tests.servers import until

TEXTS = [f"{'slow' if number % 2 else 'fast'} {number}" for number in range(20)]


@pytest.fixture
async def halfway(rig, files):
    """A farm, and its engine, which holds half of the rows of a try that was killed."""
    files.write(TEXTS)
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(engine=Gated())
    async with files.killed(farm):
        await until(lambda: len(engine.held) == 10 and files.run.tally.done == 10)
    return farm, engine


async def purge(rig, stream):
    await jetstream.api(rig.operator, f"STREAM.PURGE.{stream}", jetstream.Reply)


async def deliveries(rig):
    await rig.settled()
    return rig.dispatcher.counts["deliveries"]


async def change_edition(rig, engine, edition):
    engine.worker._edition = edition
    engine.worker._changed.set()

    async def told():
        return [lease.edition for lease in (await overview.fleet(rig.operator)).workers] == [edition]

    await until(told)


@pytest.mark.parametrize("meanwhile", [True, False])
async def test_after_a_kill_each_row_has_run_and_been_billed_once(rig, files, halfway, meanwhile):
    farm, engine = halfway
    if meanwhile:
        engine.open()
        await rig.settled()
    killed, running = files.run, asyncio.create_task(files(farm))
    await until(lambda: files.run is not killed and files.run.stage in ("running", "writing"))
    engine.open()
    tally, bills = await running, await rig.settled()
    assert sorted(prompts(engine)) == sorted(TEXTS)
    assert [(row["text"], row["error"]) for row in files.read()] == [(text, None) for text in TEXTS]
    assert (len(bills), await deliveries(rig), tally.resumed, tally.done) == (20, 20, 20, 20)
    assert tally.cost_nanos == sum(bill.cost_nanos for bill in bills)


async def test_a_farm_that_has_forgotten_the_run_gets_only_the_unfinished_rows(rig, files, halfway):
    rig.prefix += "b"
    await files(await rig.start())
    assert sorted(prompts(rig.engines[0])) == sorted(TEXTS[1::2])
    assert [row["error"] for row in files.read()] == [None] * 20


async def test_results_that_retention_took_while_the_command_slept_are_run_again(rig, files, monkeypatch):
    files.write(TEXTS)
    farm, asleep = await rig.start(workers=0, streams={"retention_s": 2}), True
    arrive = Exchange._arrive
    monkeypatch.setattr(Exchange, "_arrive", lambda *arguments: asleep or arrive(*arguments))
    running = asyncio.create_task(files(farm))
    engine = await rig.add_worker()
    await until(lambda: len(engine.requests) >= 20)
    await rig.settled()
    await purge(rig, rig.names.results_stream)
    asleep = False
    assert (await running).done == 20
    assert min(map(prompts(engine).count, TEXTS)) > 1


async def test_lost_jobs_are_found_behind_a_job_that_nobody_can_run(rig, files, halfway):
    rig.prefix += "b"
    farm = await rig.start(workers=0)
    await rig.add_worker(kinds=("chat",))
    await farm.submit(model=MODEL, input="stuck", priority="bulk")
    assert (await files(farm)).done == 20


async def test_an_interrupted_run_cancels_its_jobs_and_they_go_again_under_new_ids(rig, files):
    files.write(TEXTS)
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(engine=Gated())
    running = asyncio.create_task(files(farm))
    await until(lambda: len(engine.held) == 10 and files.run.tally.done == 10)
    running.cancel()
    assert sorted(bill.status for bill in await rig.settled()) == ["cancelled"] * 10 + ["ok"] * 10
    assert not files.output.exists()

    engine.open()
    tally, bills = await files(farm), await rig.settled()
    assert [row["error"] for row in files.read()] == [None] * 20
    assert sum(bill.status == "ok" for bill in bills) == 20
    assert tally.cost_nanos == sum(bill.cost_nanos for bill in bills)


async def test_a_run_that_someone_cancels_stops_ready_to_resume(rig, files):
    files.write(TEXTS)
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(engine=Gated())
    running = asyncio.create_task(files(farm))
    await until(lambda: len(engine.held) == 10 and files.run.tally.done == 10)
    await farm.cancel(run=files.run.tally.run)
    with pytest.raises(RunStopped, match="was cancelled"):
        await running
    engine.open()
    assert (await files(farm)).failed == 0


async def test_a_changed_template_cancels_the_old_jobs_and_reuses_none(rig, files, halfway):
    farm, engine = halfway
    tally = await files(farm, asking("New: {text}"))
    answers = {result.text async for result in farm.results(follow=False)}
    assert prompts(engine)[20:] == sorted(f"New: {text}" for text in TEXTS)
    assert sorted(bill.status for bill in await rig.settled()) == ["cancelled"] * 10 + ["ok"] * 30
    assert (tally.resumed, len({row["output"] for row in files.read()} & answers)) == (0, 20)


@pytest.mark.parametrize("temperature", [0, 1])
async def test_a_changed_input_runs_only_its_changed_rows(rig, files, temperature):
    farm, shape = await rig.start(), asking(temperature=temperature)
    files.write("abc")
    await files(farm, shape)
    before = {row["text"]: row["output"] for row in files.read()}
    files.write("cxa")
    tally = await files(farm, shape)
    assert [row["output"] == before.get(row["text"]) for row in files.read()] == [True, False, True]
    assert (prompts(rig.engines[0]), tally.resumed) == (list("abcx"), 2)


@pytest.mark.parametrize("change", [{"system": "Hi"}, {"max_tokens": 3}, {"temperature": 1}, {"model": "other"}])
async def test_changed_settings_reuse_nothing_and_lose_nothing(rig, files, change):
    farm = await rig.start()
    await rig.add_worker("other")
    files.write("ab")
    await files(farm)
    first = files.read()
    assert (await files(farm, asking(**change))).resumed == 0
    assert files.read() != first
    await files(farm)
    assert (files.read(), len(await rig.settled())) == (first, 4)


async def test_a_changed_model_of_the_same_name_reuses_nothing(rig, files):
    farm = await rig.start()
    files.write("ab")
    resumed = []
    for edition in ("old", "old", "new", "old"):
        await change_edition(rig, rig.engines[0], edition)
        resumed.append((await files(farm)).resumed)
    assert (resumed, len(await rig.settled())) == ([0, 2, 0, 2], 4)


async def test_a_worker_that_turns_up_with_another_model_stops_a_resumed_run(rig, files):
    farm = await rig.start()
    await change_edition(rig, rig.engines[0], "old")
    files.write("ab")
    await files(farm, limit=1)
    await rig.stop(rig.engines[0].worker)
    first, running = files.run, asyncio.create_task(files(farm))
    await until(lambda: files.run is not first and files.run.stage == "running")
    await rig.add_worker(kinds=("embed",))
    with pytest.raises(RunStopped, match="has changed since the last try"):
        await running


async def test_failed_rows_go_again_alone_if_asked_or_if_that_may_help(rig, files):
    lines = {"good": {}, "long": {"prompt": "word " * 9}, "unlucky": {"metadata": {"fault": "error"}}}
    files.source.write_text("".join(batch_line(name, **body) for name, body in lines.items()))
    farm = await rig.start(workers=0)
    engine = await rig.add_worker(context_tokens=5)
    for options, jobs, failed in (({}, 3, 2), ({}, 1, 2), ({"retry_failed": True}, 2, 2), ({"truncate": True}, 2, 1)):
        engine.requests.clear()
        assert ((await files(farm, BatchFile(), **options)).failed, len(engine.requests)) == (failed, jobs)
    assert (await files(farm, BatchFile())).failed == 2  # the answer to a cut prompt is not the whole one's


async def test_a_limit_tries_the_first_rows_and_the_whole_run_keeps_them(rig, files):
    files.write("zyxw")
    farm = await rig.start()
    await files(farm, limit=2)
    tried = files.read()
    assert [row["text"] for row in tried] == ["z", "y"]
    await files(farm)
    assert (files.read()[:2], len(await rig.settled())) == (tried, 4)
    assert (await files(farm, restart=True)).resumed == 0
    assert (files.read()[:2] != tried, len(await rig.settled())) == (True, 8)


async def test_a_detached_run_is_sent_once_and_outlasts_an_interrupted_collection(rig, files):
    files.write(f"row {number}" for number in range(1500))
    farm = await rig.start(workers=0, streams={"retention_s": 600})
    published = await farm._connection.client.subscribe(rig.names.under("jobs.>"))
    for _ in range(2):
        assert (await files(farm, detach=True)).done == 0
    detached, collecting = files.run, asyncio.create_task(files(farm))
    await until(lambda: files.run is not detached and files.run.stage == "running")
    collecting.cancel()
    await asyncio.wait([collecting])
    assert not files.output.exists()

    engine = await rig.add_worker()
    assert [bill.status for bill in await rig.settled()] == ["ok"] * 1500
    await rig.stop(engine.worker)
    assert (await files(farm, detach=True)).resumed == len(files.read()) == published.delivered == 1500


async def test_a_copy_of_a_journal_takes_no_result_for_another_row(rig, files, tmp_path):
    farm = await rig.start()
    files.write("a")
    await files(farm)
    (tmp_path / "copy").mkdir()
    copy = Files(tmp_path / "copy")
    shutil.copy(journal_path(files.output), journal_path(copy.output))
    files.write("abz")
    copy.write("acz")
    await files(farm)
    await copy(farm)
    assert [a["output"] == b["output"] for a, b in zip(files.read(), copy.read(), strict=True)] == [True, False, True]


async def test_two_commands_cannot_share_an_output(rig, files):
    files.write("a")
    farm = await rig.start(workers=0)
    async with files.killed(farm):
        await until(lambda: files.run and files.run.stage == "running")
        with pytest.raises(JetfarmError, match="Another command is using"):
            await files(farm)
        assert journal_path(files.output).exists()


async def test_an_answer_belongs_to_the_model_that_gave_it_whichever_try_sent_it(rig, files):
    files.write("ab")
    farm = await rig.start(workers=0)
    await files(farm, detach=True)
    engine = await rig.add_worker()
    await rig.settled()
    for edition, resumed in (("new", 0), ("", 2)):
        await change_edition(rig, engine, edition)
        assert (await files(farm)).resumed == resumed


async def test_a_detached_run_that_shrinks_sends_again_what_it_cancelled(rig, files):
    texts = [f"row {number}" for number in range(100)]
    farm = await rig.start(workers=0)
    for kept in (100, 30):
        files.write(texts[:kept])
        await files(farm, detach=True)
    await rig.add_worker()
    assert sum(bill.status == "ok" for bill in await rig.settled()) == 30


async def test_the_farm_tells_a_lanes_backlog_after_its_first_jobs_have_gone(rig):
    farm = await rig.start(workers=0)
    await rig.add_worker(kinds=("completion",))
    await farm.submit_many([{"prompt": "x" * 200_000}] * 60, model=MODEL, priority="bulk")  # over a block of the store
    await farm.submit_many([{"input": "stuck"}] * 2, model=MODEL, priority="bulk")

    async def told():
        about = (await ask_about(farm, [MODEL]))[MODEL]
        return about if about.unfinished <= 2 and about.is_past(60) else None

    about = await until(told)
    assert (about.last_seq, about.oldest_seq, about.unfinished) == (62, 61, 2)
    assert [(each.price.output, each.context_tokens) for each in about.served] == [(6 * 10**9, 10**6)]
