"""The SDK for code that does not await. It runs its own event loop in a thread, so it also works in a notebook."""

import asyncio
import itertools
import threading
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from jetfarm.errors import BrokerUnavailable
from jetfarm.ingest.client import Farm, connect
from jetfarm.ingest.job import Job
from jetfarm.protocol.results import Chunk, Result

T = TypeVar("T")


class _LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="jetfarm", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def wait(self, work: Awaitable[T]) -> T:
        async def awaited() -> T:
            return await work

        if self.closed:
            if asyncio.iscoroutine(work):
                work.close()
            raise BrokerUnavailable("The farm is closed.")
        future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, or a notebook's stop button

    def each(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        # A generator that is left unfinished is closed by the loop's own hook, once it is dropped.
        try:
            while True:
                yield self.wait(anext(items))
        except StopAsyncIteration:
            return

    def close(self) -> None:
        self.wait(_cancel_others())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()


class BlockingJob:
    """`Job`, without `await`."""

    def __init__(self, loop: _LoopThread, job: Job) -> None:
        self.id = job.id
        self.run = job.run
        self._loop = loop
        self._job = job

    def result(self, timeout: float | None = None) -> Result:
        return self._loop.wait(self._job.result(timeout))

    def peek(self) -> Result | None:
        return self._loop.wait(self._job.peek())

    def stream(self) -> Iterator[Chunk]:
        return self._loop.each(self._job.stream())

    def cancel(self) -> None:
        self._loop.wait(self._job.cancel())


class BlockingFarm:
    """`Farm`, without `await`. Threads may share one."""

    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._loop = _LoopThread()
        try:
            self._loop.wait(farm)
        except BaseException:
            self._loop.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.closed:
            self._loop.wait(self._farm.close())
            self._loop.close()

    def submit(self, **arguments: Any) -> BlockingJob:
        return BlockingJob(self._loop, self._loop.wait(self._farm.submit(**arguments)))

    def submit_many(
        self, jobs: Iterable[Mapping[str, Any]], *, in_flight: int = 256, **shared: Any
    ) -> list[BlockingJob]:
        """`jobs` is read in the caller's thread, `in_flight` at a time, so it may itself use this client."""
        accepted: list[Job] = []
        unread = iter(jobs)
        while some := list(itertools.islice(unread, max(in_flight, 1))):
            accepted += self._loop.wait(self._farm._submit_from(len(accepted), some, in_flight, shared))
        return [BlockingJob(self._loop, job) for job in accepted]

    def run(self, data: object, **keywords: Any) -> Any:
        return self._loop.wait(self._farm.run(data, **keywords))

    def score(self, data: object, **keywords: Any) -> Any:
        return self._loop.wait(self._farm.score(data, **keywords))

    def embed(self, data: object, **keywords: Any) -> Any:
        return self._loop.wait(self._farm.embed(data, **keywords))

    def job(self, id: str, *, run: str = "") -> BlockingJob:
        return BlockingJob(self._loop, self._farm.job(id, run=run))

    def results(self, run: str | None = None, **arguments: Any) -> Iterator[Result]:
        return self._loop.each(self._farm.results(run, **arguments))

    def cancel(self, id: str | None = None, *, run: str | None = None) -> None:
        self._loop.wait(self._farm.cancel(id, run=run))

    def why_waiting(self, model: str) -> str | None:
        return self._loop.wait(self._farm.why_waiting(model))


def connect_blocking(url: str | None = None, **options: Any) -> BlockingFarm:
    """Takes `connect`'s arguments, and connects at once."""
    return BlockingFarm(connect(url, **options))
