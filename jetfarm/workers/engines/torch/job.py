"""What generation and scoring have in common: a request, its sequences, and its usage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from jetfarm.protocol.results import Error
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.torch.scheduler import Sequence


class Job(ABC):
    def __init__(self, request: Request, prompt_tokens: int, shareable_tokens: int) -> None:
        self.id = request.id
        self.priority = request.priority
        self.stream = request.stream
        self.split = request.split
        self.found_cached: int | None = None  # before a hand-over, after which its sequences find nearly all cached
        self.sequences: list[Sequence] = []
        self.unfinished = 0
        self.busy_s = 0.0
        self.error: Error | None = None
        self._prompt_tokens = prompt_tokens
        self._shareable_tokens = shareable_tokens
        self._resumed = bool(request.resume)

    @property
    def done(self) -> bool:
        return not self.unfinished or self.error is not None

    def report(self, aborted: bool = False) -> "Report":
        lengths = [len(sequence.tokens) for sequence in self.sequences]
        return Report(self, lengths, self.done or aborted, aborted, self.error, self.busy_s)

    def write(self, report: "Report") -> Output:
        # The first sequence is admitted first, and the others share what it computes.
        cached = self.sequences[0].found_cached if self.sequences else None
        if cached is not None and self.found_cached is not None:
            cached = self.found_cached
        output = Output(
            self.id,
            done=report.done,
            aborted=report.aborted,
            error=report.error,
            prompt_tokens=self._prompt_tokens if cached is not None or self._resumed else 0,
            cached_tokens=min(cached or 0, self._shareable_tokens),
            busy_s=report.busy_s,
        )
        if report.error is None:
            self._add_answer(output, report.lengths)
        if report.done:
            self.sequences = []  # they point back here, and would await a full garbage collection
        return output

    @abstractmethod
    def _add_answer(self, output: Output, lengths: list[int]) -> None: ...


@dataclass(slots=True)
class Report:
    """How far a job has come. Making one is cheap, and the text is left to `write`."""

    job: Job
    lengths: list[int]  # of its sequences
    done: bool
    aborted: bool
    error: Error | None
    busy_s: float

    def write(self) -> Output:
        """The news since the job's last report. One other thread may call this, in order, while the job goes on."""
        return self.job.write(self)
