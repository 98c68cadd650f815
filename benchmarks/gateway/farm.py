"""Our side: a farm with one gateway, whose tenant has a key, rate limits and a budget."""

import contextlib
import sys
import time
from collections.abc import AsyncIterator

from benchmarks.gateway.clients import Endpoint
from benchmarks.load.processes import Deployment, deployment, free_port
from jetfarm.db import keys

TENANT = "bench"
# Every request is counted against these, and none is refused.
LIMITS = f"""
[tenants.{TENANT}]
requests_per_minute = 10_000_000
tokens_per_minute = 1_000_000_000
budget = "1000000"
"""


@contextlib.asynccontextmanager
async def with_gateway() -> AsyncIterator[tuple[Deployment, Endpoint]]:
    """With no worker yet."""
    async with deployment(settings=LIMITS) as farm:
        secret, key = keys.mint(TENANT, time.time())
        keys.add(farm.db, key)
        port = free_port()
        farm.processes.start("gateway", sys.executable, "-m", "jetfarm", "gateway", f"--port={port}", *farm.place)
        await farm.processes.until_logged("gateway", "ready\n")
        yield farm, Endpoint("jetfarm", port, secret)
