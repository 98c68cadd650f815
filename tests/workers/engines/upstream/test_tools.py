"""Tools, schemas and echo: what is forwarded, and the ways in which providers spell their calls."""

import pytest

from jetfarm.protocol.results import Choice, ToolCall
from jetfarm.protocol.transcript import Transcript
from tests.workers.engines.upstream.fake import ENDING, USAGE, delta, stream, whole

SCHEMA = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA, "strict": True}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SCHEMA}}
CALLS = [ToolCall(0, "a", "add", '{"z": 1}'), ToolCall(1, "b", "add", "{}")]


def call(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def piece(*fields):
    return {"choices": [{"index": 0, "delta": {"tool_calls": [call(*fields)]}}]}


def choice_of(reply):
    assert reply.last.error is None
    transcript = Transcript()
    transcript.add(reply.chunks)
    return transcript.choices()[0]


async def test_tools_schemas_and_earlier_calls_are_sent_as_they_came(connect, fake):
    made = {"id": "a", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    asked = {
        "messages": [
            {"role": "assistant", "content": None, "tool_calls": [made]},
            {"role": "tool", "content": "3", "tool_call_id": "a"},
        ],
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "parallel_tool_calls": False,
        "response_format": FORMAT,
    }
    await (await connect(dialect="openai")).ask(**asked)
    sent = fake.posts[-1]
    assert {name: sent[name] for name in asked} == asked
    assert list(sent["tools"][0]["function"]["parameters"]["properties"]) == ["z", "a"]


@pytest.mark.parametrize(
    "pieces",
    [
        [(0, "a", "add", ""), (0, None, None, '{"z"'), (0, None, None, ": 1}"), (1, "b", "add", "{}")],
        [(None, "a", "add", '{"z": 1}'), (None, "b", "add")],
        [(3, "a", "a"), (3, None, "dd"), (3, "a", "add", '{"z"'), (5, "b", "add", "{}"), (3, None, None, ": 1}")],
    ],
    ids=["in turn", "unnumbered", "interleaved"],
)
async def test_streamed_calls_come_one_after_another_and_each_opens_with_its_name(connect, fake, pieces):
    fake.script("Count", stream(*(piece(*each) for each in pieces), *ENDING))
    reply = await (await connect(dialect="openai")).ask(tools=TOOLS, stream=True)
    choice, order = choice_of(reply), [each.index for chunk in reply.chunks for each in chunk.tool_calls]
    assert (choice.tool_calls, choice.finish_reason, order) == (CALLS, "tool_calls", sorted(order))


async def test_a_whole_answers_calls_are_read_and_given_ids_if_they_have_none(connect, fake):
    message = {"content": None, "tool_calls": [call(name="add", arguments="{}")] * 2}
    fake.script("Count", whole({"choices": [{"message": message, "finish_reason": "tool_calls"}], "usage": USAGE}))
    choice = choice_of(await (await connect(dialect="openai")).ask(tools=TOOLS))
    assert [(each.name, each.arguments) for each in choice.tool_calls] == [("add", "{}")] * 2
    assert len({each.id for each in choice.tool_calls} - {""}) == 2


async def test_a_stream_that_lost_its_worker_in_a_call_is_not_begun_again(connect):
    resume = [Choice(0, "", [], tool_calls=CALLS[:1])]
    assert (await (await connect(dialect="openai")).ask(tools=TOOLS, resume=resume)).last.error.code == "interrupted"


async def test_a_provider_that_ignores_a_schema_or_a_forced_call_fails_the_job(connect, fake):
    driver = await connect(dialect="openai")
    for name, asked in {"response_format": FORMAT, "tool_choice": "required"}.items():
        error = (await driver.ask(tools=TOOLS, **{name: asked})).last.error
        assert (error.code, f"`{name}`" in error.message) == ("unsupported_feature", True)
    fake.script("Count", stream(delta('{"z"'), delta(": 1}"), *ENDING))
    assert choice_of(await driver.ask(response_format=FORMAT)).text == '{"z": 1}'


@pytest.mark.parametrize("streamed", [False, True])
async def test_groq_is_asked_for_json_whole_since_it_refuses_to_stream_it(connect, fake, streamed):
    fake.script("Count", whole({"choices": [{"message": {"content": "{}"}, "finish_reason": "stop"}], "usage": USAGE}))
    reply = await (await connect(dialect="groq")).ask(response_format=FORMAT, stream=streamed)
    sent = fake.posts[-1]
    assert (choice_of(reply).text, sent["stream"], "stream_options" in sent) == ("{}", False, False)


async def test_echo_takes_a_request_of_its_own_only_for_what_we_cannot_know(connect, fake):
    driver = await connect(dialect="openai", kinds=("completion",))
    fake.posts.clear()
    choice = choice_of(await driver.ask(kind="completion", echo=True))
    assert (choice.echo.text, choice.text, len(fake.posts)) == ("Count", "One two three", 1)

    scores = {"tokens": ["Co", "unt"], "token_logprobs": [None, -2.0], "top_logprobs": [None, {"w": -1.0, "unt": -2.0}]}
    fake.script("Count", whole({"choices": [{"text": "Count", "logprobs": scores}], "usage": USAGE}))
    reply = await driver.ask(kind="completion", echo=True, logprobs=1, max_tokens=0)
    told = [(each.token, each.logprob, [top.token for top in each.top]) for each in choice_of(reply).echo.logprobs]
    assert told == [("Co", 0.0, []), ("unt", -2.0, ["w"])]
    assert (choice_of(reply).finish_reason, reply.last.prompt_tokens, reply.last.completion_tokens) == ("length", 11, 0)
