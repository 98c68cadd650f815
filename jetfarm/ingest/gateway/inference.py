"""The routes that make jobs, those that fetch them later, and the list of models."""

import asyncio
import re

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from jetfarm.ingest import openai
from jetfarm.ingest.gateway import calls, refusals
from jetfarm.ingest.gateway.calls import Call
from jetfarm.ingest.gateway.events import events
from jetfarm.ingest.gateway.refusals import Refusal, json_response, not_found
from jetfarm.ingest.gateway.services import services_of
from jetfarm.ingest.gateway.waiting import Awaited, EventStream, with_the_broker
from jetfarm.ingest.openai_requests import BadRequest, translate
from jetfarm.protocol import traces
from jetfarm.protocol.bodies import sort_of

_CALL_ID = re.compile(rf"(?:{'|'.join(openai.ID_PREFIXES.values())})([0-9a-f]{{32}})")

router = APIRouter(prefix="/v1")


@router.post("/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    return await _infer(request, "chat")


@router.post("/completions")
async def create_completion(request: Request) -> Response:
    return await _infer(request, "completion")


@router.post("/embeddings")
async def create_embedding(request: Request) -> Response:
    return await _infer(request, "embed")


@router.post("/rerank")
async def create_rerank(request: Request) -> Response:
    return await _infer(request, "rerank")


async def _infer(request: Request, kind: str) -> Response:
    services, headers = services_of(request), request.headers
    caller = await services.door.identify(request)
    try:
        asked = translate(kind, await services.json.read(request))
    except BadRequest as error:
        raise refusals.of_request(error) from None
    key, last_event_id = calls.key_of(headers), headers.get("last-event-id")
    if last_event_id and not (key and asked.stream):
        raise Refusal(400, "invalid_value", "Last-Event-ID needs `stream`, and the first request's Idempotency-Key.")
    async with with_the_broker():
        if last_event_id and key and not await calls.find(services, caller.tenant, calls.name_of(caller.tenant, key)):
            raise not_found("job", key)  # a new one would not continue what the client has read
        trace = traces.of_headers(request.scope["headers"]) if "traceparent" in headers else None
        call = await calls.start(services, caller, asked, key, headers.get("cache-control", "").lower(), trace)
    if asked.stream:
        return _stream(call, last_event_id)
    if asked.background:
        call.close()
        return json_response(await _state(call), 202, call.headers | {"location": f"/v1/jobs/{call.id}"})

    documents = asked.returned_documents

    async def content() -> object:
        return call.body(await call.results(), documents)

    return Awaited(content, call.headers, call.close)


def _stream(call: Call, last_event_id: str | None) -> Response:
    try:
        return EventStream(events(call, last_event_id), call.headers, call.close)
    except Refusal:
        call.close()
        raise


async def _found(request: Request, job_id: str) -> Call:
    services = services_of(request)
    caller, named = await services.door.identify(request), _CALL_ID.fullmatch(job_id)
    async with with_the_broker():
        call = await calls.find(services, caller.tenant, named[1]) if named else None
    if call is None or call.id != job_id:
        raise not_found("job", job_id)
    return call


async def _state(call: Call) -> openai.Json:
    async with with_the_broker():
        ended = [result for result in await asyncio.gather(*(job.peek() for job in call.jobs)) if result]
    refusal = next(filter(None, map(call.refusal_of, ended)), None)
    status = "in_progress" if len(ended) < len(call.jobs) else "completed"
    if refusal and status == "completed":
        status = "cancelled" if refusal.code == "cancelled" else "failed"
    return {
        "id": call.id,
        "object": "job",
        "created_at": call.receipt.created_s,
        "model": call.receipt.model,
        "service_tier": call.tier,
        "status": status,
        "response": call.body(ended) if status == "completed" else None,
        "error": refusal.error() if refusal and status != "in_progress" else None,
    }


@router.get("/jobs/{job_id}")
async def retrieve_job(request: Request, job_id: str) -> Response:
    return json_response(await _state(await _found(request, job_id)))


@router.get("/jobs/{job_id}/events")
async def stream_job(request: Request, job_id: str) -> Response:
    call = await _found(request, job_id)
    receipt = call.receipt
    if sort_of(receipt.kind) != "generate" or receipt.parts * receipt.choices > calls.MOST_DURABLE_CHOICES:
        raise Refusal(400, "not_streamable", f"This job has no stream. Fetch it from /v1/jobs/{call.id}.")
    return _stream(call, request.headers.get("last-event-id"))


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(request: Request, job_id: str) -> Response:
    call = await _found(request, job_id)
    async with with_the_broker():
        await call.cancel()
    return json_response(await _state(call))


async def _models(request: Request) -> dict[str, openai.Json]:
    services = services_of(request)
    caller = await services.door.identify(request)
    await services.lookout.look()
    return {
        name: {"id": name, "object": "model", "created": seen_s, "owned_by": "jetfarm"}
        for name, seen_s in sorted(services.lookout.models(services.config).items())
        if caller.may_use(name)
    }


@router.get("/models")
async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": list((await _models(request)).values())})


@router.get("/models/{model:path}")
async def retrieve_model(request: Request, model: str) -> Response:
    if found := (await _models(request)).get(model):
        return json_response(found)
    raise not_found("model", model)
