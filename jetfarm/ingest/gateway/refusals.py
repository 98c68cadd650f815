"""Errors in OpenAI's shape, and the status that each of the farm's errors gets."""

import math
from collections.abc import Mapping

import msgspec
from starlette.responses import Response

from jetfarm.ingest.openai_requests import BadRequest, param_of
from jetfarm.protocol.results import Error

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Any other code is a fault of the request.
_STATUS = {
    "too_large": 413,
    "id_conflict": 409,
    "cancelled": 409,
    "budget_exceeded": 429,
    "rate_limited": 429,
    "storage_full": 503,
    "interrupted": 503,
    "missing_object": 503,
    "deadline_exceeded": 504,
    "provider_timeout": 504,
    "provider_error": 502,
    "engine_error": 502,
    "worker_crashed": 502,
}


def _plain(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # it may quote broken Unicode


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


class Refusal(Exception):
    """Raised anywhere under a route, it becomes the response."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after_s: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = dict(headers or {})
        if retry_after_s is not None:
            self.headers["retry-after"] = str(max(math.ceil(retry_after_s), 1))

    def error(self) -> dict[str, object]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        kind = "insufficient_quota" if self.code == "budget_exceeded" else kind
        return {
            "message": _plain(str(self)),
            "type": kind,
            "param": self.param and _plain(self.param),
            "code": self.code,
        }

    def response(self) -> Response:
        return json_response({"error": self.error()}, self.status, self.headers)


def of_request(error: BadRequest) -> Refusal:
    code = "invalid_value" if error.code == "invalid_job" else error.code
    code = "unsupported_parameter" if str(error).startswith("Unsupported parameter") else code
    return Refusal(_STATUS.get(error.code, 400), code, str(error), param=error.param)


def of_job(error: Error, kind: str) -> Refusal:
    status = _STATUS.get(error.code, 400)
    param = param_of(error.message) if status == 400 else None
    if status == 400 and (error.code == "context_length_exceeded" or error.message.startswith(("The prompt", "Input"))):
        param = {"chat": "messages", "embed": "input", "rerank": "documents"}.get(kind, "prompt")
    if status == 400 and kind == "rerank" and error.message.startswith("The query"):
        param = "query"
    # OpenAI's clients repeat a 409, a 429 and any 5xx unless they are told not to.
    headers = {"x-should-retry": "true" if error.retryable and error.code != "budget_exceeded" else "false"}
    waiting_helps = status in (429, 503) and error.code != "budget_exceeded"
    return Refusal(
        status, error.code, error.message, param=param, retry_after_s=1 if waiting_helps else None, headers=headers
    )


def key_conflict() -> Refusal:
    message = "This Idempotency-Key was used for another request. Use a new key."
    return Refusal(409, "idempotency_conflict", message, headers={"x-should-retry": "false"})


def not_found(what: str, name: str) -> Refusal:
    """The same for what does not exist and for what is another tenant's."""
    return Refusal(404, f"{what}_not_found", f"There is no {what} {name[:200]!r}.")
