import json
from pathlib import Path

import pytest

from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.torch import memory
from jetfarm.workers.engines.torch.checkpoint import Checkpoint
from tests.workers.engines.tiny import save_tiny_model, tiny_tokenizer


@pytest.fixture
def loaded(monkeypatch):
    """The models whose weights were read."""
    names, load = [], Checkpoint.load_model
    monkeypatch.setattr(Checkpoint, "load_model", lambda self, dtype: names.append(self.name) or load(self, dtype))
    return names


def test_a_vocabulary_of_the_same_size_in_another_order_is_refused_before_any_weights(start, tmp_path, loaded):
    path = Path(save_tiny_model(tmp_path), "tokenizer.json")
    tokenizer = json.loads(path.read_text())
    numbers = tokenizer["model"]["vocab"]
    numbers["a"], numbers["b"] = numbers["b"], numbers["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(
        Misconfigured, match=r"another vocabulary.*'a' is number 68 in it and number 67.*same tokenizer"
    ):
        start(draft_model=str(tmp_path))
    assert loaded == []


def test_a_vocabulary_with_a_further_token_is_refused(start, tmp_path):
    folder, tokenizer = save_tiny_model(tmp_path), tiny_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(Misconfigured, match=r"'<think>' is number \d+ in it and missing in the other"):
        start(draft_model=folder)


def test_a_draft_model_that_cannot_be_loaded_is_named_before_the_large_one_is_read(start, tmp_path, tiny_llama, loaded):
    with pytest.raises(Misconfigured, match=r"--draft-model \./absent: There is no folder"):
        start(draft_model="./absent")
    Path(save_tiny_model(tmp_path), "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(Misconfigured, match=r"--draft-model .*: Cannot load.*Check its files"):
        start(draft_model=str(tmp_path))
    assert tiny_llama not in loaded


def test_the_draft_model_and_its_cache_count_against_the_memory(start, small, tmp_path, monkeypatch, loaded):
    alone, both = (start(kv_cache_bytes=1 << 20, **draft).capacity() for draft in ({}, {"draft_model": small}))
    assert both.weight_bytes > alone.weight_bytes
    assert both.kv_bytes == 2 * alone.kv_bytes

    path = Path(save_tiny_model(tmp_path), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 10_000_000}))
    monkeypatch.setattr(memory, "available_bytes", lambda device: 2 << 30)
    loaded.clear()
    with pytest.raises(Misconfigured, match=r"with its draft model needs .* 2\.0 GiB is free"):
        start(draft_model=str(tmp_path))
    assert loaded == []
