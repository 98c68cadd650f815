"""Files and batches as `/openapi.json` describes them."""

from typing import Literal

from msgspec import Struct

from jetfarm.ingest.gateway.batches.records import End, Fault
from jetfarm.ingest.gateway.shapes import PromptDetails


class File(Struct):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"]
    status_details: None


class DeletedFile(Struct):
    id: str
    object: Literal["file"]
    deleted: bool


class Faults(Struct):
    object: Literal["list"]
    data: list[Fault]


class RequestCounts(Struct):
    total: int
    completed: int
    failed: int


class OutputDetails(Struct):
    reasoning_tokens: int


class BatchUsage(Struct):
    input_tokens: int
    input_tokens_details: PromptDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class Batch(Struct):
    id: str
    object: Literal["batch"]
    endpoint: str
    model: str | None
    status: Literal["validating", "in_progress", "finalizing", "cancelling", End]
    errors: Faults | None
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    completion_window: str
    created_at: int
    in_progress_at: int | None
    expires_at: int
    cancelling_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    cancelled_at: int | None
    expired_at: int | None
    request_counts: RequestCounts
    usage: BatchUsage
    metadata: dict[str, str] | None


class _Page(Struct):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileList(_Page):
    data: list[File]


class BatchList(_Page):
    data: list[Batch]
