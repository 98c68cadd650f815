"""A worker that gives every job a token at each step: `python -m benchmarks.gateway.dripping URL SLOTS STEP_S`."""

import asyncio
import sys
from collections.abc import Sequence

from benchmarks.load.engine import CONTEXT_TOKENS
from benchmarks.load.jobs import MODEL, answer
from jetfarm.broker.connection import connected
from jetfarm.cli import loop
from jetfarm.config import Config, WorkerSettings
from jetfarm.protocol.results import Chunk
from jetfarm.workers.engines.interface import Capacity, Output, Request
from jetfarm.workers.worker import Worker


class DrippingEngine:
    """A job goes on until it is aborted."""

    def __init__(self, slots: int, step_s: float) -> None:
        self._slots = slots
        self._step_s = step_s
        self._given: dict[int, int] = {}
        self._aborted: list[Output] = []
        self._steps = 0

    def submit(self, requests: Sequence[Request]) -> None:
        self._given |= {request.id: 0 for request in requests}

    def abort(self, request_id: int) -> None:
        if self._given.pop(request_id, None) is not None:
            self._aborted.append(Output(request_id, [], done=True, aborted=True))

    def capacity(self) -> Capacity:
        return Capacity(("chat",), CONTEXT_TOKENS, self._slots, self._slots * CONTEXT_TOKENS, steps=self._steps)

    async def outputs(self) -> list[Output]:
        await asyncio.sleep(self._step_s)
        self._steps += 1
        outputs, self._aborted = self._aborted, []
        for request_id, given in self._given.items():
            outputs.append(Output(request_id, [Chunk(0, given, *answer(1))]))
            self._given[request_id] = given + 1
        return outputs

    def close(self) -> None:
        self._given.clear()


async def serve(url: str, slots: int, step_s: float) -> None:
    config = Config(worker=WorkerSettings(slots=slots))
    async with connected(url, config, None) as connection:
        await Worker(connection, config, MODEL, DrippingEngine(slots, step_s)).run(asyncio.Event())


if __name__ == "__main__":
    loop.run(serve(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])))
