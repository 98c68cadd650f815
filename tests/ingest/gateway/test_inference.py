import asyncio
import json

import openai
import pytest

from jetfarm.ingest.gateway import reading, waiting
from jetfarm.ingest.gateway.callers import Caller
from jetfarm.ingest.gateway.positions import Position, unread
from jetfarm.protocol.results import Chunk, Echo
from tests.rig import MODEL, slow
from tests.scripted import vector_of
from tests.servers import until

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"model": MODEL, "messages": HELLO, "max_tokens": 100_000, "metadata": slow()}


async def stored(rig, tenant="default"):
    await rig.settled()
    return [result async for result in (await rig.client(tenant=tenant)).results(follow=False)]


async def test_a_chat_is_the_farms_result_and_its_answer_can_be_sent_back(rig, gateway):
    answer = await gateway.openai.chat.completions.create(model=MODEL, messages=HELLO, n=2, max_completion_tokens=3)
    [result] = await stored(rig)
    assert [choice.message.content for choice in answer.choices] == [choice.text for choice in result.choices]
    assert (answer.usage.completion_tokens, answer.usage.prompt_tokens_details.cached_tokens) == (6, 1)
    assert (answer.service_tier, result.priority, answer._request_id) == ("priority", "interactive", answer.id)

    again = [*HELLO, answer.choices[0].message.model_dump(), *HELLO]
    await gateway.openai.chat.completions.create(model=MODEL, messages=again, store=False, safety_identifier="me")
    assert rig.engines[0].requests[-1].body.messages[1].text == result.text


async def test_a_request_that_comes_before_the_gateways_first_look_is_still_interactive(rig, gateways, monkeypatch):
    monkeypatch.setattr("jetfarm.ingest.gateway.lookout.Lookout.keep_looking", lambda _: asyncio.Event().wait())
    await rig.start()
    answer = await (await gateways()).openai.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=1)
    assert answer.service_tier == "priority"


async def test_what_asks_for_nothing_is_not_refused(rig, gateway):
    said = [HELLO[0] | {"function_call": None, "refusal": None, "name": None}]
    idle = {"stop": "", "functions": [], "verbosity": "medium", "prompt_cache_retention": "in_memory"}
    await gateway.openai.chat.completions.create(model=MODEL, messages=said, max_tokens=1, **idle)
    await gateway.openai.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=1, service_tier="fast")
    await gateway.openai.embeddings.create(model=MODEL, input="a", extra_body={"stream": False})
    spelled, plain, _ = rig.engines[0].requests
    assert spelled.body == plain.body


async def test_a_stream_joins_to_the_result_and_ends_with_its_usage(rig, gateway):
    asked = {"max_tokens": 5, "n": 2, "metadata": slow(0.005), "stream_options": {"include_usage": True}}
    *chunks, last = [
        chunk
        async for chunk in await gateway.openai.chat.completions.create(
            model=MODEL, messages=HELLO, stream=True, **asked
        )
    ]
    [result] = await stored(rig)
    for choice in result.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.text
        assert [each.delta.role for each in own] == ["assistant", *[None] * (len(own) - 1)]
        assert [each.finish_reason for each in own] == [*[None] * (len(own) - 1), "length"]
    assert (last.choices, last.usage.completion_tokens, {chunk.usage for chunk in chunks}) == ([], 10, {None})


def test_a_stream_that_is_picked_up_after_its_echo_gets_the_rest_of_the_answer():
    read = Position()
    read.pass_over(Chunk(0, 0, [], " 3", echo=Echo("1, 2,")))
    rest = unread(Chunk(0, 0, [], " 3, 4", "length", echo=Echo("1, 2,")), Position(), read)
    assert (rest.echo, rest.text) == (None, ", 4")


@pytest.mark.parametrize("stream", [False, True])
async def test_prompts_may_be_texts_or_token_ids_and_a_list_of_either(rig, gateway, stream):
    for prompt, parts in (("a", ["a"]), ([1, 2], [[1, 2]]), ([[1, 2], [3]], [[1, 2], [3]]), (["a", "b"], ["a", "b"])):
        rig.engines[0].requests.clear()
        answer = await gateway.openai.completions.create(model=MODEL, prompt=prompt, n=2, max_tokens=1, stream=stream)
        choices = [each async for chunk in answer for each in chunk.choices] if stream else answer.choices
        results = sorted((await stored(rig))[-len(parts) :], key=lambda result: result.id)
        texts = [choice.text for result in results for choice in result.choices]
        assert {choice.index: choice.text for choice in choices} == dict(enumerate(texts))
        assert sorted(request.body.prompt for request in rig.engines[0].requests) == parts


async def test_embeddings_come_as_floats_or_base64(gateway):
    for spelling in ({}, {"encoding_format": "float"}):
        answer = await gateway.openai.embeddings.create(model=MODEL, input=["a", "bc"], dimensions=3, **spelling)
        assert [each.embedding for each in answer.data] == [vector_of("a", 3), vector_of("bc", 3)]


async def test_models_are_those_with_workers_or_settings_that_the_key_allows(rig, gateway):
    await rig.add_worker("other/one")
    await rig.add_worker("hidden")
    gateway.services.door.callers["few"] = Caller(models=frozenset({MODEL, "other/one"}), highest_priority="bulk")
    client = gateway.client("few")
    assert [model.id async for model in client.models.list()] == ["other/one", MODEL]
    assert (await client.models.retrieve("other/one")).id == "other/one"
    with pytest.raises(openai.NotFoundError):
        await client.models.retrieve("hidden")
    for asked in ({"model": "hidden"}, {"model": MODEL, "service_tier": "default"}):
        with pytest.raises(openai.PermissionDeniedError):
            await client.chat.completions.create(messages=HELLO, **asked)
    assert (await client.chat.completions.create(model=MODEL, messages=HELLO)).service_tier == "flex"


async def test_a_malformed_request_names_its_field(rig, gateway):
    await rig.add_worker("plain", kinds=("completion",), features=frozenset(), context_tokens=5)
    chat, completion = {"model": MODEL, "messages": HELLO}, {"model": MODEL, "prompt": "a"}
    for body, status, param in [
        (completion | {"prompt": [-1]}, 400, "prompt[0]"),
        (completion | {"prompt": [[1], [-1]]}, 400, "prompt[1][0]"),
        (completion | {"prompt": ["a"] * 1025}, 400, "prompt"),
        (completion | {"suffix": "b"}, 400, "suffix"),
        (completion | {"best_of": 2}, 400, "best_of"),
        (completion | {"model": "plain", "seed": 1}, 400, "seed"),
        (completion | {"model": "plain", "prompt": "word " * 9, "stream": True}, 400, "prompt"),
        (chat | {"model": "plain"}, 400, "model"),
        (chat | {"model": "absent"}, 404, "model"),
        (chat | {"model": "\ud83d"}, 400, "model"),
        (chat | {"model": None}, 400, "model"),
        (chat | {"messages": None}, 400, "messages"),
        (chat | {"messages": [{"role": "king", "content": "a"}]}, 400, "messages[0].role"),
        (chat | {"messages": [{"role": "user", "content": "a", "mood": 1}]}, 400, "messages[0].mood"),
        (chat | {"temperature": float("nan")}, 400, "temperature"),
        (chat | {"store": True}, 400, "store"),
        (chat | {"stream": 1}, 400, "stream"),
        (chat | {"service_tier": ["flex"]}, 400, "service_tier"),
        (chat | {"stream_options": {"include_usage": True}}, 400, "stream_options"),
        (chat | {"top_logprobs": 2}, 400, "top_logprobs"),
        ([chat], 400, None),
    ]:
        route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        response = await gateway.http.post(route, json=body)
        error = (await response.json())["error"]
        assert (response.status, error["param"], error["type"]) == (status, param, "invalid_request_error"), error


async def test_a_body_has_limits_that_hold_while_it_is_read(gateway, monkeypatch):
    async def endless():
        while True:
            yield b" " * 65536

    monkeypatch.setattr(reading, "JSON_VALUES", 1000)
    for data, status, code in [
        (b"{", 400, "invalid_json"),
        (b"\xff", 400, "invalid_json"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, 400, "too_deep"),
        (b"[" + b"0," * 2000 + b"0]", 413, "too_large"),
        (json.dumps({"model": "[" * 200 + '\\"' + "{" * 40}).encode(), 400, "invalid_value"),
        (endless(), 413, "too_large"),
    ]:
        response = await gateway.http.post("/v1/completions", data=data, headers={"content-type": "application/json"})
        assert (response.status, (await response.json())["error"]["code"]) == (status, code)
    assert (await (await gateway.http.get("/v1/nothing")).json())["error"]["code"] == "unknown_url"


@pytest.mark.parametrize("state", ["queued", "waiting", "streaming"])
async def test_a_client_that_hangs_up_frees_its_job_which_is_billed_once(rig, gateways, state):
    await rig.start(workers=int(state != "queued"))
    gateway = await gateways()
    if state == "streaming":
        stream = await gateway.openai.chat.completions.create(**ENDLESS, stream=True)
        await anext(stream)
        await stream.close()
    else:
        request = asyncio.create_task(gateway.openai.chat.completions.create(**ENDLESS))
        await until(
            lambda: rig.engines[0].capacity().decode_tokens if rig.engines else rig.dispatcher.counts["deliveries"]
        )
        request.cancel()
    [bill] = await rig.settled()
    generated = sum(engine.capacity().decode_tokens for engine in rig.engines)
    assert (bill.status, bill.completion_tokens, bool(generated)) == ("cancelled", generated, state != "queued")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_ends_each_prompts_job_running_or_queued_and_frees_the_slot(rig, gateways, stream):
    await rig.start(worker={"slots": 1})
    create = (await gateways()).openai.completions.create

    async def read_for_ever():
        endless = {"max_tokens": 100_000, "extra_body": {"metadata": slow()}}
        async with await create(model=MODEL, prompt=["a", "b", "c"], stream=stream, **endless) as chunks:
            async for _ in chunks:
                pass

    request = asyncio.create_task(read_for_ever())
    await until(lambda: rig.engines[0].capacity().decode_tokens and rig.dispatcher.counts["deliveries"] >= 3)
    request.cancel()
    await create(model=MODEL, prompt="d", max_tokens=1)
    bills = await rig.settled()
    assert sorted(bill.status for bill in bills) == ["cancelled"] * 3 + ["ok"]
    assert sum(bill.completion_tokens for bill in bills) == rig.engines[0].capacity().decode_tokens


async def test_a_stream_that_is_dropped_before_its_headers_cancels_its_queued_job(rig, gateways):
    await rig.start(workers=0)
    request = asyncio.create_task((await gateways()).openai.chat.completions.create(**ENDLESS, stream=True))
    await until(lambda: rig.dispatcher.counts["deliveries"])
    request.cancel()
    assert [(bill.status, bill.cost_nanos) for bill in await rig.settled()] == [("cancelled", 0)]


async def test_an_unsupported_parameter_is_named_on_every_route_and_nothing_runs(rig, gateway):
    client = gateway.openai
    unknown = {"temprature": 0, "use_beam_search": True}
    for create, body, unsupported in [
        (client.chat.completions.create, {"messages": HELLO}, {"echo": True, "audio": {"voice": "ash"}, "top_a": 1}),
        (client.completions.create, {"prompt": "a"}, {"messages": HELLO, "top_logprobs": 1, "suffix": "b"}),
        (client.embeddings.create, {"input": "a"}, {"max_tokens": 1, "stream": True}),
    ]:
        for name, value in (unknown | unsupported).items():
            with pytest.raises(openai.BadRequestError) as refused:
                await create(model=MODEL, **body, extra_body={name: value})
            assert refused.value.param == name
            assert name in refused.value.body["message"]
    assert await rig.settled() == []


async def test_one_prompts_failure_ends_the_others(rig, gateways):
    await rig.start(workers=0)
    await rig.add_worker(context_tokens=200_000)
    with pytest.raises(openai.BadRequestError, match="too long"):
        await (await gateways()).openai.completions.create(
            model=MODEL, prompt=["a", "b" * 900_000], max_tokens=100_000, extra_body={"metadata": slow()}
        )
    assert sorted(bill.status for bill in await rig.settled()) == ["cancelled", "error"]


async def test_a_stream_that_fails_after_its_headers_ends_with_an_error(rig, gateways, monkeypatch):
    monkeypatch.setattr(waiting, "HEADERS_S", 0.01)
    await rig.start(workers=0)
    stream = await (await gateways()).openai.chat.completions.create(
        model=MODEL, messages=HELLO, stream=True, metadata={"fault": "error"}
    )
    await rig.add_worker()
    with pytest.raises(openai.APIError, match="The script says so"):
        await anext(stream)


async def test_a_nul_in_one_jobs_metadata_leaves_every_bill_in_place(rig, gateway):
    asked = [{}, {"user": "a\0b", "metadata": {"\0": "\0"}}, {}]
    await asyncio.gather(
        *(gateway.openai.chat.completions.create(model=MODEL, messages=HELLO, **each) for each in asked)
    )
    assert [bill.status for bill in await rig.settled()] == ["ok"] * 3


async def test_under_overload_priority_is_refused_at_once_and_the_rest_waits_or_falls_back(rig, gateways):
    await rig.start(worker={"slots": 2}, aliases={MODEL: {"fallback": ["spare"]}})
    create = (await gateways()).openai.chat.completions.create
    streams = [await create(**ENDLESS, stream=True, service_tier="priority") for _ in range(2)]
    with pytest.raises(openai.InternalServerError, match="overloaded") as refused:
        await create(model=MODEL, messages=HELLO, service_tier="priority")
    assert (refused.value.status_code, refused.value.response.headers["retry-after"]) == (503, "1")

    patient = asyncio.create_task(create(model=MODEL, messages=HELLO))
    await until(lambda: rig.dispatcher.counts["deliveries"] == 3)
    spare = await rig.add_worker("spare")

    async def falls_back():
        try:
            return await create(model=MODEL, messages=HELLO, service_tier="priority", user="hurried")
        except openai.InternalServerError:
            return None

    assert (await until(falls_back)).service_tier == "priority"
    assert "hurried" in [request.body.user for request in spare.requests]
    for stream in streams:
        await stream.close()
    assert (await patient).service_tier == "default"


async def test_a_broker_that_is_away_gets_a_503(gateway, nats_server, monkeypatch):
    monkeypatch.setattr(waiting, "BROKER_S", 0.2)
    nats_server.kill()
    with pytest.raises(openai.InternalServerError, match="broker is away"):
        await gateway.openai.chat.completions.create(model=MODEL, messages=HELLO)
