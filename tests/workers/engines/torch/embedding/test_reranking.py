"""Cross-encoders against plain transformers, and what is refused. On a GPU if there is one."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from jetfarm.protocol.bounds import extent_of
from jetfarm.workers.engines.counting import Guesser
from jetfarm.workers.engines.exact_counter import ExactCounter
from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.torch import native
from jetfarm.workers.engines.torch.embedding.families import ENCODERS
from jetfarm.workers.engines.torch.embedding.fused import FusedEncoder
from tests.workers.engines.driving import ask, request, run
from tests.workers.engines.tiny import save_tiny_model
from tests.workers.engines.torch.embedding.models import CONTEXT, FOX, TEXTS, edit, save_cross_encoder, scores_of

QUERY = "Who jumps?"


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_cross_encoder(tmp_path_factory.mktemp("reranker"))


@torch.inference_mode()
def plain(folder, query, documents):
    """Each pair's score from plain transformers, alone and in float32, and the tokens of all."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32).eval()
    pairs = [tokenizer([query], [each], truncation="longest_first", return_tensors="pt") for each in documents]
    return torch.cat([model(**pair).logits[0].sigmoid() for pair in pairs]), sum(p.input_ids.numel() for p in pairs)


async def check(engine, folder, query, documents, atol=1e-5, **fields):
    reply, (scores, tokens) = (
        await ask(engine, query=query, documents=documents, **fields),
        plain(folder, query, documents),
    )
    torch.testing.assert_close(scores_of(reply), scores, atol=atol, rtol=0)
    assert (reply.last.prompt_tokens, reply.last.cached_tokens, reply.last.embeddings) == (tokens, 0, None)


@pytest.mark.parametrize("family", ENCODERS)
async def test_scores_are_those_of_transformers_with_the_kernels_and_without(family, start, tmp_path, monkeypatch):
    model = save_cross_encoder(tmp_path, family)
    engine = start(model)
    assert (engine.capacity().kinds, engine.capacity().features) == (("rerank",), {"truncate"})
    await check(engine, model, QUERY, [*TEXTS, ""], truncate=True)
    monkeypatch.setattr(native, "variants", list)
    await check(start(model), model, QUERY, [*TEXTS, ""], truncate=True)


async def test_a_pairs_score_has_the_same_bits_in_any_batch(start, reranker):
    engine = start(reranker, device="cpu")
    if not isinstance(engine._embedder.encoder, FusedEncoder):
        pytest.skip("Only the fused encoder keeps every bit.")
    words = FOX.split()
    alone = scores_of(*[await ask(engine, query=QUERY, documents=[word]) for word in words])
    assert torch.equal(scores_of(await ask(engine, query=QUERY, documents=words * 7)), alone.repeat(7))


async def test_a_narrow_dtype_stays_close(start, reranker):
    await check(start(reranker, dtype="bfloat16"), reranker, QUERY, TEXTS[:3], atol=3e-2)


@pytest.mark.parametrize("side", ["right", "left"])
async def test_truncate_cuts_the_longer_text_first_as_the_tokenizer_does(side, start, tmp_path):
    model = save_cross_encoder(tmp_path)
    edit(model, "tokenizer_config.json", model_max_length=24, truncation_side=side)  # which leaves an odd room of 21
    engine, digits = start(model), "".join(map(str, range(100)))
    for length in (1, 10, 11, 12, 20):
        await check(engine, model, digits[:length], [digits[-each:] for each in (1, 10, 11, 12, 20, 90)], truncate=True)


async def test_jobs_that_share_steps_get_their_own_scores_and_a_bad_one_fails_alone(start, reranker):
    good = [(text[:40], TEXTS[: 1 + number % 3]) for number, text in enumerate(TEXTS)]
    long, vast, endless, broken, other, *replies = await run(
        start(reranker),
        request(query=QUERY, documents=["a", FOX * 40]),
        request(query=QUERY, documents=[FOX * 9000]),
        request(query=FOX * 9000, documents=["a"]),
        request(query=QUERY, documents=["a", "b", "\ud800"]),
        request(input=FOX),
        *(request(query=query, documents=documents) for query, documents in good),
    )
    torch.testing.assert_close(scores_of(*replies), torch.cat([plain(reranker, *each)[0] for each in good]))
    assert (long.last.error.code, long.last.prompt_tokens) == ("context_length_exceeded", 0)
    assert "Document 1 and the query" in long.last.error.message
    assert f"takes {CONTEXT}" in long.last.error.message
    assert "are over" in vast.last.error.message
    assert endless.last.error.message.startswith("The query alone is over")
    assert "Document 2 is not valid Unicode" in broken.last.error.message
    assert (other.last.error.code, "only reranks" in other.last.error.message) == ("unsupported_kind", True)


async def test_other_models_refuse_to_rerank(start, tmp_path):
    for engine in (start(), start(save_tiny_model(tmp_path), device="cpu", speculation="off")):
        assert "rerank" not in engine.capacity().kinds
        assert (await ask(engine, query=QUERY, documents=["a"])).last.error.code == "unsupported_kind"


async def test_a_dry_run_counts_what_is_billed_and_a_budget_reserves_no_less(start, reranker):
    job = request(query=FOX, documents=["", "é", FOX])
    [reply] = await run(start(reranker), job)
    assert ExactCounter(reranker, True, None).count(job.body).prompt_tokens == reply.last.prompt_tokens
    assert extent_of(job.body).prompt_tokens >= reply.last.prompt_tokens
    assert Guesser(None).count(job.body).prompt_tokens >= len(FOX)  # four times, at four bytes a token


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"id2label": {"0": "no", "1": "yes", "2": "maybe"}}, "with 3 labels"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "is a BertForTokenClassification"),
        ("config.json", {"model_type": "deberta-v2"}, r"\(deberta-v2\).*reranks only with"),
        ("config.json", {"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}, "auto_map"),
        ("config.json", {"sbert_ce_default_activation_function": "own.Sigmoid"}, "activation own.Sigmoid"),
        ("config.json", {"type_vocab_size": 1}, "2 token types"),
        ("tokenizer_config.json", {"model_max_length": 4}, "none for a pair"),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}, "chat template"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "Transformer, Dense"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(file, change, cause, start, tmp_path):
    model = save_cross_encoder(tmp_path)
    modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Dense")]
    Path(model, "modules.json").write_text(json.dumps(modules))  # which counts only in a CrossEncoder's own files
    edit(model, file, **change)
    with pytest.raises(Misconfigured, match=cause):
        start(model)
