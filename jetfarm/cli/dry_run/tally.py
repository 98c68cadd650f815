"""Adds up a run's jobs as they pass, in the order of sending. It keeps one job for each model."""

from collections import Counter as Totals
from dataclasses import dataclass, field

from msgspec.structs import replace

from jetfarm.cli.dry_run.findings import Example, Faults, ModelFacts
from jetfarm.cli.dry_run.sampling import Sampler
from jetfarm.cli.dry_run.screen import Screen, common_length
from jetfarm.errors import InvalidJob
from jetfarm.ingest.bulk.planned import Order, Planned
from jetfarm.protocol import limits
from jetfarm.protocol.bodies import parse_body
from jetfarm.protocol.jobs import checked_body
from jetfarm.protocol.money import Usage
from jetfarm.workers.engines.counting import TOO_LONG, Count, Counter

BUDGET_CHARS = 8_000_000  # some seconds of tokenising
EXAMPLES = 5
_DOUBTS = 4  # each degree of doubt has a budget, so that many longish rows do not hide a few huge ones


@dataclass(frozen=True, slots=True)
class Verdict:
    count: Count | None  # None if the job would fail
    fault: str = ""  # too_long, truncated or invalid
    cause: str = ""
    truncated_tokens: int | None = None


class Model:
    def __init__(self, facts: ModelFacts, counter: Counter) -> None:
        self.facts = facts
        self.counter = counter
        self.screen = Screen(counter)
        self.previous: Order | Verdict | None = None  # judged only once the next job needs it

    def judge(self, order: Order) -> Verdict:
        try:
            body, _ = checked_body(*order)
            return Verdict(self.counter.count(replace(body, truncate=False)))
        except InvalidJob as error:
            if error.code != TOO_LONG:
                return Verdict(None, "invalid", str(error))
            cause = str(error).partition(" Shorten ")[0]
        try:
            cut = self.counter.count(replace(body, truncate=True)) if self.facts.source else None
        except InvalidJob:
            cut = None
        kept = (len(cut.context) or cut.prompt_tokens) if cut else None
        if cut and body.truncate:
            return Verdict(cut, "truncated", cause, kept)
        return Verdict(None, "too_long", cause, kept)

    def shared_tokens(self, count: Count) -> int:
        """The last token is always computed. A provider's cache is not ours to foresee."""
        if self.previous is None or self.facts.source is None or not count.context:
            return 0
        before = (self.previous if isinstance(self.previous, Verdict) else self.judge(self.previous)).count
        return common_length(list(count.context[:-1]), list(before.context)) if before else 0


@dataclass(slots=True)
class _Finding:
    rows: int = 0
    unseen_rows: float = 0.0  # that sampled jobs stand for, beyond their own
    first: list[Example] = field(default_factory=list)


class Tally:
    def __init__(self, job_count: int, budget: int) -> None:
        self.jobs = self.rows = self.counted_jobs = self.unchecked_rows = 0
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.least_nanos = self.most_nanos = 0.0
        self.open_ended = False
        self._budget = budget
        self._sampler = Sampler(job_count, budget)
        self._checked_chars: Totals[int] = Totals()  # by degree of doubt
        self._findings = {name: _Finding() for name in ("too_long", "truncated", "invalid")}

    def add(self, job: Planned, model: Model) -> None:
        self.jobs += 1
        self.rows += job.rows
        try:
            work, text, doubt = model.screen.glance(parse_body(job.order.kind, job.order.fields))
        except InvalidJob:
            work, text, doubt = 1, "", 1
        weight = self._sampler.weight(work)
        checked = bool(doubt or work > limits.BODY_BYTES // 4) and self._afford(doubt, work)
        if not (weight or checked):
            self.unchecked_rows += job.rows if doubt else 0
            model.previous = job.order
            return
        verdict = model.judge(job.order)
        if verdict.fault:
            self._note(job, verdict, 0 if checked else weight - 1)
        elif doubt:
            model.screen.note_fit(text)
        self.counted_jobs += bool(weight)
        if verdict.count:
            if weight:
                self._charge(verdict.count, model, weight)
            model.previous = verdict

    def faults(self, name: str) -> Faults:
        found = self._findings[name]
        return Faults(found.rows, min(self.rows, found.rows + round(found.unseen_rows)), found.first)

    def _afford(self, doubt: int, work: int) -> bool:
        degree = min(max(doubt - 1, 0).bit_length(), _DOUBTS - 1)
        if self._checked_chars[degree] >= self._budget:
            return False
        self._checked_chars[degree] += work
        return True

    def _note(self, job: Planned, verdict: Verdict, others: float) -> None:
        found = self._findings[verdict.fault]
        found.rows += job.rows
        found.unseen_rows += others * job.rows
        if len(found.first) < EXAMPLES or job.row < found.first[-1].row:
            example = Example(job.row, job.place, verdict.cause, verdict.truncated_tokens)
            found.first = sorted([*found.first, example], key=lambda each: each.row)[:EXAMPLES]

    def _charge(self, count: Count, model: Model, weight: float) -> None:
        cached, output, price = model.shared_tokens(count), count.answer_tokens or 0, model.facts.price
        self.open_ended |= count.answer_tokens is None
        self.prompt_tokens += weight * count.prompt_tokens
        self.cached_tokens += weight * cached
        self.output_tokens += weight * output
        self.least_nanos += weight * price.cost_nanos(Usage(count.prompt_tokens, cached))
        self.most_nanos += weight * price.cost_nanos(Usage(count.prompt_tokens, cached, output))
