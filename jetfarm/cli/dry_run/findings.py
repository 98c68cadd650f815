"""What a dry run is told of a model, and what it finds. An Estimate holds only what JSON can."""

from dataclasses import dataclass, field

from jetfarm.protocol.money import Price


@dataclass(frozen=True, slots=True)
class ModelFacts:
    source: str | None  # the hub name or folder whose tokenizer it has; None for a provider
    price: Price
    context_tokens: int | None  # as a running worker reports it; None leaves it to the model's config
    sort_by_files: bool = False  # only the torch engine would serve it, and no worker has said what it does


@dataclass(frozen=True, slots=True)
class Shown:
    """One of the first jobs. Long texts have lost their middle."""

    place: str
    text: str
    choices: list[str]  # the first few
    choice_count: int
    prompt_tokens: int | None  # None if the job would fail


@dataclass(frozen=True, slots=True)
class Example:
    row: int
    place: str
    cause: str
    truncated_tokens: int | None = None  # the prompt's size once it is cut, if cutting helps


@dataclass(slots=True)
class Faults:
    rows: int = 0  # that were found
    estimated_rows: int = 0  # in all; more than `rows` if the sample speaks for others
    first: list[Example] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Estimate:
    shown: list[Shown]
    rows: int
    jobs: int  # still to run, those that would fail included
    duplicates: int  # rows that share another's job
    done: int
    malformed: int
    malformed_first: list[str]
    too_long: Faults
    truncated: Faults  # too long as well, but cut to fit
    invalid: Faults
    unchecked_rows: int  # that could be too long, and were not counted
    counted_jobs: int  # fewer than `jobs` if the totals below come from a sample
    prompt_tokens: int
    cached_tokens: int
    most_output_tokens: int | None  # None if nothing is known to end an answer
    least_cost: str  # with no output
    most_cost: str | None
    unpriced: list[str]  # models
    guessed: dict[str, str]  # the models whose tokens are judged from the text's size, each with the reason
    unknown_context: list[str]  # models for which no row can be found too long
    providers: list[str]  # models whose cache hits are left out, since they are the provider's to grant
