import contextlib
import os
import signal

import pytest

from tests.rig import Rig
from tests.servers import NatsServer

pytest_plugins = ["tests.postgres"]

# Engines share the cores here, and a thread that spins for its partner keeps that very partner from running.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

SLOW_FIRST = ("faults/test_services", "cli/test_launcher", "faults/", "cli/", "simulation/", "dispatcher/", "db/")


def pytest_collection_modifyitems(items):
    """Each file goes whole to the next free process, so a long one must not start last."""
    items.sort(key=lambda item: [not item.nodeid.startswith(f"tests/{start}") for start in SLOW_FIRST])


@pytest.fixture(autouse=True, scope="session")
def no_outside_farm():
    """A developer's own settings must not send a test's jobs or bills to a real farm."""
    for name in ("JETFARM_NATS", "JETFARM_DB", "JETFARM_HOME", "JETFARM_CONFIG", "JETFARM_TENANT", "JETFARM_LOG"):
        os.environ.pop(name, None)
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TRACEPARENT", "JETFARM_LOG_"))]:
        del os.environ[name]


@pytest.fixture(autouse=True, scope="session")
def signals_reach_children():
    """Children inherit the signals that nohup or a shell's `&` has us ignore. They do not inherit a handler."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def nats_server(tmp_path):
    with NatsServer(tmp_path / "nats") as server:
        yield server


@pytest.fixture
async def rig(nats_server, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        yield Rig(nats_server.url, f"sqlite:///{tmp_path / 'bills.db'}", stack)
