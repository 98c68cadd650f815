"""One pass over a run's jobs, with each model's tokenizer if it can be had."""

from collections.abc import Mapping

from jetfarm.cli.dry_run.findings import Estimate, ModelFacts, Shown
from jetfarm.cli.dry_run.tally import BUDGET_CHARS, Model, Tally
from jetfarm.errors import InvalidJob, JetfarmError
from jetfarm.ingest.bulk.attempt import wrong_sort
from jetfarm.ingest.bulk.planned import Order, Planned, Preview
from jetfarm.protocol.bodies import Body, EmbedBody, RerankBody, ScoreBody, prompt_of, sort_of
from jetfarm.protocol.jobs import checked_body
from jetfarm.protocol.money import Price, money_text
from jetfarm.workers.engines import lean
from jetfarm.workers.engines.counting import Counter, Guesser

MOST_TOKENIZERS = 3  # a large one takes over 100 MB
_SHOWN_CHARS = 700
_SHOWN_LINES = 24
_SHOWN_CHOICES = 6
_CHOICE_CHARS = 60


def estimate(preview: Preview, models: Mapping[str, ModelFacts], budget_chars: int = BUDGET_CHARS) -> Estimate:
    """`models` must know each model that a job names."""
    roster, tally = _Roster(models), Tally(preview.job_count, budget_chars)
    for job in preview.first:
        _check_sort(job, roster.of(job.order))
    shown = [each for job in preview.first if (each := _show(job, roster.of(job.order)))]
    for job in preview.jobs:
        tally.add(job, roster.of(job.order))
    used = {name: model for (name, _), model in sorted(roster.models.items())}
    return Estimate(
        shown=shown,
        rows=preview.rows,
        jobs=tally.jobs,
        duplicates=tally.rows - tally.jobs,
        done=preview.done,
        malformed=preview.malformed,
        malformed_first=list(preview.faults),
        too_long=tally.faults("too_long"),
        truncated=tally.faults("truncated"),
        invalid=tally.faults("invalid"),
        unchecked_rows=tally.unchecked_rows,
        counted_jobs=tally.counted_jobs,
        prompt_tokens=round(tally.prompt_tokens),
        cached_tokens=round(tally.cached_tokens),
        most_output_tokens=None if tally.open_ended else round(tally.output_tokens),
        least_cost=money_text(round(tally.least_nanos)),
        most_cost=None if tally.open_ended else money_text(round(tally.most_nanos)),
        unpriced=[name for name, model in used.items() if model.facts.price == Price()],
        guessed=roster.guessed,
        unknown_context=[name for name, model in used.items() if model.counter.context_tokens is None],
        providers=[name for name, model in used.items() if model.facts.source is None],
    )


class _Roster:
    def __init__(self, facts: Mapping[str, ModelFacts]) -> None:
        self.models: dict[tuple[str, bool], Model] = {}
        self.guessed: dict[str, str] = {}
        self._facts = facts
        self._tokenizers = 0

    def of(self, order: Order) -> Model:
        key = name, encodes = order.model, sort_of(order.kind) != "generate"
        if key not in self.models:
            self.models[key] = Model(self._facts[name], self._counter(name, encodes))
        return self.models[key]

    def _counter(self, name: str, encodes: bool) -> Counter:
        facts = self._facts[name]
        if facts.source is None:
            self.guessed[name] = "Its tokenizer is the provider's."
        elif self._tokenizers >= MOST_TOKENIZERS:
            self.guessed[name] = f"A dry run loads the tokenizers of {MOST_TOKENIZERS} models at most."
        else:
            try:
                counter = lean.load_counter(facts.source, encodes, facts.context_tokens)
            except JetfarmError as error:
                self.guessed[name] = str(error)
            else:
                self._tokenizers += 1
                return counter
        return Guesser(facts.context_tokens)


def _check_sort(job: Planned, model: Model) -> None:
    if model.facts.sort_by_files and model.counter.sort() not in (None, sort_of(job.order.kind)):
        raise wrong_sort(job.order.model, job.order.kind, job.place)


def _show(job: Planned, model: Model) -> Shown | None:
    try:
        body, _ = checked_body(*job.order)
    except InvalidJob:
        return None  # it is listed with the faults
    choices = body.choices if isinstance(body, ScoreBody) else []
    some = [_shorten(choice, _CHOICE_CHARS) for choice in choices[:_SHOWN_CHOICES]]
    count = model.judge(job.order).count
    text = _shorten(_text(body, model.counter), _SHOWN_CHARS)
    return Shown(job.place, text, some, len(choices), count.prompt_tokens if count else None)


def _text(body: Body, counter: Counter) -> str:
    if isinstance(body, EmbedBody):
        return "\n".join(map(str, body.inputs))
    if isinstance(body, RerankBody):
        return "\n".join([f"[query] {body.query}", *(f"[document] {each}" for each in body.documents)])
    if not isinstance(given := prompt_of(body), tuple):
        return str(given)
    try:
        rendered = counter.render(given)
    except InvalidJob:
        rendered = None
    return rendered or "\n".join(f"[{message.role}] {message.text}" for message in given)


def _shorten(text: str, most_chars: int) -> str:
    """The instruction opens a prompt and the row closes it, so both ends are kept."""
    head = "\n".join(text[: most_chars // 2].split("\n")[: _SHOWN_LINES // 2])
    tail = "\n".join(text[-(most_chars // 2) :].split("\n")[-(_SHOWN_LINES // 2) :])
    gap = f" [... {len(text) - len(head) - len(tail):,} characters ...] "
    return head + gap + tail if len(head) + len(gap) + len(tail) < len(text) else text
