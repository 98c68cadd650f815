"""uvicorn in the caller's event loop, on the caller's socket."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from jetfarm.ingest.gateway.heads import Http

BACKLOG = 4096
IDLE_CONNECTION_S = 75  # longer than clients and load balancers keep theirs, so that it is they who close it


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the process's own


async def serve(
    app: FastAPI, listener: socket.socket, stop: asyncio.Event, at_once: asyncio.Event, drain_s: float
) -> None:
    """Serve until `stop`. Requests under way then have `drain_s`, or until `at_once`, and are then cancelled."""
    config = uvicorn.Config(
        app,
        http=Http,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=IDLE_CONNECTION_S,
    )
    server = _Server(config)
    serving = asyncio.ensure_future(server.serve([listener]))
    stopping, hurrying = asyncio.ensure_future(stop.wait()), asyncio.ensure_future(at_once.wait())
    try:
        await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        await asyncio.wait([serving, hurrying], timeout=drain_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        server.should_exit = server.force_exit = True
        stopping.cancel()
        hurrying.cancel()
        for connection in list(server.server_state.connections):  # as a hang-up, which cancels their jobs
            connection.transport.abort()
        await serving
