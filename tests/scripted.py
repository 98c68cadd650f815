"""An engine that does no arithmetic, for fault and load tests. `python -m tests.scripted --model M` serves it.

Its tokens are random, so a stream matches its result only if a second worker really continues from the log.
A choice scores minus its length, and has a token for each word. A vector is `vector_of` its text.
A document scores the share of the query's words that it has.
A job's `metadata` scripts it:

    step_s   seconds for each token (default 0: the whole answer at once)
    width    characters in each token
    fault    crash (kill the process), hang (stop stepping), error (fail this job), oom (fail the engine)
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import zlib
from pathlib import Path

from jetfarm.protocol.bodies import KINDS, EmbedBody, RerankBody, ScoreBody, prompt_of
from jetfarm.protocol.features import FEATURES
from jetfarm.protocol.results import Chunk, Error
from jetfarm.workers.engines.interface import Capacity, EngineFailed, Output


def text_of(token_ids, width=0):
    return "".join(f" é{token}".ljust(width, "x") for token in token_ids)


def prompt_tokens(body):
    if isinstance(body, EmbedBody):
        return len(body.inputs)
    if isinstance(body, RerankBody):
        return len(body.documents)
    given = prompt_of(body)
    return 1 + len(given[-1].text if isinstance(given, tuple) else given) // 4


def vector_of(given, dimensions=4):
    """Its length, and then numbers that follow from all of it. Each is exact in float32."""
    mark = zlib.crc32(str(given).encode())
    return [float(len(given)), *((mark >> 8 * (at % 4) & 255) / 256 for at in range(dimensions - 1))]


class ScriptedEngine:
    def __init__(self, slots=256, kv_tokens=1_000_000, rng=None, crash=None):
        self.requests = []  # kept only when `keep` is set
        self.keep = False
        self.most_running = 0
        self.kinds, self.features, self.context_tokens = tuple(KINDS), FEATURES, 1_000_000
        self.paused = ""
        self._slots, self._kv_tokens = slots, kv_tokens
        self._rng = rng or random.Random()
        self._crash = crash or (lambda: os.kill(os.getpid(), signal.SIGKILL))
        self._running = {}
        self._outputs = []
        self._news = asyncio.Event()
        self._steps = self._tokens = 0
        self._hung = False
        self._failure = None

    def submit(self, requests):
        if self.keep:
            self.requests += requests
        for request in requests:
            counts = {choice.index: len(choice.token_ids) for choice in request.resume}
            self._running[request.id] = (request, counts, [])
        self.most_running = max(self.most_running, len(self._running))
        for request in requests:
            self._schedule(request)

    def _schedule(self, request):
        step_s = float((request.body.metadata or {}).get("step_s", 0))
        if step_s:
            asyncio.get_running_loop().call_later(step_s, self._step, request.id, 1)
        else:
            self._step(request.id, sys.maxsize)

    def _step(self, request_id, most_tokens):
        if request_id not in self._running or self._hung:
            return
        request, counts, unreported = self._running[request_id]
        body, script = request.body, request.body.metadata or {}
        self._steps += 1
        if fault := script.get("fault"):
            self._fault(request, fault)
            return
        if self.paused and not counts:
            self._end(request_id, returned=True)
            return
        if prompt_tokens(body) > self.context_tokens and not body.truncate:
            self._end(request_id, error=Error("context_length_exceeded", "The prompt is too long."))
            return
        if isinstance(body, EmbedBody):
            self._end(request_id, embeddings=[vector_of(each, body.dimensions or 4) for each in body.inputs])
            return
        if isinstance(body, RerankBody):
            words = set(body.query.split()) or {""}
            self._end(request_id, scores=[len(words & set(each.split())) / len(words) for each in body.documents])
            return
        if isinstance(body, ScoreBody):
            scores = [-float(len(choice)) for choice in body.choices]
            self._end(request_id, scores=scores, score_tokens=[len(choice.split()) or 1 for choice in body.choices])
            return
        limit = body.token_limit or 8
        for index in range(body.n):
            offset = counts.get(index, 0)
            if token_ids := [self._rng.randrange(50_000) for _ in range(min(most_tokens, limit - offset))]:
                counts[index] = offset + len(token_ids)
                self._tokens += len(token_ids)
                text = text_of(token_ids, int(script.get("width", 0)))
                unreported.append(Chunk(index, offset, token_ids, text, "length" if counts[index] == limit else None))
        if all(counts[index] == limit for index in range(body.n)):
            self._end(request_id)
            return
        if request.stream:
            self._report(request, unreported)
        self._schedule(request)

    def _fault(self, request, fault):
        if fault == "crash":
            self._crash()
        elif fault == "hang":
            self._hung = True
        elif fault == "oom":
            self.fail(EngineFailed("The engine ran out of memory."))
        else:
            self._end(request.id, error=Error("engine_error", "The script says so.", retryable=True))

    def fail(self, failure):
        self._failure = failure
        self._news.set()

    def _end(self, request_id, **fields):
        request, _, unreported = self._running.pop(request_id)
        self._report(request, unreported, done=True, **fields)

    def _report(self, request, unreported, **fields):
        tokens = prompt_tokens(request.body)
        output = Output(request.id, unreported[:], prompt_tokens=tokens, cached_tokens=tokens // 2, **fields)
        output.busy_s = 0.001
        unreported.clear()
        self._outputs.append(output)
        self._news.set()

    def abort(self, request_id):
        if request_id in self._running and not self._hung:
            self._end(request_id, aborted=True)

    def capacity(self):
        offer = (self.kinds, self.context_tokens, self._slots, self._kv_tokens, self.features, self.paused)
        return Capacity(*offer, steps=self._steps, decode_tokens=self._tokens)

    async def outputs(self):
        await self._news.wait()
        self._news.clear()
        if self._failure:
            raise self._failure
        outputs, self._outputs = self._outputs, []
        return outputs

    def close(self):
        pass


def main():
    from jetfarm.cli import loop, roles
    from jetfarm.cli.place import Place

    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--port", type=int, default=0)
    model, port = vars(parser.parse_args()).values()
    config_path = os.environ.get("JETFARM_CONFIG")
    place = Place(None, os.environ["JETFARM_NATS"], None, config_path and Path(config_path))
    worker = roles.serve_worker(place, "127.0.0.1", port, model, lambda config: ScriptedEngine(config.worker.slots))
    loop.exit_after(lambda: loop.run(worker), "worker")


if __name__ == "__main__":
    main()
