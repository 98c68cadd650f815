"""Schemas, tools and echo through OpenAI's client, on a real model whose chat template knows no tools."""

import contextlib
import json
from functools import partial

import openai
import pydantic
import pytest

from jetfarm.protocol import limits
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import TorchEngine
from tests.faults.watching import Dying
from tests.rig import MODEL

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKED = [{"role": "user", "content": "What is the weather in Paris?"}]


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: str = pydantic.Field(max_length=16)


class Trip(pydantic.BaseModel):
    to: Weather
    days: int = pydantic.Field(ge=1, le=9)


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


def as_tool(schema, **function):
    return {"tools": [{"type": "function", "function": {"name": "it", "parameters": schema, **function}}]}


@pytest.fixture(scope="module")
def engine():
    with contextlib.closing(
        TorchEngine(EngineOptions(SMOL, "float32", "cpu", speculation="off", threads=1))
    ) as started:
        yield started


async def test_a_real_model_fills_a_pydantic_model_calls_a_tool_and_reads_its_result(rig, gateways, engine):
    await rig.start(workers=0)
    await rig.add_worker(engine=engine)
    chat, shared = (await gateways()).openai.chat.completions, {"model": MODEL, "temperature": 0, "max_tokens": 48}

    trip = [{"role": "user", "content": "Plan a trip of 3 days to Paris."}]
    [parsed] = (await chat.parse(messages=trip, response_format=Trip, **shared)).choices
    assert (parsed.message.parsed.to.city, parsed.finish_reason) == ("Paris", "stop")

    shared |= {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    async with chat.stream(messages=ASKED, tool_choice="required", **shared) as stream:
        chunks = [event.chunk.choices[0] async for event in stream if event.type == "chunk"]
        [streamed] = (await stream.get_final_completion()).choices
    [call] = streamed.message.tool_calls
    assert (call.function.parsed_arguments, streamed.finish_reason) == (Weather(city="Paris"), "tool_calls")
    first, *rest = [each for chunk in chunks for each in chunk.delta.tool_calls or ()]
    assert (first.id, first.type, first.function.name) == (call.id, "function", "Weather")
    assert {(each.index, each.id, each.function.name) for each in rest} <= {(0, None, None)}

    [whole] = (await chat.create(messages=ASKED, tool_choice="required", **shared)).choices
    [same] = whole.message.tool_calls
    assert (whole.message.content, same.id, same.function.arguments) == (None, call.id, call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Paris."}
    shared |= {"max_tokens": 24, "tool_choice": "none"}
    [answer] = (await chat.create(messages=[*ASKED, streamed.message, result], **shared)).choices
    assert ("17" in answer.message.content, answer.message.tool_calls) == (True, None), answer

    unique = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    tools = [*as_tool({}, name="other")["tools"], *as_tool(unique, name="tag", strict=True)["tools"]]
    for asked, param, place in [
        (as_format(unique), "response_format", "in"),
        (as_format(unique) | as_tool({}), "response_format", "in"),
        (as_format({}) | {"tools": tools}, "tools", "of tag in"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            await chat.create(model=MODEL, messages=ASKED, **asked)
        message = f'The schema {place} `{param}` cannot be followed: Unsupported keywords: ["uniqueItems"].'
        assert (refusal.value.param, refusal.value.body["message"]) == (param, message)


async def moved(rig, engine, create, is_last):
    """The choices of a stream whose worker dies once it has logged the last chunk."""
    first = Dying(engine, is_last)
    await rig.add_worker(engine=first)
    stream = await create(stream=True)
    chunks = [await anext(stream)]
    await first.finished.wait()
    await rig.kill(first.worker)
    await rig.add_worker(engine=engine)
    return [chunk.choices[0] for chunk in chunks + [chunk async for chunk in stream]]


async def test_a_stream_outlives_its_worker_in_the_middle_of_a_call(rig, gateways, engine):
    await rig.start(workers=0, worker={"lease_s": 2}, streams={"ack_wait_s": 3600})
    asked = {"tools": [openai.pydantic_function_tool(Weather)], "tool_choice": "required", "parallel_tool_calls": False}
    create = partial((await gateways()).openai.chat.completions.create, model=MODEL, messages=ASKED, seed=1, **asked)
    choices = await moved(rig, engine, create, lambda chunk: any(call.arguments for call in chunk.tool_calls))
    [call] = (await create()).choices[0].message.tool_calls
    first, *rest = pieces = [piece for choice in choices for piece in choice.delta.tool_calls or ()]
    assert (first.id, {piece.id for piece in rest}, choices[-1].finish_reason) == (call.id, {None}, "tool_calls")
    assert "".join(piece.function.arguments for piece in pieces) == call.function.arguments


async def test_an_echo_is_streamed_before_its_answers_and_once_across_a_workers_death(rig, gateways, engine):
    await rig.start(workers=0, worker={"lease_s": 2}, streams={"ack_wait_s": 3600})
    asked = {"prompt": "1, 2, 3,", "echo": True, "logprobs": 0, "n": 2, "max_tokens": 6, "temperature": 0}
    create = partial((await gateways()).openai.completions.create, model=MODEL, **asked)
    choices = await moved(rig, engine, create, lambda _: True)
    for whole in (await create()).choices:
        own = [choice for choice in choices if choice.index == whole.index]
        assert (len(own) > 1, "".join(choice.text for choice in own)) == (True, whole.text)
        assert [offset for choice in own for offset in choice.logprobs.text_offset] == whole.logprobs.text_offset


async def test_a_wrong_schema_or_tool_is_a_400_that_names_its_field(gateway):
    deep = json.loads('{"items":' * limits.SCHEMA_DEPTH + "{}" + "}" * limits.SCHEMA_DEPTH)
    large = {"description": "x" * limits.SCHEMA_CHARS}
    tool = as_tool({})
    cases = [
        *((as_format(schema), "response_format.json_schema.schema") for schema in (deep, large, [])),
        *((as_tool(schema), "tools[0].function.parameters") for schema in (deep, large, 3)),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        (as_tool({}, name="two words"), "tools[0].function.name"),
        ({"tools": tool["tools"] * 2}, "tools"),
        ({"tools": tool["tools"] * (limits.TOOLS + 1)}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "it"}}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        (tool | {"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        (tool | {"min_tokens": 1}, "min_tokens"),
        ({"messages": [{"role": "tool", "content": "3"}]}, "messages[0].tool_call_id"),
        ({"functions": [{"name": "it"}]}, "functions"),
    ]
    params = []
    for asked, _ in cases:
        with pytest.raises(openai.BadRequestError) as refusal:
            await gateway.openai.chat.completions.create(model=MODEL, messages=ASKED, extra_body=asked)
        params.append(refusal.value.param)
    assert params == [param for _, param in cases]
