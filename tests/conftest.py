import contextlib
import os

import pytest

from tests.rig import Rig
from tests.servers import NatsServer

pytest_plugins = ["tests.postgres"]


def pytest_collection_modifyitems(items):
    """The three-minute outage goes first, so that the other tests run beside it."""
    items.sort(key=lambda item: "three_minutes" not in item.name)


@pytest.fixture(autouse=True, scope="session")
def no_outside_farm():
    """A developer's own settings must not send a test's jobs or bills to a real farm."""
    for name in ("JETFARM_NATS", "JETFARM_DB", "JETFARM_HOME", "JETFARM_CONFIG", "JETFARM_TENANT", "JETFARM_LOG"):
        os.environ.pop(name, None)
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TRACEPARENT", "JETFARM_LOG_"))]:
        del os.environ[name]


@pytest.fixture
def nats_server(tmp_path):
    with NatsServer(tmp_path / "nats") as server:
        yield server


@pytest.fixture
async def rig(nats_server, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        yield Rig(nats_server.url, f"sqlite:///{tmp_path / 'bills.db'}", stack)
