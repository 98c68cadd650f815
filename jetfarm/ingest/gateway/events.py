"""A call as server-sent events."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncGenerator

import msgspec

from jetfarm.ingest import openai
from jetfarm.ingest.gateway.calls import Call, total_usage
from jetfarm.ingest.gateway.positions import Position, event_id, positions_of, unread
from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.ingest.job import Job, JobFailed
from jetfarm.protocol.results import Chunk, Result

DONE = b"data: [DONE]\n\n"
MERGED_CHUNKS = 64  # held for a slow client; behind them, each job's log waits in NATS

_encode = msgspec.json.Encoder().encode


def error_event(refusal: Refusal) -> bytes:
    return b"data: %b\n\n" % _encode({"error": refusal.error()})


def events(call: Call, last_event_id: str | None) -> AsyncGenerator[bytes, None]:
    """It raises Refusal if a job fails."""
    choices = call.receipt.parts * call.receipt.choices
    read = positions_of(last_event_id, choices) if last_event_id else [Position() for _ in range(choices)]
    if read is None:
        raise Refusal(400, "invalid_value", "Last-Event-ID is not the id of one of this stream's events.")
    return _events(call, read)


async def _events(call: Call, read: list[Position]) -> AsyncGenerator[bytes, None]:
    receipt, chat = call.receipt, call.receipt.kind == "chat"
    head: openai.Json = {
        "id": call.id,
        "object": "chat.completion.chunk" if chat else "text_completion",
        "created": receipt.created_s,
        "model": receipt.model,
        "service_tier": call.tier,
        **({"usage": None} if receipt.include_usage else {}),
    }
    replayed, ended = [Position() for _ in read], list[Result]()

    def event(fields: openai.Json) -> bytes:
        name = b"id: %b\n" % event_id(read).encode() if call.durable else b""
        return b"%bdata: %b\n\n" % (name, _encode(head | fields))

    def piece(index: int, chunk: Chunk) -> bytes:
        before = copy.copy(read[index])
        read[index].pass_over(chunk)
        if chat:
            return event({"choices": [openai.chat_delta(chunk, index, opens=not before.stage)]})
        return event({"choices": [openai.completion_choice(chunk, index, before.chars)]})

    source = _chunks(call, 0, call.jobs[0], ended) if len(call.jobs) == 1 else _merged(call, ended)
    async with contextlib.aclosing(source):
        async for index, whole in source:
            chunk = unread(whole, replayed[index], read[index])
            replayed[index].pass_over(whole)
            if chunk is None:
                continue
            if chat and chunk.finish_reason and (chunk.text or chunk.tool_calls or chunk.logprobs):
                # As from OpenAI, the finish comes alone: many programs stop reading at it.
                finish = Chunk(chunk.index, 0, [], "", chunk.finish_reason)
                yield piece(index, msgspec.structs.replace(chunk, finish_reason=None)) + piece(index, finish)
            else:
                yield piece(index, chunk)
    usage: openai.Json = {"choices": [], "usage": openai.usage_body(total_usage(ended))}
    yield (event(usage) if receipt.include_usage else b"") + DONE


async def _chunks(call: Call, part: int, job: Job, ended: list[Result]) -> AsyncGenerator[tuple[int, Chunk], None]:
    """With each one's index among all the call's choices."""
    echo, opened = None, set[int]()
    with contextlib.suppress(JobFailed):
        async with contextlib.aclosing(job.stream()) as chunks:
            async for chunk in chunks:
                if chunk.finish_reason == "cancelled":  # which is no reason of OpenAI's; an error follows
                    chunk = msgspec.structs.replace(chunk, finish_reason=None)
                if (echo := chunk.echo or echo) and chunk.index not in opened:  # the job has it once, for all
                    opened.add(chunk.index)
                    chunk = msgspec.structs.replace(chunk, echo=echo)
                yield part * call.receipt.choices + chunk.index, chunk
    ended.append(await call.result_of(job))


async def _merged(call: Call, ended: list[Result]) -> AsyncGenerator[tuple[int, Chunk], None]:
    merged: asyncio.Queue[tuple[int, Chunk] | Exception | None] = asyncio.Queue(MERGED_CHUNKS)

    async def follow(part: int, job: Job) -> None:
        try:
            async with contextlib.aclosing(_chunks(call, part, job, ended)) as chunks:
                async for each in chunks:
                    await merged.put(each)
            await merged.put(None)
        except Exception as error:
            await merged.put(error)

    followers = [asyncio.ensure_future(follow(*each)) for each in enumerate(call.jobs)]
    try:
        for _ in followers:
            while item := await merged.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for follower in followers:
            follower.cancel()
