"""Adds up pairs of answers into a report. It knows nothing of files."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from jetfarm.ingest.compare.statistics import Histogram, Spread, chance_of_split

Kind = Literal["run", "score", "embed", "batch"]

LINES_KEPT = 10
EXCERPT_CHARACTERS = 80
ERROR_CHARACTERS = 300
_LEAD_CHARACTERS = 20  # of an excerpt, before the texts part


@dataclass(frozen=True, slots=True)
class Answer:
    """What one side made of a row: an error, texts (one for each choice that was asked for), scores or a vector."""

    error: str | None = None
    texts: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    best: int = 0
    vector: Sequence[float] = ()


@dataclass(frozen=True, slots=True)
class Pair:
    line: int  # in A, as are all lines in a report
    a: Answer
    b: Answer
    label: str | frozenset[int] | None = None  # the right text, trimmed, or the right choices


@dataclass(slots=True)
class Rows:
    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first_lines) < LINES_KEPT:
            self.first_lines.append(line)


@dataclass(slots=True)
class Errors(Rows):
    first_message: str | None = None


@dataclass(frozen=True, slots=True)
class TextExample:
    line: int
    shared_characters: int
    a: str  # from a little before they part
    b: str


@dataclass(frozen=True, slots=True)
class ScoreExample:
    line: int
    choice: int  # whose scores differ most
    a: float
    b: float
    best_a: int
    best_b: int


@dataclass(frozen=True, slots=True)
class EmbeddingExample:
    line: int
    cosine_distance: float


Example = TextExample | ScoreExample | EmbeddingExample


@dataclass(frozen=True, slots=True)
class Accuracy:
    rows: int
    a: float
    b: float
    only_a: Rows
    only_b: Rows
    p_value: float


@dataclass(frozen=True, slots=True)
class Report:
    kind: Kind
    rows: int
    errors_a: Errors
    errors_b: Errors
    compared: int  # the rows that both sides answered, which all that follows is about
    agreeing: int  # with identical texts or vectors, or the same best choice
    agreement: float | None
    shared_characters: Spread | None  # among texts that differ, before they part
    shared_share: float | None  # the same, as a mean share of the longer text
    score_difference: Spread | None  # absolute, over all choices
    score_shift: float | None  # the mean of B - A
    cosine_distance: Spread | None  # 1 - similarity, whose first three digits would all be nines
    accuracy: Accuracy | None
    examples: list[Example]


class Tally:
    def __init__(self, kind: Kind, examples: int) -> None:
        self._kind = kind
        self._most_examples = examples
        self._examples: list[tuple[tuple[float, ...], int, Example]] = []  # a heap, mildest first
        self._errors = (Errors(), Errors())
        self._rows = self._compared = self._agreeing = self._choices = self._labelled = self._both_right = 0
        self._only_right = (Rows(), Rows())
        self._shared, self._differences, self._distances = Histogram(), Histogram(), Histogram()
        self._add_answers = {"score": self._add_scores, "embed": self._add_vectors}.get(kind, self._add_texts)
        self._shares = self._shift = 0.0

    def add(self, pair: Pair) -> None:
        self._rows += 1
        for errors, answer in zip(self._errors, (pair.a, pair.b), strict=True):
            if answer.error is not None:
                errors.add(pair.line)
                errors.first_message = errors.first_message or answer.error[:ERROR_CHARACTERS]
        if pair.a.error is None and pair.b.error is None:
            self._compared += 1
            self._add_answers(pair)
            if pair.label is not None:
                self._mark(pair.line, _is_right(pair.a, pair.label), _is_right(pair.b, pair.label))

    def report(self) -> Report:
        shared = self._shared.spread()
        return Report(
            kind=self._kind,
            rows=self._rows,
            errors_a=self._errors[0],
            errors_b=self._errors[1],
            compared=self._compared,
            agreeing=self._agreeing,
            agreement=self._agreeing / self._compared if self._compared else None,
            shared_characters=shared,
            shared_share=self._shares / (self._compared - self._agreeing) if shared else None,
            score_difference=self._differences.spread(),
            score_shift=self._shift / self._choices if self._choices else None,
            cosine_distance=self._distances.spread(),
            accuracy=self._accuracy() if self._labelled else None,
            examples=[example for *_, example in sorted(self._examples, key=lambda kept: kept[:2], reverse=True)],
        )

    def _add_texts(self, pair: Pair) -> None:
        parted = next(((a, b) for a, b in zip(pair.a.texts, pair.b.texts, strict=True) if a != b), None)
        if parted is None:
            self._agreeing += 1
            return
        shared, longer = _shared_characters(*parted), max(map(len, parted))
        self._shared.add(shared)
        self._shares += shared / longer
        start = max(0, shared - _LEAD_CHARACTERS)
        a, b = (text[start : start + EXCERPT_CHARACTERS] for text in parted)
        self._offer((-shared / longer, longer), TextExample(pair.line, shared, a, b))

    def _add_scores(self, pair: Pair) -> None:
        a, b = pair.a, pair.b
        self._agreeing += a.best == b.best
        differences = [abs(y - x) for x, y in zip(a.scores, b.scores, strict=True)]
        for difference in differences:
            self._differences.add(difference)
        self._choices += len(differences)
        self._shift += sum(b.scores) - sum(a.scores)
        if largest := max(differences):
            choice = differences.index(largest)
            self._offer((largest,), ScoreExample(pair.line, choice, a.scores[choice], b.scores[choice], a.best, b.best))

    def _add_vectors(self, pair: Pair) -> None:
        self._agreeing += pair.a.vector == pair.b.vector
        distance = _cosine_distance(pair.a.vector, pair.b.vector)
        self._distances.add(distance)
        if distance:
            self._offer((distance,), EmbeddingExample(pair.line, distance))

    def _offer(self, distance: tuple[float, ...], example: Example) -> None:
        keep = heapq.heappush if len(self._examples) < self._most_examples else heapq.heappushpop
        keep(self._examples, (distance, -self._rows, example))

    def _mark(self, line: int, a_is_right: bool, b_is_right: bool) -> None:
        self._labelled += 1
        self._both_right += a_is_right and b_is_right
        if a_is_right != b_is_right:
            self._only_right[b_is_right].add(line)

    def _accuracy(self) -> Accuracy:
        only_a, only_b = self._only_right
        a, b = ((self._both_right + only.count) / self._labelled for only in self._only_right)
        return Accuracy(self._labelled, a, b, only_a, only_b, chance_of_split(only_a.count, only_b.count))


def _shared_characters(a: str, b: str) -> int:
    return next((place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _cosine_distance(a: Sequence[float], b: Sequence[float]) -> float:
    """By the law of cosines, which keeps its digits for near twins. A zero vector is like no other."""
    length_a, length_b, apart = math.hypot(*a), math.hypot(*b), math.dist(a, b)
    if not (length_a and length_b):
        return float(apart > 0)
    return min(max((apart**2 - (length_a - length_b) ** 2) / (2 * length_a * length_b), 0.0), 2.0)


def _is_right(answer: Answer, label: str | frozenset[int]) -> bool:
    return answer.texts[0].strip() == label if isinstance(label, str) else answer.best in label
