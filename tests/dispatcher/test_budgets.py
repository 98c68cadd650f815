"""Budgets, for jobs that are published straight to NATS."""

import asyncio
from collections import Counter

import pytest

from jetfarm.broker import jetstream, overview, results
from jetfarm.ingest.job import JobFailed
from tests.budgeting import ASK, COST, MOST, account, balanced, budget, holding
from tests.rig import MODEL, PRICES, slow
from tests.servers import until

STUCK = {"metadata": slow(3600)}


async def outcome(job):
    try:
        return (await job.result()).status
    except JobFailed as failed:
        return failed.error.code


async def outcomes(farm, count, **ask):
    jobs = [await farm.submit(**ASK | ask) for _ in range(count)]
    return Counter([await outcome(job) for job in jobs])


def set_tenants(rig, tenants, **sections):
    rig.configure(tenants=tenants, **sections)
    rig.dispatcher.reconfigure(rig.config)


async def test_two_dispatchers_spend_a_budget_to_its_end_and_no_further(rig):
    models = [f"model-{number}" for number in range(4)]
    farm = await rig.start(0, tenants=budget(24 * COST + MOST), models=dict.fromkeys(models, PRICES))
    await rig.add_dispatcher()
    for model in models:
        await rig.add_worker(model)
    ended = sum(await asyncio.gather(*(outcomes(farm, 15, model=model) for model in models)), Counter())
    assert ended == {"ok": 25, "budget_exceeded": 35}
    assert await balanced(rig) == 25 * COST
    assert await outcomes(await rig.client(tenant="other"), 1, model=models[0]) == {"ok": 1}
    limits = await jetstream.stream_info(rig.operator, rig.names.limits_stream, ">")
    assert list(limits.state.subjects) == [rig.names.account("default")]


async def test_a_job_waits_for_a_reservation_to_settle_and_can_be_cancelled_meanwhile(rig):
    farm = await rig.start(tenants=budget(MOST + MOST // 2))
    first = await farm.submit(**ASK, **STUCK)
    await until(lambda: rig.engines[0].requests)
    second, third = await farm.submit(**ASK), await farm.submit(**ASK)
    with pytest.raises(JobFailed, match=r"0\.000102 left, and this could cost up to 6\.000272, since it has no `max_t"):
        await (await farm.submit(model=MODEL, messages=[{"role": "user", "content": ""}])).result()
    await second.cancel()
    assert await outcome(second) == "cancelled"
    assert len(rig.engines[0].requests) == 1
    await first.cancel()
    assert [await outcome(first), await outcome(third)] == ["cancelled", "ok"]
    assert await balanced(rig) == (await first.result()).cost_nanos + COST


async def test_a_job_with_no_worker_or_no_price_keeps_nothing_from_others(rig):
    farm = await rig.start(tenants=budget(MOST), models={MODEL: PRICES, "absent": PRICES})
    await rig.add_worker("free")
    absent = await farm.submit(**ASK | {"model": "absent"})
    await until(lambda: rig.dispatcher.counts["deliveries"])
    assert await outcomes(farm, 1) == {"ok": 1}
    assert await outcome(absent) == "budget_exceeded"
    assert await outcomes(farm, 3, model="free") == {"ok": 3}


async def test_crashes_of_every_role_reserve_nothing_twice_and_leak_nothing(rig):
    """The next dispatcher's window fills with jobs that wait, before those which hold the money are redelivered."""
    quick = {"streams": {"ack_wait_s": 1}, "worker": {"lease_s": 1}, "dispatcher": {"window_jobs": 4}}
    farm = await rig.start(tenants=budget(3 * MOST), **quick)
    rig.engines[0]._schedule = lambda _: None
    jobs = [await farm.submit(**ASK) for _ in range(20)]
    await until(lambda: len(rig.engines[0].requests) == 3)
    for role in (rig.dispatcher, rig.engines[0].worker, rig.ledger):
        await rig.kill(role)
    await rig.add_dispatcher()
    await rig.add_worker()
    assert Counter([await outcome(job) for job in jobs]) == {"ok": 3, "budget_exceeded": 17}
    await rig.add_ledger()
    assert await balanced(rig) == 3 * COST


async def test_a_hold_goes_when_its_job_is_gone_without_a_result(rig, monkeypatch):
    monkeypatch.setattr("jetfarm.broker.accounts.REVIEW_S", 0.02)
    farm = await rig.start(tenants=budget(2 * MOST))
    jobs = [await farm.submit(**ASK, **STUCK) for _ in range(2)]
    await holding(rig, 2)
    lost, kept = sorted(hold.seq for hold in (await account(rig)).holds.values())
    await jetstream.delete_message(rig.operator, rig.names.jobs_stream, lost)
    assert await outcomes(farm, 1) == {"ok": 1}
    await holding(rig, 1)
    assert [hold.seq for hold in (await account(rig)).holds.values()] == [kept]
    await jobs[1].cancel()
    await holding(rig, 0)


async def test_a_new_budget_counts_earlier_bills_and_says_that_it_waits_for_the_ledger(rig):
    farm = await rig.start()
    await outcomes(farm, 2)
    await rig.settled()
    await rig.stop(rig.ledger)
    await outcomes(farm, 1)
    set_tenants(rig, budget(3 * COST + MOST))
    jobs = [await farm.submit(**ASK) for _ in range(2)]

    async def explained():
        return "ledger" in (await overview.fleet(rig.operator)).why_waiting(MODEL, "default")

    await until(explained)
    await rig.add_ledger()
    assert Counter([await outcome(job) for job in jobs]) == {"ok": 1, "budget_exceeded": 1}
    set_tenants(rig, budget(4 * COST + MOST, budget_period="month"))
    assert await outcomes(farm, 1) == {"ok": 1}
    assert await balanced(rig) == 5 * COST


@pytest.mark.parametrize("purged", [False, True])
async def test_a_budget_that_comes_back_counts_what_was_spent_without_it(rig, purged):
    farm = await rig.start(tenants=budget(MOST))
    assert await outcomes(farm, 2) == {"ok": 1, "budget_exceeded": 1}
    set_tenants(rig, {})
    assert await outcomes(farm, 3) == {"ok": 3}
    await rig.settled()
    if purged:
        await results.move_horizon(rig.operator, results.Cursor(5, 1))
        await jetstream.purge_below(rig.operator, rig.names.results_stream, 6)
    set_tenants(rig, budget(4 * COST + MOST))
    assert await outcomes(farm, 2) == {"ok": 1, "budget_exceeded": 1}
    assert await balanced(rig) == 5 * COST
