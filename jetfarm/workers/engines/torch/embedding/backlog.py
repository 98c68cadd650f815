"""Which texts go into which step, and what each job is owed. No tensors, no threads and no clock."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jetfarm.protocol.results import Error
from jetfarm.workers.engines.interface import Output

BROKEN_VECTOR = Error(
    "engine_error", "The model's output for this job is not numbers (NaN or infinite). Try --dtype float32."
)


@dataclass(slots=True, eq=False)
class Job:
    id: int
    priority: int
    inputs: list[list[int]]
    skip: int = 0  # each input's first tokens that are not pooled
    dimensions: int | None = None
    types: list[bytes] | None = None  # only a rerank job's: of each input's tokens
    taken: int = 0
    vectors: dict[int, list[float]] = field(default_factory=dict)  # by input, since steps end in any order
    tokens: int = 0  # computed so far
    busy_s: float = 0.0


@dataclass(slots=True, eq=False)
class Step:
    inputs: list[tuple[Job, int]] = field(default_factory=list)
    tokens: int = 0
    alone: bool = False  # no other step runs or waits
    busy_s: float = 0.0


class Backlog:
    """Several steps may run at once. They share the time that passes meanwhile, so that it is billed once."""

    def __init__(self, step_tokens: int, slots: int) -> None:
        self.steps = self.computed_tokens = self.held_tokens = 0
        self.busy_s = 0.0
        self._step_tokens = step_tokens
        self._slots = slots
        self._jobs: dict[int, Job] = {}
        self._lines: dict[int, deque[Job]] = {}  # by priority; none is empty
        self._running: list[Step] = []
        self._counted_s = 0.0

    def add(self, job: Job) -> None:
        self._jobs[job.id] = job
        self._lines.setdefault(job.priority, deque()).append(job)
        self.held_tokens += sum(map(len, job.inputs))

    def abort(self, request_id: int) -> list[Output]:
        job = self._jobs.get(request_id)
        return [self._end(job, aborted=True)] if job else []

    def take(self, urgent: bool, now_s: float) -> Step | None:
        """An `urgent` step has only interactive jobs. Any other has them only if nothing else waits."""
        others = sorted(priority for priority in self._lines if priority)
        step = Step()
        for priority in [0] if urgent or not others else others:
            self._fill(step, priority)
            if priority in self._lines:
                break
        if not step.inputs:
            return None
        self._count_time(now_s)
        step.alone = not (self._running or self._lines)
        self._running.append(step)
        return step

    def finish(self, step: Step, vectors: Sequence[list[float] | None], now_s: float) -> list[Output]:
        """A vector is None if it is not numbers."""
        self._count_time(now_s)
        self._running.remove(step)
        self.steps += 1
        self.computed_tokens += step.tokens
        outputs = []
        for (job, index), vector in zip(step.inputs, vectors, strict=True):
            if job.id not in self._jobs:
                continue
            job.tokens += len(job.inputs[index])
            job.busy_s += step.busy_s * len(job.inputs[index]) / step.tokens
            if vector is None:
                outputs.append(self._end(job, error=BROKEN_VECTOR))
                continue
            job.vectors[index] = vector
            if len(job.vectors) == len(job.inputs):
                outputs.append(self._end(job))
        return outputs

    def _fill(self, step: Step, priority: int) -> None:
        line = self._lines.get(priority)
        while line and len(step.inputs) < self._slots:
            job = line[0]
            tokens = len(job.inputs[job.taken])
            if step.inputs and step.tokens + tokens > self._step_tokens:
                return
            step.inputs.append((job, job.taken))
            step.tokens += tokens
            job.taken += 1
            if job.taken == len(job.inputs):
                self._leave_line(job)

    def _leave_line(self, job: Job) -> None:
        self._lines[job.priority].remove(job)
        if not self._lines[job.priority]:
            del self._lines[job.priority]

    def _count_time(self, now_s: float) -> None:
        passed_s, self._counted_s = now_s - self._counted_s, now_s
        for step in self._running:
            step.busy_s += passed_s / len(self._running)
        self.busy_s += passed_s if self._running else 0

    def _end(self, job: Job, aborted: bool = False, error: Error | None = None) -> Output:
        del self._jobs[job.id]
        if job.taken < len(job.inputs):
            self._leave_line(job)
        self.held_tokens -= sum(map(len, job.inputs))
        output = Output(job.id, done=True, aborted=aborted, error=error, prompt_tokens=job.tokens, busy_s=job.busy_s)
        if not (aborted or error):
            vectors = [job.vectors[index] for index in range(len(job.inputs))]
            if job.types is None:
                output.embeddings = vectors
            else:
                output.scores = [score for [score] in vectors]
        return output


def by_length(lengths: Sequence[int], most_padding: int) -> Iterator[list[int]]:
    """The texts' numbers in groups, the longest first. Padding a group to its first adds at most so many rows."""
    group: list[int] = []
    padding = 0
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        padding += lengths[group[0]] - lengths[number] if group else 0
        if padding > most_padding:
            yield group
            group, padding = [], 0
        group.append(number)
    yield group
