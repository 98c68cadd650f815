import pytest
import torch

from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import start_engine
from tests.workers.engines.torch.embedding.models import save_embedder


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def start(tiny_bert):
    """Starts engines, by default on the tiny BERT and on a GPU if there is one, and checks that they end up empty."""
    engines, threads = [], torch.get_num_threads()

    def start(model=tiny_bert, **options):
        engines.append(start_engine(EngineOptions(model, **({"threads": 2} | options))))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
    torch.set_num_threads(threads)
    assert [engine.capacity().kv_used_tokens for engine in engines] == [0] * len(engines)
