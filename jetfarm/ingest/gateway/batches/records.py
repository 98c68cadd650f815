"""Files and batches as they are stored, and as clients see them. A stored field may be added, but never changed."""

import re
import secrets
import time
from typing import Literal, get_args

import msgspec
from msgspec.structs import replace

from jetfarm.broker.shelf import Content
from jetfarm.ingest.openai import Json
from jetfarm.protocol.money import Usage
from jetfarm.protocol.traces import Trace

FILE_PREFIX = "file-"
BATCH_PREFIX = "batch_"
KEPT_S = 30 * 86_400  # a batch, and by default its files

End = Literal["completed", "failed", "cancelled", "expired"]


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list needs no index, and `after` may name what has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def is_id(prefix: str, text: str) -> bool:
    return re.fullmatch(rf"{prefix}[0-9a-f]{{32}}", text) is not None


def made_s(id: str) -> int:
    return int(id[-32:-16], 16) // 10**9


class File(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    tenant: str
    content: Content  # until it is whole, its size is the room that its upload may take
    whole: bool = True
    filename: str = ""
    purpose: str = ""
    expires_s: int | None = None  # 0 once it is deleted

    def is_over(self, now_s: float) -> bool:
        return self.expires_s is not None and self.expires_s <= now_s

    def is_shown(self, now_s: float) -> bool:
        return self.whole and not self.is_over(now_s)

    def body(self) -> Json:
        return {
            "id": self.id,
            "object": "file",
            "bytes": self.content.size,
            "created_at": made_s(self.id),
            "expires_at": self.expires_s,
            "filename": self.filename,
            "purpose": self.purpose,
            "status": "processed",
            "status_details": None,
        }


class Unfinished(msgspec.Struct, frozen=True):
    """Stands for a batch until it ends. Gateways find their work by these, and keep the input that they name."""

    batch: str
    input_file: str


class Fault(msgspec.Struct, frozen=True):
    """Why a whole batch failed."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Progress(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Written as one, so a row is in `done` exactly when its line counts in a file."""

    output: Content
    errors: Content
    done: bytes = b""  # a bit for each row, compressed
    begun: int = 0  # no row from this one on has been published
    completed: int = 0
    failed: int = 0
    usage: Usage = Usage()
    expired: bool = False  # whether time ran out for any row

    @property
    def size(self) -> int:
        return self.output.size + self.errors.size


class Batch(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    tenant: str
    endpoint: str
    window: str
    expires_s: int
    metadata: dict[str, str] | None = None
    allowed: list[str] | None = None  # the models of the key that made it; None allows all
    files_kept_s: int = KEPT_S
    trace: Trace | None = None  # of the request that created it
    input_file: str
    input: Content
    holder: str = ""  # the runner that may write its progress
    rows: int = 0
    models: list[str] = []  # those that its rows name and may use
    faults: list[Fault] = []
    progress: Progress
    output_file: str | None = None
    error_file: str | None = None
    started_s: int | None = None
    cancelling_s: int | None = None
    finalizing_s: int | None = None
    ended_s: int | None = None

    @property
    def end(self) -> End:
        """How it ends, as things stand."""
        if self.cancelling_s:
            return "cancelled"
        return "failed" if self.faults else "expired" if self.progress.expired else "completed"

    @property
    def status(self) -> str:
        if self.ended_s:
            return self.end
        if self.cancelling_s:
            return "cancelling"
        if not self.started_s:
            return "validating"
        return "finalizing" if self.finalizing_s else "in_progress"

    def cancelled(self, now_s: float) -> "Batch":
        """Unchanged if it is too late."""
        return self if self.finalizing_s or self.cancelling_s else replace(self, cancelling_s=int(now_s))

    def finalizing(self, now_s: float) -> "Batch":
        if self.finalizing_s:
            return self
        output, errors = (
            new_id(FILE_PREFIX) if each.size else None for each in (self.progress.output, self.progress.errors)
        )
        return replace(self, finalizing_s=int(now_s), output_file=output, error_file=errors)

    def files(self) -> list[File]:
        """Once it is finalizing."""
        made = ((self.output_file, self.progress.output, "output"), (self.error_file, self.progress.errors, "error"))
        return [
            File(
                id=id,
                tenant=self.tenant,
                content=content,
                filename=f"{self.id}_{what}.jsonl",
                purpose="batch_output",
                expires_s=made_s(id) + self.files_kept_s,
            )
            for id, content, what in made
            if id
        ]

    def body(self) -> Json:
        progress, usage, status = self.progress, self.progress.usage, self.status
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "model": self.models[0] if len(self.models) == 1 else None,
            "status": status,
            "errors": {"object": "list", "data": self.faults} if self.faults and self.ended_s else None,
            "input_file_id": self.input_file,
            "output_file_id": self.output_file if self.ended_s else None,
            "error_file_id": self.error_file if self.ended_s else None,
            "completion_window": self.window,
            "created_at": made_s(self.id),
            "in_progress_at": self.started_s,
            "expires_at": self.expires_s,
            "cancelling_at": self.cancelling_s,
            "finalizing_at": self.finalizing_s if self.started_s else None,
            **{f"{end}_at": self.ended_s if end == status else None for end in get_args(End)},
            "request_counts": {"total": self.rows, "completed": progress.completed, "failed": progress.failed},
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.total_tokens,
            },
            "metadata": self.metadata,
        }
