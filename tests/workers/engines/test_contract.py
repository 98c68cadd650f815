"""What the worker may rely on from every engine, each on the kinds and features that it says it serves."""

import contextlib
import json
import math
import secrets
from collections import Counter

import jsonschema
import pytest
import torch
import transformers

from jetfarm.config import ProviderSettings
from jetfarm.protocol.features import FEATURES
from jetfarm.protocol.results import Choice, Echo
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import TorchEngine, start_engine
from jetfarm.workers.engines.upstream.engine import UpstreamEngine
from tests.workers.engines.driving import ask, collect, join, request, run
from tests.workers.engines.vllm_server import EMBEDDER, SLOTS, vllm_server

ON_VLLM = [pytest.param(name, marks=pytest.mark.vllm) for name in ("vllm", "upstream")]
HELLO = [{"role": "system", "content": "The answer is yes or no."}, {"role": "user", "content": "Is the dog lazy?"}]
FOX = "The quick brown fox jumps over the lazy dog, and then the farm runs every job to its end. "
ENDLESS = {"prompt": FOX, "max_tokens": 2000, "min_tokens": 2000, "temperature": 1}
PET = {
    "type": "object",
    "properties": {"pet": {"enum": ["fox", "dog", "héron"]}, "lazy": {"type": "boolean"}},
    "required": ["pet", "lazy"],
    "additionalProperties": False,
}
AS_PET = {"response_format": {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET, "strict": True}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PET, "strict": True}} for name in ("feed", "walk")
]
WALK = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "walk"}}}


@contextlib.contextmanager
def forwarding(model):
    flags = ["--generation-config=auto", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    with vllm_server(model, *flags) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTRACT_KEY", server.key)
        settings = ProviderSettings(url=server.url, key_env="CONTRACT_KEY")
        with contextlib.closing(UpstreamEngine(model, settings)) as engine:
            yield engine


@pytest.fixture(scope="module", params=["torch", *ON_VLLM])
def engine(request, shared_model):
    if request.param == "vllm":
        yield request.getfixturevalue("vllm_engine")
    elif request.param == "upstream":
        with forwarding(shared_model) as started:
            yield started
    else:
        with contextlib.closing(TorchEngine(EngineOptions(shared_model, "float32", "cpu", slots=SLOTS))) as started:
            yield started


@pytest.fixture(scope="module", params=["torch", *ON_VLLM])
def embedder(request):
    if request.param == "vllm":
        yield request.getfixturevalue("vllm_embedder")
    elif request.param == "upstream":
        with forwarding(EMBEDDER) as started:
            yield started
    else:
        with contextlib.closing(start_engine(EngineOptions(EMBEDDER, slots=SLOTS))) as started:
            yield started


@pytest.fixture
def reference(shared_reference):
    return shared_reference


@pytest.fixture
def words(reference):
    """A bias towards whole words, so that an answer's text tells its tokens on an engine that reports none."""
    return {str(reference.tokenizer.encode(word)[0]): 100 for word in (" fox", " dog", " farm", " job", " the")}


def tells_tokens(engine):
    return not isinstance(engine, UpstreamEngine)


def need(engine, feature):
    if feature not in engine.capacity().features:
        pytest.skip(f"it does not offer {feature}")


def generated(reply):
    return sum(len(chunk.token_ids) for chunk in reply.chunks) or reply.last.completion_tokens


def greedy(reference, prompt, count, bias=None):
    """Transformers' tokens, and their logprobs."""
    tokens = []
    while len(tokens) < count and reference.tokenizer.eos_token_id not in tokens:
        logits = reference.logits(prompt + tokens, [0])[0].clone()
        for token, value in (bias or {}).items():
            logits[int(token)] += value
        tokens.append(int(logits.argmax()))
    return tokens, reference.logprobs(prompt, tokens)


def scores(reference, prompt, choices):
    context = reference.tokenizer.encode(prompt)
    endings = [reference.tokenizer.encode(prompt + choice)[len(context) :] for choice in choices]
    return [pytest.approx(sum(reference.logprobs(context, each)), abs=1e-3 * len(each)) for each in endings]


def test_it_says_what_it_serves(engine):
    capacity = engine.capacity()
    assert set(capacity.kinds) == {"chat", "completion", "score"}
    assert capacity.features <= FEATURES
    assert capacity.context_tokens == 2048
    assert capacity.slots > 0
    assert capacity.kv_tokens >= capacity.context_tokens
    assert not capacity.paused


@pytest.mark.parametrize("kind", ["chat", "completion", "token_ids"])
async def test_greedy_answers_and_their_logprobs_are_those_of_transformers(kind, engine, reference):
    if kind == "chat":
        prompt = reference.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
        body = {"messages": HELLO, "logprobs": True, "top_logprobs": 3}
    else:
        prompt = reference.tokenizer.encode(FOX)
        body = {"prompt": FOX if kind == "completion" else prompt, "logprobs": 3}
    reply = await ask(engine, max_tokens=12, **body)
    tokens, logprobs = greedy(reference, prompt, 12)
    assert (reply.last.prompt_tokens, generated(reply), reply.choice.finish_reason) == (len(prompt), 12, "length")
    assert [entry.logprob for entry in reply.choice.logprobs] == pytest.approx(logprobs, abs=1e-3)
    best = reference.logits(prompt, tokens).log_softmax(-1).topk(3).values.tolist()
    if tells_tokens(engine):
        assert reply.choice.token_ids == tokens
    if tells_tokens(engine) or kind == "chat":  # OpenAI's completions key alternatives by text, which may collide
        for entry, expected in zip(reply.choice.logprobs, best, strict=True):
            assert [other.logprob for other in entry.top] == pytest.approx(expected, abs=1e-3)


async def test_a_stream_comes_in_pieces_that_join_to_the_answer(engine, reference, words):
    body = {"prompt": FOX, "max_tokens": 60, "logit_bias": words}
    streamed, whole = await run(engine, request(stream=True, **body), request(**body))
    tokens, _ = greedy(reference, reference.tokenizer.encode(FOX), 60, words)
    assert streamed.choice == whole.choice
    assert whole.choice.text == reference.tokenizer.decode(tokens)
    assert len(whole.outputs) == 1 < len(streamed.outputs)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stop_string_ends_the_answer_and_never_shows(stream, engine, words):
    body = {"prompt": FOX, "max_tokens": 24, "logit_bias": words, "stream": stream}
    text = (await ask(engine, **body)).choice.text
    stop = text[21:30]  # across tokens
    reply = await ask(engine, stop=["never", stop], **body)
    assert (reply.choice.text, reply.choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert generated(reply) < 24


async def test_an_end_token_ends_the_answer_but_not_before_min_tokens(engine, reference):
    body = {"prompt": FOX, "max_tokens": 20, "logit_bias": {reference.tokenizer.eos_token_id: 100}}
    at_once, later = await run(engine, request(**body), request(min_tokens=5, **body))
    assert (at_once.choice.text, at_once.choice.finish_reason, generated(at_once)) == ("", "stop", 1)
    assert (later.choice.finish_reason, generated(later)) == ("stop", 6)


async def test_choices_differ_follow_their_seed_and_are_charged_one_prompt(engine, reference):
    body = {"prompt": FOX, "max_tokens": 12, "min_tokens": 12, "temperature": 1.5, "n": 3}
    replies = await run(
        engine, request(seed=-1, **body), request(seed=-1, stream=True, **body), request(seed=7, **body)
    )
    first, again, other = ([join(reply.chunks, index).text for index in range(3)] for reply in replies)
    assert first == again
    assert len({*first, *other}) == 6
    assert (replies[0].last.prompt_tokens, generated(replies[0])) == (len(reference.tokenizer.encode(FOX)), 36)


async def test_sampling_has_openais_defaults_and_not_the_models(engine, reference):
    reply = await ask(engine, prompt=FOX, max_tokens=1, n=128, temperature=None, logprobs=0, seed=3)
    drawn = [join(reply.chunks, index).logprobs[0].logprob for index in range(128)]
    logprobs = reference.logits(reference.tokenizer.encode(FOX), [0])[0].log_softmax(-1)
    mean = (logprobs.exp() * logprobs).sum()
    deviation = (logprobs.exp() * (logprobs - mean) ** 2).sum().sqrt()
    assert sum(drawn) / 128 == pytest.approx(float(mean), abs=4 * float(deviation) / math.sqrt(128))
    assert generated(await ask(engine, prompt=FOX, min_tokens=16)) == 16


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0}, {"top_p": 0.001}, {"min_p": 1}], ids=str)
async def test_the_narrowest_filters_leave_the_greedy_answer(narrowing, engine):
    body = {"prompt": FOX, "max_tokens": 8}
    narrowed, plain = await run(engine, request(temperature=2, **narrowing, **body), request(**body))
    assert narrowed.choice == plain.choice


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
async def test_a_penalty_lessens_repeats(penalty, engine, words):
    body = {"prompt": "A question", "max_tokens": 12, "logit_bias": words}
    plain, penalised = await run(engine, request(**body), request(**body, **{penalty: 2}))
    [(_, most)], [(_, fewer)] = (Counter(each.choice.text.split()).most_common(1) for each in (plain, penalised))
    assert fewer < most


async def test_scores_are_those_of_transformers_also_from_the_cache(engine, reference):
    tenant, prompt = secrets.token_hex(4), (FOX * 4).rstrip()
    choices = [" the", " the lazy dog", " " + FOX * 3, " no"]
    context = len(reference.tokenizer.encode(prompt))
    for _ in range(2):  # the second time, the cache holds the long choice too
        reply = await ask(engine, tenant=tenant, prompt=prompt, choices=choices)
        assert reply.last.scores == scores(reference, prompt, choices)
        own = sum(len(reference.tokenizer.encode(prompt + choice)) - context for choice in choices)
        assert (reply.last.prompt_tokens, sum(reply.last.score_tokens)) == (context + own, own)
    if tells_tokens(engine):
        assert 0 < reply.last.cached_tokens <= context


async def test_a_chats_choices_are_scored_as_the_start_of_its_answer(engine, reference):
    choices = ["The answer is yes", " no", "\n\nfootball"]
    scored = await ask(engine, messages=HELLO, choices=choices)
    context = reference.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    answers = [reference.tokenizer.encode(choice) for choice in choices]
    assert scored.last.scores == [pytest.approx(sum(reference.logprobs(context, each)), abs=1e-3) for each in answers]
    assert scored.last.score_tokens == [len(each) for each in answers]
    assert scored.last.prompt_tokens == len(context) + sum(map(len, answers))


async def test_trailing_space_and_merges_are_split_as_on_every_engine(engine, reference):
    spaced, merged = await run(
        engine, request(prompt="The quick ", choices=["brown fox"]), request(prompt="foot", choices=["ball"])
    )
    assert spaced.last.scores == scores(reference, "The quick", [" brown fox"])
    foot, ball = (reference.tokenizer.encode(text) for text in ("foot", "ball"))
    assert merged.last.scores == [pytest.approx(sum(reference.logprobs(foot, ball)), abs=1e-3)]


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
async def test_echo_has_transformers_scores_whatever_the_sampling_and_the_cache(max_tokens, engine, reference):
    need(engine, "echo")
    text, tenant = FOX * 2, secrets.token_hex(4)
    prompt, asked = reference.tokenizer.encode(text), {"echo": True, "logprobs": 2, "max_tokens": max_tokens}
    await ask(engine, prompt=text, tenant=tenant, max_tokens=1)  # which caches the prompt, but not its scores
    sampled = {"temperature": 0.5, "top_k": 1, "repetition_penalty": 2, "logit_bias": {str(prompt[3]): 50}, "n": 2}
    for sampling in ({}, sampled, {"stream": True}):
        reply = await ask(engine, prompt=text, tenant=tenant, min_tokens=max_tokens, **asked, **sampling)
        choices = [join(reply.chunks, index) for index in range(sampling.get("n", 1))]
        echo = reply.choice.echo
        assert echo.text == "".join(entry.token for entry in echo.logprobs) == text
        scores = [entry.logprob for entry in echo.logprobs[1:]]
        assert scores == pytest.approx(reference.logprobs(prompt[:1], prompt[1:]), abs=1e-3)
        if tells_tokens(engine):
            reference.check_echo(prompt, echo, 2)
        assert {(choice.finish_reason, len(choice.logprobs or ())) for choice in choices} == {("length", max_tokens)}
        assert (reply.last.prompt_tokens, generated(reply)) == (len(prompt), max_tokens * len(choices))


async def test_echo_spells_token_ids_and_leaves_the_answer_alone(engine, reference, words):
    need(engine, "echo")
    asked = {"prompt": reference.tokenizer.encode(FOX), "logit_bias": words}
    plain, echoed, silent = await run(
        engine,
        request(max_tokens=4, **asked),
        request(max_tokens=4, echo=True, **asked),
        request(max_tokens=0, echo=True, **asked),
    )
    assert (plain.choice.echo, echoed.choice.echo, silent.choice.echo) == (None, Echo(FOX), Echo(FOX))
    assert (echoed.choice.text, silent.choice.text) == (plain.choice.text, "")
    assert silent.last.prompt_tokens == plain.last.prompt_tokens


async def test_a_resumed_job_echoes_its_prompt_only_if_the_log_lacks_it(engine, reference):
    need(engine, "echo")
    if not tells_tokens(engine):
        pytest.skip("it resumes nothing")
    prompt = reference.tokenizer.encode(FOX)
    asked = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 4, "min_tokens": 4, "n": 2, "stream": True}
    whole = (await ask(engine, **asked)).choice
    begun = whole.token_ids[:1]
    logged = await ask(engine, resume=[Choice(0, "", begun, echo=whole.echo)], **asked)
    assert not any(chunk.echo for chunk in logged.chunks)
    assert [token for chunk in logged.chunks if not chunk.index for token in chunk.token_ids] == whole.token_ids[1:]
    reference.check_echo(prompt, (await ask(engine, resume=[Choice(1, "", begun)], **asked)).choice.echo, 1)


async def test_a_tenant_hits_its_own_cache_and_nobody_elses(engine):
    ours, theirs = secrets.token_hex(4), secrets.token_hex(4)
    replies = [await ask(engine, tenant=tenant, prompt=FOX * 6, max_tokens=2) for tenant in (ours, ours, theirs)]
    first, again, other = (reply.last for reply in replies)
    assert first.cached_tokens == other.cached_tokens == 0
    assert again.prompt_tokens / 2 < again.cached_tokens <= again.prompt_tokens
    assert replies[0].choice == replies[1].choice == replies[2].choice


async def test_a_bad_job_fails_alone(engine):
    good, *bad = await run(
        engine,
        request(prompt=FOX, max_tokens=4),
        request(prompt=FOX * 200, max_tokens=4),
        request(prompt=FOX, max_tokens=2048),  # never clamped
        request(prompt=[10**6]),
        request(prompt=FOX, logit_bias={10**6: 1}),
        request(prompt=FOX, choices=["yes", ""]),
        request(input="a kind that it does not serve"),
    )
    assert generated(good) == 4
    codes = ["context_length_exceeded"] * 2 + ["invalid_job"] * 3 + ["unsupported_kind"]
    assert [(reply.last.error.code, reply.last.error.retryable) for reply in bad] == [(code, False) for code in codes]


async def test_truncate_cuts_the_prompt_to_fit(engine):
    need(engine, "truncate")
    answer, score = await run(
        engine,
        request(prompt=FOX * 200, max_tokens=4, min_tokens=4, truncate=True),
        request(prompt=FOX * 200, choices=["the lazy dog"], truncate=True),
    )
    assert (answer.last.prompt_tokens, generated(answer)) == (2044, 4)
    assert (score.last.prompt_tokens, len(score.last.scores)) == (2048, 1)


async def test_an_aborted_job_keeps_what_it_generated_and_costs_no_other(engine):
    doomed, other = request(stream=True, **ENDLESS), request(prompt=FOX, max_tokens=30, min_tokens=30)
    engine.submit([doomed, other])
    outputs = []
    while not any(output.request_id == doomed.id for output in outputs):
        outputs += await engine.outputs()
    for request_id in (doomed.id, doomed.id, -5):
        engine.abort(request_id)
    cut, whole = await collect(engine, [doomed, other], outputs)
    assert (cut.last.aborted, cut.choice.finish_reason) == (True, "cancelled")
    assert 0 < generated(cut) < 2000
    assert cut.last.prompt_tokens > 0
    assert (whole.last.aborted, generated(whole)) == (False, 30)


async def test_a_job_aborted_as_it_arrives_still_ends_once(engine):
    doomed = request(**ENDLESS)
    engine.submit([doomed])
    engine.abort(doomed.id)
    [reply] = await collect(engine, [doomed])
    assert reply.last.aborted
    await ask(engine, prompt=FOX, max_tokens=2)  # fails on any more news of it


async def test_another_workers_stream_is_continued_exactly_or_interrupted(engine, reference, words):
    tokens, _ = greedy(reference, reference.tokenizer.encode(FOX), 20, words)
    # The earlier worker was holding back the last word, as the start of a stop string.
    logged = Choice(0, reference.tokenizer.decode(tokens[:6]), tokens[:7])
    body = {"prompt": FOX, "max_tokens": 20, "logit_bias": words, "stop": reference.tokenizer.decode(tokens[6]) + "!"}
    reply = await ask(engine, stream=True, resume=[logged], **body)
    if tells_tokens(engine):
        assert reply.chunks[0].offset == 7
        assert [token for chunk in reply.chunks for token in chunk.token_ids] == tokens[7:]
        assert logged.text + "".join(chunk.text for chunk in reply.chunks) == reference.tokenizer.decode(tokens)
    else:
        assert (reply.last.error.code, reply.last.error.retryable) == ("interrupted", True)


async def test_a_stream_that_a_provider_began_is_interrupted(engine):
    reply = await ask(engine, prompt=FOX, stream=True, resume=[Choice(0, " text with no tokens", [])])
    assert (reply.last.error.code, reply.last.error.retryable, reply.chunks) == ("interrupted", True, [])


async def test_more_jobs_than_slots_all_end_and_are_counted(engine):
    before = engine.capacity()
    requests = [request(prompt=f"{number}. {FOX}", max_tokens=5, min_tokens=5) for number in range(SLOTS * 3)]
    replies = await run(engine, *requests)
    after = engine.capacity()
    assert [generated(reply) for reply in replies] == [5] * len(requests)
    assert after.decode_tokens - before.decode_tokens == 5 * len(requests)
    assert after.steps > before.steps
    assert after.prefill_tokens > before.prefill_tokens
    assert after.kv_used_tokens == 0
    assert 0 < sum(reply.last.busy_s for reply in replies) <= (after.busy_s - before.busy_s) * 1.001


async def test_embeddings_are_those_of_sentence_transformers(embedder):
    texts = ["A fox.", "Die Brücke über den Fluss ist ALT.", FOX * 9]
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model = transformers.AutoModel.from_pretrained(EMBEDDER, dtype=torch.float32).eval()
    inputs = [tokenizer.encode(text) for text in texts]
    with torch.inference_mode():  # its modules.json: the mean over all tokens, then unit length
        means = [model(torch.tensor([tokens])).last_hidden_state[0].mean(0) for tokens in inputs]
    expected = [pytest.approx((mean / mean.norm()).tolist(), abs=1e-4) for mean in means]
    many, one, ids = await run(embedder, request(input=texts), request(input=texts[0]), request(input=inputs))
    assert many.last.embeddings == expected
    assert ids.last.embeddings == expected
    assert one.last.embeddings == expected[:1]
    assert many.last.prompt_tokens == sum(map(len, inputs))


async def test_truncate_cuts_the_end_of_a_text_to_embed(embedder):
    need(embedder, "truncate")
    text = "A question. " + FOX * 40 + "The answer."
    tokens = transformers.AutoTokenizer.from_pretrained(EMBEDDER).encode(text, truncation=True, max_length=256)
    cut, expected = await run(embedder, request(input=text, truncate=True), request(input=tokens))
    assert cut.last.embeddings == [pytest.approx(expected.last.embeddings[0], abs=1e-5)]
    assert cut.last.prompt_tokens == 256


async def test_an_embedder_refuses_what_it_cannot_do(embedder):
    assert embedder.capacity().kinds == ("embed",)
    replies = await run(embedder, request(input=FOX * 40), request(input=FOX, dimensions=385), request(prompt=FOX))
    assert [reply.last.error.code for reply in replies] == [
        "context_length_exceeded",
        "invalid_job",
        "unsupported_kind",
    ]


@pytest.fixture
def terse(reference):
    """A provider's grammar allows any whitespace, and a random model would fill its answer with that."""
    blanks = [token for token in range(len(reference.tokenizer)) if reference.tokenizer.decode([token]).isspace()]
    return {"messages": HELLO, "max_tokens": 160, "logit_bias": dict.fromkeys(blanks, -100)}


async def test_every_choice_meets_its_schema_and_a_neighbour_is_left_free(engine, terse):
    shaped, free = await run(engine, request(**terse, **AS_PET, n=4, temperature=1), request(prompt=FOX, max_tokens=4))
    assert shaped.last.error is None
    for choice in (join(shaped.chunks, index) for index in range(4)):
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), PET)
    assert not free.choice.text.startswith("{")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_named_function_is_called_once_with_arguments_that_meet_its_schema(stream, engine, terse):
    choice = (await ask(engine, **terse, **WALK, parallel_tool_calls=False, stream=stream)).choice
    [call] = choice.tool_calls
    assert (choice.text, choice.finish_reason, call.name) == ("", "tool_calls", "walk")
    jsonschema.validate(json.loads(call.arguments), PET)

    made = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    turns = [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    choice = (await ask(engine, messages=HELLO + turns, tools=TOOLS, tool_choice="none", max_tokens=4)).choice
    assert (choice.tool_calls, choice.finish_reason) == ([], "length")


@pytest.mark.parametrize("asked", [AS_PET, WALK], ids=["schema", "tool"])
async def test_a_structured_stream_is_continued_to_the_same_answer(asked, engine, terse):
    if not tells_tokens(engine):
        pytest.skip("a provider cannot continue a stream")
    whole = await ask(engine, **terse, **asked, stream=True)
    for count in {1, len(whole.chunks) // 2, len(whole.chunks) - 1} - {0, len(whole.chunks)}:
        rest = await ask(engine, **terse, **asked, stream=True, resume=[join(whole.chunks[:count])])
        assert rest.last.error is None
        assert join(whole.chunks[:count] + rest.chunks) == whole.choice


async def test_a_log_that_breaks_the_schema_and_a_schema_that_no_grammar_keeps_each_fail_alone(engine, reference):
    if not tells_tokens(engine):
        pytest.skip("a provider judges schemas for itself")
    unique = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"type": "array", "uniqueItems": True}}}
    foreign, refused, good = await run(
        engine,
        request(messages=HELLO, **AS_PET, resume=[Choice(0, "fox", reference.tokenizer.encode("fox"))]),
        request(messages=HELLO, response_format=unique),
        request(messages=HELLO, **AS_PET),
    )
    assert (foreign.last.error.code, refused.last.error.code) == ("interrupted", "invalid_job")
    assert "`response_format`" in refused.last.error.message
    assert "uniqueItems" in refused.last.error.message
    jsonschema.validate(json.loads(good.choice.text), PET)
