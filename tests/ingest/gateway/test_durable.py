"""What the queue adds: jobs that outlast their request, and the response cache."""

import asyncio
import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetfarm.ingest.gateway.positions import Position, event_id, positions_of, unread
from jetfarm.protocol.results import Chunk, TokenLogprob, ToolCall
from jetfarm.protocol.transcript import Transcript
from tests.rig import MODEL, slow
from tests.servers import until

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hello, and how are you?"}], "max_tokens": 4}
ROUTE = "/v1/chat/completions"


async def events_of(response, most=None):
    """Each one's id and text."""
    found, name = [], None
    while len(found) != most and (line := (await response.content.readline()).decode()):
        field, _, value = line.rstrip("\n").partition(": ")
        if field == "id":
            name = value
        elif field == "data" and value != "[DONE]":
            found.append((name, json.loads(value)["choices"][0]["delta"].get("content", "")))
    response.close()
    return found


async def test_a_job_is_submitted_at_one_gateway_and_fetched_at_another_by_its_tenant_alone(rig, gateways):
    await rig.start(workers=0)
    first, second = await gateways(), await gateways()
    response = await first.http.post(ROUTE, json=CHAT | {"background": True})
    assert (response.status, (await response.json())["status"]) == (202, "in_progress")
    url = response.headers["location"]
    await first.kill()
    await rig.add_worker()
    [bill] = await rig.settled()

    job = await (await second.http.get(url)).json()
    assert (job["status"], job["response"]["usage"]["completion_tokens"], bill.priority) == ("completed", 4, "standard")
    for method, path in (("GET", url), ("GET", f"{url}/events"), ("POST", f"{url}/cancel")):
        assert (await second.http.request(method, path, headers={"authorization": "Bearer other"})).status == 404


async def test_a_background_job_can_be_cancelled(rig, gateways):
    await rig.start(workers=0)
    gateway = await gateways()
    url = (await gateway.http.post(ROUTE, json=CHAT | {"background": True})).headers["location"]
    await gateway.http.post(f"{url}/cancel")
    await rig.settled()
    assert (await (await gateway.http.get(url)).json())["status"] == "cancelled"


async def test_a_background_request_that_is_queued_only_in_part_leaves_nothing_to_run(rig, gateways, monkeypatch):
    monkeypatch.setattr("jetfarm.ingest.gateway.calls.QUEUE_FULL_S", 0.05)
    await rig.start(workers=0, streams={"lane_jobs": 1})
    asked = {"model": MODEL, "prompt": ["a", "b"], "background": True}
    response = await (await gateways()).http.post("/v1/completions", json=asked)
    assert (response.status, (await response.json())["error"]["code"]) == (503, "queue_full")
    assert [bill.status for bill in await rig.settled()] == ["cancelled"]


async def test_one_idempotency_key_makes_one_job_across_gateways(rig, gateway, gateways):
    other, key = await gateways(), {"Idempotency-Key": "one"}
    clients = [gateway.openai, other.openai] * 4
    answers = await asyncio.gather(*(each.chat.completions.create(**CHAT, extra_headers=key) for each in clients))
    assert (len({answer.model_dump_json() for answer in answers}), len(await rig.settled())) == (1, 1)
    with pytest.raises(openai.ConflictError):
        await other.openai.chat.completions.create(**CHAT, seed=1, extra_headers=key)
    assert (await other.client("theirs").chat.completions.create(**CHAT, extra_headers=key)).id != answers[0].id


@pytest.mark.parametrize("ended", [False, True])
async def test_a_dropped_stream_is_picked_up_with_each_character_once(rig, gateway, gateways, ended):
    asked, key = CHAT | {"max_tokens": 20, "stream": True, "metadata": slow(0.01)}, {"Idempotency-Key": "one"}
    response = await gateway.http.post(ROUTE, json=asked, headers=key)
    begun = await events_of(response, 2)
    await gateway.kill()
    other, last = await gateways(), {"Last-Event-ID": begun[-1][0]}
    if ended:
        await rig.settled()
        rest = await other.http.get(f"/v1/jobs/{response.headers['x-request-id']}/events", headers=last)
    else:
        rest = await other.http.post(ROUTE, json=asked, headers=key | last)
    text = "".join(text for _, text in begun + await events_of(rest))
    assert [result.text async for result in (await rig.client()).results(follow=False)] == [text]
    assert (await other.http.post(ROUTE, json=asked, headers=key | {"Last-Event-ID": "x"})).status == 400
    assert (await other.http.post(ROUTE, json=asked, headers={"Idempotency-Key": "new"} | last)).status == 404


@given(st.lists(st.sampled_from(["text", "call", "arguments"]), min_size=1, max_size=12), st.data())
@settings(derandomize=True, max_examples=60, deadline=None)
def test_a_replay_in_other_chunks_continues_where_the_first_reading_stopped(kinds, data):
    chunks, calls = [], 0
    for number, kind in enumerate(kinds):
        piece = []
        if kind == "call" or (kind == "arguments" and calls):
            calls += kind == "call"
            piece = [ToolCall(calls - 1, *(("id", "name") if kind == "call" else ("", "")), "{" * (number % 3))]
        finish = "stop" if number == len(kinds) - 1 else None
        chunks.append(Chunk(0, 0, [], "ab" * (not piece), finish, [TokenLogprob(number, "t", 0)], piece))
    whole, heard, read = Transcript(), Transcript(), Position()
    whole.add(chunks)
    heard.add(first := chunks[: data.draw(st.integers(0, len(chunks)))])
    for chunk in first:
        read.pass_over(chunk)
    [read], [choice] = positions_of(event_id([read]), 1), whole.choices()
    rest = unread(Chunk(0, 0, [], choice.text, "stop", choice.logprobs, choice.tool_calls), Position(), read)
    heard.add([rest] if rest else [])
    assert heard.choices() == [choice]


async def test_the_cache_answers_a_priority_request_that_no_worker_has_room_for(rig, gateways):
    await rig.start(worker={"slots": 1}, tenants={"default": {"cache_s": 600}})
    create = (await gateways()).openai.chat.completions.create
    first = await create(**CHAT, temperature=0)
    async with await create(**CHAT | {"max_tokens": 100_000}, metadata=slow(), stream=True):
        with pytest.raises(openai.InternalServerError, match="overloaded"):
            await create(**CHAT, seed=1, service_tier="priority")
        again = await create(**CHAT, temperature=0, service_tier="priority")
    assert (again.choices, again.service_tier) == (first.choices, "priority")


async def test_a_tenants_cache_answers_its_own_deterministic_requests_at_the_cached_price(rig, gateways):
    await rig.start(tenants={name: {"cache_s": 600} for name in ("default", "other")})
    gateway = await gateways()

    async def ask(tenant="default", control="", **changes):
        headers = {"authorization": f"Bearer {tenant}", "cache-control": control}
        response = await gateway.http.post(ROUTE, json=CHAT | {"temperature": 0} | changes, headers=headers)
        if changes.get("stream"):
            return response.headers["x-jetfarm-cache"], "".join(text for _, text in await events_of(response))
        return response.headers.get("x-jetfarm-cache"), (await response.json())["choices"][0]["message"]["content"]

    mark, text = await ask()
    assert (mark, await ask(), await ask(stream=True)) == ("miss", ("hit", text), ("hit", text))
    _, *hits = await rig.settled()
    assert [(hit.worker, hit.cached_tokens, hit.cost_nanos) for hit in hits] == [("cache", 6, (6 + 4) * 500)] * 2
    others = [await ask("other"), await ask("plain"), await ask(temperature=1), await ask(control="no-cache")]
    assert [mark for mark, _ in others] == ["miss", None, None, "miss"]

    rig.engines[0].worker._edition = "new"

    async def missed():
        return (await ask())[0] == "miss"

    await until(missed)
    assert (await ask())[0] == "hit"
    rig.configure(tenants={"default": {"cache_s": 1e-6}})
    gateway.services.config = rig.config
    assert await missed()
