import pytest

from jetfarm.broker import shifts
from jetfarm.broker.connection import connected
from jetfarm.cli import roles
from jetfarm.cli.place import Place
from jetfarm.config import Config
from jetfarm.workers.engines.interface import EngineFailed
from tests.servers import until


async def test_a_worker_that_never_serves_is_paid_for(nats_server, tmp_path):
    def load(_):
        raise EngineFailed("Out of memory.")

    heard, place = [], Place(tmp_path, nats_server.url)
    async with connected(nats_server.url, Config(), None) as connection, shifts.hearing(connection, heard.append):
        with pytest.raises(EngineFailed):
            await roles.serve_worker(place, "127.0.0.1", 0, "m", load, hourly_nanos=5)
        await until(lambda: heard)
    assert (heard[-1].model, heard[-1].rate.hourly_nanos) == ("m", 5)
    assert heard[-1].seen_ns > heard[-1].started_ns
