"""Dispatchers, ledgers, the broker, the database and readers go away."""

import asyncio
import signal
import subprocess

import pytest

import jetfarm
from jetfarm.broker import overview, signals, tokens
from jetfarm.protocol.fleet import Lease
from tests.deployment import Deployment
from tests.faults.watching import Streams, check_billed_once, check_stream
from tests.postgres import Postgres
from tests.rig import MODEL, slow
from tests.servers import NatsServer, until

OUTAGE_S = 180


async def results_of(jobs):
    return [await job.result() for job in jobs]


async def test_a_dispatcher_restarts_with_leases_out_and_no_worker_is_overfilled(farm):
    await farm.start(workers=2, streams={"ack_wait_s": 3}, worker={"slots": 4})
    client, held = await farm.client(), []
    watching = signals.hearing(
        farm.operator, farm.operator.names.leases, Lease, lambda got, _: held.append(len(got.held))
    )
    async with watching:
        streams = await Streams.start(client, 6, max_tokens=100)
        jobs = await client.submit_many([{}] * 60, model=MODEL, prompt="x", max_tokens=10, metadata=slow(0.02))
        await jobs[0].result()
        farm.dispatcher.kill()
        farm.dispatcher.start()
        results = await streams.check() + await results_of(jobs)

    assert max(held) == 5  # the engine's slots, and a quarter more
    assert sum(lease.decode_tokens for lease in (await farm.leases()).values()) <= 6 * 100 + 60 * 10
    check_billed_once(await farm.bills(), results)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda number: number.name)
async def test_standbys_take_over_by_themselves(farm, number):
    # After SIGTERM nothing may be left to the ack wait.
    await farm.start(streams={"ack_wait_s": 3600 if number == signal.SIGTERM else 3}, worker={"slots": 8})
    dispatchers = [farm.dispatcher, *await farm.add("dispatcher")]
    await farm.add("ledger")
    client = await farm.client()
    jobs = await client.submit_many([{}] * 200, model=MODEL, prompt="x", max_tokens=5, metadata=slow(0.02))
    await jobs[20].result()
    batches = [await dispatcher.metric("dispatcher_batches_total") for dispatcher in dispatchers]
    assert min(batches) == 0 < max(batches)
    dispatchers[batches.index(max(batches))].signal(number)
    farm.ledger.signal(number)

    results = await results_of(jobs)
    check_billed_once(await farm.bills(), results)


@pytest.mark.timeout(OUTAGE_S + 180)
async def test_everything_resumes_unaided_after_nats_is_away_for_three_minutes(farm, nats_server):
    await farm.start()
    client = await farm.client()
    plain = await client.submit_many([{}] * 10, model=MODEL, prompt="x", max_tokens=60, metadata=slow(0.05))
    streams = await Streams.start(client, 10)
    nats_server.kill()
    for role in farm.roles:
        await role.until_status(503)
    meanwhile = asyncio.ensure_future(client.submit(model=MODEL, prompt="x"))
    await asyncio.sleep(OUTAGE_S)  # the fault itself: far more than a client's usual tries at reconnecting
    assert [await role.get("/readyz") for role in farm.roles] == [(503, "NATS is away\n")] * 3
    assert [await role.get("/healthz") for role in farm.roles] == [(200, "ok\n")] * 3

    nats_server.start()
    for role in farm.roles:
        await role.until_status(200)
    results = await streams.check() + await results_of([*plain, await meanwhile])
    check_billed_once(await farm.bills(), results)


async def test_a_reader_that_stalls_or_reconnects_gets_every_token_once(farm, nats_server, monkeypatch):
    monkeypatch.setattr(tokens, "READER_BACKLOG", 4)
    await farm.start()
    client = await farm.client()
    steady = await Streams.start(client, 1, max_tokens=150)
    [job], [seen] = steady.jobs, steady.chunks.values()
    stalled = job.stream()
    chunks = [await anext(stalled)]
    await until(lambda: len(seen) > 30)
    chunks += [await anext(stalled) for _ in range(20)]

    await client._connection.client.force_reconnect()
    await until(lambda: len(seen) > 50)
    nats_server.kill()
    nats_server.start()
    chunks += [chunk async for chunk in stalled]
    [result] = await steady.check()
    check_stream(chunks, result)


@pytest.mark.parametrize("how", ["stop", "crash"])
async def test_inference_goes_on_while_postgres_is_away_and_all_is_billed_once(nats_server, tmp_path, how):
    with Postgres() as postgres:
        async with Deployment(tmp_path, nats_server.url, postgres.new_database()) as farm:
            await farm.start(streams={"retention_s": 2})
            client = await farm.client()
            results = await results_of(await client.submit_many([{}] * 100, model=MODEL, prompt="x"))
            await asyncio.to_thread(postgres.stop, immediate=how == "crash")
            results += await results_of(await client.submit_many([{}] * 100, model=MODEL, prompt="x"))
            await farm.ledger.until_status(503)
            assert await overview.unbilled(farm.operator) >= 100

            await asyncio.to_thread(postgres.start)
            await farm.ledger.until_status(200)
            check_billed_once(await farm.bills(), results)


async def test_a_full_store_pushes_back_and_drops_no_accepted_job(tmp_path, postgres):
    """The server's own limit, which stands for its disk, is reached before any stream's."""
    with NatsServer(tmp_path / "nats", disk="320MB") as server:
        async with Deployment(tmp_path, server.url, postgres.new_database()) as farm:
            unused = dict.fromkeys(("receipts_mb", "cache_mb", "files_mb", "records_mb"), 1)
            await farm.start(workers=0, streams={"jobs_mb": 32, "results_mb": 16, "tokens_mb": 8} | unused)
            client, jobs = await farm.client(full_timeout=0.5), []
            neighbour = farm.operator.client.jetstream()
            await neighbour.add_stream(name="neighbour", subjects=["neighbour"], max_bytes=-1)
            for _ in range(317):
                await neighbour.publish("neighbour", bytes(1_000_000))
            with pytest.raises(jetfarm.QueueFull):  # noqa: PT012
                while len(jobs) < 150:
                    jobs.append(await client.submit(model=MODEL, prompt="x" * 200_000))

            await neighbour.delete_stream("neighbour")
            await farm.add("worker")
            results = await results_of(jobs)
            assert len(results) > 10
            check_billed_once(await farm.bills(), results)


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root on Linux")
    yield folder
    subprocess.run(["umount", folder], check=True)


async def test_a_full_disk_refuses_jobs_and_keeps_the_accepted_ones(small_disk, tmp_path, postgres):
    (small_disk / "ballast").write_bytes(bytes(16_000_000))
    with NatsServer(small_disk) as server:
        async with Deployment(tmp_path, server.url, postgres.new_database()) as farm:
            await farm.start(workers=0, streams={"ack_wait_s": 2})
            impatient, ids = await farm.client(full_timeout=0.5, outage_timeout=0.5), []
            with pytest.raises((jetfarm.QueueFull, jetfarm.BrokerUnavailable)):  # noqa: PT012
                while len(ids) < 200:
                    ids.append((await impatient.submit(model=MODEL, prompt="x" * 100_000)).id)

            (small_disk / "ballast").unlink()
            server.kill()  # it turns JetStream off at the first failed write, until it restarts
            server.start()
            await farm.add("worker")
            client = await farm.client()
            results = await results_of(map(client.job, ids))
            assert len(results) > 50
            assert set(ids) <= {bill.job_id for bill in await farm.bills()}


async def test_a_ledger_that_was_not_given_the_farms_database_is_refused(farm, tmp_path):
    await farm.start()
    await farm.command("ledger", "--db=", f"--home={tmp_path}", status=2)
    assert not (tmp_path / "bills.db").exists()
