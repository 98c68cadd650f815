"""A batch's rows: each one's jobs, the line that it ends in, and which have ended. No I/O."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import astuple, replace

from jetfarm.ingest import openai
from jetfarm.ingest.gateway import calls, prospects, refusals
from jetfarm.ingest.gateway.batches.lines import Line, entry_of
from jetfarm.ingest.gateway.batches.records import Batch, Progress, made_s
from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.ingest.openai_requests import KINDS, Asked, BadRequest, translate
from jetfarm.protocol import limits
from jetfarm.protocol.fleet import Fleet
from jetfarm.protocol.money import Usage
from jetfarm.protocol.results import Error, Result
from jetfarm.protocol.subjects import short_hash

PRIORITY = "bulk"
CANCELLED = Error("batch_cancelled", "The batch was cancelled before this request ended.")
EXPIRED = Error("batch_expired", "The batch's completion window closed before this request ended.")
NO_ROOM = Error("storage_limit_exceeded", "The request was not run: there is no room for more output. Delete files.")

_encode = msgspec.json.Encoder().encode


@dataclass(slots=True)
class Row:
    index: int
    line: int
    custom_id: str
    receipt: calls.Receipt | None = None  # None for a row that makes no job
    session: str = ""
    bodies: list[bytes] = field(default_factory=list)  # one for each job
    documents: list[str] = field(default_factory=list)  # that a rerank is to return
    results: dict[int, Result] = field(default_factory=dict)

    def job_id(self, part: int) -> str:
        """The same in every gateway, so that a job which is published twice is run and billed once."""
        return f"{self.line}-{part}"


def model_refusal(model: str, allowed: Collection[str] | None, known: Collection[str]) -> Refusal | None:
    if allowed is not None and model not in allowed:
        return Refusal(403, "model_not_allowed", f"This key may not use the model {model!r}.", param="model")
    if model not in known:
        return Refusal(404, "model_not_found", f"There is no model {model!r}. /v1/models lists them.", param="model")
    return None


class Rows:
    def __init__(self, batch: Batch) -> None:
        self.progress = batch.progress  # ahead of what is stored
        self.waiting: dict[int, Row] = {}  # for results, by line
        self.waiting_jobs = self.waiting_bytes = 0
        self.output, self.errors = bytearray(), bytearray()  # the lines since the last `take`
        self._batch = batch
        self._kind = KINDS[batch.endpoint]
        self._done = bytearray(zlib.decompress(done) if (done := batch.progress.done) else batch.rows // 8 + 1)

    def is_done(self, index: int) -> bool:
        return bool(self._done[index // 8] >> index % 8 & 1)

    def add(self, index: int, line: Line, fleet: Fleet | None = None) -> Row | None:
        """None for a bad row, which has then ended. With `fleet`, so is one that its model's workers cannot run."""
        custom_id, body = entry_of(line, self._batch.endpoint)
        row = Row(index, line.number, custom_id)
        try:
            asked = self._asked(body)
            if fleet:
                prospects.able(prospects.serving(fleet, asked.model), asked)
        except Refusal as refusal:
            self._fail(row, refusal)
            return None
        row.receipt = calls.Receipt(
            v=limits.VERSION,
            digest="",
            kind=asked.kind,
            model=asked.model,
            priority=PRIORITY,
            created_s=made_s(self._batch.id),
            choices=asked.choices,
            base64=asked.base64,
            top_n=asked.listing.top_n,
        )
        row.session, row.bodies = asked.session, [part.encoded for part in asked.parts]
        row.documents = asked.returned_documents
        self.waiting[row.line] = row
        self._count(row, 1)
        return row

    def _asked(self, body: dict[str, object]) -> Asked:
        try:
            asked = translate(self._kind, body)
        except BadRequest as error:
            raise refusals.of_request(error) from None
        at_once = {"stream": asked.stream, "background": asked.background}
        for name, given in (at_once | {"service_tier": asked.priority == "interactive"}).items():
            if given:
                message = f"Unsupported parameter `{name}`: a batch's rows wait their turn, and come whole."
                raise Refusal(400, "unsupported_parameter", message, param=name)
        if refusal := model_refusal(asked.model, self._batch.allowed, self._batch.models):
            raise refusal
        return asked

    def _count(self, row: Row, sign: int) -> None:
        self.waiting_jobs += sign * len(row.bodies)
        self.waiting_bytes += sign * (sum(map(len, (*row.bodies, *row.documents))) + len(row.custom_id))

    def hear(self, result: Result, stopped: Error | None) -> None:
        """`stopped` is why the batch is ending early, if it is. A result of no waiting row is passed over."""
        line, _, part = result.id.partition("-")
        row = self.waiting.get(int(line)) if line.isdecimal() and part.isdecimal() else None
        if not (row and row.receipt and int(part) < len(row.bodies) and result.kind == self._kind):
            return
        row.results[int(part)] = result
        if len(row.results) < len(row.bodies):
            return
        ended = [result for _, result in sorted(row.results.items())]
        if not (failed := next((each for each in ended if each.status != "ok"), None)):
            id = openai.response_id(self._kind, self._name(row))
            receipt = replace(row.receipt, created_s=result.finished_ns // 10**9)
            self._end(row, self._response(row, 200, calls.body_of(id, receipt, ended, row.documents)), None)
        elif failed.status == "cancelled" or not failed.error:
            self._stop(row, stopped or CANCELLED)
        elif failed.error.code == "deadline_exceeded":
            self._stop(row, EXPIRED)
        else:
            self._fail(row, refusals.of_job(failed.error, self._kind))

    def give_up(self, rows: list[Row], why: Error) -> None:
        for row in rows:
            if row.line in self.waiting:
                self._stop(row, why)

    def skip(self, index: int, line: Line, why: Error) -> None:
        self._stop(Row(index, line.number, entry_of(line, self._batch.endpoint).custom_id), why)

    def _stop(self, row: Row, why: Error) -> None:
        if why is EXPIRED:
            self.progress = replace(self.progress, expired=True)
        self._end(row, None, {"code": why.code, "message": why.message})

    def _fail(self, row: Row, refusal: Refusal) -> None:
        """Clients look for the cause in either place."""
        error = refusal.error()
        response = self._response(row, refusal.status, {"error": error})
        self._end(row, response, {"code": error["code"], "message": error["message"]})

    def _name(self, row: Row) -> str:
        return f"{self._batch.id}-{row.line}"

    def _response(self, row: Row, status: int, body: openai.Json) -> openai.Json:
        return {"status_code": status, "request_id": self._name(row), "body": body}

    def _end(self, row: Row, response: openai.Json | None, error: openai.Json | None) -> None:
        id = f"batch_req_{short_hash(self._name(row))}"
        lines = self.errors if error else self.output
        lines += _encode({"id": id, "custom_id": row.custom_id, "response": response, "error": error}) + b"\n"
        self._done[row.index // 8] |= 1 << row.index % 8
        if self.waiting.pop(row.line, None):
            self._count(row, -1)
        was = self.progress
        usages = (was.usage, *(result.usage for result in row.results.values()))
        usage = Usage(*map(sum, zip(*map(astuple, usages), strict=True)))
        self.progress = replace(
            was, completed=was.completed + (not error), failed=was.failed + bool(error), usage=usage
        )

    def take(self) -> tuple[Progress, bytes, bytes]:
        """The progress so far, and the new lines of output and of errors that go with it."""
        taken = replace(self.progress, done=zlib.compress(self._done, 1)), bytes(self.output), bytes(self.errors)
        self.output, self.errors = bytearray(), bytearray()
        return taken
