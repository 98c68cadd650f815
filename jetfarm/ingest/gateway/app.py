"""The routes under one roof, with every error in OpenAI's shape."""

from collections.abc import Iterable

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from jetfarm.ingest.gateway import inference
from jetfarm.ingest.gateway.batches import files, routes
from jetfarm.ingest.gateway.openapi import describe
from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.ingest.gateway.services import Services


def create_app(services: Services, more: Iterable[APIRouter] = ()) -> FastAPI:
    # FastAPI's own pages load their scripts from another host.
    app = FastAPI(title="jetfarm", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.services = services
    for router in (inference.router, files.router, routes.router, *more):
        app.include_router(router)
    for kind in (Refusal, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _as_openai)
    describe(app)
    return app


async def _as_openai(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = {404: "unknown_url", 405: "method_not_allowed"}.get(error.status_code, "invalid_request")
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail}."
        error = Refusal(error.status_code, code, message, headers=error.headers)
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = str(first["loc"][-1])
        error = Refusal(400, "invalid_value", f"`{param}`: {first['msg']}.", param=param)
    if not isinstance(error, Refusal):
        error = Refusal(500, "internal_error", "The gateway failed. Its log has the cause.")
    return error.response()
