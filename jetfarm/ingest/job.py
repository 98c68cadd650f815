"""A producer's handle on one job."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from jetfarm.broker import cancels, results, tokens
from jetfarm.broker.connection import Connection
from jetfarm.errors import JetfarmError
from jetfarm.protocol.results import Chunk, Error, Result
from jetfarm.protocol.transcript import Transcript


class JobFailed(JetfarmError):
    """The job ended in an error. `error` has its `code`, its `message` and whether it is `retryable`."""

    def __init__(self, result: Result, error: Error) -> None:
        super().__init__(result, error)
        self.result = result
        self.error = error

    def __str__(self) -> str:
        return f"The job {self.result.id!r} failed with {self.error}"


class Job:
    __slots__ = ("_connection", "_digest", "_key", "_streamed", "_tenant", "id", "run")

    def __init__(
        self, connection: Connection, tenant: str, run: str, job_id: str, key: str, digest: str | None
    ) -> None:
        self.id = job_id
        self.run = run
        self._connection = connection
        self._tenant = tenant
        self._key = key
        self._digest = digest  # None if this process did not publish the job
        self._streamed: Result | None = None  # what a stream ended in, kept for the `result` that usually follows

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}, run={self.run!r})"

    async def result(self, timeout: float | None = None) -> Result:
        """Wait for the job's end. Raises JobFailed on an error; a cancelled job returns what it had generated.

        After `timeout` seconds it raises TimeoutError, and the job goes on.
        """
        streamed, self._streamed = self._streamed, None
        if streamed:
            return self._checked(streamed)
        async with asyncio.timeout(timeout):
            return self._checked(await results.wait(self._connection, self._tenant, self._key))

    async def peek(self) -> Result | None:
        """The stored result, an error included, or None if there is none yet."""
        return await results.peek(self._connection, self._tenant, self._key)

    async def stream(self) -> AsyncGenerator[Chunk, None]:
        """The job's chunks from the first, whenever it is called. Joined by `index`, they equal the result.

        A job that was not submitted with `stream=True`, or has already ended, comes as one chunk for each choice.
        Raises JobFailed, after the last chunk, if the job ends in an error.
        """
        seen = Transcript()
        async with contextlib.aclosing(tokens.follow(self._connection, self._tenant, self._key)) as records:
            async for record in records:
                if self._digest not in (None, record.digest):
                    break
                seen.add(record.chunks)
                for chunk in record.chunks:
                    yield chunk
        result = self._streamed = await results.wait(self._connection, self._tenant, self._key)
        if not self._conflicts(result):
            for chunk in seen.rest_of(result):
                yield chunk
        self._checked(result)

    async def cancel(self) -> None:
        """Ask for the job to end. It is billed for the tokens that it has used."""
        await cancels.cancel(self._connection, self._tenant, self._key)

    def _conflicts(self, result: Result) -> bool:
        # A job refused before its body could be read has no digest, and its own error says more.
        return bool(self._digest and result.digest and result.digest != self._digest)

    def _checked(self, result: Result) -> Result:
        if self._conflicts(result):
            error = Error("id_conflict", "Its id already names a job with another model or body. Use a new id.")
            result = result.failed_with(error)
        if result.error:
            raise JobFailed(result, result.error)
        return result
