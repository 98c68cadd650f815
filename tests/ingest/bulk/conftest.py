import pytest

from tests.ingest.bulk.runs import Files


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("jetfarm.ingest.bulk.exchange.LOOK_EVERY_S", 0.05)
    return Files(tmp_path)
