"""A prefill worker and a decode worker, with real engines and a real broker."""

import asyncio
from collections import Counter

import pytest

from jetfarm.broker import handovers, overview
from jetfarm.broker.connection import NotPermitted
from jetfarm.protocol.money import NANOS
from jetfarm.protocol.shifts import Rate
from jetfarm.workers.engines.interface import EngineFailed, Misconfigured
from jetfarm.workers.engines.torch import porter
from jetfarm.workers.worker import Worker
from tests.broker import test_permissions
from tests.rig import MODEL, cost_nanos
from tests.scripted import ScriptedEngine
from tests.servers import until
from tests.workers.engines.torch.test_handover import PAGE_BYTES, SMALL, tokens

PROMPT = tokens(300)
JOB = {"model": MODEL, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0}
SHORT_LEASE = {"lease_s": 1.5}

secured, guarded = test_permissions.secured, test_permissions.farm  # a rig under examples/permissions.conf


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Of 32 tokens, in six fragments."""
    monkeypatch.setattr(porter, "PIECE_BYTES", 2 * PAGE_BYTES)
    monkeypatch.setattr(handovers, "FRAGMENT_BYTES", 3000)


@pytest.fixture
async def add(start, rig):
    engines = []

    async def add(role, **options):
        engines.append(await rig.add_worker(engine=start(**SMALL | options), role=role))
        return engines[-1]

    yield add
    for engine in engines:  # before it is closed
        await rig.kill(engine.worker)
    await until(lambda: not any(engine.capacity().kv_used_tokens for engine in engines))


@pytest.fixture
def check(rig, reference):
    """The answer is transformers', and the one bill is that of a farm with no split."""

    async def check(job):
        result = await job.result()
        reference.check_greedy(PROMPT, result.choices[0])
        [bill] = await rig.settled()
        assert (result.usage.prompt_tokens, result.usage.cached_tokens) == (len(PROMPT), 0)
        assert bill.cost_nanos == cost_nanos(result.usage)

    return check


def stall(prefiller, after):
    """Hold the engine's pieces back after so many, until the returned event is set."""
    next_piece, given, go_on = prefiller.next_piece, Counter(), asyncio.Event()

    async def held_back(request_id):
        given[request_id] += 1
        if given[request_id] > after:
            await go_on.wait()
        return await next_piece(request_id)

    prefiller.next_piece = held_back
    return go_on


def outcomes(decoder):
    return dict(decoder.worker.figures.traffic.outcomes)


def received(decoder):
    return decoder.worker.figures.traffic.tokens["received"]


async def freed(*engines):
    await until(lambda: not any(each.capacity().kv_used_tokens or each.worker.lease().running for each in engines))


async def test_a_split_farm_gives_transformers_answers_and_sends_only_what_the_decoder_lacks(
    rig, add, check, reference
):
    farm = await rig.start(workers=0)
    prefiller, decoder = await add("prefill"), await add("decode")
    await check(await farm.submit(**JOB))
    longer = PROMPT + tokens(200, 1)
    job = await farm.submit(**JOB | {"prompt": longer}, stream=True, priority="interactive")
    streamed, result = [token async for chunk in job.stream() for token in chunk.token_ids], await job.result()
    reference.check_greedy(longer, result.choices[0])
    assert (streamed, result.usage.cached_tokens) == (result.choices[0].token_ids, 300)
    await freed(prefiller, decoder)

    leases = [each.worker.lease() for each in (prefiller, decoder)]
    assert [(each.role, each.prefill_tokens, each.awaiting) for each in leases] == [
        ("prefill", 496, []),
        ("decode", 12 + 4, []),
    ]
    assert (leases[0].decode_tokens, leases[0].free_tokens) == (0, leases[0].kv_tokens)
    samples = {
        (sample.name, sample.labels.get("outcome") or sample.labels["direction"]): sample.value
        for engine, lease in zip((prefiller, decoder), leases, strict=True)
        for sample in engine.worker.figures.samples(lease, engine.capacity(), Rate(), 0)
        if "handover" in sample.name
    }
    assert samples == {
        ("worker_handovers_total", "complete"): 2,
        **{("worker_handover_tokens_total", way): 496 for way in ("sent", "received")},
        **{("worker_handover_bytes_total", way): 31 * PAGE_BYTES for way in ("sent", "received")},
    }
    [cost] = [
        sample.value
        for sample in decoder.worker.figures.samples(leases[1], decoder.capacity(), Rate(3600 * NANOS), 0)
        if sample.name == "work_cost_total"
    ]
    assert cost == pytest.approx(sum(lease.busy_s for lease in leases), abs=1e-5)  # at one unit a second


async def test_a_prompt_that_is_dropped_in_the_middle_of_a_piece_is_not_called_damaged(rig, add, check, monkeypatch):
    farm = await rig.start(workers=0)
    prefiller, decoder = await add("prefill"), await add("decode")
    request = handovers.Caller._request

    async def dropping(self, call):
        if isinstance(call, handovers.Read) and call.offset == 12_000 and received(decoder) == 64:
            prefiller.worker._prefiller.drop_all()
        return await request(self, call)

    monkeypatch.setattr(handovers.Caller, "_request", dropping)
    await check(await farm.submit(**JOB))
    assert (outcomes(decoder), decoder.capacity().prefill_tokens) == ({"failed": 1}, 300 - 64)


async def test_with_accounts_workers_hand_over_and_a_tenant_has_no_part(start, guarded, reference):
    prefiller, decoder = [await guarded.add_worker(engine=start(**SMALL), role=role) for role in ("prefill", "decode")]
    await until(lambda: len(guarded.dispatcher.fleet().workers) == 3)
    await guarded.stop(guarded.engines[0].worker)
    connection, heard = guarded.acme._connection, []
    async with (
        connection.listen(guarded.names.prefill("*"), heard.append),
        connection.listen(f"{guarded.names.inbox(None)}.*.r.*", heard.append),
    ):
        for client in (guarded.globex, guarded.acme):  # the second finds nothing of the first's, on either side
            result = await (await client.submit(**JOB)).result()
            reference.check_greedy(PROMPT, result.choices[0])
            assert result.usage.cached_tokens == 0
        ask = handovers.Ask("own", decoder.worker._fetcher._fingerprint, "globex", 1, PROMPT[:288], 0, b"")
        with pytest.raises(NotPermitted):
            await handovers.Caller(connection, prefiller.worker.name, ask.id, 60).ask(ask)
    assert (heard, outcomes(decoder), prefiller.capacity().prefill_tokens) == ([], {"complete": 2}, 2 * 288)
    await freed(prefiller, decoder)


async def test_a_damaged_piece_is_not_used(rig, add, check, monkeypatch):
    farm = await rig.start(workers=0)
    prefiller, decoder = await add("prefill"), await add("decode")
    request = handovers.Caller._request

    async def flipping(self, call):
        data = await request(self, call)
        damaged = isinstance(call, handovers.Read) and call.offset == 3000 and received(decoder) == 64
        return bytes([data[0] ^ 1]) + data[1:] if damaged else data

    monkeypatch.setattr(handovers.Caller, "_request", flipping)
    await check(await farm.submit(**JOB))
    assert (outcomes(decoder), decoder.capacity().prefill_tokens) == ({"damaged": 1}, 300 - 64)
    await freed(prefiller)


@pytest.mark.parametrize("fault", ["no prefill worker", "another dtype", "another dtype, unknown to the dispatcher"])
async def test_a_decoder_with_no_match_computes_the_prompt(fault, rig, add, check):
    farm = await rig.start(workers=0)
    decoder = await add("decode")
    if fault != "no prefill worker":
        prefiller = await add("prefill", dtype="bfloat16")
    if unknown := "unknown" in fault:
        on_batch = decoder.worker._take

        def naming(batch):
            batch.tickets[0].prefill = prefiller.worker.name
            return on_batch(batch)

        decoder.worker._take = naming
    await check(await farm.submit(**JOB))
    assert (outcomes(decoder), decoder.capacity().prefill_tokens) == ({"mismatched": 1} if unknown else {}, 300)


async def test_a_cancelled_job_frees_both_workers_and_a_stopping_one_ends_its_hand_overs(rig, add, reference):
    farm = await rig.start(workers=0)
    prefiller, decoder = await add("prefill"), await add("decode")
    go_on = stall(prefiller, after=1)
    job = await farm.submit(**JOB, run="cancelled")
    await until(lambda: received(decoder) == 32)
    busy = prefiller.worker.lease()
    assert (busy.running, busy.kv_tokens - busy.free_tokens, len(decoder.worker.lease().awaiting)) == (1, 288, 1)
    await job.cancel()
    [bill] = await rig.settled()
    await freed(prefiller, decoder)
    assert (bill.status, bill.cost_nanos, outcomes(decoder)) == ("cancelled", 0, {"cancelled": 1})

    job = await farm.submit(**JOB | {"prompt": tokens(300, 1)})
    await until(lambda: received(decoder) == 64)
    stopping = asyncio.create_task(rig.stop(prefiller.worker))
    await until(lambda: prefiller.worker.state == "draining")
    late = handovers.Caller(rig.operator, prefiller.worker.name, "late", 60)
    with pytest.raises(handovers.Broken, match="stopping"):
        await late.ask(handovers.Ask("late", decoder.worker._fetcher._fingerprint, "t", 1, tokens(32), 0, b""))
    go_on.set()
    await stopping
    reference.check_greedy(tokens(300, 1), (await job.result()).choices[0])
    assert (outcomes(decoder), received(decoder)) == ({"cancelled": 1, "complete": 1}, 32 + 288)


async def test_a_hung_prefill_engine_stops_its_worker_and_not_the_decoder_that_waits(rig, add, check):
    farm = await rig.start(workers=0, worker=SHORT_LEASE | {"stall_s": 1})
    prefiller, decoder = await add("prefill"), await add("decode")
    stall(prefiller, after=1)
    await check(await farm.submit(**JOB))
    assert outcomes(decoder).keys() <= {"silent", "failed"}
    assert "took no step" in (await overview.fleet(rig.operator)).failures[0].reason
    with pytest.raises(EngineFailed):
        await rig.kill(prefiller.worker)


async def test_an_engine_with_no_pages_refuses_a_role(rig):
    with pytest.raises(Misconfigured, match="--role decode needs a model that generates"):
        Worker(await rig.connection(), rig.config, MODEL, ScriptedEngine(1), role="decode")
