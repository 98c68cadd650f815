import asyncio
from collections import Counter

import openai
import pytest

from jetfarm.ingest.gateway.quotas import Claim
from jetfarm.ingest.gateway.rates import Ask, Minute
from jetfarm.protocol.bodies import CompletionBody
from jetfarm.protocol.subjects import Lane, job_key
from tests.budgeting import ASK, COST, MOST, balanced, budget, holding
from tests.rig import MODEL, slow
from tests.servers import until

LANE = Lane("standard", MODEL, "default")


async def post(gateway, headers=None, **ask):
    async with gateway.http.post("/v1/completions", json=ASK | ask, headers=headers) as response:
        response.body = await response.read() if ask.get("stream") and response.ok else await response.json()
        return response


async def burst(gateways, count, **ask):
    """The responses that were served, and those that were refused."""
    responses = await asyncio.gather(*(post(gateways[n % len(gateways)], **ask) for n in range(count)))
    assert {each.status for each in responses} <= {200, 429}
    return [each for each in responses if each.ok], [each for each in responses if not each.ok]


def claim(name, hit_nanos=None):
    return Claim(job_key("default", "", str(name)), CompletionBody(prompt=[1], max_tokens=1), hit_nanos)


@pytest.mark.parametrize("stream", [False, True])
async def test_with_budget_for_one_request_one_of_twenty_runs_through_two_gateways(rig, gateways, stream):
    await rig.start(tenants=budget(MOST))
    both = [await gateways(), await gateways()]
    served, refused = await burst(both, 20, stream=stream, metadata=slow(0.002))
    assert len(served) == len(rig.engines[0].requests) == 1
    for response in refused:
        error = response.body["error"]
        assert (error["type"], error["code"]) == ("insufficient_quota", "budget_exceeded")
        assert response.headers["x-should-retry"] == "false"
        assert "retry-after" not in response.headers
    assert await balanced(rig) == COST
    assert await both[1].services.quotas.standing("default") == (MOST, COST, 0, None, None)
    assert await both[1].services.quotas.standing("other") is None


async def test_a_spent_budget_refuses_at_the_door_says_when_it_renews_and_keeps_the_idempotency_key(rig, gateways):
    farm = await rig.start(tenants=budget(MOST, budget_period="month"))
    await (await farm.submit(**ASK)).result()
    await balanced(rig)
    gateway, once = await gateways(), {"Idempotency-Key": "k"}
    with pytest.raises(openai.RateLimitError, match=r"0\.000068 a month has 0\.0000055 left.* afresh on") as refused:
        await gateway.openai.post("/completions", body=ASK, cast_to=object, options={"headers": once})
    assert 0 < int(refused.value.response.headers["retry-after"]) <= 31 * 86_400
    assert "retry-after" not in (await post(gateway, prompt=[ASK["prompt"]] * 2)).headers
    assert len(await rig.settled()) == 1
    rig.configure(tenants=budget(2 * MOST))
    gateway.services.config = rig.config
    rig.dispatcher.reconfigure(rig.config)
    assert (await post(gateway, once)).status == 200


async def test_cache_hits_are_charged_to_the_budget_and_stop_at_it(rig, gateways):
    hit = 12 * 500
    await rig.start(tenants=budget(COST + 3 * hit + 1, cache_s=600))
    both = [await gateways(), await gateways()]
    assert (await post(both[0], temperature=0)).headers["x-jetfarm-cache"] == "miss"
    await balanced(rig)
    served, refused = await burst(both, 10, temperature=0)
    assert [each.headers["x-jetfarm-cache"] for each in served] == ["hit"] * 3
    assert {each.body["error"]["code"] for each in refused} <= {"budget_reserved", "budget_exceeded"}
    assert await balanced(rig) == COST + 3 * hit


async def test_a_gateway_that_dies_after_admitting_leaks_nothing(rig, gateways, monkeypatch):
    monkeypatch.setattr("jetfarm.broker.accounts.REVIEW_S", 0.05)
    monkeypatch.setattr("jetfarm.ingest.gateway.quotas.HIT_HOLD_S", 0)
    farm = await rig.start(tenants=budget(MOST + 1000))
    await balanced(rig)
    await rig.kill(rig.dispatcher)
    dead = await gateways()
    await dead.services.quotas.admit(LANE, [claim("job"), claim("hit", hit_nanos=2000)])
    await dead.kill()
    await holding(rig, 1)
    await rig.add_dispatcher()
    assert (await (await farm.submit(**ASK)).result()).status == "ok"
    assert await balanced(rig) == COST


async def test_requests_a_minute_are_exact_across_gateways_and_bind_one_tenant(rig, gateways):
    await rig.start(tenants={"default": {"requests_per_minute": 7}})
    three = [await gateways() for _ in range(3)]
    served, refused = await burst(three, 30)
    assert sorted(int(each.headers["x-ratelimit-remaining-requests"]) for each in served) == list(range(7))
    for response in refused:
        assert response.body["error"]["code"] == "rate_limit_exceeded"
        assert "7 requests a minute" in response.body["error"]["message"]
        assert 0 < int(response.headers["retry-after"]) <= 61
        assert [response.headers[f"x-ratelimit-{name}-requests"] for name in ("limit", "remaining")] == ["7", "0"]
    other = await post(three[0], {"authorization": "other"})
    assert other.status == 200
    assert not [name for name in other.headers if "ratelimit" in name]


async def test_tokens_a_minute_count_an_estimate_and_then_what_was_used(rig, gateways):
    await rig.start(tenants={"default": {"tokens_per_minute": 100}})
    first, second = await gateways(), await gateways()
    never = await post(first, max_tokens=97)
    assert (never.status, never.headers["x-should-retry"], never.headers.get("retry-after")) == (429, "false", None)
    assert (await post(first, prompt=[1] * 80)).headers["x-ratelimit-remaining-tokens"] == "10"

    async def corrected():
        response = await post(second, max_tokens=96)
        assert "100 tokens a minute" in response.body["error"]["message"]
        return response.headers["x-ratelimit-remaining-tokens"] == str(100 - 21 - 10)

    await until(corrected)
    assert (await post(second, max_tokens=65, stream=True)).headers["x-ratelimit-remaining-tokens"] == "0"


async def test_admissions_that_come_together_share_one_write(rig, gateways):
    await rig.start(0, tenants={"default": {"requests_per_minute": 150}})
    quotas = (await gateways()).services.quotas
    answers = await asyncio.gather(*(quotas.admit(LANE, [claim(n)]) for n in range(200)), return_exceptions=True)
    assert Counter(getattr(answer, "status", 200) for answer in answers) == {200: 150, 429: 50}
    assert (await rig.operator.client.jetstream().stream_info(rig.names.limits_stream)).state.last_seq == 1


def test_no_minute_holds_more_than_the_limit_and_waiting_as_told_is_enough():
    minute, taken, now_s = Minute(), [], 1000.0
    for step in range(300):
        asks = [Ask("requests", 10, 1), Ask("tokens", 100, 1 + step * 7 % 23)]
        now_s += step * 13 % 40 / 8
        if wait_s := max(gauge.wait_s for gauge in minute.take(asks, now_s, "me")):
            assert any(gauge.wait_s for gauge in minute.take(asks, now_s + wait_s - 0.01, "me"))
            now_s += wait_s
            assert not any(gauge.wait_s for gauge in minute.take(asks, now_s, "me"))
        taken.append((now_s, asks[1].amount))
        recent = [tokens for at_s, tokens in taken if at_s >= now_s - 60]
        assert len(recent) <= 10
        assert sum(recent) <= 100
    assert all(len(counts) <= 61 for counts in minute.counts.values())
