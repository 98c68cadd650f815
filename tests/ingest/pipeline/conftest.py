import pytest

from tests.ingest.pipeline.piped import Piped


@pytest.fixture
def piped(tmp_path, monkeypatch):
    monkeypatch.setattr("jetfarm.ingest.bulk.exchange.LOOK_EVERY_S", 0.05)
    return Piped(tmp_path)
