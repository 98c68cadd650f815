"""Against sentence-transformers itself."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

from tests.workers.engines.driving import ask, request, run
from tests.workers.engines.torch.embedding.models import (
    FOX,
    MEAN,
    NORMALISE,
    TEXTS,
    WIDTH,
    save_cross_encoder,
    save_embedder,
    scores_of,
    vectors_of,
)
from tests.workers.engines.vllm_server import EMBEDDER

# `make test` installs it here. transformers imports its scipy and scikit-learn wherever it finds them.
FOLDER = Path(sys.prefix, "sentence-transformers")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
OLD_MODES = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token")
PROMPT = {"prompts": {"query": "A question: ", "document": "unused"}, "default_prompt_name": "query"}


def pooling(**settings):
    return "Pooling", {"embedding_dimension": WIDTH, **settings}


def dense(inputs, outputs, **settings):
    return "Dense", {"in_features": inputs, "out_features": outputs, **settings}


RECIPES = {
    "every-old-mode": {"modules": [pooling(**{f"pooling_mode_{mode}": True for mode in OLD_MODES})]},
    "lower-case": {"family": "distilbert", "text": {"do_lower_case": True, "max_seq_length": 20}},
    "pooled-prompt": {"family": "xlm-roberta", "whole": PROMPT | {"truncate_dim": 10}},
    "unpooled-prompt": {
        "family": "mpnet",
        "modules": [pooling(pooling_mode=["weightedmean", "cls", "mean"], include_prompt=False)],
        "whole": PROMPT,
    },
    "later-modules": {
        "modules": [
            MEAN,
            dense(WIDTH, 40),
            ("LayerNorm", {"dimension": 40}),
            ("Dropout", {"dropout": 0.5}),
            dense(40, 40, bias=False, use_residual=True, activation_function="torch.nn.modules.activation.GELU"),
            NORMALISE,
            dense(40, 9, use_residual=True, activation_function="torch.nn.modules.linear.Identity"),
        ]
    },
    "decoder": {"family": "qwen3", "modules": [pooling(pooling_mode="lasttoken"), NORMALISE]},
}


@pytest.fixture(scope="module")
def library():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(FOLDER)])
        if not importlib.util.find_spec("sentence_transformers"):
            stop = pytest.fail if os.environ.get("JETFARM_REQUIRE_SENTENCE_TRANSFORMERS") else pytest.skip
            stop(f"sentence-transformers is neither installed nor in {FOLDER}. `make test` puts it there.")
        yield importlib.import_module("sentence_transformers")


@pytest.fixture
def load(library):
    return lambda model: library.SentenceTransformer(model, device="cpu")


async def check(engine, peer, texts, tolerance):
    replies = await run(engine, *(request(input=text, truncate=True) for text in texts))
    torch.testing.assert_close(vectors_of(*replies), peer.encode(texts, convert_to_tensor=True), atol=tolerance, rtol=0)


async def test_a_published_model_matches(load, start):
    texts = [*TEXTS, "How do I locate my card?", " spaces\taround \n", "你好 🙂 [SEP] naïve", FOX * 40, " "]
    await check(start(EMBEDDER), load(EMBEDDER), texts, 1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
async def test_a_recipe_matches_in_the_old_spelling_and_as_saved_today(recipe, load, start, tmp_path):
    old, new = save_embedder(tmp_path / "old", **RECIPES[recipe]), str(tmp_path / "new")
    peer = load(old)
    peer.save(new, create_model_card=False)
    for model in (old, new):
        await check(start(model), peer, [*TEXTS, FOX * 40], 1e-4)


async def check_scores(engine, peer, query, documents):
    theirs = peer.predict([(query, each) for each in documents], convert_to_tensor=True)
    ours = scores_of(await ask(engine, query=query, documents=documents, truncate=True))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


async def test_a_published_cross_encoder_matches(library, start):
    engine, peer = start(RERANKER), library.CrossEncoder(RERANKER, device="cpu")
    documents = [
        "Berlin has 3.7 million inhabitants.",
        "Berlin is known for its museums.",
        "你好 🙂 [SEP] naïve",
        "",
        " ",
    ]
    await check_scores(engine, peer, "How many people live in Berlin?", documents)
    await check_scores(engine, peer, FOX * 30, ["Foxes jump. " * 150])


@pytest.mark.parametrize(
    ("family", "settings", "arguments"),
    [
        ("bert", {}, {"max_length": 30, **PROMPT}),
        ("xlm-roberta", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, {}),
        (
            "distilbert",
            {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}},
            {"activation_fn": torch.nn.SiLU()},
        ),
    ],
)
async def test_a_cross_encoder_matches_as_transformers_saves_it_and_as_saved_today(
    family, settings, arguments, library, start, tmp_path
):
    old, new = save_cross_encoder(tmp_path / "old", family, **settings), str(tmp_path / "new")
    library.CrossEncoder(old, device="cpu", **arguments).save(new, create_model_card=False)
    for model in (old, new):
        await check_scores(start(model), library.CrossEncoder(model, device="cpu"), "Who jumps?", [*TEXTS, FOX * 40])
