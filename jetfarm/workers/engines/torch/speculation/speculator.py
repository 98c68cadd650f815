"""Adds drafts to a step, and learns from how it went. It does what the controller decides, and holds the clock."""

from collections.abc import Callable, Collection
from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import TypeVar

from jetfarm.workers.engines.torch.alarm import Alarm
from jetfarm.workers.engines.torch.generation import Answer
from jetfarm.workers.engines.torch.scheduler import URGENT, Plan, Scheduler, Sequence, Span
from jetfarm.workers.engines.torch.speculation.chances import Form
from jetfarm.workers.engines.torch.speculation.controller import LONGEST_MODEL_DRAFT, Controller, Prospect, Terms
from jetfarm.workers.engines.torch.speculation.draft_model import LONGEST_LAG, DraftModel
from jetfarm.workers.engines.torch.speculation.guess import Guess, Source
from jetfarm.workers.engines.torch.speculation.suffixes import History, SuffixDrafter

_PIECE_S = 0.02  # of catching up: the longest that an interactive job waits for it
_FEWEST_PIECE_ROWS = 12
_CATCH_UP_STEPS = 2  # a step waits for catching up for at most this many times its own cost

Ready = Many[tuple[Span[Sequence], Answer]]
T = TypeVar("T")


@dataclass(slots=True)
class _Record:
    """What is kept of an answer from step to step."""

    form: Form
    suffixes: SuffixDrafter
    balance_s: float


@dataclass(slots=True)
class _Draft:
    """One answer's part in one step."""

    span: Span[Sequence]
    answer: Answer
    record: _Record
    guesses: list[Guess] = field(default_factory=list)  # all are learnt from, and the last is drafted
    chances: list[float] = field(default_factory=list)  # of its tokens, as far as they may get rows


@dataclass(slots=True)
class _Round:
    terms: Terms
    drafts: list[_Draft]
    catching_up_s: float = 0.0
    passes_s: float = 0.0


class Speculator:
    """The spans handed in are those of answers that sample a token in this step."""

    def __init__(
        self, scheduler: Scheduler[Sequence], controller: Controller, alarm: Alarm, model: DraftModel | None = None
    ) -> None:
        self.controller = controller
        self.history = History()
        self.model = model
        self._scheduler = scheduler
        self._alarm = alarm
        self._records: dict[Answer, _Record] = {}
        self._rounds: dict[int, _Round] = {}  # by the alarm's depth

    def draft(self, plan: Plan[Sequence], ready: Ready) -> None:
        """Extend spans with drafts. The step's alarm is not armed yet."""
        if not ready:
            return
        rows, interjected = plan.rows, self._alarm.depth > 0
        # While prompts are still coming in, the next steps will be as full as this one.
        filling = len(ready) < len(plan.spans) or (plan.prefilling and bool(self._scheduler.waiting))
        terms = self.controller.terms(rows, rows if filling else len(ready), plan.budget)
        if terms is None:
            return
        drafts = [_Draft(span, answer, self._record(answer)) for span, answer in ready if answer.tokens_left > 1]
        self._rounds[self._alarm.depth] = this = _Round(terms, drafts)
        self._search(this)
        first_token_awaited = plan.prefilling and any(span.sequence.rank[0] == URGENT for span in plan.spans)
        if self.model and not interjected and not first_token_awaited:
            self._run_model(self.model, this)
        for draft, length in zip(drafts, self._lengths(this), strict=True):
            if length and draft.answer.guide:
                length = draft.answer.guide.allowed(draft.guesses[-1].tokens[:length])
            if length:
                self._scheduler.extend(plan, draft.span, draft.guesses[-1].tokens[:length])

    def observe(self, plan: Plan[Sequence], ready: Ready, seconds: float) -> None:
        """The answers have their new tokens. `seconds` is the step's time without that of `draft`."""
        this = self._rounds.pop(self._alarm.depth, None)
        drafted, accepted = self._learn(this) if this else (0, 0)
        if ready and not plan.prefilling and len(ready) == len(plan.spans):
            self.controller.observe_step(plan.rows, drafted, accepted, seconds, this.passes_s if this else 0)

    def retire(self, answer: Answer) -> None:
        """The answer has ended, however it did. Called once, after the `observe` of its last step."""
        self._records.pop(answer, None)
        if self.model:
            self.model.release(answer)
        if answer.job.error is None:
            self.history.add(answer.table.tenant, answer.tokens, answer.job.settings.prompt_tokens)
            self.controller.observe_answer(_generated(answer))

    def _record(self, answer: Answer) -> _Record:
        if answer not in self._records:
            form = Form(answer.job.settings.body.temperature)
            suffixes = SuffixDrafter(answer.table.tenant, answer.tokens, self.history)
            self._records[answer] = _Record(form, suffixes, self.controller.opening_balance_s())
        return self._records[answer]

    def _search(self, this: _Round) -> None:
        controller, searches, started_s = self.controller, 0, self._alarm.own_time_s()
        for draft in this.drafts:
            record = draft.record
            record.balance_s = controller.credited(record.balance_s, this.terms.allowance_s)
            if record.balance_s > 0:
                record.balance_s -= controller.search_s
                searches += 1
                if guess := record.suffixes.guess(draft.answer.tokens_left - 1):
                    draft.guesses.append(guess)
                    draft.chances = controller.rate(this.terms, record.form, guess)
        if searches:
            controller.observe_searches(searches, self._alarm.own_time_s() - started_s)

    def _lengths(self, this: _Round) -> list[int]:
        return self.controller.lengths(this.terms, [draft.chances for draft in this.drafts])

    def _run_model(self, model: DraftModel, this: _Round) -> None:
        controller, lengths = self.controller, self._lengths(this)
        drafts, prospects = [], []
        for draft, length in zip(this.drafts, lengths, strict=True):
            del draft.chances[length:]
            answer, chance = draft.answer, controller.chances.unseen(draft.record.form)
            if controller.could_model_pay(this.terms, chance) and (room := model.room(answer)) > 0:
                lag, horizon = model.lag(answer) - 1, controller.horizon(_generated(answer), room)
                drafts.append(draft)
                prospects.append(Prospect(chance, min(room, LONGEST_MODEL_DRAFT), draft.chances, lag, horizon))
        chosen = [drafts[number] for number in controller.choose(this.terms, sum(lengths), prospects)]
        in_use = {draft.answer for draft in chosen}
        going = [draft for draft in chosen if self._catch_up(model, this, draft.answer, in_use)]
        guesses = {draft.answer: Guess(Source.MODEL, (), ()) for draft in going}
        while going and not self._alarm.signals.rung:
            going = self._pass(model, this, going, guesses, in_use)

    def _catch_up(self, model: DraftModel, this: _Round, answer: Answer, in_use: Collection[Answer]) -> bool:
        """Whether the draft model has come near enough. A long way is spread over many steps."""
        assert self.controller.passes
        limit_s = _CATCH_UP_STEPS * self.controller.steps.seconds(this.terms.rows)
        piece = max(_FEWEST_PIECE_ROWS, round(_PIECE_S / self.controller.passes.row_s))
        while not model.follows(answer) or model.lag(answer) > LONGEST_LAG:
            if this.catching_up_s > limit_s or self._alarm.signals.rung:
                return False
            rows, seconds = self._timed(lambda: model.catch_up(answer, piece, in_use))
            if not rows:
                return False
            self.controller.passes.observe(rows, seconds)
            this.catching_up_s += seconds
        return True

    def _pass(
        self, model: DraftModel, this: _Round, going: list[_Draft], guesses: dict[Answer, Guess], in_use: set[Answer]
    ) -> list[_Draft]:
        """Have the draft model guess one more token for each. Returns those that are worth yet another."""
        controller = self.controller
        assert controller.passes
        asked = {draft.answer: guesses[draft.answer] for draft in going}
        (rows, longer), seconds = self._timed(lambda: model.extend(asked, in_use))
        if not rows:
            return []
        controller.passes.observe(rows, seconds)
        this.passes_s += seconds
        guesses.update(longer)
        drafts, prospects = [], []
        for draft in going:
            if guess := longer.get(draft.answer):
                form = draft.record.form
                if len(guess.tokens) > 1:
                    draft.guesses.pop()
                draft.guesses.append(guess)
                draft.chances = controller.rate(this.terms, form, guess)
                room = min(model.room(draft.answer), LONGEST_MODEL_DRAFT) - len(guess.tokens)
                ended = guess.tokens[-1] in draft.answer.job.settings.end_tokens
                if room > 0 and len(draft.chances) == len(guess.tokens) and not ended:
                    drafts.append(draft)
                    prospects.append(Prospect(controller.chances.unseen(form), room, reached=draft.chances[-1]))
        taken_rows = sum(len(draft.chances) for draft in this.drafts)
        return [drafts[number] for number in controller.choose(this.terms, taken_rows, prospects)]

    def _learn(self, this: _Round) -> tuple[int, int]:
        """Returns how many tokens were drafted, and how many accepted."""
        controller = self.controller
        drafted = accepted = by_model = 0
        for draft in this.drafts:
            if draft.guesses:
                span, record = draft.span, draft.record
                produced = draft.answer.tokens[span.stop - len(span.draft) :]  # none if the span was void
                for guess in draft.guesses:
                    controller.chances.observe(record.form, guess, produced)
                hits = max(0, len(produced) - 1)
                if draft.answer.guide:  # forced tokens may follow the sampled ones
                    hits = sum(takewhile(bool, map(eq, span.draft, produced[:hits])))
                drafted, accepted = drafted + len(span.draft), accepted + hits
                if draft.guesses[-1].source == Source.MODEL:
                    by_model += hits
                else:
                    record.balance_s = controller.credited(record.balance_s, hits * this.terms.worth_s)
        if self.model:
            forms = [draft.record.form for draft in this.drafts]
            controller.observe_model(this.terms, forms, this.catching_up_s + this.passes_s, by_model)
        return drafted, accepted

    def _timed(self, work: Callable[[], T]) -> tuple[T, float]:
        started_s = self._alarm.own_time_s()
        return work(), self._alarm.own_time_s() - started_s


def _generated(answer: Answer) -> int:
    return len(answer.tokens) - answer.job.settings.prompt_tokens
