"""Answers under a grammar. The tiny model's weights are random, so whatever is valid is the grammar's doing."""

import contextlib
import json
import random
import threading

import jsonschema
import numpy as np
import pytest
import torch

from jetfarm.protocol.results import Choice
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch import grammar_cache, native
from jetfarm.workers.engines.torch.engine import TorchEngine
from jetfarm.workers.engines.torch.grammar_cache import GrammarCache
from jetfarm.workers.engines.torch.sampling import Draw, Sampler, Settings
from tests.workers.engines.driving import ask, collect, join, request, run
from tests.workers.engines.tiny import save_tiny_model, tiny_tokenizer

PROMPT = [5, 6, 7]
PAGE_BYTES = 8192  # of the tiny Llama in float32


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


SCHEMA = record(
    answer={"enum": ["yes", "no", "the quick brown fox"]},
    question={"type": "string", "maxLength": 12},
    jobs={"type": "array", "items": record(end={"type": "boolean"}), "minItems": 2, "maxItems": 4},
    count={"type": "integer", "minimum": -50, "maximum": 5000},
)
THREE_CHOICES = record(**{name: {"enum": ["X", "Y"]} for name in ("first_field", "second_field", "third_field")})


def under(schema=SCHEMA, **fields):
    response_format = {"type": "json_schema", "json_schema": {"name": "test", "schema": schema}}
    return {"prompt": PROMPT, "max_tokens": 200, "response_format": response_format} | fields


def sampled(count=6, **fields):
    return [request(**under(temperature=1.0, seed=seed, **fields)) for seed in range(count)]


def check(choice, schema=SCHEMA):
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.text), schema)


def tokens_of(replies):
    return [reply.choice.token_ids for reply in replies]


@pytest.fixture(scope="module")
def plain(tiny_llama):
    options = EngineOptions(tiny_llama, dtype="float32", device="cpu", speculation="off", threads=1)
    with contextlib.closing(TorchEngine(options)) as engine:
        yield engine


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 2},
        {"temperature": 1, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
        {"temperature": 1, "presence_penalty": 2, "frequency_penalty": 2, "repetition_penalty": 10},
        {"temperature": 1, "logit_bias": {"2": 100, "1": 100, "4": -100}},  # the end, another special token, and `"`
    ],
)
async def test_every_choice_meets_the_schema(plain, fields):
    reply = await ask(plain, **under(n=4, seed=1, **fields))
    choices = [join(reply.chunks, index) for index in range(4)]
    for choice in choices:
        check(choice)
    assert (len({choice.text for choice in choices}) > 1) == (fields["temperature"] > 0)


async def test_a_neighbour_without_a_grammar_is_unchanged(plain):
    free = {"prompt": PROMPT, "max_tokens": 60, "temperature": 1, "seed": 3}
    alone = await ask(plain, **free)
    *_, beside = await run(plain, *sampled(), request(**free))
    assert beside.choice == alone.choice


@pytest.mark.parametrize(("fields", "steps"), [({}, 3), ({"stop": "never"}, 3), ({"logprobs": 1}, 5)])
async def test_forced_tokens_cost_no_step(plain, fields, steps):
    """Logprobs take a step for the closing text, and one for the end token behind it."""
    before = plain.capacity()
    choice = (await ask(plain, **under(THREE_CHOICES, **fields))).choice
    check(choice, THREE_CHOICES)
    assert len(choice.token_ids) > 40
    assert plain.capacity().steps - before.steps <= steps


async def test_logprobs_are_the_models_own_and_change_no_token(plain, reference):
    without, replies = await run(plain, *sampled(3)), await run(plain, *sampled(3, logprobs=2))
    assert tokens_of(replies) == tokens_of(without)
    for choice in (reply.choice for reply in replies):
        expected = reference.logprobs(PROMPT, choice.token_ids)
        assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=1e-3)


async def test_a_schema_with_one_answer_is_still_charged_its_prompt(plain):
    reply = await ask(plain, **under({"const": {"a": [1, "é"]}}))
    assert json.loads(reply.choice.text) == {"a": [1, "é"]}
    assert reply.last.prompt_tokens == len(PROMPT)


@pytest.mark.parametrize("fields", [{}, {"logprobs": 0}])
async def test_max_tokens_cuts_anywhere(plain, fields):
    whole = (await ask(plain, **under(**fields))).choice.token_ids
    limits = range(1, len(whole))
    replies = await run(plain, *(request(**under(max_tokens=limit, **fields)) for limit in limits))
    assert tokens_of(replies) == [whole[:limit] for limit in limits]
    assert {reply.choice.finish_reason for reply in replies} == {"length"}


@pytest.mark.parametrize(("stop", "text"), [("first", '{"'), ('", "sec', '{"first_field": "?')])
async def test_a_stop_string_ends_forced_text(plain, stop, text):
    choice = (await ask(plain, **under(THREE_CHOICES, stop=stop))).choice
    assert choice.text.replace("X", "?").replace("Y", "?") == text
    assert choice.finish_reason == "stop"


async def test_an_answer_resumes_from_any_token(plain):
    fields = under(temperature=1, seed=4, stream=True)
    whole = (await ask(plain, **fields)).choice
    cuts = range(1, len(whole.token_ids))
    replies = await run(plain, *(request(resume=[Choice(0, "", whole.token_ids[:cut])], **fields) for cut in cuts))
    for cut, reply in zip(cuts, replies, strict=True):
        assert [token for chunk in reply.chunks for token in chunk.token_ids] == whole.token_ids[cut:]
        assert "".join(chunk.text for chunk in reply.chunks) == whole.text
    assert (await ask(plain, resume=[Choice(0, "", [70, 71])], **fields)).last.error.code == "interrupted"


async def test_preemption_changes_no_token(plain, start):
    engine = start(kv_cache_bytes=18 * PAGE_BYTES, threads=1)
    assert tokens_of(await run(engine, *sampled())) == tokens_of(await run(plain, *sampled()))
    assert engine.capacity().preemptions


@pytest.mark.parametrize("drafter", ["suffixes", "model"])
async def test_speculation_changes_no_token(plain, start, tiny_llama, always_drafting, monkeypatch, drafter):
    if drafter == "model":
        monkeypatch.setattr("jetfarm.workers.engines.torch.speculation.suffixes.SuffixDrafter.guess", lambda *_: None)
    engine = start(draft_model=tiny_llama if drafter == "model" else None, threads=1)
    for fields in ({}, {"logprobs": 0}, {"top_k": 3}):
        expected = await run(plain, *sampled(**fields))
        assert tokens_of(await run(engine, *sampled(**fields))) == tokens_of(expected)
    assert 0 < engine.capacity().accepted_tokens < engine.capacity().drafted_tokens


async def test_plain_torch_gives_the_same_tokens(plain, start, monkeypatch):
    monkeypatch.setattr(native, "variants", list)
    engine = start(threads=1, speculation="off")
    assert not engine.capacity().kernel_s
    assert tokens_of(await run(engine, *sampled(top_p=0.9))) == tokens_of(await run(plain, *sampled(top_p=0.9)))


async def test_padding_is_never_sampled(start, tmp_path):
    known = len(tiny_tokenizer())
    engine = start(save_tiny_model(tmp_path, vocab_size=known + 45), threads=1, speculation="off")
    for reply in await run(engine, *sampled(logit_bias={str(token): 100 for token in range(known, known + 45)})):
        check(reply.choice)
        assert max(reply.choice.token_ids) < known


@pytest.mark.parametrize("variant", native.variants())
@pytest.mark.parametrize("size", [7, 64, 333])
def test_each_kernel_masks_as_torch_does(variant, size):
    class Fixed:
        def __init__(self, allowed):
            self.mask = lambda _: np.packbits(np.pad(allowed, (0, -size % 32)), bitorder="little").tobytes()

    rng = np.random.default_rng(size)
    allowed = rng.random((60, size)) < rng.choice([0.01, 0.5, 0.999], (60, 1))
    allowed[range(60), rng.integers(size, size=60)] = True
    bodies = [request(prompt="a", temperature=row % 2, top_k=row % 7, top_p=1 - row % 3 / 10).body for row in range(60)]
    draws = [Draw(Settings(body, 0, ()), row, [], (), Fixed(allowed[row])) for row, body in enumerate(bodies)]
    logits = torch.from_numpy(rng.normal(size=(60, size)).astype(np.float32))
    tokens, _ = Sampler(native.Kernels(variant, torch.float32, 1)).sample(logits.clone(), draws)
    assert allowed[range(60), tokens].all()
    assert tokens == Sampler(None).sample(logits, draws)[0]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, 'Unsupported keywords: ["uniqueItems"]'),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum (3) is greater than maximum (1)"),
        ({"$ref": "#"}, "no answer can meet it"),
        ({"allOf": [{"anyOf": [{"required": [f"{i}{j}"]} for j in range(4)]} for i in range(14)]}, "too costly"),
        ({"$ref": "#/d/0", "d": {str(i): {"$ref": f"#/d/{i + 1}"} for i in range(4900)} | {"4900": {}}}, "too costly"),
        ({"const": "<|end|>"}, "cannot be followed"),
        (record(a={"type": "boolean"}, b={"type": "string", "pattern": "^a{9000000}$"}), "too costly"),
    ],
)
async def test_a_bad_schema_fails_alone(plain, schema, cause):
    bad, good = await run(plain, request(**under(schema)), request(**under()))
    assert (bad.last.error.code, bad.last.error.retryable) == ("invalid_job", False)
    assert cause in bad.last.error.message
    assert "%json" not in bad.last.error.message
    check(good.choice)


async def test_a_slow_compilation_holds_up_nobody_else_and_may_be_aborted(plain, monkeypatch):
    await ask(plain, **under())
    compile_, release = GrammarCache._compile, threading.Event()

    def held(self, grammar):
        if "slowly" in grammar:
            release.wait()
        return compile_(self, grammar)

    monkeypatch.setattr(GrammarCache, "_compile", held)
    slow = [request(**under({"const": f"slowly {number}"})) for number in range(3)]
    plain.submit(slow)
    try:
        await run(plain, request(**under()), request(prompt=PROMPT), request(tenant="other", **under({"const": 1})))
        plain.abort(slow[0].id)
    finally:
        release.set()
    aborted, *others = await collect(plain, slow)
    assert (aborted.choice.finish_reason, aborted.choice.token_ids) == ("cancelled", [])
    assert [reply.choice.text for reply in others] == ['"slowly 1"', '"slowly 2"']


async def test_compiled_grammars_are_kept_for_their_tenant_up_to_a_limit(plain, monkeypatch):
    monkeypatch.setattr(grammar_cache, "KEPT_GRAMMARS", 2)

    async def compilations(tenant, answer):
        before = plain._grammars.compilations
        await run(plain, *(request(tenant=tenant, **under({"const": answer})) for _ in range(3)))
        return plain._grammars.compilations - before

    asked = [("a", 1), ("a", 1), ("b", 1), ("a", 1), ("a", 2), ("a", 1), ("b", 1)]
    assert [await compilations(*each) for each in asked] == [1, 0, 1, 0, 1, 0, 1]


def test_wrong_drafts_leave_no_trace_in_a_grammar_of_text_and_calls(plain):
    grammar = """start: TEXT? | marked call | TEXT? <[1]> call
TEXT: /[a-c<>]+/
marked[lazy]: /[a-c]*/ "<>"
call: "the fox " %json {"type": "array", "items": {"enum": [1, "yes"]}, "maxItems": 3} <[0]>
"""
    new_guide, rng, ends = plain._grammars._compile(grammar), random.Random(0), plain._parts.end_tokens

    def any_of(mask):
        return int(rng.choice(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0]))

    for _ in range(100):
        drafting, straight, token = new_guide(), new_guide(), None
        while token not in ends:
            draft = []
            for _ in range(rng.randrange(8)):
                draft.append(any_of(drafting.mask(draft)))
            assert (drafting.mask(), drafting.forced) == (straight.mask(), straight.forced)
            token = any_of(straight.mask())
            assert (drafting.take(token), straight.take(token)) == (True, True)


def test_the_lease_offers_grammars(plain):
    assert {"response_format", "tools"} <= plain.capacity().features
