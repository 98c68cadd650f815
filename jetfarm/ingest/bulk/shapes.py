"""What a row means: the job that it asks for, and the new cells that its result makes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import msgspec

from jetfarm.errors import BadInput, InvalidJob
from jetfarm.ingest.bulk.answers import Answer, Outcome
from jetfarm.ingest.bulk.planned import Order
from jetfarm.ingest.bulk.template import Template, cell_text
from jetfarm.ingest.tables.rows import Kind, NewColumn, Row, Table
from jetfarm.protocol import jobs, limits
from jetfarm.protocol.results import Error
from jetfarm.protocol.subjects import check_name

GENERATED_COLUMNS = ("output", "finish_reason", "prompt_tokens", "completion_tokens", "error")
SCORED_COLUMNS = ("logprobs", "best", "error")
APART = b"\xff"  # stands in no UTF-8 text

Length = Literal["tokens", "characters"]

_KINDS: dict[str, Kind] = {
    "prompt_tokens": "integer",
    "completion_tokens": "integer",
    "best": "integer",
    "logprobs": "floats",
    "scores": "floats",
    "probabilities": "floats",
    "embedding": "vector",
}
_texts = msgspec.json.Decoder(list[str]).decode


class Shape(Protocol):
    """A row's *question* is the part of its job that the row decides, as bytes.

    Equal questions make equal jobs, and sorting questions brings together the jobs that share a prefix.
    """

    @property
    def needs(self) -> Sequence[str]:
        """The columns that it reads."""

    @property
    def added(self) -> Sequence[NewColumn]: ...

    @property
    def setting(self) -> object:
        """The rest of what decides an answer. It is part of a journal's keys, so its spelling must never change."""

    def question(self, row: Row) -> bytes:
        """Raises BadInput, which fails this row alone."""

    def model(self, question: bytes) -> str: ...

    def is_sampled(self, question: bytes) -> bool:
        """Whether the same job could get another answer."""

    def order(self, question: bytes) -> Order: ...

    def unique_name(self, row: Row) -> str | None:
        """What no other row of its file may have."""

    def repeated(self, table: Table) -> Table:
        """The part of the table that the output repeats."""

    def kept(self, row: Row) -> Row:
        """A row of that."""

    def values(self, question: bytes, outcome: Outcome, job: str) -> Sequence[object]:
        """For the added columns. `job` is unique to the job. A row that made none has an empty question."""


def utf8(texts: Sequence[str]) -> bytes:
    try:
        return APART.join([text.encode() for text in texts])
    except UnicodeError:
        raise BadInput("The row holds broken Unicode: half of a surrogate pair.") from None


def listed_texts(row: Row, column: str) -> list[str]:
    try:
        return _texts(cell_text(row, column))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise BadInput(f'The column {column!r} must hold a list of texts, such as [" yes", " no"].') from None


@dataclass(frozen=True, kw_only=True)
class _Table:
    model_name: str
    template: Template
    prefix: str = ""

    def __post_init__(self) -> None:
        """A setting that would fail every row is refused at once."""
        check_name("model", self.model_name, limits.MODEL_BYTES)
        check_name("output prefix", self.prefix, limits.NAME_BYTES, may_be_empty=True)
        try:
            jobs.checked_body(self.model_name, *self._job(["-"] * len(self.template.columns) + ['["-"]']))
        except InvalidJob as error:
            raise BadInput(f"These settings make no job. {error}") from None

    @property
    def _names(self) -> Sequence[str]:
        raise NotImplementedError

    def _job(self, texts: Sequence[str]) -> tuple[str, dict[str, object]]:
        raise NotImplementedError

    @property
    def needs(self) -> Sequence[str]:
        return self.template.columns

    @property
    def added(self) -> Sequence[NewColumn]:
        return [NewColumn(self.prefix + name, _KINDS.get(name, "text")) for name in self._names]

    @property
    def setting(self) -> object:
        # The job of a row whose cells are marks, so that renaming a column changes nothing.
        kind, fields = self._job([f"\0{number}\0" for number in range(len(self.template.columns))] + ["[]"])
        return [self.model_name, kind, {name: value for name, value in fields.items() if value is not None}]

    def question(self, row: Row) -> bytes:
        return utf8(self.template.texts(row))

    def model(self, question: bytes) -> str:
        return self.model_name

    def is_sampled(self, question: bytes) -> bool:
        return False

    def order(self, question: bytes) -> Order:
        return Order(self.model_name, *self._job([part.decode() for part in question.split(APART)]))

    def unique_name(self, row: Row) -> str | None:
        return None

    def repeated(self, table: Table) -> Table:
        return table

    def kept(self, row: Row) -> Row:
        return row


def _messages(system: str | None, prompt: str) -> list[dict[str, str]]:
    user = {"role": "user", "content": prompt}
    return [user] if system is None else [{"role": "system", "content": system}, user]


@dataclass(frozen=True, kw_only=True)
class GenerateTable(_Table):
    system: str | None = None
    max_tokens: int | None = None
    temperature: float = 0.0

    @property
    def _names(self) -> Sequence[str]:
        return GENERATED_COLUMNS

    def _job(self, texts: Sequence[str]) -> tuple[str, dict[str, object]]:
        messages = _messages(self.system, self.template.render(texts))
        return "chat", {"messages": messages, "max_tokens": self.max_tokens, "temperature": float(self.temperature)}

    def is_sampled(self, question: bytes) -> bool:
        return self.temperature > 0

    def values(self, question: bytes, outcome: Outcome, job: str) -> Sequence[object]:
        if isinstance(outcome.answer, Error):
            return None, None, 0, 0, str(outcome.answer)
        choice, usage = outcome.answer.choices[0], outcome.usage
        return choice.text, choice.finish_reason, usage.prompt_tokens, usage.completion_tokens, None


@dataclass(frozen=True, kw_only=True)
class EmbedTable(_Table):
    dimensions: int | None = None

    @property
    def _names(self) -> Sequence[str]:
        return "embedding", "error"

    def _job(self, texts: Sequence[str]) -> tuple[str, dict[str, object]]:
        return "embed", {"input": self.template.render(texts), "dimensions": self.dimensions}

    def question(self, row: Row) -> bytes:
        texts = self.template.texts(row)
        if not any(texts) and not self.template.render(texts):
            raise BadInput("The text is empty, so there is nothing to embed.")
        return utf8(texts)

    def values(self, question: bytes, outcome: Outcome, job: str) -> Sequence[object]:
        answer = outcome.answer
        return (None, str(answer)) if isinstance(answer, Error) else (answer.vector(0), None)


@dataclass(frozen=True, kw_only=True)
class RerankTable(_Table):
    """The template makes the query."""

    documents_column: str

    @property
    def _names(self) -> Sequence[str]:
        return "scores", "error"

    def _job(self, texts: Sequence[str]) -> tuple[str, dict[str, object]]:
        return "rerank", {"query": self.template.render(texts), "documents": _texts(texts[-1])}

    def question(self, row: Row) -> bytes:
        if not (documents := listed_texts(row, self.documents_column)):
            raise BadInput(f"The column {self.documents_column!r} lists no document, so there is nothing to rank.")
        return super().question(row) + APART + msgspec.json.encode(documents)

    def values(self, question: bytes, outcome: Outcome, job: str) -> Sequence[object]:
        answer = outcome.answer
        return (None, str(answer)) if isinstance(answer, Error) else (answer.scores, None)


@dataclass(frozen=True, kw_only=True)
class ScoreTable(_Table):
    choices: Sequence[str] | None = None
    choices_column: str = "choices"
    chat: bool = False
    system: str | None = None
    normalize_by: Length | None = None
    probabilities: bool = False
    best_text: bool = False

    def __post_init__(self) -> None:
        if self.system is not None and not self.chat:
            raise BadInput("--system goes with --chat: without it, the prompt is raw text.")
        if self.normalize_by not in (None, "tokens", "characters"):
            raise BadInput(f"--normalize-by takes tokens or characters, not {self.normalize_by!r}.")
        if isinstance(self.choices, str) or not (self.choices is None or (self.choices and all(self.choices))):
            raise BadInput("The choices must be a list of texts, and none of them empty. Check for a stray comma.")
        super().__post_init__()

    @property
    def _names(self) -> Sequence[str]:
        return "logprobs", "best", *["probabilities"] * self.probabilities, *["best_text"] * self.best_text, "error"

    @property
    def needs(self) -> Sequence[str]:
        return self.template.columns if self.choices else (*self.template.columns, self.choices_column)

    def _job(self, texts: Sequence[str]) -> tuple[str, dict[str, object]]:
        prompt = self.template.render(texts)
        asked: dict[str, object] = {"messages": _messages(self.system, prompt)} if self.chat else {"prompt": prompt}
        return "score", asked | {"choices": list(self.choices or _texts(texts[-1]))}

    def question(self, row: Row) -> bytes:
        question = super().question(row)
        if self.choices:
            return question
        return question + APART + msgspec.json.encode(listed_texts(row, self.choices_column))

    def choices_of(self, question: bytes) -> Sequence[str]:
        return self.choices or _texts(question.rpartition(APART)[2])

    def values(self, question: bytes, outcome: Outcome, job: str) -> Sequence[object]:
        answer = outcome.answer
        if isinstance(answer, Error):
            return *[None] * (len(self._names) - 1), str(answer)
        choices = self.choices_of(question)
        weighed = self._weighed(answer, choices)
        best = weighed.index(max(weighed))
        values: list[object] = [answer.scores, best]
        if self.probabilities:
            odds = [math.exp(score - weighed[best]) if score < weighed[best] else 1.0 for score in weighed]
            total = sum(odds)
            values.append([each / total for each in odds])
        if self.best_text:
            values.append(choices[best].strip())
        return *values, None

    def _weighed(self, answer: Answer, choices: Sequence[str]) -> list[float]:
        if self.normalize_by is None:
            return answer.scores
        lengths = answer.score_tokens if self.normalize_by == "tokens" else [len(each.strip()) for each in choices]
        return [score / max(length, 1) for score, length in zip(answer.scores, lengths, strict=True)]
