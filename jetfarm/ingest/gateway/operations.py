"""What `/openapi.json` says of each route. A test fails for a route that has no entry here."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jetfarm.ingest.gateway import shapes
from jetfarm.ingest.gateway.batches import shapes as batch_shapes
from jetfarm.ingest.gateway.calls import IDEMPOTENCY_KEY_CHARS
from jetfarm.ingest.glance.shapes import Glance


class Operation(NamedTuple):
    name: str
    summary: str
    response: type | None = None  # as JSON
    request: type | None = None  # unless the route describes it
    events: Sequence[type] = ()  # of a stream
    other_content: Sequence[str] = ()
    parameters: Sequence[Mapping[str, object]] = ()  # those that the route's signature does not show
    background: bool = False
    needs_key: bool = True


def _parameter(place: str, name: str, description: str, **schema: object) -> Mapping[str, object]:
    return {"in": place, "name": name, "description": description, "schema": {"type": "string", **schema}}


_LAST_EVENT = _parameter("header", "Last-Event-ID", "The stream goes on after this event.")
_ONCE = _parameter(
    "header",
    "Idempotency-Key",
    "The same key again gets the same answer, and no second bill.",
    minLength=1,
    maxLength=IDEMPOTENCY_KEY_CHARS,
)
_REPEAT = (
    _ONCE,
    _parameter("header", "Cache-Control", "`no-cache` skips the response cache, and `no-store` keeps nothing in it."),
)


def _inference(name: str, summary: str, request: type, response: type, *events: type) -> Operation:
    headers = (*_REPEAT, _LAST_EVENT) if events else _REPEAT
    return Operation(name, summary, response, request, events=events, parameters=headers, background=True)


def _health(name: str, summary: str) -> Operation:
    return Operation(name, summary, other_content=["text/plain"], needs_key=False)


OPERATIONS = {
    "POST /v1/chat/completions": _inference(
        "createChatCompletion", "Answer a chat", shapes.ChatRequest, shapes.ChatCompletion, shapes.ChatCompletionChunk
    ),
    "POST /v1/completions": _inference(
        "createCompletion", "Continue prompts", shapes.CompletionRequest, shapes.Completion, shapes.CompletionChunk
    ),
    "POST /v1/embeddings": _inference("createEmbedding", "Embed texts", shapes.EmbeddingRequest, shapes.EmbeddingList),
    "POST /v1/rerank": _inference("createRerank", "Rank documents for a query", shapes.RerankRequest, shapes.Ranking),
    "GET /v1/jobs/{job_id}": Operation("retrieveJob", "Fetch a job that outlasts its request", shapes.Job),
    "GET /v1/jobs/{job_id}/events": Operation(
        "streamJob",
        "Stream such a job",
        events=(shapes.ChatCompletionChunk, shapes.CompletionChunk),
        parameters=[_LAST_EVENT],
    ),
    "POST /v1/jobs/{job_id}/cancel": Operation("cancelJob", "Cancel such a job", shapes.Job),
    "GET /v1/models": Operation("listModels", "List the models that the key may use", shapes.ModelList),
    "GET /v1/models/{model}": Operation("retrieveModel", "Describe a model", shapes.Model),
    "POST /v1/files": Operation("createFile", "Upload a file", batch_shapes.File),
    "GET /v1/files": Operation("listFiles", "List the tenant's files", batch_shapes.FileList),
    "GET /v1/files/{file_id}": Operation("retrieveFile", "Describe a file", batch_shapes.File),
    "GET /v1/files/{file_id}/content": Operation(
        "downloadFile", "Download a file", other_content=["application/octet-stream"]
    ),
    "DELETE /v1/files/{file_id}": Operation("deleteFile", "Delete a file", batch_shapes.DeletedFile),
    "POST /v1/batches": Operation("createBatch", "Run a file of requests", batch_shapes.Batch, parameters=[_ONCE]),
    "GET /v1/batches": Operation("listBatches", "List the tenant's batches", batch_shapes.BatchList),
    "GET /v1/batches/{batch_id}": Operation("retrieveBatch", "Describe a batch", batch_shapes.Batch),
    "POST /v1/batches/{batch_id}/cancel": Operation("cancelBatch", "Cancel a batch", batch_shapes.Batch),
    "GET /v1/usage": Operation("retrieveUsage", "Add up the tenant's bills", shapes.UsageReport),
    "GET /v1/status": Operation("retrieveStatus", "What the page shows to this key", Glance),
    "GET /healthz": _health("checkHealth", "Whether the process is alive"),
    "GET /readyz": _health("checkReadiness", "Whether it can serve"),
    "GET /metrics": _health("readMetrics", "Metrics for Prometheus"),
}
