"""The routes under /v1/batches. They only write down what is wanted: the runner does it."""

import re
import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query
from starlette.requests import Request
from starlette.responses import Response

from jetfarm.broker import cancels
from jetfarm.broker.shelf import Content
from jetfarm.config import TenantSettings
from jetfarm.ingest.gateway import calls
from jetfarm.ingest.gateway.batches.files import check_after
from jetfarm.ingest.gateway.batches.lines import is_unicode
from jetfarm.ingest.gateway.batches.records import BATCH_PREFIX, KEPT_S, Batch, Progress, Unfinished, made_s, new_id
from jetfarm.ingest.gateway.batches.repeats import Repeats
from jetfarm.ingest.gateway.batches.store import MOST_FILES, page
from jetfarm.ingest.gateway.batches.upload import checked_expiry, no_room, tenant_bytes
from jetfarm.ingest.gateway.callers import Caller
from jetfarm.ingest.gateway.refusals import Refusal, json_response, not_found
from jetfarm.ingest.gateway.services import Services, services_of
from jetfarm.ingest.gateway.waiting import with_the_broker
from jetfarm.ingest.openai_requests import KINDS
from jetfarm.protocol import limits, traces
from jetfarm.protocol.subjects import run_hash
from jetfarm.protocol.traces import Trace

REQUEST_BYTES = 256 * 1024
LONGEST_WINDOW_S = 7 * 86_400
METADATA_KEY_CHARS = 64
MOST_LISTED = 100

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_TEXT = {"type": "string"}
_REQUIRED = ("input_file_id", "endpoint", "completion_window")
_FIELDS = {
    "input_file_id": _TEXT,
    "endpoint": _TEXT | {"enum": list(KINDS)},
    "completion_window": _TEXT | {"examples": ["24h"]},
    "metadata": {"type": ["object", "null"], "additionalProperties": _TEXT},
    "output_expires_after": {"type": "object", "properties": {"anchor": _TEXT, "seconds": {"type": "integer"}}},
}
_SCHEMA = {"type": "object", "required": list(_REQUIRED), "properties": _FIELDS}

router = APIRouter(prefix="/v1/batches")


class _Wanted(msgspec.Struct, frozen=True):
    input_file: str
    endpoint: str
    window: str
    window_s: int
    metadata: dict[str, str] | None
    files_kept_s: int


def _invalid(param: str | None, message: str) -> Refusal:
    return Refusal(400, "invalid_value", message, param=param)


def _wanted(fields: object) -> _Wanted:
    if not isinstance(fields, dict):
        raise _invalid(None, "The body must be a JSON object.")
    for name, value in fields.items():
        if name not in _FIELDS and value is not None:
            raise Refusal(400, "unsupported_parameter", f"Unsupported parameter `{name[:80]}`.", param=name[:80])
    for name in _REQUIRED:
        if not isinstance(fields.get(name), str):
            raise _invalid(name, f"`{name}` is required, and must be text.")
    input_file, endpoint, window = (fields[name] for name in _REQUIRED)
    if endpoint not in KINDS:
        raise _invalid("endpoint", f"`endpoint` must be one of: {', '.join(KINDS)}.")
    span = re.fullmatch(r"([1-9][0-9]{0,6})([smhd])", window)
    if not span or (window_s := int(span[1]) * _UNIT_S[span[2]]) > LONGEST_WINDOW_S:
        raise _invalid("completion_window", "`completion_window` must be a time such as 24h or 30m, of up to 7d.")
    metadata, kept_s = _metadata(fields.get("metadata")), _kept_s(fields.get("output_expires_after"))
    return _Wanted(input_file, endpoint, window, window_s, metadata, kept_s)


def _metadata(given: object) -> dict[str, str] | None:
    def fits(text: object, most_chars: int) -> bool:
        return isinstance(text, str) and len(text) <= most_chars and is_unicode(text)

    if given is None or (
        isinstance(given, dict)
        and len(given) <= limits.METADATA_KEYS
        and all(fits(key, METADATA_KEY_CHARS) and fits(value, limits.METADATA_CHARS) for key, value in given.items())
    ):
        return given
    message = (
        f"`metadata` takes up to {limits.METADATA_KEYS} keys of {METADATA_KEY_CHARS} characters, "
        f"each with a text of up to {limits.METADATA_CHARS}."
    )
    raise _invalid("metadata", message)


def _kept_s(given: object) -> int:
    if given is None:
        return KEPT_S
    if not isinstance(given, dict) or given.keys() - {"anchor", "seconds"}:
        raise _invalid("output_expires_after", "`output_expires_after` takes `anchor` and `seconds`.")
    seconds = given.get("seconds")
    return checked_expiry("output_expires_after", given.get("anchor"), seconds if type(seconds) is int else None)


@router.post(
    "", openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": _SCHEMA}}}}
)
async def create_batch(request: Request) -> Response:
    services = services_of(request)
    caller = await services.door.identify(request)
    wanted, id = _wanted(await services.json.read(request, REQUEST_BYTES)), new_id(BATCH_PREFIX)
    key = calls.key_of(request.headers)
    repeats = Repeats(services, caller.tenant, key, wanted) if key else None
    async with with_the_broker():
        batch = (await repeats.earlier() if repeats else None) or await _create(request, caller, wanted, id, repeats)
    services.store.news.set()
    return json_response(batch.body(), headers={"idempotent-replayed": "true"} if batch.id != id else None)


async def _create(request: Request, caller: Caller, wanted: _Wanted, id: str, repeats: Repeats | None) -> Batch:
    services = services_of(request)
    try:
        batch = await _marked(services, caller, wanted, id, traces.of_headers(request.scope["headers"]))
        if repeats:
            batch = await repeats.settle(batch)
        else:
            await services.store.batches.put(caller.tenant, id, batch)
    except Refusal:
        await services.store.unfinished.remove(caller.tenant, id)
        raise
    if batch.id != id:
        await services.store.unfinished.remove(caller.tenant, id)
    return batch


async def _marked(services: Services, caller: Caller, wanted: _Wanted, id: str, trace: Trace | None) -> Batch:
    """A batch that has its mark among the unfinished, and as yet no record."""
    store, tenant = services.store, caller.tenant
    if (file := await store.file(tenant, wanted.input_file)).purpose != "batch":
        raise _invalid("input_file_id", f"The file's purpose is {file.purpose!r}, and must be 'batch'.")
    count, size = await store.taken(tenant)
    if count > MOST_FILES or size > tenant_bytes(services, tenant):  # only output can have led there
        raise no_room(tenant_bytes(services, tenant))
    # The mark comes before the checks that it bears on, so that they hold across gateways.
    mark = await store.unfinished.put(tenant, id, Unfinished(id, file.id))
    assert mark, "the id is new"
    most = services.config.tenants.get(tenant, TenantSettings()).batches
    if sum(each.seq < mark.seq for each in await store.unfinished.all(tenant)) >= most:
        message = f"The tenant may have {most:,} unfinished batches. Wait for one to end, or cancel one."
        raise Refusal(429, "batch_limit_exceeded", message, retry_after_s=60, headers={"x-should-retry": "false"})
    await store.file(tenant, file.id)
    return Batch(
        id=id,
        tenant=tenant,
        endpoint=wanted.endpoint,
        window=wanted.window,
        expires_s=made_s(id) + wanted.window_s,
        metadata=wanted.metadata,
        allowed=None if caller.models is None else sorted(caller.models),
        files_kept_s=wanted.files_kept_s,
        trace=trace,
        input_file=file.id,
        input=file.content,
        progress=Progress(output=Content(f"{id}-output"), errors=Content(f"{id}-errors")),
    )


@router.get("")
async def list_batches(
    request: Request, after: str | None = None, limit: Annotated[int, Query(ge=1, le=MOST_LISTED)] = 20
) -> Response:
    services = services_of(request)
    caller = await services.door.identify(request)
    check_after(BATCH_PREFIX, after)
    async with with_the_broker():
        return json_response(await page(services.store.batches, caller.tenant, after, limit, Batch.body, rising=False))


async def _found(request: Request, batch_id: str) -> Batch:
    services = services_of(request)
    caller = await services.door.identify(request)
    async with with_the_broker():
        return await services.store.batch(caller.tenant, batch_id)


@router.get("/{batch_id}")
async def retrieve_batch(request: Request, batch_id: str) -> Response:
    return json_response((await _found(request, batch_id)).body())


@router.post("/{batch_id}/cancel")
async def cancel_batch(request: Request, batch_id: str) -> Response:
    services, tenant = services_of(request), (await _found(request, batch_id)).tenant
    async with with_the_broker():
        batch = await services.store.batches.change(tenant, batch_id, lambda batch: batch.cancelled(time.time()))
        if batch is None:
            raise not_found("batch", batch_id)
        if not batch.cancelling_s:
            message = f"The batch is {batch.status}, so it is too late to cancel it."
            raise Refusal(409, "batch_not_cancellable", message, headers={"x-should-retry": "false"})
        if not batch.ended_s:  # its holder does so too, but may be dead
            await cancels.cancel(services.connection, tenant, run_hash(tenant, batch_id))
    return json_response(batch.body())
