"""Takes requests from the event loop, tokenises them on threads of its own, and posts the jobs to an engine."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from jetfarm.errors import InvalidJob
from jetfarm.protocol import limits
from jetfarm.protocol.results import Error
from jetfarm.telemetry import trail
from jetfarm.workers.engines.encoder import PIECE_CHARS
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.prompts import PromptBuilder, size_of

log = logging.getLogger(__name__)

J = TypeVar("J")
Lane = queue.PriorityQueue[tuple[int, int, list[Request]]]  # by priority, then arrival

# Nobody else waits behind a huge prompt, and an interactive job waits behind no other kind.
_LANES = _URGENT, _ORDINARY, _HUGE = range(3)


@dataclass(slots=True)
class Arrivals(Generic[J]):
    urgent: bool
    jobs: dict[int, J] = field(default_factory=dict)  # by request id
    refusals: list[Output] = field(default_factory=list)


class Intake(Generic[J]):
    def __init__(
        self,
        new_builder: Callable[[], PromptBuilder],
        prepare: Callable[[Request, PromptBuilder], J],
        post: Callable[[Arrivals[J] | int], None],
        whole_batches: bool,
    ) -> None:
        """`post` is called from any thread, and an int is an abort. The engine passes all arrivals to `claim`."""
        self._prepare = prepare
        self._post = post
        self._whole_batches = whole_batches
        self._closed = False
        self._lock = threading.Lock()
        self._arriving: dict[int, bool] = {}  # requests that the engine has yet to claim, and whether each was aborted
        self._numbers = itertools.count()
        self._lanes = [Lane() for _ in _LANES]
        self._threads = []
        for lane in self._lanes:
            builder = new_builder()
            builder.warm_up()
            thread = threading.Thread(target=self._run, args=(lane, builder), name="jetfarm-tokens", daemon=True)
            self._threads.append(thread)
        for thread in self._threads:
            thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            self._arriving.update((request.id, False) for request in requests)
        groups: dict[tuple[int, int], list[Request]] = {}
        for request in requests:
            lane = _HUGE if size_of(request.body) > PIECE_CHARS else _ORDINARY if request.priority else _URGENT
            groups.setdefault((request.priority, lane), []).append(request)
        for (priority, lane), group in sorted(groups.items()):
            for batch in [group] if self._whole_batches else ([request] for request in group):
                self._lanes[lane].put((priority, next(self._numbers), batch))

    def abort(self, request_id: int) -> None:
        with self._lock:
            if request_id in self._arriving:
                self._arriving[request_id] = True
            else:
                self._post(request_id)

    def claim(self, arrivals: Arrivals[J]) -> list[tuple[J, bool]]:
        """Each job, and whether it was aborted on its way. Later aborts are posted."""
        with self._lock:
            for refusal in arrivals.refusals:
                self._arriving.pop(refusal.request_id, None)
            return [(job, self._arriving.pop(request_id, False)) for request_id, job in arrivals.jobs.items()]

    def close(self) -> None:
        self._closed = True
        for lane in self._lanes:
            lane.put((-1, next(self._numbers), []))
        for thread in self._threads:
            thread.join(timeout=5)

    def _run(self, lane: Lane, builder: PromptBuilder) -> None:
        while not self._closed:
            if requests := lane.get()[2]:
                self._post(self._tokenise(requests, builder))

    def _tokenise(self, requests: list[Request], builder: PromptBuilder) -> Arrivals[J]:
        arrivals: Arrivals[J] = Arrivals(urgent=not requests[0].priority)
        for request in requests:
            try:
                arrivals.jobs[request.id] = self._prepare(request, builder)
            except InvalidJob as error:
                arrivals.refusals.append(Output(request.id, done=True, error=Error(error.code, str(error))))
            except Exception as error:  # whatever one job does to the tokenizer costs that job alone
                trace_id = request.trace.trace_id if request.trace else None
                log.exception(
                    "Cannot prepare a job", extra=trail.about(request.job, request.run, request.tenant, trace_id)
                )
                message = f"The job could not be tokenised: {error!r}"[: limits.ERROR_CHARS]
                arrivals.refusals.append(Output(request.id, done=True, error=Error("engine_error", message)))
        return arrivals
