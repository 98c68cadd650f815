"""A producer that remembers which jobs were accepted, and what its readers saw."""

import asyncio
import collections

import jetfarm

RUN = "chaos"
MOST_UNFINISHED = 4000
PUBLISHING = 64


def scripted_job(number):
    """A tenth stream, slowly enough that faults find them half done."""
    if number % 10:
        return {"prompt": f"Job {number}", "max_tokens": 4 + number % 13}
    script = {"step_s": "0.1"}
    return {"prompt": f"Job {number}", "max_tokens": 4 + number % 17, "stream": True, "metadata": script}


def real_job(number):
    """Unseeded samples: a worker that started a stream afresh would not repeat it."""
    content = f"Write {number % 9 + 2} short lines about the sea, in Japanese and with emoji."
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 48, "stream": number % 2 == 0}


class Load:
    def __init__(self, farm, model, jobs, make_job):
        self.jobs = jobs
        self.allowed = jobs  # lowered to spread the jobs over a run of faults
        self.accepted = {}  # the arguments, by id
        self.chunks = collections.defaultdict(list)  # (offset, token ids, text), by id
        self.ended = set()
        self._farm, self._model, self._make_job = farm, model, make_job

    async def run(self):
        """Returns once a subscription has seen every job's result, and every reader has finished."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._subscribe())
            room = asyncio.Semaphore(PUBLISHING)
            for number in range(self.jobs):
                while number >= min(self.allowed, len(self.ended) + MOST_UNFINISHED):
                    await asyncio.sleep(0.02)
                await room.acquire()
                tasks.create_task(self._one(number, room))

    async def _one(self, number, room):
        arguments = self._make_job(number)
        priority = ("interactive", "standard", "bulk")[number % 3]
        job = await self._farm.submit(model=self._model, id=str(number), run=RUN, priority=priority, **arguments)
        self.accepted[job.id] = arguments
        room.release()
        if arguments.get("stream"):
            try:
                async for chunk in job.stream():
                    self.chunks[job.id].append((chunk.offset, chunk.token_ids, chunk.text))
            except jetfarm.JobFailed:
                pass  # the checker judges the result

    async def _subscribe(self):
        async for result in self._farm.results(RUN):
            self.ended.add(result.id)
            if len(self.ended) == self.jobs:
                return
