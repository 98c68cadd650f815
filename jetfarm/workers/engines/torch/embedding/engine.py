"""The embedding engine's threads: three that tokenise, and lanes that each run one step at a time.

submit ──▶ Intake ──▶ Backlog ──▶ lanes ──▶ outbox ──▶ outputs

One more lane serves only interactive jobs, so that they wait for nobody else's step.
"""

import atexit
import dataclasses
import logging
import threading
import time
from collections.abc import Sequence

import torch

from jetfarm.errors import InvalidJob
from jetfarm.protocol.bodies import EmbedBody, RerankBody
from jetfarm.workers.engines.intake import Arrivals, Intake
from jetfarm.workers.engines.interface import Capacity, EngineFailed, Output, Request
from jetfarm.workers.engines.outbox import Outbox
from jetfarm.workers.engines.prompts import PromptBuilder
from jetfarm.workers.engines.torch.embedding.assembly import Embedder
from jetfarm.workers.engines.torch.embedding.backlog import Backlog, Job, Step
from jetfarm.workers.engines.torch.embedding.score_head import ScoreHead

log = logging.getLogger(__name__)


class EmbeddingEngine:
    """Implements `Engine`, for a model that embeds or one that reranks."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._capacity = embedder.capacity
        self._backlog = Backlog(embedder.step_tokens, embedder.capacity.slots)
        self._changed = threading.Condition()  # guards the backlog, and is taken before the intake's own lock
        self._outbox = Outbox()
        self._closed = False
        self._kernel_s = embedder.kernel_seconds()
        self._intake: Intake[Job] = Intake(
            lambda: PromptBuilder(embedder.tokenizer, embedder.bounds), self._prepare, self._post, whole_batches=True
        )
        self._threads = [
            threading.Thread(target=self._run, args=(lane,), name="jetfarm-engine", daemon=True)
            for lane in range(embedder.lanes + 1)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)  # a thread that is inside torch when the interpreter ends aborts the process

    def submit(self, requests: Sequence[Request]) -> None:
        self._intake.submit(requests)

    def abort(self, request_id: int) -> None:
        with self._changed:
            self._intake.abort(request_id)

    def capacity(self) -> Capacity:
        return self._capacity

    async def outputs(self) -> list[Output]:
        return await self._outbox.take()

    def close(self) -> None:
        """Stop after the steps in progress. Unfinished requests get no output."""
        atexit.unregister(self.close)
        self._stop(EngineFailed("The engine was closed."))
        self._intake.close()
        deadline_s = time.monotonic() + 5  # a hung step must not keep the process from ending
        for thread in self._threads:
            thread.join(timeout=max(0, deadline_s - time.monotonic()))

    def _stop(self, failure: EngineFailed) -> None:
        self._outbox.fail(failure)
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _prepare(self, request: Request, builder: PromptBuilder) -> Job:
        body, embedder, model = request.body, self._embedder, self._embedder.bounds.holder
        if isinstance(embedder.pooler, ScoreHead):
            if not isinstance(body, RerankBody):
                message = f"{model} only reranks. Send it rerank jobs, or use another model."
                raise InvalidJob(message, "unsupported_kind")
            tokens, types = zip(*builder.reranking(request.tenant, body, embedder.prompt), strict=True)
            return Job(request.id, request.priority, list(tokens), types=list(types))
        if not isinstance(body, EmbedBody):
            raise InvalidJob(f"{model} only embeds. Send it embed jobs, or use another model.", "unsupported_kind")
        if (body.dimensions or 0) > (most := embedder.pooler.dimensions):
            raise InvalidJob(f"`dimensions` is {body.dimensions:,}, and {model} gives {most:,}. Ask for no more.")
        inputs = builder.embedding(request.tenant, body, embedder.prompt)
        skip = embedder.unpooled_tokens if isinstance(body.inputs[0], str) else 0
        return Job(request.id, request.priority, inputs, skip, body.dimensions)

    def _post(self, message: Arrivals[Job] | int) -> None:
        with self._changed:
            if isinstance(message, int):
                return self._publish(self._backlog.abort(message))
            outputs = list(message.refusals)
            for job, aborted in self._intake.claim(message):
                self._backlog.add(job)
                outputs += self._backlog.abort(job.id) if aborted else []
            self._changed.notify_all()
            return self._publish(outputs)

    def _run(self, lane: int) -> None:
        embedder, urgent = self._embedder, lane == self._embedder.lanes
        share = embedder.threads // embedder.lanes
        try:
            torch.set_num_threads(1 if embedder.lanes > 1 else share)
            with torch.inference_mode():
                while step := self._next_step(urgent):
                    vectors = embedder.vectors(step.inputs, lane, embedder.threads if urgent or step.alone else share)
                    with self._changed:
                        self._publish(self._backlog.finish(step, vectors, time.perf_counter()))
        except Exception as error:
            log.exception("The engine failed")
            self._stop(EngineFailed(f"The engine failed: {error!r}. Restart the worker."))

    def _next_step(self, urgent: bool) -> Step | None:
        with self._changed:
            while not self._closed:
                if step := self._backlog.take(urgent, time.perf_counter()):
                    return step
                self._changed.wait()
        return None

    def _publish(self, outputs: list[Output]) -> None:
        """The capacity first, so that whoever sees an output sees its effect."""
        backlog = self._backlog
        self._capacity = dataclasses.replace(
            self._capacity,
            kv_used_tokens=min(backlog.held_tokens, self._capacity.kv_tokens),
            steps=backlog.steps,
            busy_s=backlog.busy_s,
            prefill_tokens=backlog.computed_tokens,
            kernel_s=self._kernel_seconds(),
        )
        if not self._closed:
            self._outbox.put(outputs)

    def _kernel_seconds(self) -> dict[str, float]:
        """Lanes overlap, so what they have spent since the last call is scaled down to fit in `busy_s`."""
        earlier, self._kernel_s = self._kernel_s, self._embedder.kernel_seconds()
        spent = {kind: seconds - earlier[kind] for kind, seconds in self._kernel_s.items()}
        so_far = self._capacity.kernel_s
        room_s = max(0.0, self._backlog.busy_s - sum(so_far.values()))
        scale = min(1.0, room_s / (sum(spent.values()) or 1))
        return {kind: so_far.get(kind, 0.0) + seconds * scale for kind, seconds in spent.items()}
