"""The routes under /v1/files."""

import contextlib
import time
import urllib.parse
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from jetfarm.broker import shelf
from jetfarm.errors import JetfarmError
from jetfarm.ingest.gateway.batches.records import FILE_PREFIX, File, is_id
from jetfarm.ingest.gateway.batches.store import MOST_FILES, page
from jetfarm.ingest.gateway.batches.upload import PURPOSES, upload
from jetfarm.ingest.gateway.refusals import Refusal, json_response
from jetfarm.ingest.gateway.services import services_of
from jetfarm.ingest.gateway.waiting import with_the_broker
from jetfarm.ingest.openai import Json

_FORM = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": list(PURPOSES)},
        "expires_after[anchor]": {"type": "string", "enum": ["created_at"]},
        "expires_after[seconds]": {"type": "integer"},
    },
}

router = APIRouter(prefix="/v1/files")


@router.post(
    "", openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}
)
async def create_file(request: Request) -> Response:
    services = services_of(request)
    caller = await services.door.identify(request)
    return json_response((await upload(services, caller.tenant, request)).body())


def check_after(prefix: str, after: str | None) -> None:
    if after and not is_id(prefix, after):
        raise Refusal(400, "invalid_value", "`after` must be an id from this list.", param="after")


@router.get("")
async def list_files(
    request: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MOST_FILES)] = MOST_FILES,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    services, now_s = services_of(request), time.time()
    caller = await services.door.identify(request)
    check_after(FILE_PREFIX, after)

    def body(file: File) -> Json | None:
        return file.body() if file.is_shown(now_s) and (not purpose or purpose == file.purpose) else None

    async with with_the_broker():
        return json_response(await page(services.store.files, caller.tenant, after, limit, body, rising=order == "asc"))


async def _found(request: Request, file_id: str) -> File:
    services = services_of(request)
    caller = await services.door.identify(request)
    async with with_the_broker():
        return await services.store.file(caller.tenant, file_id)


@router.get("/{file_id}")
async def retrieve_file(request: Request, file_id: str) -> Response:
    return json_response((await _found(request, file_id)).body())


class _Download(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        # The connection is then closed short of its Content-Length, which every client takes for a failure.
        with contextlib.suppress(JetfarmError):
            await super().stream_response(send)


@router.get("/{file_id}/content")
async def download_file(request: Request, file_id: str) -> Response:
    file = await _found(request, file_id)
    headers = {
        "content-length": str(file.content.size),
        "content-disposition": f"attachment; filename*=UTF-8''{urllib.parse.quote(file.filename, safe='')}",
        "x-content-type-options": "nosniff",
    }
    pieces = shelf.read(services_of(request).connection, file.tenant, file.content)
    return _Download(pieces, headers=headers, media_type="application/octet-stream")


@router.delete("/{file_id}")
async def delete_file(request: Request, file_id: str) -> Response:
    services, file = services_of(request), await _found(request, file_id)
    async with with_the_broker():
        await services.store.files.change(file.tenant, file.id, lambda stored: replace(stored, expires_s=0))

    async def clear_away() -> None:
        with contextlib.suppress(JetfarmError):  # then the sweep does it
            await services.store.clear_away(file.tenant, file.id)

    services.tasks.spawn(clear_away())
    return json_response({"id": file.id, "object": "file", "deleted": True})
