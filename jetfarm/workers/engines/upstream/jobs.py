"""Sees each request to its one ending: an answer, an error, an abort, or a return to the farm. For one event loop."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass

from jetfarm.protocol import limits
from jetfarm.protocol.bodies import Generation
from jetfarm.protocol.features import features_of
from jetfarm.protocol.results import Error
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.upstream.calls import Call
from jetfarm.workers.engines.upstream.dialects import Profile
from jetfarm.workers.engines.upstream.faults import Blame, Fault
from jetfarm.workers.engines.upstream.health import Strikes
from jetfarm.workers.engines.upstream.pacing import backoff_s
from jetfarm.workers.engines.upstream.payloads import kind_of
from jetfarm.workers.engines.upstream.provider import Provider

Spawn = Callable[[Coroutine[None, None, None]], asyncio.Task[None]]


@dataclass(slots=True)
class _Job:
    request: Request
    task: asyncio.Task[None] | None = None
    call: Call | None = None  # while a request of its is with the provider
    reported: bool = False  # whether chunks have left, so that it cannot start again
    share_from_s: float = 0.0
    busy_s: float = 0.0


class BusyClock:
    """The time for which any request was with the provider, shared evenly between those that were."""

    def __init__(self) -> None:
        self.busy_s = 0.0
        self._share_s = self._last_s = 0.0
        self._running = 0

    def share_s(self, change: int = 0) -> float:
        """What a request that had always been running would have been charged by now."""
        now_s = time.monotonic()
        if self._running:
            self.busy_s += now_s - self._last_s
            self._share_s += (now_s - self._last_s) / self._running
        self._last_s = now_s
        self._running += change
        return self._share_s


class Jobs:
    def __init__(self, provider: Provider, spawn: Spawn, emit: Callable[[Output], None]) -> None:
        self.clock = BusyClock()
        self.prefill_tokens = self.decode_tokens = 0
        self._provider = provider
        self._spawn = spawn
        self._emit = emit
        self._jobs: dict[int, _Job] = {}

    def submit(self, requests: Sequence[Request]) -> None:
        for request in sorted(requests, key=lambda each: each.priority):
            job = self._jobs[request.id] = _Job(request)
            if _already_whole(request):
                self._end(job)
            elif any(each.text or each.token_ids or each.tool_calls or each.finish_reason for each in request.resume):
                message = "The job's worker was lost in mid-stream, and a provider cannot continue. Send it again."
                self._end(job, error=Error("interrupted", message, retryable=True))
            elif self._provider.paused:
                self._end(job, returned=True)
            elif error := _unsupported(self._provider.profile, request):
                self._end(job, error=error)
            else:
                job.task = self._spawn(self._see_through(job))

    def abort(self, request_id: int) -> None:
        if job := self._jobs.get(request_id):
            if job.call and job.call.answer:
                job.call.answer.cancel()
            self._end(job, job.call, aborted=True)

    def return_unstarted(self) -> None:
        for job in [job for job in self._jobs.values() if job.call is None]:
            self._end(job, returned=True)

    async def _see_through(self, job: _Job) -> None:
        provider, kind, strikes = self._provider, kind_of(job.request.body), Strikes()
        arrived_s = time.monotonic()
        while job.request.id in self._jobs and (fault := await self._attempt(job)):
            if fault.status == 403 and fault.blame is Blame.SETTINGS and strikes.failures:  # while a probe got through
                fault.blame, fault.code = Blame.JOB, "provider_refused"
            if fault.blame is Blame.JOB:
                said = f"The provider refused the job with {provider.quote(fault)}" if fault.status else ""
                return self._end(job, error=Error(fault.code, f"{said or provider.quote(fault)}."))
            vouched = provider.doubt(kind) if strikes.add(fault.blame) else None
            if job.reported:
                message = f"The provider broke off the stream with {provider.quote(fault)}. Send the job again."
                return self._end(job, error=Error("interrupted", message, retryable=True))
            if provider.paused:
                return self._end(job, returned=True)
            if vouched:
                await vouched.wait()  # if the provider is down instead, the pause returns the job
            if strikes.out:
                attempts = strikes.failures + strikes.throttles
                message = f"The provider failed this job {attempts} times, the last with {provider.quote(fault)}."
                self._end(job, error=Error(fault.code, message[: limits.ERROR_CHARS], retryable=True))
                return provider.lost_job(fault, arrived_s)
            if fault.blame is not Blame.THROTTLED:  # a throttle holds up all requests, in the pacer
                await asyncio.sleep(backoff_s(strikes.failures, random.random()))
        return None

    async def _attempt(self, job: _Job) -> Fault | None:
        request = job.request
        call = self._provider.call(request.tenant, request.body)
        try:
            async with self._provider.turn(request.priority, request.id, request.body, call, request.trace) as endpoint:
                job.call, job.share_from_s = call, self.clock.share_s(+1)
                try:
                    await call.run(endpoint, (lambda: self._report(job, call)) if request.stream else None)
                finally:
                    job.busy_s += self.clock.share_s(-1) - job.share_from_s
                    job.call = None
        except Fault as fault:
            return fault
        self._end(job, call)
        return None

    def _report(self, job: _Job, call: Call) -> None:
        output = self._output(job, call)
        if output.chunks:
            job.reported = True
            self._emit(output)

    def _end(
        self,
        job: _Job,
        call: Call | None = None,
        *,
        error: Error | None = None,
        aborted: bool = False,
        returned: bool = False,
    ) -> None:
        if self._jobs.pop(job.request.id, None) is None:  # an abort and a timeout fell together
            return
        if job.task:
            job.task.cancel()
        output = self._output(job, call)
        output.done, output.error, output.aborted, output.returned = True, error, aborted, returned
        self.prefill_tokens += output.prompt_tokens - output.cached_tokens
        self.decode_tokens += output.completion_tokens
        self._emit(output)

    def _output(self, job: _Job, call: Call | None) -> Output:
        busy_s = job.busy_s + (self.clock.share_s() - job.share_from_s if job.call else 0)
        if call is None:
            return Output(job.request.id, busy_s=busy_s)
        usage = call.usage
        return Output(
            job.request.id,
            call.answer.take_chunks() if call.answer else [],
            scores=call.scores,
            score_tokens=call.score_tokens,
            embeddings=call.embeddings,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            busy_s=busy_s,
        )


def _already_whole(request: Request) -> bool:
    finished = sum(choice.finish_reason is not None for choice in request.resume)
    return isinstance(request.body, Generation) and finished == request.body.n


def _unsupported(profile: Profile, request: Request) -> Error | None:
    if (kind := kind_of(request.body)) not in profile.kinds:
        message = f"This provider serves {', '.join(profile.kinds)} jobs for {profile.model}, and no {kind} jobs."
        return Error("unsupported_kind", message)
    if lacking := sorted(features_of(request.body) - profile.features):
        names = ", ".join(f"`{name}`" for name in lacking)
        message = f"This provider ({profile.dialect.name}) does not honour {names}. Do without, or use another worker."
        return Error("unsupported_feature", message)
    return None
