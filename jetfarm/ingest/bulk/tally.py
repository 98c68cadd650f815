"""A run's counts, and its errors by cause."""

import re
from dataclasses import dataclass, field
from decimal import Decimal

from jetfarm.protocol.money import Usage, money
from jetfarm.protocol.results import Error

MOST_CAUSES = 20  # further ones are grouped by their code alone

_PARTICULARS = re.compile(r"(?:over )?\d[\d,.]*")


@dataclass(slots=True)
class Cause:
    code: str
    rows: int
    example: str  # the first such row's message, with its place


@dataclass(slots=True)
class StepTally:
    """One step of a pipeline. A row counts in one of `done` and `skipped`, or in neither if it failed before."""

    name: str
    kind: str
    model: str | None
    done: int = 0  # failed ones included
    failed: int = 0
    skipped: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost_nanos: int = 0

    @property
    def cost(self) -> Decimal:
        return money(self.cost_nanos)


@dataclass(slots=True)
class Tally:
    """Of the whole run, earlier tries included. Tokens and cost are as billed, so identical rows count once."""

    run: str | None = None
    rows: int = 0
    done: int = 0  # failed ones included
    failed: int = 0
    resumed: int = 0  # rows that an earlier try had published
    duplicates: int = 0  # rows answered by another row's job
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost_nanos: int = 0
    labelled: int = 0  # scored rows that have a label
    correct: int = 0
    steps: list[StepTally] = field(default_factory=list)  # of a pipeline
    _causes: dict[tuple[str, str], Cause] = field(default_factory=dict, repr=False)

    @property
    def cost(self) -> Decimal:
        return money(self.cost_nanos)

    @property
    def accuracy(self) -> float | None:
        return self.correct / self.labelled if self.labelled else None

    @property
    def errors(self) -> list[Cause]:
        """The commonest first. They are known once the run has ended."""
        return sorted(self._causes.values(), key=lambda cause: -cause.rows)


def charge(tally: Tally | StepTally, usage: Usage, cost_nanos: int) -> None:
    tally.prompt_tokens += usage.prompt_tokens
    tally.cached_tokens += usage.cached_tokens
    tally.completion_tokens += usage.completion_tokens
    tally.cost_nanos += cost_nanos


def placed(tally: Tally, place: str, error: Error) -> Error:
    """The error with its row's place, once it is counted under its cause."""
    causes, kind = tally._causes, (error.code, _PARTICULARS.sub("", error.message)[:80])
    kind = kind if kind in causes or len(causes) < MOST_CAUSES else (error.code, "")
    error = Error(error.code, f"{place}: {error.message}")
    causes.setdefault(kind, Cause(error.code, 0, error.message)).rows += 1
    return error
