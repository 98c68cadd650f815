import pytest
import torch
import transformers

from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.speculation.suffixes import SuffixDrafter
from tests.workers.engines.tiny import tiny_tokenizer


@pytest.fixture(scope="session")
def derive(tiny_llama, tmp_path_factory):
    """Saves a blurred copy of the tiny Llama, which agrees with it on some tokens."""

    @torch.no_grad()
    def derive(blur=0.015, padding=0, change=lambda model: None, **settings):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, **settings)
        with torch.random.fork_rng():
            torch.manual_seed(1)
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * blur)
            model.resize_token_embeddings(model.config.vocab_size + padding, mean_resizing=False)
        change(model)
        folder = tmp_path_factory.mktemp("derived")
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return str(folder)

    return derive


@pytest.fixture(scope="session")
def small(derive):
    return derive()


@pytest.fixture
def model_alone(monkeypatch, always_drafting):
    """Every draft is the draft model's."""
    monkeypatch.setattr(SuffixDrafter, "guess", lambda *_: None)


@pytest.fixture
def unrounded(monkeypatch):
    """The draft model is not quantised, so transformers can say what it should guess."""
    monkeypatch.setattr(Hardware, "can_quantize", False)
