"""What a row means: the job that it asks for, and the output row that its result makes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.jsonl import Row
from jetfarm.ingest.bulk.template import Template
from jetfarm.ingest.openai import response_body
from jetfarm.protocol import jobs
from jetfarm.protocol.results import Error, Result

BATCH_KINDS = {"/v1/chat/completions": "chat", "/v1/completions": "completion"}
GENERATED_COLUMNS = ("output", "finish_reason", "prompt_tokens", "completion_tokens", "error")
SCORED_COLUMNS = ("logprobs", "best", "error")


class Shape(Protocol):
    @property
    def needs(self) -> Sequence[str]:
        """The columns that it reads."""

    @property
    def adds(self) -> Sequence[str]:
        """The columns that it writes beside the input's."""

    def model(self, row: Row) -> str: ...

    def job(self, row: Row) -> Mapping[str, Any]:
        """`Farm.submit`'s arguments, but for the model. Raises BadInput, which fails this row alone."""

    def output(self, row: Row, outcome: Result | Error) -> Mapping[str, object]: ...


@dataclass(frozen=True, kw_only=True)
class _Table:
    model_name: str
    template: Template
    prefix: str = ""
    truncate: bool = False

    def model(self, row: Row) -> str:
        return self.model_name

    def _with(self, row: Row, names: Sequence[str], values: Sequence[object], outcome: object) -> Mapping[str, object]:
        error = str(outcome) if isinstance(outcome, Error) else None
        return {**row.cells, **dict(zip(names, (*values, error), strict=True))}


@dataclass(frozen=True, kw_only=True)
class GenerateTable(_Table):
    system: str | None = None
    max_tokens: int | None = None
    temperature: float = 0.0

    @property
    def needs(self) -> Sequence[str]:
        return self.template.columns

    @property
    def adds(self) -> Sequence[str]:
        return [self.prefix + name for name in GENERATED_COLUMNS]

    def job(self, row: Row) -> Mapping[str, Any]:
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        return {
            "messages": [*messages, {"role": "user", "content": self.template.render(row)}],
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "truncate": self.truncate,
        }

    def output(self, row: Row, outcome: Result | Error) -> Mapping[str, object]:
        if isinstance(outcome, Error):
            return self._with(row, self.adds, (None, None, 0, 0), outcome)
        usage = outcome.usage
        values = (outcome.text, outcome.finish_reason, usage.prompt_tokens, usage.completion_tokens)
        return self._with(row, self.adds, values, outcome)


@dataclass(frozen=True, kw_only=True)
class ScoreTable(_Table):
    choices: Sequence[str] | None = None
    choices_column: str = "choices"

    @property
    def needs(self) -> Sequence[str]:
        return self.template.columns if self.choices else (*self.template.columns, self.choices_column)

    @property
    def adds(self) -> Sequence[str]:
        return [self.prefix + name for name in SCORED_COLUMNS]

    def job(self, row: Row) -> Mapping[str, Any]:
        choices = self.choices or row.get(self.choices_column)
        if not isinstance(choices, list | tuple):
            raise BadInput(f"The column {self.choices_column!r} must hold a list of texts.")
        return {"prompt": self.template.render(row), "choices": choices, "truncate": self.truncate}

    def output(self, row: Row, outcome: Result | Error) -> Mapping[str, object]:
        scores = None if isinstance(outcome, Error) else outcome.scores
        return self._with(row, self.adds, (scores, scores and scores.index(max(scores))), outcome)


@dataclass(frozen=True, kw_only=True)
class BatchFile:
    """OpenAI's Batch format. The defaults serve the lines that lack their own."""

    model_name: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    truncate: bool = False
    needs: Sequence[str] = ("custom_id", "url", "body")
    adds: Sequence[str] = ()

    def model(self, row: Row) -> str:
        model = _body(row).get("model") or self.model_name
        if not isinstance(model, str):
            raise BadInput("The body names no model. Add `model` to it, or pass --model.")
        return model

    def job(self, row: Row) -> Mapping[str, Any]:
        url, body = row.get("url"), _body(row)
        if not isinstance(row.get("custom_id"), str):
            raise BadInput("`custom_id` must be text.")
        if row.get("method") not in (None, "POST"):
            raise BadInput("`method` must be POST.")
        if not isinstance(url, str) or url not in BATCH_KINDS:
            raise BadInput(f"`url` must be one of: {', '.join(BATCH_KINDS)}.")
        max_tokens = None if "max_completion_tokens" in body else self.max_tokens
        body = {"max_tokens": max_tokens, "temperature": self.temperature, "truncate": self.truncate} | body
        body.pop("model", None)
        # Checked against its own kind here, so that a field such as `priority` is refused and not obeyed.
        jobs.checked_body("", BATCH_KINDS[url], body)
        return {name: value for name, value in body.items() if value is not None}

    def output(self, row: Row, outcome: Result | Error) -> Mapping[str, object]:
        line = {"id": f"batch_req_{row.line}", "custom_id": row.cells.get("custom_id")}
        if isinstance(outcome, Error):
            return line | {"response": None, "error": {"code": outcome.code, "message": outcome.message}}
        response = {"status_code": 200, "request_id": f"{outcome.run}-{outcome.id}", "body": response_body(outcome)}
        return line | {"response": response, "error": None}


def is_batch_row(row: Row) -> bool:
    return "body" in row.cells and ("custom_id" in row.cells or "method" in row.cells) and "url" in row.cells


def _body(row: Row) -> dict[str, object]:
    body = row.get("body")
    if not isinstance(body, dict):
        raise BadInput("`body` must be a JSON object.")
    return body
