"""The engine's step: schedule, draft, run, commit. Synchronous, and used from one thread."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from jetfarm.workers.engines.choices import BROKEN_LOGITS, Logprobs
from jetfarm.workers.engines.torch.echo import Reading
from jetfarm.workers.engines.torch.exports import Export, Exports
from jetfarm.workers.engines.torch.generation import Answer, GenerationJob
from jetfarm.workers.engines.torch.imports import Imports
from jetfarm.workers.engines.torch.job import Job, Report
from jetfarm.workers.engines.torch.lineup import Lineup, Member
from jetfarm.workers.engines.torch.recitals import Recital, Recitals
from jetfarm.workers.engines.torch.runner import Runner
from jetfarm.workers.engines.torch.sampling import Draws, Sampler
from jetfarm.workers.engines.torch.scheduler import Plan, Scheduler, Sequence, Span
from jetfarm.workers.engines.torch.scoring import Branch, ScoreJob
from jetfarm.workers.engines.torch.speculation.speculator import Speculator


@dataclass
class Counters:
    steps: int = 0
    busy_s: float = 0.0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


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
        self._lineup = Lineup()
        self._recitals = Recitals(scheduler)
        self._jobs: dict[int, Job] = {}
        self.imports = Imports(scheduler.pool, self._jobs, self._queue)
        self.exports = Exports(scheduler.pool)
        scheduler.reclaim = lambda priority: self.imports.reclaim(priority) or self.exports.reclaim(priority)
        self._guided: set[int] = set()  # of those, the ones with a grammar
        self._ending: dict[int, bool] = {}  # jobs that end with the suspended step, and whether each was aborted

    def add(self, job: Job) -> list[Report]:
        if job.done:  # another worker had all but finished it
            return [job.report()]
        self._jobs[job.id] = job
        if isinstance(job, GenerationJob) and job.grammar:
            self._guided.add(job.id)
        if job.split:
            self.imports.add(job)
        else:
            self._queue(job)
        return []

    def _queue(self, job: Job) -> None:
        for sequence in job.sequences:
            self.scheduler.add(sequence)
        self._recitals.add(job)

    def abort(self, request_id: int) -> list[Report]:
        job = self._jobs.get(request_id)
        return self._end(job, aborted=True) if job else []

    def step(self) -> list[Report]:
        """The alarm's handler may `suspend` it, and then `add`, `abort` and `interject`."""
        started_s = self._alarm.own_time_s()
        reports = self._run(self.scheduler.schedule(self._lineup.steady), self._lineup, started_s)
        ending, self._ending = self._ending, {}
        for request_id, aborted in ending.items():
            if job := self._jobs.get(request_id):
                reports += self._end(job, aborted)
        return reports

    def suspend(self) -> None:
        self.scheduler.suspend()

    def interject(self) -> list[Report] | None:
        """Run a step of urgent sequences, if one is owed. After None, the suspended step should go on."""
        started_s, due = self._alarm.own_time_s(), self._alarm.due
        plan = self.scheduler.interject(due)
        reports = self._run(plan, Lineup(), started_s) if plan else None
        if plan or due or not self._alarm.signals.due_ns:
            self._alarm.set_timer(self._turn_s)
        return reports

    def _run(self, plan: Plan[Sequence], lineup: Lineup, started_s: float) -> list[Report]:
        ready = lineup.join(plan)
        if self._guided:
            ready = [(span, answer) for span, answer in ready if not self._draft_forced(plan, span, answer)]
        if self._speculator:
            forced = len(plan.drafted)
            self._speculator.draft(plan, ready)
            self.counters.drafted_tokens += sum(len(span.draft) for span in plan.drafted[forced:])
        drafted_s = self._alarm.own_time_s()
        batch, draws = lineup.lay_out(plan)
        branches = [
            (member.span, member.sequence) for member in lineup.newcomers if isinstance(member.sequence, Branch)
        ]
        readers = [(span, branch.job, *reader) for span, branch in branches for reader in branch.readers(span.stop)]
        recitals = [
            (member.span, member.sequence) for member in lineup.newcomers if isinstance(member.sequence, Recital)
        ]
        reading = Reading(recitals) if recitals else None

        # No job is changed in here, since any span may turn out void.
        with self._alarm.arming(plan.interruptible):
            hidden = self.runner.forward(batch)
            tokens, logprobs = self._sample(draws, hidden[: len(draws)] if readers or reading else hidden)
            read = self._read(readers, hidden[len(draws) : len(draws) + len(readers)]) if readers else []
            if reading:
                reading.take(hidden[len(draws) + len(readers) :], self.runner, self._sampler)

        self.scheduler.commit(plan)
        events = lineup.take(tokens, voided=bool(plan.orphans))
        self.counters.decode_tokens += len(plan.spans) - len(events)
        for member, row in events:
            if member.samples and isinstance(member.sequence, Answer) and not member.span.void:
                rows = slice(row, row + member.samples)
                self._accept(member.sequence, member.span.draft, tokens[rows], logprobs[rows])
        self._score(branches, readers, read)
        if reading:
            reading.hand_to(self._recitals)
        self.counters.prefill_tokens += sum(map(_prefilled, lineup.newcomers))

        seconds = self._alarm.own_time_s() - started_s
        if self._speculator:
            self._speculator.observe(plan, ready, started_s + seconds - drafted_s)
        self.counters.steps += 1
        self.counters.busy_s += seconds
        news = dict.fromkeys(member.sequence.job for member in lineup.streaming())
        news.update((job, None) for member, _ in events if (job := member.sequence.job).done)
        lineup.advance(seconds / len(batch.tokens))
        self.imports.advance()
        self.exports.advance()
        return self._report(news)

    def _draft_forced(self, plan: Plan[Sequence], span: Span[Sequence], answer: Answer) -> bool:
        """Whether its next token is forced, so that there is nothing to guess."""
        if not (answer.guide and answer.guide.forced):
            return False
        if draft := answer.forced_draft(plan.budget):
            self.scheduler.extend(plan, span, draft)
        return True

    def _sample(self, draws: Draws, hidden: Tensor) -> tuple[list[int], list[Logprobs | None]]:
        tokens: list[int] = []
        logprobs: list[Logprobs | None] = []
        for rows, logits in self.runner.logits(hidden):
            sampled, reported = self._sampler.sample(logits, draws[rows])
            tokens += sampled
            logprobs += reported
        return tokens, logprobs

    def _accept(
        self, answer: Answer, draft: tuple[int, ...], tokens: list[int], logprobs: list[Logprobs | None]
    ) -> None:
        """Keep the samples for as long as each was drawn behind the right tokens."""
        guessed = not (answer.guide and answer.guide.forced)
        for at, token in enumerate(tokens):
            if token < 0:
                answer.job.error = BROKEN_LOGITS
                break
            answer.append(token, logprobs[at])
            self.counters.decode_tokens += 1
            if answer.finished or at == len(draft) or token != draft[at]:
                break
            answer.computed += 1
            self.counters.accepted_tokens += guessed
        if answer.guide:
            self.counters.decode_tokens += answer.skip_ahead()
        if answer.finished:
            self._finish(answer, answer.job)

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

    def _report(self, jobs: Iterable[Job]) -> list[Report]:
        reports: list[Report] = []
        for job in jobs:
            if job.id in self._jobs:
                reports += self._end(job) if job.done else [job.report()]
        return reports

    def _finish(self, sequence: Sequence, job: Job) -> None:
        self.scheduler.remove(sequence)
        job.unfinished -= 1

    def _end(self, job: Job, aborted: bool = False) -> list[Report]:
        if any(map(self.scheduler.is_suspended, job.sequences)):
            self._ending[job.id] = aborted
            return []
        del self._jobs[job.id]
        self._guided.discard(job.id)
        if job.unfinished:
            self._lineup = Lineup()  # some may be among its members
            for sequence in job.sequences:
                self.scheduler.remove(sequence)
            self._recitals.retire(job)
        for sequence in job.sequences:
            if self._speculator and isinstance(sequence, Answer):
                self._speculator.retire(sequence)
        self.imports.drop(job.id)
        if isinstance(job, Export):
            job.sequences = []  # they point back at it
            return []
        return [job.report(aborted)]


def _prefilled(member: Member) -> int:
    span, sequence = member.pair
    decodes = isinstance(sequence, Answer) and span.start >= sequence.job.settings.prompt_tokens
    return 0 if decodes else span.stop - span.start - len(span.draft)
