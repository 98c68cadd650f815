"""What is sent for a job, and what is made of the answer."""

import asyncio
import base64
import json
import struct
import subprocess
import sys

import pytest

from jetfarm.protocol.results import Choice
from jetfarm.workers.engines.upstream import wire
from jetfarm.workers.engines.upstream.dialects import dialect_for
from tests.workers.engines.upstream.fake import (
    ENDING,
    MODEL,
    USAGE,
    WORDS,
    delta,
    error,
    job,
    stream,
    whole,
)


def counts(reply):
    return reply.last.prompt_tokens, reply.last.cached_tokens, reply.last.completion_tokens


async def test_a_streamed_job_gets_each_piece_and_another_gets_only_the_end(connect):
    driver = await connect()
    streamed, plain = await driver.run(job(stream=True), job())
    assert [chunk.text for chunk in streamed.chunks] == [*WORDS, ""]
    assert [(chunk.text, chunk.finish_reason) for chunk in plain.chunks] == [("One two three", "stop")]
    assert len(plain.outputs) == 1
    assert counts(streamed) == counts(plain) == (11, 0, 7)
    capacity = driver.capacity()
    assert (capacity.prefill_tokens, capacity.decode_tokens) == (22, 14)
    assert 0 < streamed.last.busy_s + plain.last.busy_s == pytest.approx(capacity.busy_s)


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        ("openai", {"max_completion_tokens": 9}),
        ("anthropic", {"max_tokens": 9}),
        ("groq", {"max_completion_tokens": 9, "temperature": 1, "top_p": 1}),
        ("generic", {"max_tokens": 9, "temperature": 1, "top_p": 1}),
    ],
)
async def test_each_dialect_gets_its_own_parameters_and_no_others(connect, fake, dialect, expected):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be"}]}, {"role": "user", "content": "Go"}]
    await (await connect(dialect=dialect)).ask(messages=messages, max_tokens=9, user="ann", metadata={"a": "b"})
    sent = fake.posts[-1]
    assert sent.pop("messages")[0] == {"role": "developer" if dialect == "openai" else "system", "content": "Be"}
    assert ("prompt_cache_key" in sent) == (dialect == "openai")
    sent.pop("prompt_cache_key", None)
    assert sent == {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}, **expected}


async def test_a_rerank_is_refused_by_its_kind(connect):
    reply = await (await connect()).ask(kind="rerank", query="a", documents=["b"])
    assert (reply.last.error.code, "no rerank jobs" in reply.last.error.message) == ("unsupported_kind", True)


async def test_vllm_is_known_by_its_list_and_gets_every_default_spelled_out(connect, fake):
    fake.listing = whole({"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": 64}]})
    driver = await connect(kinds=("chat",))
    assert driver.capacity().context_tokens == 64
    await driver.ask(seed=-1)
    neutral = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    assert neutral.items() <= fake.posts[-1].items()
    assert fake.posts[-1]["seed"] != -1


async def test_an_answer_cut_short_by_a_server_that_lowered_max_tokens_is_an_error(connect, fake):
    fake.script("Long", stream(delta("On and on", "length") | {"usage": USAGE}))
    driver = await connect(context_tokens=64)
    assert (await driver.ask("Long", max_tokens=53)).last.error is None
    assert (await driver.ask("Long", max_tokens=54)).last.error.code == "context_length_exceeded"
    assert (await driver.ask("Short", max_tokens=54)).last.error is None


def test_a_provider_is_known_by_its_host():
    hosts = {
        "api.openai.com": "openai",
        "eu.api.openai.com": "openai",
        "api.groq.com": "groq",
        "xapi.groq.com": "generic",
    }
    assert {host: dialect_for("auto", host).name for host in hosts} == hosts


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "`n`"),
        ({"seed": 1}, "`seed`"),
        ({"temperature": 1.5}, "`high_temperature`"),
        ({"logprobs": True}, "`logprobs`"),
        ({"truncate": True}, "`truncate`"),
        ({"messages": [{"role": "user", "content": "a", "name": "ann"}]}, "`message_names`"),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "system", "content": "b"}]}, "`late_system`"),
        ({"kind": "embed"}, "no embed jobs"),
    ],
)
async def test_what_anthropic_would_ignore_is_refused_by_name_and_never_sent(connect, fake, fields, named):
    driver = await connect(dialect="anthropic")
    fake.posts.clear()
    refusal = (await driver.ask(**fields)).last.error
    assert refusal.code.startswith("unsupported_")
    assert named in refusal.message
    assert not fake.posts


@pytest.mark.parametrize(
    ("settings", "field", "cached"),
    [
        ({"dialect": "vllm", "kinds": ("chat",)}, "cache_salt", 8),
        ({"dialect": "fireworks"}, "prompt_cache_isolation_key", 8),
        ({"dialect": "openai"}, "prompt_cache_key", 0),
        ({"dialect": "openai", "share_cache_hits": True}, "prompt_cache_key", 8),
    ],
)
async def test_cache_hits_are_told_only_where_they_are_the_tenants_own(connect, fake, settings, field, cached):
    driver = await connect(**settings)
    for tenant in ("acme", "acme", "globex"):
        assert (await driver.ask(tenant=tenant)).last.cached_tokens == cached
    first, again, other = (sent[field] for sent in fake.posts[-3:])
    assert first == again != other
    assert "acme" not in first


async def test_a_stop_string_that_the_provider_cannot_take_is_applied_here(connect, fake):
    fake.script("Count", stream(delta("a\n"), delta("b\n"), delta("\nc"), asyncio.Event()))
    reply = await (await connect(dialect="anthropic")).ask(stop=["\n\n", "END"], stream=True)
    assert fake.posts[-1]["stop"] == ["END"]
    assert [(chunk.text, chunk.finish_reason) for chunk in reply.chunks] == [("a", None), ("\nb", None), ("", "stop")]
    await fake.abandoned.wait()


async def test_text_held_for_a_fifth_stop_string_is_released_at_the_end(connect, fake):
    reply = await (await connect()).ask(stop=["1", "2", "3", "4", "three!"])
    assert fake.posts[-1]["stop"] == ["1", "2", "3", "4"]
    assert reply.text() == "One two three"


async def test_choices_and_logprobs_are_kept_apart(connect, fake):
    top = [{"token": "b", "logprob": -3.0}, {"token": "x", "logprob": -0.5}]
    told = {"content": [{"token": "b", "logprob": -3.0, "top_logprobs": top}]}
    fake.script("Count", stream(delta("b", "length", 1, logprobs=told), delta("a", "eos", 0, logprobs=told)))
    reply = await (await connect(dialect="openai")).ask(n=2, logprobs=True, top_logprobs=1)
    assert [(each.index, each.text, each.finish_reason) for each in reply.chunks] == [
        (0, "a", "stop"),
        (1, "b", "length"),
    ]
    [entry] = reply.chunks[1].logprobs
    assert (entry.token, entry.logprob, [other.token for other in entry.top]) == ("b", -3.0, ["x"])


@pytest.mark.parametrize(
    ("fields", "code"),
    [({"logprobs": True}, "unsupported_feature"), ({"n": 2}, "provider_error")],
)
async def test_a_declared_feature_that_the_server_ignores_fails_the_job(connect, fields, code):
    assert (await (await connect(features=("logprobs", "n"))).ask(**fields)).last.error.code == code


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([delta("Hi", "stop") | {"x_groq": {"usage": USAGE}}], (11, 0, 7)),
        ([delta("Hi", "eos", logprobs=-0.1) | {"usage": USAGE}], (11, 0, 7)),
        ([delta("Hi", "stop") | {"usage": USAGE | {"total_tokens": 50}}], (11, 0, 39)),  # reasoning, counted apart
        ([{"choices": [{"delta": {"reasoning_content": "Let me think"}}]}, delta("Hi", "stop")], (6, 0, 4)),
    ],
)
async def test_usage_is_found_wherever_it_is_put_or_else_estimated(connect, fake, events, expected):
    fake.script("Count", stream(*events))
    reply = await (await connect()).ask()
    assert (reply.text(), counts(reply)) == ("Hi", expected)


async def test_a_server_that_refuses_stream_options_is_asked_without_and_then_for_whole_answers(connect, fake):
    message = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}], "usage": USAGE}
    fake.script("Count", error(422, "Extra input: stream_options"), stream(delta("Hi", "stop")), whole(message))
    driver = await connect()
    assert [counts(await driver.ask()) for _ in range(2)] == [(6, 0, 1), (11, 0, 7)]
    assert [(sent["stream"], "stream_options" in sent) for sent in fake.posts] == [
        (True, True),
        (True, False),
        (False, False),
    ]


@pytest.mark.parametrize(
    "events",
    [
        [delta("Well"), delta(finish="content_filter")],
        [{"choices": [{"delta": {"refusal": "I cannot."}}]}, *ENDING],
    ],
)
async def test_a_filtered_answer_is_an_error_and_is_not_tried_again(connect, fake, events):
    fake.script("Count", stream(*events))
    assert (await (await connect()).ask()).last.error.code == "content_filtered"
    assert len(fake.posts) == 1


async def test_vectors_come_back_in_the_order_of_their_inputs(connect, fake):
    packed = base64.b64encode(struct.pack("<2f", 0.5, -1)).decode()
    fake.usual = whole({"data": [{"index": 1, "embedding": packed}, {"index": 0, "embedding": [3, 4]}], "usage": USAGE})
    driver = await connect(dialect="openai", kinds=("embed",))
    reply = await driver.ask(["a", "b"], kind="embed")
    assert (reply.last.embeddings, reply.last.prompt_tokens) == ([[3, 4], [0.5, -1]], 11)
    assert "`dimensions`" in (await driver.ask(["a", "b"], kind="embed", dimensions=1)).last.error.message


async def test_an_abort_closes_the_request_and_keeps_the_text_at_an_estimate(connect, fake):
    fake.script("Count", stream(delta("Twelve bytes"), asyncio.Event()))
    driver = await connect(concurrency=1)
    running, waiting = driver.submit(job(stream=True), job("Later"))
    await driver.heard(running, done=False)
    for request in (waiting, running, running):
        driver.engine.abort(request.id)
    reply = await driver.heard(running)
    assert (reply.last.aborted, reply.text(), counts(reply)) == (True, "Twelve bytes", (6, 0, 3))
    assert reply.chunks[-1].finish_reason == "cancelled"
    assert counts(await driver.heard(waiting)) == (0, 0, 0)
    await fake.abandoned.wait()
    assert (await driver.ask("Next")).text() == "One two three"
    assert fake.prompts == ["Count", "Next"]


async def test_another_workers_stream_cannot_be_continued_unless_it_was_whole(connect, fake):
    driver = await connect()
    broken = (await driver.ask(stream=True, resume=[Choice(0, "One", [5])])).last
    assert (broken.error.code, broken.error.retryable) == ("interrupted", True)
    finished = await driver.ask(stream=True, resume=[Choice(0, "One", [], "stop")])
    assert (finished.last.error, finished.chunks, fake.posts) == (None, [], [])


async def test_broken_unicode_fails_that_job_alone(connect):
    bad, good = await (await connect()).run(job("\ud800"), job())
    assert (bad.last.error.code, good.last.error) == ("invalid_job", None)


def test_events_are_the_same_wherever_their_bytes_are_cut():
    data = ': ping\r\n\r\nid: 1\r\ndata: {"a":\r\ndata:"é"}\r\n\r\ndata: [DONE]\n\n'.encode()
    for cut in range(len(data)):
        splitter = wire.EventSplitter()
        first, last = [*splitter.feed(data[:cut]), *splitter.feed(data[cut:])]
        assert (json.loads(first), last) == ({"a": "é"}, b"[DONE]")


def test_the_engine_imports_no_tensor_library():
    code = "import sys, jetfarm.workers.engines.upstream.engine; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
