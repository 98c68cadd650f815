"""The door that asks for keys, and the usage behind it, on real databases."""

import asyncio
import time
from contextlib import closing
from decimal import Decimal

import openai
import pytest

from jetfarm.db import bills, keys
from jetfarm.db.database import Database
from jetfarm.ingest.gateway import usage
from jetfarm.ingest.gateway.door import KeyDoor
from jetfarm.protocol.money import Usage, money_text
from jetfarm.tasks import Tasks
from tests.db.test_bills import ended
from tests.postgres import Postgres
from tests.rig import MODEL, PRICES, cost_nanos
from tests.servers import until

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}


@pytest.fixture
async def guarded(rig, gateways):
    async with Tasks() as tasks:

        async def start(db=None, loopback=True):
            door = KeyDoor(db or rig.db, loopback=loopback)
            tasks.spawn(door.keep_reading())
            await door.started.wait()
            return await gateways(door, [usage.router(db or rig.db)])

        yield start


def new_key(db, tenant="acme", **allowed):
    secret, key = keys.mint(tenant, time.time(), **allowed)
    keys.add(db, key)
    return secret


async def get(gateway, key=None, path="/v1/models", headers=None):
    headers = (headers or {}) | ({"authorization": f"Bearer {key}"} if key else {})
    async with gateway.http.get(path, headers=headers) as response:
        return response.status, await response.json()


async def verdict(gateway, key=None, **request):
    status, body = await get(gateway, key, **request)
    return status if status == 200 else (status, body["error"]["code"])


async def until_verdict(expected, gateway, key=None):
    async def reached():
        return await verdict(gateway, key) == expected

    await until(reached)


async def test_only_loopback_needs_no_key_and_only_until_one_is_created(rig, guarded):
    await rig.start()
    near, far, stranger = await guarded(), await guarded(loopback=False), keys.mint("acme", 0)[0]
    assert [await verdict(near, key) for key in (None, "any", stranger)] == [200] * 3
    assert [await verdict(far, key) for key in (None, "any")] == [(401, "missing_api_key"), (401, "invalid_api_key")]

    key = new_key(rig.db)
    for gateway in (near, far):
        assert (await get(gateway, key, "/v1/usage"))[1]["tenant"] == "acme"  # at once
        assert await verdict(gateway) == (401, "missing_api_key")
        for wrong in ("any", stranger, key[:16] + "0" * 48, key + "0", "é" * 64):
            assert await verdict(gateway, wrong) == (401, "invalid_api_key")

    keys.revoke(rig.db, key, time.time())
    for gateway in (near, far):
        await until_verdict((401, "invalid_api_key"), gateway, key)
        assert await verdict(gateway) == (401, "missing_api_key")


async def test_every_route_of_the_api_asks_for_a_key(rig, guarded):
    await rig.start(workers=0)
    gateway = await guarded(loopback=False)
    paths = (await get(gateway, path="/openapi.json"))[1]["paths"]
    assert {"/v1/usage", "/v1/chat/completions"} < paths.keys()
    for path, methods in paths.items():
        for method in methods:
            async with gateway.http.request(method, path, json={}) as response:
                assert (response.status, response.headers.get("www-authenticate")) == (401, "Bearer"), path


async def test_a_key_is_held_to_its_models_priority_and_expiry(rig, guarded):
    await rig.start(models={MODEL: PRICES, "other": {}})
    gateway = await guarded()
    client = gateway.client(new_key(rig.db, models=[MODEL], priority="standard"))
    assert [model.id async for model in client.models.list()] == [MODEL]
    assert (await client.chat.completions.create(**CHAT)).service_tier == "default"
    for param, value in (("model", "other"), ("service_tier", "priority")):
        with pytest.raises(openai.PermissionDeniedError) as caught:
            await client.chat.completions.create(**CHAT | {param: value})
        assert caught.value.param == param
    with pytest.raises(openai.AuthenticationError, match="expired"):
        await gateway.client(new_key(rig.db, expires_s=int(time.time()))).chat.completions.create(**CHAT)
    assert [(bill.tenant, bill.priority) for bill in await rig.settled()] == [("acme", "standard")]


async def test_a_web_page_cannot_use_a_keyless_gateway(rig, guarded):
    await rig.start()
    gateway = await guarded()
    pages = [{"origin": origin} for origin in ("https://page.example", "null", "http://127.0.0.1:1")]
    pages += [{"sec-fetch-site": "cross-site"}, {"host": "127.0.0.1.page.example"}]
    pages += [{"host": "page.example:8000", "origin": "http://page.example:8000", "sec-fetch-site": "same-origin"}]
    for headers in pages:
        async with gateway.http.post("/v1/chat/completions", json=CHAT, headers=headers) as response:
            assert response.status == 403, headers
    assert await rig.settled() == []
    for headers in ({"host": "LOCALHOST:8000"}, {"host": "[::1]:8000"}, {"origin": gateway.url}):
        assert await verdict(gateway, headers=headers) == 200
    assert await verdict(gateway, new_key(rig.db), headers=pages[-1]) == 200  # as behind a proxy


async def test_known_keys_work_while_the_database_is_away_and_others_are_told_to_wait(rig, guarded):
    await rig.start()
    with Postgres() as server, closing(Database(server.new_database())) as db:
        db.migrate()
        key, stranger = new_key(db), keys.mint("acme", 0)[0]
        gateway = await guarded(db)
        await asyncio.to_thread(server.stop)
        assert await verdict(gateway, stranger) == (503, "keys_unavailable")
        assert await verdict(gateway) == (401, "missing_api_key")
        assert (await gateway.client(key).chat.completions.create(**CHAT)).usage.completion_tokens == 3
        status, body = await get(gateway, key, "/v1/usage")
        assert (status, str(server.port) in str(body)) == (503, False)

        await asyncio.to_thread(server.start)
        await until_verdict((401, "invalid_api_key"), gateway, stranger)
        keys.revoke(db, key, time.time())
        await until_verdict((401, "invalid_api_key"), gateway, key)


async def test_a_tenant_reads_its_own_usage_with_flex_at_the_bulk_price(rig, guarded):
    await rig.start(models={MODEL: PRICES | {"bulk_discount": 0.3}}, tenants={"acme": {"budget": 5}})
    gateway, mine, theirs = await guarded(), new_key(rig.db), new_key(rig.db, "other")
    for key, tier in ((mine, "flex"), (mine, "default"), (theirs, "default")):
        used = (await gateway.client(key).chat.completions.create(**CHAT, service_tier=tier)).usage
    await rig.settled()
    bills.record(rig.db, [ended(1)])  # in 1970
    full = cost_nanos(Usage(used.prompt_tokens, used.prompt_tokens_details.cached_tokens, used.completion_tokens))

    _, report = await get(gateway, mine, "/v1/usage?by=priority")
    costs = {row["priority"]: row["cost"] for row in report["data"]}
    assert costs == {"bulk": money_text(full * 7 // 10), "standard": money_text(full)}
    assert (report["total"]["jobs"], Decimal(report["total"]["cost"])) == (2, sum(map(Decimal, costs.values())))

    async def settled_budget():
        budget = (await get(gateway, mine, "/v1/usage"))[1]["budget"]
        return budget if (budget["spent"], budget["reserved"]) == (report["total"]["cost"], "0") else None

    budget = await until(settled_budget)
    assert (budget["limit"], Decimal(budget["left"]), budget["renews_at"]) == ("5", 5 - Decimal(budget["spent"]), None)
    assert (await get(gateway, theirs, "/v1/usage"))[1]["budget"] is None
    for key, days in ((mine, ["1970-01-01"]), (theirs, [])):
        assert [row["day"] for row in (await get(gateway, key, "/v1/usage?to=1970-01-30"))[1]["data"]] == days


async def test_a_bad_usage_query_names_its_parameter(rig, guarded, monkeypatch):
    await rig.start(workers=0)
    monkeypatch.setattr(usage, "MOST_ROWS", 1)
    bills.record(rig.db, [ended(n, tenant="default", run=f"run-{n}") for n in range(2)])
    gateway = await guarded()
    for query in ("tenant=acme", "by=tenant", "to=soon", "from=2031-01-02&to=2031-01-01", "from=1970-01-01&by=run"):
        status, body = await get(gateway, path=f"/v1/usage?{query}")
        assert (status, body["error"]["param"]) == (400, query.partition("=")[0])
