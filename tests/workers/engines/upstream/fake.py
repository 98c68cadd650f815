"""An OpenAI-compatible server on loopback that misbehaves on demand, and a driver for the engine that talks to it."""

import asyncio
import itertools
import json
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from jetfarm.protocol.bodies import parse_body
from jetfarm.workers.engines.interface import Request
from tests.servers import free_port

KEY = "sk-Zq8xW3vT7mK1pR5nB9cY2dF6"
MODEL = "llama"
WORDS = ("One", " two", " three")
USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 8}}
DROP = object()  # in a stream: cut the connection here
_ids = itertools.count()


def delta(text=None, finish=None, index=0, **more):
    return {"choices": [{"index": index, "delta": {"content": text}, "finish_reason": finish, **more}]}


def error(status, message="It broke", headers=None, **fields):
    async def reply(_):
        return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)

    return reply


def whole(body, **options):
    async def reply(_):
        return web.json_response(body, **options)

    return reply


def stream(*events, headers=None):
    """Each is an event, raw bytes, DROP, or an asyncio.Event to wait for."""

    async def reply(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **(headers or {})})
        await response.prepare(request)
        for event in events:
            if event is DROP:
                request.transport.close()
                return response
            if isinstance(event, asyncio.Event):
                await event.wait()
            else:
                await response.write(event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    return reply


ENDING = (delta(finish="stop"), {"choices": [], "usage": USAGE})
ANSWER = stream(*map(delta, WORDS), *ENDING)


class Fake:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.key = KEY
        self.listing = whole({"data": [{"id": MODEL}]})
        self.usual = ANSWER  # for whatever has no script, probes included
        self.scripts = {}  # by prompt: its replies in turn, the last for ever
        self.posts = []
        self.headers = []
        self.abandoned = asyncio.Event()
        self._runner = None

    def script(self, prompt, *replies):
        self.scripts[prompt] = deque(replies)

    @property
    def prompts(self):
        return [_prompt(body) for body in self.posts]

    async def start(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def stop(self):
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    async def _handle(self, request):
        self.headers.append(request.headers)
        if request.method == "CONNECT":
            return web.Response(status=502)
        if not request.path.startswith("/v1/"):
            return web.Response(status=404, text="404 page not found")
        if self.key and (sent := request.headers.get("Authorization", "")) != f"Bearer {self.key}":
            return await error(401, f"Incorrect API key provided: {sent[7:15]}****{sent[-4:]}.")(request)
        if request.method == "GET":
            return await (self.listing if request.path.startswith("/v1/models") else error(405))(request)
        self.posts.append(body := await request.json())
        if body.get("messages") == []:
            known = body["model"] == MODEL
            return await (error(400, "No messages") if known else error(404, "The model does not exist"))(request)
        replies = self.scripts.get(_prompt(body)) or [self.usual]
        try:
            return await (replies.popleft() if len(replies) > 1 else replies[0])(request)
        except asyncio.CancelledError:
            self.abandoned.set()
            raise


def _prompt(body):
    return body["messages"][-1]["content"] if body.get("messages") else str(body.get("prompt") or body.get("input"))


def job(text="Count", *, kind="chat", tenant="t", priority=1, stream=False, resume=(), **body):
    if kind == "chat":
        body.setdefault("messages", [{"role": "user", "content": text}])
    else:
        body.setdefault({"embed": "input", "rerank": "query"}.get(kind, "prompt"), text)
    return Request(next(_ids), tenant, priority, parse_body(kind, body), stream, resume)


@dataclass
class Reply:
    outputs: list = field(default_factory=list)

    @property
    def last(self):
        return self.outputs[-1]

    @property
    def chunks(self):
        return [chunk for output in self.outputs for chunk in output.chunks]

    def text(self, index=0):
        return "".join(chunk.text for chunk in self.chunks if chunk.index == index)


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.capacity = engine.capacity
        self._replies = {}

    def submit(self, *requests):
        self._replies |= {request.id: Reply() for request in requests}
        self.engine.submit(requests)
        return requests

    async def heard(self, request, done=True):
        reply = self._replies[request.id]
        while not (reply.outputs and (reply.last.done or not done)):
            for output in await self.engine.outputs():
                earlier = self._replies[output.request_id].outputs
                assert not (earlier and earlier[-1].done)
                earlier.append(output)
        return reply

    async def run(self, *requests):
        return [await self.heard(request) for request in self.submit(*requests)]

    async def ask(self, *text, **fields):
        return (await self.run(job(*text, **fields)))[0]
