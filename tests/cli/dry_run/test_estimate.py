"""With real tokenizers, and against what real engines then charge."""

import contextlib
import json
import random
import subprocess
import sys
from dataclasses import asdict
from decimal import Decimal

import pytest
from huggingface_hub import hf_hub_download

from jetfarm.cli.dry_run import ModelFacts, describe, estimate, facts_of
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.config import Config, ModelSettings
from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.planned import Order, Planned, Preview
from jetfarm.protocol.money import Price, Usage, money_text
from jetfarm.workers.engines import lean
from jetfarm.workers.engines.exact_counter import ExactCounter
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import start_engine
from tests.workers.engines.driving import request, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PRICE = Price(10**8, 10**7, 4 * 10**8)
WORDS = ["card", "transfer", "refund", "pending", "why", "is", "my", "not", "working", "€20", "zażółć", "🙂"]
PROVIDER = ModelFacts(None, PRICE, None)


@pytest.fixture(autouse=True, scope="module")
def each_tokenizer_loads_once():
    loaded, load = {}, lean.load_counter
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lean, "load_counter", lambda *key: loaded.get(key) or loaded.setdefault(key, load(*key)))
        yield


@pytest.fixture
def counted(monkeypatch):
    bodies, count = [], ExactCounter.count
    monkeypatch.setattr(ExactCounter, "count", lambda self, body: bodies.append(body) or count(self, body))
    return bodies


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def planned(bodies):
    kinds = {"choices": "score", "input": "embed", "query": "rerank", "messages": "chat", "prompt": "completion"}
    orders = [Order("m", next(kind for name, kind in kinds.items() if name in body), body) for body in bodies]
    return [Planned(order, f"a.csv, row {row + 2}", row, 1) for row, order in enumerate(orders)]


def look(bodies, context=None, facts=None, shown=0, **options):
    jobs = planned(bodies)
    preview = Preview(len(jobs), 0, [], 0, jobs[:shown], len(jobs), iter(jobs))
    return estimate(preview, {"m": facts or ModelFacts(MODEL, PRICE, context)}, **options)


def said(found):
    return "\n".join(describe(found))


def sentences(count, seed=0):
    rng = random.Random(seed)
    return sorted(" ".join(rng.choices(WORDS, k=rng.randint(3, 20))) for _ in range(count))


async def test_tokens_cache_hits_and_cost_are_what_the_engine_charges():
    texts = sentences(5)
    bodies = [
        *(chat(text, max_tokens=1) for text in texts),
        chat(texts[-1], max_tokens=1, n=2),
        *(chat(f"Is this about a card? {text}", choices=["Yes", "No, it is not"]) for text in texts[:3]),
        *({"prompt": f"Question: {text}\nAnswer: ", "choices": ["yes", "no way"]} for text in texts[:3]),
        *({"prompt": f"Translate: {text}", "max_tokens": 1} for text in texts[:3]),
        chat("word " * 9000, max_tokens=1),
    ]
    with contextlib.closing(start_engine(EngineOptions(MODEL, kv_cache_bytes=2**29, threads=1))) as engine:
        replies = await run(engine, *(request(**body) for body in bodies))
    usages = [Usage(each.last.prompt_tokens, each.last.cached_tokens, len(each.chunks)) for each in replies]
    found = look(bodies)
    assert found.prompt_tokens == sum(usage.prompt_tokens for usage in usages)
    assert found.cached_tokens == sum(usage.cached_tokens for usage in usages) > 0
    assert found.most_cost == money_text(sum(map(PRICE.cost_nanos, usages)))
    assert Decimal(found.most_cost) - Decimal(found.least_cost) == Decimal("0.000004")
    assert [each.row for each in found.too_long.first] == [row for row, each in enumerate(replies) if each.last.error]
    assert "about" not in said(found)


async def test_an_embedders_tokens_and_limit_are_the_engines():
    bodies = [{"input": "card " * 254}, {"input": "card " * 255}, {"input": ["Why?", "card " * 999], "truncate": True}]
    with contextlib.closing(start_engine(EngineOptions(EMBEDDER))) as engine:
        replies = await run(engine, *(request(**body) for body in bodies))
    found = look(bodies, facts=ModelFacts(EMBEDDER, PRICE, None))
    assert [bool(each.last.error) for each in replies] == [False, True, False]
    assert (found.too_long.rows, found.truncated.rows, found.cached_tokens) == (1, 1, 0)
    assert found.prompt_tokens == sum(each.last.prompt_tokens for each in replies)
    assert found.least_cost == found.most_cost


def test_a_rerank_counts_its_query_with_each_document_and_is_as_long_as_its_longest_pair():
    bodies = [{"query": "card " * 9, "documents": ["card " * count] * 3} for count in (500, 501)]
    found = look(bodies, facts=ModelFacts(RERANKER, PRICE, None), shown=1)
    assert (found.prompt_tokens, found.too_long.rows, found.most_output_tokens) == (3 * 512, 1, 0)
    assert found.shown[0].text.startswith("[query] card")


@pytest.mark.parametrize(
    ("source", "right", "wrong", "advice"),
    [
        (MODEL, chat("Hi"), {"input": "Hi"}, "an embedding model"),
        (EMBEDDER, {"input": "Hi"}, {"query": "Hi", "documents": ["Ho"]}, "a cross-encoder"),
        (RERANKER, {"query": "Hi", "documents": ["Ho"]}, chat("Hi"), "a model that generates text"),
    ],
)
def test_a_model_of_the_wrong_sort_is_refused_where_its_files_settle_that(source, right, wrong, advice):
    config = Config(models={"m": ModelSettings(source=source)})
    on_torch, on_vllm = (facts_of("m", config, EngineFlags(engine=engine), None) for engine in (None, "vllm"))
    assert look([right], facts=on_torch, shown=1).prompt_tokens > 0
    with pytest.raises(BadInput, match=f"a.csv, row 2: no worker of 'm' offers .* Name {advice}"):
        look([wrong], facts=on_torch, shown=1)
    assert look([wrong], facts=on_vllm, shown=1).jobs == 1


def test_a_long_row_is_named_with_its_size_and_what_truncate_would_do():
    long = "card" + " card" * 199
    bodies = [{"prompt": long}, {"prompt": long, "truncate": True}, {"prompt": "Hi", "max_tokens": 100}]
    found = look(bodies, context=100)
    assert (found.too_long.rows, found.truncated.rows, found.prompt_tokens) == (2, 1, 84)
    lines = {line.split(":")[0].strip(): line for line in describe(found)}
    assert "is 200 tokens" in lines["a.csv, row 2"]
    assert lines["a.csv, row 2"].endswith("takes 100 in all. --truncate would cut it to 84 tokens.")
    assert lines["a.csv, row 3"].endswith("It will be cut to 84 tokens.")
    assert lines["a.csv, row 4"].endswith("--truncate would not help.")


def test_a_large_run_is_sampled_and_its_odd_rows_are_still_found(counted):
    bodies = [{"prompt": f"Label this: {text}"} for text in sentences(12_000)]
    bodies[1::2] = [{"prompt": "Label this: no"}] * 6000  # a pattern for a regular sample to fall in step with
    bodies[7001] = {"prompt": "🙂" * 600}
    bodies[8002] = {"prompt": "x", "choices": ["a", ""]}
    bodies[9003] = {"prompt": "x", "temperature": 9}
    bodies[9504] = {"prompt": [10**6]}
    sampled = look(bodies, context=512, budget_chars=5000)
    assert len(counted) < 2500
    exact = look(bodies, context=512)
    assert exact.counted_jobs == 12_000
    for name in ("prompt_tokens", "cached_tokens", "most_output_tokens"):
        assert getattr(sampled, name) == pytest.approx(getattr(exact, name), rel=0.04)
    assert (sampled.too_long, sampled.invalid) == (exact.too_long, exact.invalid)
    assert [each.row for each in (*sampled.too_long.first, *sampled.invalid.first)] == [7001, 8002, 9003, 9504]
    assert f"from a sample of {sampled.counted_jobs:,} jobs" in said(sampled)


def test_a_long_shared_instruction_does_not_make_every_row_doubtful():
    instruction = "Please classify the following customer question carefully. " * 12
    bodies = [{"prompt": instruction + text} for text in sentences(4000)]
    bodies[3000] = {"prompt": instruction + "🙂" * 200}
    found = look(bodies, context=400, budget_chars=50_000)
    assert (found.unchecked_rows, [each.row for each in found.too_long.first]) == (0, [3000])


def test_when_too_many_rows_could_be_too_long_the_sample_speaks_for_them_and_a_huge_one_is_still_found():
    bodies = [{"input": f"{row} " + ("a " * 40 if row % 4 else "a " * 200)} for row in range(20_000)]
    bodies[19_000] = {"input": "a " * 300}
    found = look(bodies, facts=ModelFacts(None, PRICE, 64), budget_chars=10_000)
    assert found.too_long.rows < 1500
    assert found.too_long.estimated_rows == pytest.approx(5000, rel=0.1)
    assert "too many to check each" in said(found)
    bodies = [{"input": "a " * 50}] * 20_000
    bodies[19_000] = {"input": "a " * 130}
    assert look(bodies, facts=ModelFacts(None, PRICE, 64), budget_chars=10_000).too_long.first[0].row == 19_000


def test_prompts_are_shown_as_the_model_sees_them_short_and_harmless():
    found = look([chat("Start \x1b[2J\r\u202e" + "filler\n" * 5000 + "the end", choices=["a\x07"] * 9)], shown=1)
    text = said(found)
    assert "  | <|im_start|>user\n  | Start \\x1b[2J\\r\\u202efiller\n" in text
    assert "the end<|im_end|>\n  | <|im_start|>assistant\n" in text
    assert "and 3 more" in text
    assert all(line.isprintable() for line in describe(found))
    assert text.count("filler") < 30


def test_rows_are_accounted_for_and_the_summary_is_json():
    [job] = planned([chat("Hello", max_tokens=5)])
    preview = Preview(10, 2, ["a.csv, row 9: it has 3 cells."], 4, [job], 1, [job._replace(rows=4)])
    found = estimate(preview, {"m": ModelFacts(MODEL, Price(), None)})
    summary = json.loads(json.dumps(asdict(found)))
    assert [summary[name] for name in ("rows", "jobs", "duplicates", "done", "malformed")] == [10, 1, 3, 4, 2]
    assert "no price is set for m" in said(found)
    assert "  a.csv, row 9: it has 3 cells." in describe(found)


def test_a_providers_tokens_are_guessed_and_nothing_is_promised_of_its_cache_or_context():
    found = look([chat("a" * 400), chat("a" * 800)], facts=PROVIDER, shown=1)
    assert (found.prompt_tokens, found.cached_tokens, found.most_cost) == (308, 0, None)
    for words in ("[user] aaa", "about 308", "guessed", "--max-tokens", "context length of m is not known"):
        assert words in said(found)


def test_without_a_tokenizer_it_guesses_and_says_why(tmp_path, monkeypatch):
    bodies = [{"prompt": "a" * 400}, {"prompt": "a" * 400 + "b" * 40}, {"prompt": "a" * 4000}]
    found = look(bodies, facts=ModelFacts(str(tmp_path), PRICE, 500))
    assert (found.prompt_tokens, found.cached_tokens, found.too_long.rows) == (210, 100, 1)
    assert "Cannot load the model" in said(found)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "`torch` extra" in said(look(bodies, context=499))


def test_it_needs_neither_weights_nor_torch_and_prints_nothing(tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(hf_hub_download(MODEL, name))
    script = f"""
import sys
from jetfarm.cli import dry_run
from jetfarm.ingest.bulk.planned import Order, Planned, Preview
from jetfarm.protocol.money import Price
assert "tokenizers" not in sys.modules
orders = [Order("m", "chat", {chat("Hello")}), Order("m", "embed", {{"input": "Hello"}})]
preview = Preview(2, 0, [], 0, [], 2, [Planned(order, "", 0, 1) for order in orders])
found = dry_run.estimate(preview, {{"m": dry_run.ModelFacts({str(tmp_path)!r}, Price(), None)}})
print(found.guessed, found.prompt_tokens + found.most_output_tokens, sys.modules.get("torch"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{} 8193 None\n", "")
