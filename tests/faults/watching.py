"""Jobs with a reader on each, and the promises that must hold for them in the end."""

import asyncio

from tests.rig import MODEL, cost_nanos, slow
from tests.servers import until


class Streams:
    def __init__(self, jobs):
        self.jobs = jobs
        self.chunks = {job: [] for job in jobs}
        self.reading = asyncio.gather(*map(self._read, jobs))

    @classmethod
    async def start(cls, client, count, max_tokens=60, **arguments):
        """Returns once each is flowing. A scripted one takes three seconds."""
        arguments = {"model": MODEL, "prompt": "x" * 40, "metadata": slow(0.05), "max_tokens": max_tokens, **arguments}
        streams = cls(await client.submit_many([{}] * count, stream=True, **arguments))
        await until(lambda: all(streams.chunks.values()))
        return streams

    async def _read(self, job):
        async for chunk in job.stream():
            self.chunks[job].append(chunk)

    async def check(self):
        """Each reader got every token once and in order. Returns the results."""
        await self.reading
        results = [await job.result() for job in self.jobs]
        for result, chunks in zip(results, self.chunks.values(), strict=True):
            check_stream(chunks, result)
        return results


def check_stream(chunks, result):
    tokens = []
    for chunk in chunks:
        assert chunk.offset == len(tokens)
        tokens += chunk.token_ids
    assert (result.status, tokens) == ("ok", result.choices[0].token_ids)
    assert "".join(chunk.text for chunk in chunks) == result.text


def check_billed_once(bills, results):
    assert sorted((bill.job_id, bill.completion_tokens, bill.cost_nanos) for bill in bills) == sorted(
        (result.id, result.usage.completion_tokens, cost_nanos(result.usage)) for result in results
    )


class Dying:
    """Passes on the engine's news up to a last chunk, by default the first that releases none of its text."""

    def __init__(self, engine, is_last=lambda chunk: not chunk.text):
        self._is_last = is_last
        self.submit, self.abort, self.capacity = engine.submit, engine.abort, engine.capacity
        self._engine = engine
        self._dead = False
        self.finished = asyncio.Event()

    async def outputs(self):
        outputs = []
        while not outputs:
            for output in await self._engine.outputs():
                if not self._dead:
                    outputs.append(output)
                    self._dead = any(chunk.token_ids and self._is_last(chunk) for chunk in output.chunks)
                elif output.done:
                    self.finished.set()
        return outputs
