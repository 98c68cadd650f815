"""The engine's step: schedule, draft, run, commit. Synchronous, and used from one thread."""

from dataclasses import dataclass

from torch import Tensor

from jetfarm.workers.engines.choices import BROKEN_LOGITS, Logprobs
from jetfarm.workers.engines.interface import Output
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.generation import Answer
from jetfarm.workers.engines.torch.job import Job
from jetfarm.workers.engines.torch.runner import Runner
from jetfarm.workers.engines.torch.sampling import Draw, Sampler
from jetfarm.workers.engines.torch.scheduler import Plan, Scheduler, Sequence, Span
from jetfarm.workers.engines.torch.scoring import Branch, ScoreJob
from jetfarm.workers.engines.torch.speculator import Speculator


@dataclass(slots=True)
class Counters:
    steps: int = 0
    busy_s: float = 0.0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


Sample = tuple[int, Logprobs | None]
Reader = tuple[Span[Sequence], ScoreJob, int, list[int]]  # of one row of logits: its depth, and the choices


class Core:
    def __init__(
        self,
        scheduler: Scheduler[Sequence],
        runner: Runner,
        sampler: Sampler,
        speculator: Speculator | None,
        turn_s: float,
    ) -> None:
        """`turn_s` is how long an interrupted step runs between two tokens of the urgent streams outside it."""
        self.scheduler = scheduler
        self.runner = runner
        self.counters = Counters()
        self._alarm = runner.alarm
        self._sampler = sampler
        self._speculator = speculator
        self._turn_s = turn_s
        self._jobs: dict[int, Job] = {}
        self._ending: dict[int, bool] = {}  # jobs that end with the suspended step, and whether each was aborted

    def add(self, job: Job) -> list[Output]:
        if job.done:  # another worker had all but finished it
            return [job.report()]
        self._jobs[job.id] = job
        for sequence in job.sequences:
            self.scheduler.add(sequence)
        return []

    def abort(self, request_id: int) -> list[Output]:
        job = self._jobs.get(request_id)
        return self._end(job, aborted=True) if job else []

    def step(self) -> list[Output]:
        """The alarm's handler may `suspend` it, and then `add`, `abort` and `interject`."""
        started_s = self._alarm.own_time_s()
        outputs = self._run(self.scheduler.schedule(), started_s)
        ending, self._ending = self._ending, {}
        for request_id, aborted in ending.items():
            if job := self._jobs.get(request_id):
                outputs += self._end(job, aborted)
        return outputs

    def suspend(self) -> None:
        self.scheduler.suspend()

    def interject(self) -> list[Output] | None:
        """Run a step of urgent sequences, if one is owed. After None, the suspended step should go on."""
        started_s, due = self._alarm.own_time_s(), self._alarm.due
        plan = self.scheduler.interject(due)
        outputs = self._run(plan, started_s) if plan else None
        if plan or due or not self._alarm.signals.due_ns:
            self._alarm.set_timer(self._turn_s)
        return outputs

    def _run(self, plan: Plan[Sequence], started_s: float) -> list[Output]:
        # Sequences with a common prefix go side by side, so that its pages are still in the CPU's cache for the next.
        plan.spans.sort(key=lambda span: span.sequence.table.pages)
        answers = [(span, span.sequence) for span in plan.spans if isinstance(span.sequence, Answer)]
        branches = [(span, span.sequence) for span in plan.spans if isinstance(span.sequence, Branch)]
        ready = [(span, answer) for span, answer in answers if span.stop > answer.logits_from]
        if self._speculator:
            self._speculator.draft(plan, ready)
            self.counters.drafted_tokens += sum(len(span.draft) for span, _ in ready)
        drafted_s = self._alarm.own_time_s()
        batch = Batch.of([span for span, _ in answers] + [span for span, _ in branches], plan.copies)
        readers = [(span, branch.job, *reader) for span, branch in branches for reader in branch.readers(span.stop)]
        sampled_rows = int(batch.logit_counts[: len(answers)].sum())

        # No job is changed in here, since any span may turn out void.
        with self._alarm.arming(plan.interruptible):
            hidden = self.runner.forward(batch)
            samples = self._sample(ready, hidden[:sampled_rows])
            logprobs = self._read(readers, hidden[sampled_rows:])

        self.scheduler.commit(plan)
        row = 0
        for span, answer in ready:
            if not span.void:
                self._accept(answer, span.draft, samples[row : row + len(span.draft) + 1])
            row += len(span.draft) + 1
        self._score(branches, readers, logprobs)

        seconds = self._alarm.own_time_s() - started_s
        if self._speculator:
            self._speculator.observe(plan, ready, started_s + seconds - drafted_s)
        self.counters.steps += 1
        self.counters.busy_s += seconds
        return self._report([*answers, *branches], seconds / len(batch.tokens))

    def _sample(self, ready: list[tuple[Span[Sequence], Answer]], hidden: Tensor) -> list[Sample]:
        draws = [
            Draw(answer.job.settings, answer.noise_key, answer.tokens, span.draft[:guessed])
            for span, answer in ready
            for guessed in range(len(span.draft) + 1)
        ]
        samples: list[Sample] = []
        for rows, logits in self.runner.logits(hidden):
            samples += zip(*self._sampler.sample(logits, draws[rows]), strict=True)
        return samples

    def _accept(self, answer: Answer, draft: tuple[int, ...], samples: list[Sample]) -> None:
        """Keep the samples for as long as each was drawn behind the right tokens."""
        produced: list[int] = []
        for token, logprobs in samples:
            if token < 0:
                answer.job.error = BROKEN_LOGITS
                break
            answer.append(token, logprobs)
            produced.append(token)
            if answer.finish_reason:
                self._finish(answer, answer.job)
                break
            if len(produced) > len(draft) or token != draft[len(produced) - 1]:
                break
            answer.computed += 1
            self.counters.accepted_tokens += 1
        self.counters.decode_tokens += len(produced)

    def _read(self, readers: list[Reader], hidden: Tensor) -> list[float]:
        """The logprob of each reader's choices, joined."""
        logprobs: list[float] = []
        for rows, logits in self.runner.logits(hidden):
            reads = [
                (row, job.choices[choice][depth])
                for row, (_, job, depth, choices) in enumerate(readers[rows])
                for choice in choices
            ]
            logprobs += self._sampler.logprobs(logits, [row for row, _ in reads], [token for _, token in reads])
        return logprobs

    def _score(self, branches: list[tuple[Span[Sequence], Branch]], readers: list[Reader], read: list[float]) -> None:
        places = ((span, job, choice, depth) for span, job, depth, choices in readers for choice in choices)
        for (span, job, choice, depth), logprob in zip(places, read, strict=True):
            if not span.void:
                job.record(choice, depth, logprob)
        for span, branch in branches:
            if not span.void:
                branch.logits_from = max(branch.logits_from, span.stop)
                if span.stop == len(branch.tokens):
                    self._finish(branch, branch.job)

    def _report(self, served: list[tuple[Span[Sequence], Answer | Branch]], row_s: float) -> list[Output]:
        news: dict[int, Job] = {}
        for span, sequence in served:
            job = sequence.job
            job.busy_s += (span.stop - span.start) * row_s
            if not (isinstance(sequence, Answer) and span.start >= sequence.job.settings.prompt_tokens):
                self.counters.prefill_tokens += span.stop - span.start - len(span.draft)
            if (job.stream or job.done) and job.id in self._jobs:
                news[job.id] = job
        outputs = [output for job in news.values() for output in (self._end(job) if job.done else [job.report()])]
        return [output for output in outputs if output.done or output.chunks]

    def _finish(self, sequence: Sequence, job: Job) -> None:
        self.scheduler.remove(sequence)
        job.unfinished -= 1

    def _end(self, job: Job, aborted: bool = False) -> list[Output]:
        if any(map(self.scheduler.is_suspended, job.sequences)):
            self._ending[job.id] = aborted
            return []
        del self._jobs[job.id]
        for sequence in job.sequences if job.unfinished else ():
            self.scheduler.remove(sequence)
        for sequence in job.sequences:
            if self._speculator and isinstance(sequence, Answer):
                self._speculator.retire(sequence)
        return [job.report(aborted)]
