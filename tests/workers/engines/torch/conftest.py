from types import SimpleNamespace

import pytest

from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import TorchEngine
from tests.workers.engines.driving import Reference
from tests.workers.engines.tiny import save_tiny_model


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def reference(tiny_llama):
    return Reference(tiny_llama)


@pytest.fixture
def start(tiny_llama):
    """Starts engines, by default on the tiny Llama in float32, and checks at the end that they hold no pages."""
    engines = []

    def start(model=tiny_llama, **options):
        engines.append(TorchEngine(EngineOptions(model, **({"dtype": "float32", "device": "cpu"} | options))))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
    assert [engine.capacity().kv_used_tokens for engine in engines] == [0] * len(engines)


@pytest.fixture
def engine(start):
    return start()


@pytest.fixture
def always_drafting(monkeypatch):
    """Takes the machine's speed out of the decision to draft: rows and the draft model cost next to nothing."""
    from jetfarm.workers.engines.torch.speculation.controller import Controller

    def flat(seconds):
        """A property, so that it holds for engines that have started already."""
        costs = SimpleNamespace(row_s=seconds / 1e9, seconds=lambda rows: seconds, observe=lambda *_: None)
        return property(lambda _: costs, lambda *_: None)

    monkeypatch.setattr(Controller, "steps", flat(1e6), raising=False)
    monkeypatch.setattr(Controller, "passes", flat(1e-3), raising=False)


@pytest.fixture
def scripted(monkeypatch):
    """Makes the model say the given tokens, whatever its weights, by raising their logits before sampling."""
    from jetfarm.workers.engines.torch.sampling import Sampler

    sample = Sampler.sample

    def script(tokens):
        def steered(self, logits, draws):
            for row, draw in enumerate(draws):
                logits[row, tokens[draw.generated % len(tokens)]] += 1000
            return sample(self, logits, draws)

        monkeypatch.setattr(Sampler, "sample", steered)

    return script
