"""OpenAI's Batch format: each line is a request, and gets a line with the response."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import msgspec

from jetfarm.errors import BadInput
from jetfarm.ingest.bulk.answers import Outcome
from jetfarm.ingest.bulk.planned import Order
from jetfarm.ingest.bulk.shapes import APART, utf8
from jetfarm.ingest.openai import embeddings_body, rerank_body, response_body, response_id
from jetfarm.ingest.openai_requests import KINDS, Listing, take_listing
from jetfarm.ingest.tables import cells
from jetfarm.ingest.tables.rows import NewColumn, Row, Table
from jetfarm.protocol import jobs, limits
from jetfarm.protocol.bodies import Body, EmbedBody, Generation, RerankBody, prompt_of
from jetfarm.protocol.results import Error
from jetfarm.protocol.subjects import check_name, short_hash

MOST_CUSTOM_ID_CHARS = 4096
LINES_LOOKED_AT = 1000


def is_batch(table: Table, *, if_unknown: bool) -> bool:
    """By its first well-formed row. `if_unknown` is the answer for an empty file."""
    first_fault = None
    for row in itertools.islice(table.rows(), LINES_LOOKED_AT):
        if not row.fault:
            names = row.cells.keys()
            return table.columns is None and names >= {"body", "url"} and not names.isdisjoint(("custom_id", "method"))
        first_fault = first_fault or f"{table.place(row)}: {row.fault}"
    if first_fault and if_unknown:
        raise BadInput(f"{first_fault} The lines after it cannot be read either.")
    return if_unknown and table.columns is None


class _Names:
    """The lines' ids, as a table."""

    columns = ("id", "custom_id")

    def __init__(self, table: Table) -> None:
        self.name = table.name
        self._table = table

    def rows(self) -> Iterator[Row]:
        return map(_names, self._table.rows())

    def place(self, row: Row) -> str:
        return self._table.place(row)


def _names(row: Row) -> Row:
    name = f"batch_req_{short_hash(row.part, chars=8)}_{row.line}" if row.part else f"batch_req_{row.line}"
    return Row(row.line, {"id": name, "custom_id": row.cells.get("custom_id")}, None, row.part)


@dataclass(frozen=True, kw_only=True)
class BatchFile:
    """The defaults serve the lines that lack their own.

    A question is the model, the prompt to sort by, the kind, whether it samples, and the canonical body.
    A rerank shares no prefix, and has its `Listing` in the prompt's place.
    """

    model_name: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    needs: Sequence[str] = ("custom_id", "url", "body")
    added: Sequence[NewColumn] = (NewColumn("response", "json"), NewColumn("error", "json"))
    setting: object = "batch"

    def question(self, row: Row) -> bytes:
        url, fields = _value(row, "url"), _value(row, "body")
        if not isinstance(fields, dict):
            raise BadInput("`body` must be a JSON object.")
        if self.unique_name(row) is None:
            raise BadInput(f"`custom_id` must be text, of up to {MOST_CUSTOM_ID_CHARS:,} characters.")
        if _value(row, "method") not in (None, "POST"):
            raise BadInput("`method` must be POST.")
        if not isinstance(url, str) or url not in KINDS:
            raise BadInput(f"`url` must be one of: {', '.join(KINDS)}.")
        if not isinstance(model := fields.pop("model", None) or self.model_name, str):
            raise BadInput("The body names no model. Add `model` to it, or pass --model.")
        listing = Listing()
        if KINDS[url] == "rerank":
            fields = {name: value for name, value in fields.items() if value is not None}
            listing = take_listing(fields)
        elif KINDS[url] != "embed":
            max_tokens = None if "max_completion_tokens" in fields else self.max_tokens
            fields = {"max_tokens": max_tokens, "temperature": self.temperature} | fields
        elif fields.get("encoding_format") == "float":
            del fields["encoding_format"]
        # Checked against its own kind here, so that a field such as `priority` is refused and not obeyed.
        body, encoded = jobs.checked_body("", KINDS[url], fields)
        sampled = isinstance(body, Generation) and body.temperature > 0
        parts = (check_name("model", model, limits.MODEL_BYTES), _prompt(body, listing), KINDS[url], "s" * sampled)
        return utf8(parts) + APART + encoded

    def model(self, question: bytes) -> str:
        return question[: question.index(APART)].decode()

    def is_sampled(self, question: bytes) -> bool:
        return bool(question.split(APART, 4)[3])

    def order(self, question: bytes) -> Order:
        model, _, kind, _, body = question.split(APART, 4)
        return Order(model.decode(), kind.decode(), jobs.decode_map(body))

    def unique_name(self, row: Row) -> str | None:
        try:
            name = _value(row, "custom_id")
        except BadInput:
            return None
        return name if isinstance(name, str) and len(name) <= MOST_CUSTOM_ID_CHARS else None

    def repeated(self, table: Table) -> Table:
        return _Names(table)

    def kept(self, row: Row) -> Row:
        return _names(row)

    def values(self, question: bytes, outcome: Outcome, job: str) -> Sequence[object]:
        answer = outcome.answer
        if isinstance(answer, Error):
            return None, {"code": answer.code, "message": answer.message}
        model, prompt, kind, _ = (part.decode() for part in question.split(APART, 4)[:4])
        if kind == "embed":
            body = embeddings_body(model, [answer.vector(each) for each in range(len(answer.vectors))], outcome.usage)
        elif kind == "rerank":
            top_n, returns = map(int, prompt.split())
            documents = cast(list[str], self.order(question).fields["documents"]) if returns else []
            body = rerank_body(response_id(kind, job), model, answer.scores, outcome.usage, top_n, documents)
        else:
            body = response_body(kind, response_id(kind, job), model, answer.at, answer.choices, outcome.usage)
        return {"status_code": 200, "request_id": job, "body": body}, None


def _value(row: Row, field: str) -> object:
    try:
        return cells.value(row.cells.get(field))
    except BadInput as error:
        raise BadInput(f"`{field}` holds {error}.") from None


def _prompt(body: Body, listing: Listing) -> str:
    if isinstance(body, RerankBody):
        return f"{listing.top_n} {listing.return_documents:d}"
    prompt = "" if isinstance(body, EmbedBody) else prompt_of(body)
    if isinstance(prompt, tuple):
        return "\0".join(message.text for message in prompt)
    return prompt if isinstance(prompt, str) else msgspec.json.encode(prompt).decode()
