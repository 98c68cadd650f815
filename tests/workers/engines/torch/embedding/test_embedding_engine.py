"""What the worker may rely on, and what is refused. On a GPU if there is one."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from jetfarm.workers.engines.interface import EngineFailed, Misconfigured
from jetfarm.workers.engines.torch import memory
from jetfarm.workers.engines.torch.embedding.assembly import Embedder
from tests.workers.engines.driving import ask, collect, request, run
from tests.workers.engines.tiny import save_tiny_model
from tests.workers.engines.torch.embedding import models
from tests.workers.engines.torch.embedding.models import CONTEXT, FOX, MEAN, TEXTS, WIDTH, save_embedder, vectors_of

DENSE = {"in_features": WIDTH, "out_features": 8}


@pytest.fixture
def held_steps(monkeypatch):
    """Steps of other than interactive jobs tell that they have begun, and wait to be released."""
    begun, released, vectors = threading.Semaphore(0), threading.Event(), Embedder.vectors

    def held(self, inputs, *rest):
        if inputs[0][0].priority:
            begun.release()
            released.wait()
        return vectors(self, inputs, *rest)

    monkeypatch.setattr(Embedder, "vectors", held)
    yield begun, released
    released.set()


async def test_jobs_of_many_inputs_come_back_in_order_and_are_counted(start, tiny_bert):
    engine, tokenizer = start(slots=5), transformers.AutoTokenizer.from_pretrained(tiny_bert)
    inputs = [tokenizer.encode(text) for text in TEXTS]
    replies = await run(engine, request(input=TEXTS * 4), request(input=inputs), *(request(input=t) for t in TEXTS))
    torch.testing.assert_close(vectors_of(*replies), models.plain_vectors(tiny_bert, TEXTS).repeat(6, 1))
    tokens, capacity = sum(map(len, inputs)), engine.capacity()
    assert [reply.last.prompt_tokens for reply in replies] == [4 * tokens, tokens, *map(len, inputs)]
    assert (capacity.prefill_tokens, capacity.context_tokens) == (6 * tokens, CONTEXT)
    assert capacity.steps >= 6 * len(TEXTS) / 5
    assert sum(reply.last.busy_s for reply in replies) == pytest.approx(capacity.busy_s)
    assert sum(capacity.kernel_s.values()) <= capacity.busy_s * 1.001


async def test_a_bad_job_fails_alone(start):
    good, *bad = await run(
        start(),
        request(input=FOX),
        request(input=["a", FOX * 20]),
        request(input=[10**6]),
        request(input=FOX, dimensions=WIDTH + 1),
        request(prompt=FOX),
        request(prompt=FOX, choices=["a"]),
    )
    assert len(vectors_of(good)) == 1
    codes = ["context_length_exceeded", *["invalid_job"] * 2, *["unsupported_kind"] * 2]
    assert [reply.last.error.code for reply in bad] == codes
    assert bad[0].last.error.message.startswith("Input 1 is")


@pytest.mark.parametrize("side", ["right", "left"])
async def test_truncate_cuts_as_the_tokenizer_does(side, start, tmp_path):
    model = save_embedder(tmp_path)
    models.edit(model, "tokenizer_config.json", truncation_side=side)
    engine, tokenizer = start(model), transformers.AutoTokenizer.from_pretrained(model)
    long, huge = ("A question. " + FOX * count + "The answer." for count in (20, 4000))
    cut = tokenizer.encode(long, truncation=True, max_length=CONTEXT)
    jobs = [request(input=each, truncate=True) for each in (long, huge, tokenizer.encode(long))]
    *replies, expected = await run(engine, *jobs, request(input=cut))
    torch.testing.assert_close(vectors_of(*replies), vectors_of(expected).repeat(3, 1))


@pytest.mark.parametrize("normalises", [True, False])
async def test_dimensions_keeps_the_start_at_unit_length_if_the_model_normalises(normalises, start, tmp_path):
    engine = start(save_embedder(tmp_path, modules=[MEAN, *[models.NORMALISE] * normalises]))
    whole, short = await run(engine, request(input=FOX), request(input=FOX, dimensions=8))
    kept = vectors_of(whole)[:, :8]
    torch.testing.assert_close(vectors_of(short), kept / kept.norm() if normalises else kept)


async def test_a_vector_that_is_not_numbers_fails_its_job_and_no_other(start, tmp_path):
    model, path = save_embedder(tmp_path), tmp_path / "model.safetensors"
    weights = load_file(path)
    weights["embeddings.word_embeddings.weight"][7] = torch.nan
    save_file(weights, path, {"format": "pt"})
    engine = start(model)
    before, broken, after = await run(engine, *(request(input=each) for each in ([5, 6], [[8], [8, 7]], [5, 6, 9])))
    assert (broken.last.error.code, broken.last.embeddings) == ("engine_error", None)
    assert vectors_of(before, after, await ask(engine, input=[5])).isfinite().all()


async def test_an_interactive_job_waits_neither_for_a_backlog_nor_for_its_steps(start, held_steps):
    engine, (begun, released) = start(slots=4), held_steps
    backlog = [request(input=FOX, priority=2) for _ in range(40)]
    engine.submit(backlog)
    begun.acquire()
    assert len(vectors_of(await ask(engine, input=FOX, priority=0))) == 1
    released.set()
    assert len(vectors_of(*await collect(engine, backlog))) == 40


async def test_an_aborted_job_ends_once_wherever_it_is(start, held_steps):
    engine, (begun, released) = start(slots=1), held_steps
    running, waiting, arriving, other = (request(input=[FOX] * 5) for _ in range(4))
    engine.submit([running, waiting, other])
    begun.acquire()
    engine.submit([arriving])
    for request_id in (running.id, running.id, waiting.id, arriving.id, -5):
        engine.abort(request_id)
    cut = await collect(engine, [running, waiting, arriving])
    assert [(reply.last.aborted, reply.last.prompt_tokens, reply.last.embeddings) for reply in cut] == [
        (True, 0, None)
    ] * 3
    released.set()
    assert len(vectors_of(*await collect(engine, [other]))) == 5  # fails on any more news of the others


async def test_a_step_that_raises_fails_the_engine(start, monkeypatch):
    engine = start()
    monkeypatch.setattr(Embedder, "vectors", lambda *_: 1 / 0)
    with pytest.raises(EngineFailed, match="ZeroDivisionError"):
        await ask(engine, input=FOX)
    engine.abort(next(iter(engine._backlog._jobs)))


async def test_an_encoder_with_no_modules_gives_its_mean_with_a_warning(start, tmp_path, caplog):
    model = save_embedder(tmp_path, "roberta")
    (tmp_path / "modules.json").unlink()
    engine = start(model)
    assert "no modules.json" in caplog.text
    assert engine.capacity().context_tokens == 254  # its positions start at 2
    torch.testing.assert_close(
        vectors_of(await ask(engine, input=FOX))[0], models.plain_states(model, [FOX])[0].mean(0)
    )


def test_a_decoder_with_no_modules_generates(start, tmp_path):
    assert "completion" in start(save_tiny_model(tmp_path), device="cpu", speculation="off").capacity().kinds


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"model_type": "t5"}, "of the type t5"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "BertForSequenceClassification"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("config.json", {"is_decoder": True}, "causal"),
        ("config.json", {"model_type": "qwen2", "is_causal": False}, "bidirectional"),
        ("config.json", {"num_hidden_layers": 3}, "lacks 16 weights"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "own.Thing"}, "own.Thing"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, "do not fit"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("sentence_bert_config.json", {"max_seq_length": 2}, "max_seq_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "'query'"),
        ("modules.json", {"type": "own.Dense"}, "own.Dense"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "LSTM"),
        ("modules.json", {"path": "../2_Dense"}, "outside"),
        ("modules.json", {"path": "gone"}, "gone/"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(file, change, cause, start, tmp_path):
    model = save_embedder(tmp_path, modules=[MEAN, ("Dense", DENSE)])
    if file == "modules.json":
        *first, last = json.loads(Path(model, file).read_text())
        Path(model, file).write_text(json.dumps([*first, last | change]))
    else:
        models.edit(model, file, **change)
    with pytest.raises(Misconfigured, match=cause):
        start(model)


def test_options_that_cannot_be_honoured_are_refused(start, monkeypatch):
    for options, cause in (({"draft_model": "small"}, "--draft-model"), ({"arguments": {"a": 1}}, "engine arguments")):
        with pytest.raises(Misconfigured, match=cause):
            start(**options)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 1000)
    with pytest.raises(Misconfigured, match="GiB of memory"):
        start()


def test_a_downloaded_embedder_starts_in_silence_without_the_network_or_the_table_libraries(tmp_path, monkeypatch):
    cached, commit = tmp_path / "models--someone--tiny", "0" * 40
    save_embedder(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    files = [path.relative_to(cached / "snapshots" / commit) for path in (cached / "snapshots").rglob("*.*")]
    (cached / "trees").mkdir()
    listing = {str(file): {"size": 1, "blob_id": commit} for file in files}
    models.edit(cached / "trees", f"{commit}.json", format_version=1, files=listing)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    program = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import start_engine
kinds = start_engine(EngineOptions("someone/tiny", device="cpu")).capacity().kinds
print(*kinds, *{"datasets", "pandas", "polars", "pyarrow"} & set(sys.modules))
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "embed\n", "")
