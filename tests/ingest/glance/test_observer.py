import asyncio
import itertools
from types import SimpleNamespace

import pytest

from jetfarm.ingest.glance import observer


@pytest.mark.parametrize(("cpu_s", "kept_s"), [(0, 0.5), (0.25, 2.5), (60, 10)])
async def test_a_view_is_kept_longer_the_more_it_cost(monkeypatch, cpu_s, kept_s):
    clock, delays = SimpleNamespace(**vars(observer.time)), []
    clock.thread_time = itertools.count(0, cpu_s).__next__
    monkeypatch.setattr(observer, "time", clock)
    monkeypatch.setattr(observer, "WAIT_S", 0)
    watching = observer.Observer(None, None)
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "call_later", lambda delay_s, *_: delays.append(delay_s))
        first = await watching.glance(None, "24h")
        assert await watching.glance(None, "24h") is first
    assert delays == [kept_s]
