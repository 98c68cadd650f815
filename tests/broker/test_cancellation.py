"""A cancellation that the broker's client swallowed would leave Ctrl-C unanswered."""

import asyncio

import pytest

from jetfarm.broker.connection import connected
from jetfarm.config import Config


async def test_a_cancellation_that_comes_with_the_last_answer_is_kept(nats_server):
    async with connected(nats_server.url, Config(), 5) as connection:
        listen = connection.client.listen

        async def listen_and_cancel(subject, handler):
            def hear(message):
                handler(message)
                loop = asyncio.get_running_loop()
                loop.call_soon(loop.call_soon, asking.cancel)

            return await listen(subject, hear)

        async def ask_and_go_on():
            await connection.request_each("nobody", [(b"", None)])
            await asyncio.sleep(1)

        connection.client.listen = listen_and_cancel
        asking = asyncio.create_task(ask_and_go_on())
        with pytest.raises(asyncio.CancelledError):
            await asking


async def test_a_cancellation_during_a_flush_is_kept(nats_server):
    async with connected(nats_server.url, Config(), 5) as connection:
        flushing = asyncio.create_task(connection.client._flush_pending(force_flush=True))
        await asyncio.sleep(0)
        flushing.cancel()
        with pytest.raises(asyncio.CancelledError):
            await flushing
