"""Gateways in the test's own event loop, in front of the rig's farm."""

import asyncio
import contextlib
import socket

import aiohttp
import openai
import pytest

from jetfarm.ingest.gateway.app import create_app
from jetfarm.ingest.gateway.callers import Caller
from jetfarm.ingest.gateway.server import serve
from jetfarm.ingest.gateway.services import Services
from jetfarm.tasks import Tasks


class ByName:
    """The key is the tenant's name."""

    def __init__(self):
        self.callers = {}

    async def identify(self, request):
        name = request.headers.get("authorization", "default").rpartition(" ")[2]
        return self.callers.get(name) or Caller(name)


class Gateway:
    def __init__(self, url, services, stack):
        self.url, self.services, self._stack = url, services, stack
        self.stop, self.at_once = asyncio.Event(), asyncio.Event()
        self.openai = self.client()
        self.http = aiohttp.ClientSession(url)
        stack.push_async_callback(self.http.close)

    def client(self, key="default"):
        client = openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self._stack.push_async_callback(client.close)
        return client

    async def kill(self):
        self.stop.set()
        self.at_once.set()
        await self.serving


@pytest.fixture
async def gateways(rig):
    """Call it for each gateway, once the rig has started."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(door=None, more=()):
            tasks = await stack.enter_async_context(Tasks())
            services = Services(await rig.connection(), rig.config, tasks, door or ByName())
            tasks.spawn(services.lookout.keep_looking())
            listener = socket.create_server(("127.0.0.1", 0))
            gateway = Gateway(f"http://127.0.0.1:{listener.getsockname()[1]}", services, stack)
            gateway.serving = asyncio.create_task(
                serve(create_app(services, more), listener, gateway.stop, gateway.at_once, 60)
            )
            stack.push_async_callback(gateway.kill)
            return gateway

        yield start


@pytest.fixture
async def gateway(rig, gateways):
    """One, on a farm with one scripted worker."""
    await rig.start()
    return await gateways()
