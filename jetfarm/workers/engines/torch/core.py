"""The engine's step: schedule, draft, run, commit. Synchronous, and used from one thread."""

import time
from dataclasses import dataclass

from torch import Tensor

from jetfarm.workers.engines.interface import Output
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.generation import Answer
from jetfarm.workers.engines.torch.job import BROKEN_LOGITS, Job
from jetfarm.workers.engines.torch.runner import Runner
from jetfarm.workers.engines.torch.sampling import Draw, Logprobs, Sampler
from jetfarm.workers.engines.torch.scheduler import Plan, Scheduler, Sequence, Span
from jetfarm.workers.engines.torch.scoring import Branch
from jetfarm.workers.engines.torch.speculation import Controller, guess_from_repeats


@dataclass(slots=True)
class Counters:
    steps: int = 0
    busy_s: float = 0.0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Core:
    def __init__(
        self, scheduler: Scheduler[Sequence], runner: Runner, sampler: Sampler, controller: Controller | None
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.counters = Counters()
        self._sampler = sampler
        self._controller = controller
        self._jobs: dict[int, Job] = {}

    def add(self, job: Job) -> list[Output]:
        if job.done:  # another worker had all but finished it
            return [job.report()]
        self._jobs[job.id] = job
        for sequence in job.sequences:
            self.scheduler.add(sequence)
        return []

    def abort(self, request_id: int) -> list[Output]:
        job = self._jobs.get(request_id)
        return [self._end(job, aborted=True)] if job else []

    def step(self) -> list[Output]:
        started_s = time.perf_counter()
        plan = self.scheduler.schedule()
        # Sequences with a common prefix go side by side, so that its pages are still in the CPU's cache for the next.
        plan.spans.sort(key=lambda span: span.sequence.table.pages)
        answers = [(span, span.sequence) for span in plan.spans if isinstance(span.sequence, Answer)]
        branches = [(span, span.sequence) for span in plan.spans if isinstance(span.sequence, Branch)]
        decoding = len(answers) == len(plan.spans) and all(span.stop - span.start == 1 for span in plan.spans)
        self._draft(plan, answers)
        batch = Batch.of([span for span, _ in answers] + [span for span, _ in branches], plan.copies)
        hidden = self.runner.forward(batch)
        self.scheduler.commit(plan)
        sampled_rows = int(batch.logit_counts[: len(answers)].sum())
        self._generate(answers, hidden[:sampled_rows])
        self._score(branches, hidden[sampled_rows:])

        seconds = time.perf_counter() - started_s
        if self._controller and decoding:
            self._controller.observe_step(len(batch.tokens), seconds)
        self.counters.steps += 1
        self.counters.busy_s += seconds
        return self._report([*answers, *branches], seconds / len(batch.tokens))

    def _draft(self, plan: Plan[Sequence], answers: list[tuple[Span[Sequence], Answer]]) -> None:
        if not self._controller:
            return
        break_even = self._controller.break_even(sum(span.stop - span.start for span in plan.spans))
        if break_even >= 1:
            return
        for span, answer in answers:
            if span.logit_rows and (guess := guess_from_repeats(answer.tokens)):
                answer.guess = guess
                if length := min(self._controller.length(guess, answer.greedy, break_even), answer.tokens_left - 1):
                    self.scheduler.extend(plan, span, guess.tokens[:length])
                    self.counters.drafted_tokens += len(span.draft)

    def _generate(self, answers: list[tuple[Span[Sequence], Answer]], hidden: Tensor) -> None:
        ready = [(span, answer) for span, answer in answers if span.stop > answer.logits_from]
        draws = [
            Draw(answer.job.settings, answer.noise_key, answer.tokens, span.draft[:guessed])
            for span, answer in ready
            for guessed in range(len(span.draft) + 1)
        ]
        samples: list[tuple[int, Logprobs | None]] = []
        for rows, logits in self.runner.logits(hidden):
            samples += zip(*self._sampler.sample(logits, draws[rows]), strict=True)
        row = 0
        for span, answer in ready:
            self._accept(answer, span.draft, samples[row : row + len(span.draft) + 1])
            row += len(span.draft) + 1

    def _accept(self, answer: Answer, draft: tuple[int, ...], samples: list[tuple[int, Logprobs | None]]) -> None:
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
        if self._controller and answer.guess:
            self._controller.observe_tokens(answer.guess, answer.greedy, produced)
            answer.guess = None

    def _score(self, branches: list[tuple[Span[Sequence], Branch]], hidden: Tensor) -> None:
        readers = [(branch.job, *reader) for span, branch in branches for reader in branch.readers(span.stop)]
        for rows, logits in self.runner.logits(hidden):
            reads = [
                (row, job, choice, depth)
                for row, (job, depth, choices) in enumerate(readers[rows])
                for choice in choices
            ]
            tokens = [job.choices[choice][depth] for _, job, choice, depth in reads]
            logprobs = self._sampler.logprobs(logits, [read[0] for read in reads], tokens)
            for (_, job, choice, depth), logprob in zip(reads, logprobs, strict=True):
                job.record(choice, depth, logprob)
        for span, branch in branches:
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
            if job.stream or job.done:
                news[job.id] = job
        outputs = [self._end(job) if job.done else job.report() for job in news.values()]
        return [output for output in outputs if output.done or output.chunks]

    def _finish(self, sequence: Sequence, job: Job) -> None:
        self.scheduler.remove(sequence)
        job.unfinished -= 1

    def _end(self, job: Job, aborted: bool = False) -> Output:
        del self._jobs[job.id]
        for sequence in job.sequences if job.unfinished else ():
            self.scheduler.remove(sequence)
        return job.report(aborted)
