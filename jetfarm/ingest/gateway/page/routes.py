"""The page's files, which hold nothing of the farm and so need no key, and the route that it draws from."""

import hashlib
from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from jetfarm.ingest.gateway.door import KeyDoor
from jetfarm.ingest.gateway.refusals import json_response
from jetfarm.ingest.glance.observer import Observer
from jetfarm.ingest.glance.shapes import Span

# With trusted types required and none allowed, no script can turn text into markup.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"content-security-policy": POLICY, "x-content-type-options": "nosniff", "referrer-policy": "no-referrer"}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def router(observer: Observer, door: KeyDoor) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/status")
    async def retrieve_status(request: Request, span: Span = "15m") -> Response:
        glance = await observer.glance(await door.viewer(request), span)
        return json_response(glance, headers=_HEADERS | {"cache-control": "no-store"})

    for file in (resources.files(__package__) / "static").iterdir():
        if kind := _TYPES.get(PurePath(file.name).suffix):
            _serve(routes, "/" if file.name == "index.html" else f"/static/{file.name}", file.read_bytes(), kind)
    return routes


def _serve(routes: APIRouter, path: str, content: bytes, kind: str) -> None:
    headers = _HEADERS | {"cache-control": "no-cache", "etag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}

    @routes.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)
    async def send(request: Request) -> Response:
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(None, 304, headers)
        return Response(content, 200, headers, kind)
