"""The vLLM engine's threads. The model itself runs in vLLM's engine-core process.

submit ──▶ Intake ──▶ inbox ──▶ Session ◀──▶ engine core
                                   └──▶ outbox ──▶ outputs
"""

import asyncio
import atexit
import contextlib
import gc
import logging
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from jetfarm.errors import InvalidJob
from jetfarm.protocol import limits
from jetfarm.protocol.bodies import KINDS, Body, CompletionBody, EmbedBody, RerankBody, ScoreBody
from jetfarm.workers.engines.detokenizer import Vocabulary
from jetfarm.workers.engines.intake import Arrivals, Intake
from jetfarm.workers.engines.interface import Capacity, EngineFailed, EngineOptions, Output, Request
from jetfarm.workers.engines.outbox import Outbox
from jetfarm.workers.engines.prompts import PromptBuilder
from jetfarm.workers.engines.splitting import HandOverFailed, Piece, PrefillRequest
from jetfarm.workers.engines.vllm import launch
from jetfarm.workers.engines.vllm.echo import EchoJob
from jetfarm.workers.engines.vllm.handover import Decoder, PrefillJob, Task
from jetfarm.workers.engines.vllm.jobs import EmbedJob, GenerationJob, Job, ScoreJob

log = logging.getLogger(__name__)


class VllmEngine:
    """A `SplittingEngine`. The constructor blocks while vLLM loads, and raises EngineFailed if it cannot."""

    def __init__(self, options: EngineOptions) -> None:
        self._outbox = Outbox()
        self._role = options.role
        self._inbox: asyncio.Queue[Arrivals[Job] | Task | int | None] = asyncio.Queue()  # an int is an abort
        self._prefills: dict[int, PrefillJob] = {}  # in the session, so for the engine's thread
        self._outcomes: dict[int, Future[Piece | str]] = {}  # that the worker has yet to take
        self._loop = asyncio.new_event_loop()
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(options, ready), name="jetfarm-engine", daemon=True)
        self._thread.start()
        ready.result()
        atexit.register(self.close)

    def submit(self, requests: Sequence[Request]) -> None:
        self._intake.submit(requests)

    def abort(self, request_id: int) -> None:
        self._outcomes.pop(request_id, None)
        self._intake.abort(request_id)

    def capacity(self) -> Capacity:
        return self._session.capacity

    async def outputs(self) -> list[Output]:
        return await self._outbox.take()

    def kv_layout(self) -> str:
        return self._started.kv_layout

    def prefill(self, request: PrefillRequest) -> None:
        job = PrefillJob(request, self._started.kv_layout, self._started.kv_lease_s)
        self._outcomes[request.id] = job.outcome
        tokens, size = request.missing.tokens, self._started.bounds.vocabulary_size
        if self._role != "prefill":
            job.settle("This worker was not started with --role prefill.")
        elif not 0 <= request.missing.held < len(tokens) or min(tokens) < 0 or max(tokens) >= size:
            job.settle("The prompt has no tokens to compute, or one that the model lacks.")
        elif not self._thread.is_alive():
            job.settle("The engine has stopped.")
        else:
            self._post(partial(self._start_prefill, job))

    async def next_piece(self, request_id: int) -> Piece | None:
        if (future := self._outcomes.get(request_id)) is None:
            return None
        outcome = await asyncio.shield(asyncio.wrap_future(future))
        self._outcomes.pop(request_id, None)
        if isinstance(outcome, str):
            raise HandOverFailed(outcome)
        return outcome

    async def store(self, request_id: int, piece: Piece) -> None:
        self._decoder.store(request_id, piece)

    def proceed(self, request_id: int) -> None:
        self._post(partial(self._decoder.proceed, request_id))

    def close(self) -> None:
        """End the engine core. Unfinished requests get no output."""
        atexit.unregister(self.close)
        self._outbox.fail(EngineFailed("The engine was closed."))
        self._post(None)
        self._thread.join(timeout=2 * launch.STOP_S)

    def _post(self, message: Arrivals[Job] | Task | int | None) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, message)

    def _run(self, options: EngineOptions, ready: Future[None]) -> None:
        with contextlib.ExitStack() as stack:
            runner = stack.enter_context(asyncio.Runner(loop_factory=lambda: self._loop))
            stack.callback(self._drop_prefills)
            # Opened by the core through its path, and only when it fails.
            cause_file = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix="jetfarm-vllm-")).name)
            try:
                self._started = launch.start(options, cause_file)
                stack.callback(launch.stop, self._started.llm)
                # A batch goes on whole, so that vLLM does not spend a step on its first job alone.
                self._intake: Intake[Job] = Intake(self._new_builder, self._prepare, self._post, whole_batches=True)
                stack.callback(self._intake.close)
                runner.run(self._serve(ready))
            except Exception as error:
                log.debug("The engine failed", exc_info=True)
                cause = cause_file.read_text()[: limits.ERROR_CHARS] or _describe(error)
                failure = error if isinstance(error, EngineFailed) else EngineFailed(f"vLLM failed: {cause}")
                self._outbox.fail(failure)
                if not ready.done():
                    stack.callback(ready.set_exception, failure)

    async def _serve(self, ready: Future[None]) -> None:
        from jetfarm.workers.engines.vllm.session import Session

        started = self._started
        self._vocabulary = Vocabulary(started.tokenizer.backend_tokenizer)
        self._session = Session(started.llm, started.capacity, splits=self._role != "both")
        self._decoder = Decoder(self._session, started.kv_layout, self._post)
        await self._warm_up()
        gc.freeze()  # vLLM's imports leave a million objects, and a pass over them would stall every stream
        atexit.register(gc.unfreeze)  # its finalisers must still run while its modules exist
        ready.set_result(None)
        halves = [asyncio.create_task(half()) for half in (self._send, self._receive)]
        ended, _ = await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()

    async def _warm_up(self) -> None:
        """Take each path once before any lease: vLLM compiles parts of its sampler at their first use."""
        session, builder = self._session, self._new_builder()
        bodies: list[Body] = [EmbedBody(input=[[0] * count for count in (1, 2, 3)], truncate=True)]
        if "embed" not in session.capacity.kinds:
            bodies = [
                CompletionBody(prompt=[0] * 4, max_tokens=4, min_tokens=2, temperature=0),
                CompletionBody(prompt=[0] * 4, max_tokens=2, n=3, top_p=0.5, logprobs=1),
                ScoreBody(prompt="One, two,", choices=[" three", " and three", " and then three"]),
            ]
        for number, body in enumerate(bodies, 1):
            outputs = session.add(self._prepare(Request(-number, "", 0, body), builder))
            while not outputs:
                await session.flush()
                outputs = session.digest(await session.next_step())
            if outputs[0].error:
                raise EngineFailed(f"vLLM started, but failed a trial job: {outputs[0].error.message}")
        session.capacity = self._started.capacity  # the trials do not count

    async def _send(self) -> None:
        while (message := await self._inbox.get()) is not None:
            if isinstance(message, int):
                self._deliver(self._decoder.abort(message))
            else:
                self._deliver(self._admit(message) if isinstance(message, Arrivals) else message())
            await self._session.flush()

    def _admit(self, arrivals: Arrivals[Job]) -> list[Output]:
        outputs = list(arrivals.refusals)
        for job, aborted in self._intake.claim(arrivals):
            outputs += self._decoder.add(job) if self._role == "decode" else self._session.add(job)
            outputs += self._decoder.abort(job.request.id) if aborted else []
        return outputs

    def _start_prefill(self, job: PrefillJob) -> list[Output]:
        self._prefills[job.request.id] = job
        return self._session.add(job)

    def _drop_prefills(self) -> None:
        for outcome in list(self._outcomes.values()):
            if not outcome.done():
                outcome.set_result("The engine has stopped.")

    def _deliver(self, outputs: list[Output]) -> None:
        """A prefill ends in a piece, not in an output."""
        self._outbox.put([output for output in outputs if output.request_id not in self._prefills])
        for output in outputs:
            if job := self._prefills.pop(output.request_id, None):
                job.settle("The prefill was aborted." if output.aborted else "vLLM's connector offered no pages.")

    async def _receive(self) -> None:
        while True:
            self._deliver(self._session.digest(await self._session.next_step()))
            await self._session.flush()

    def _new_builder(self) -> PromptBuilder:
        return PromptBuilder(self._started.tokenizer, self._started.bounds)

    def _prepare(self, request: Request, builder: PromptBuilder) -> Job:
        body, kinds = request.body, self._started.capacity.kinds
        if isinstance(body, RerankBody) or not any(isinstance(body, KINDS[kind]) for kind in kinds):
            raise InvalidJob(f"This worker's model serves only these kinds: {', '.join(kinds)}.", "unsupported_kind")
        if isinstance(body, EmbedBody):
            return EmbedJob(request, builder.embedding(request.tenant, body), body.dimensions)
        if isinstance(body, ScoreBody):
            return ScoreJob(request, builder.scoring(request.tenant, body))
        for choice in request.resume:
            builder.check_tokens(choice.token_ids, "The stream to resume")
        prompt = builder.generation(request.tenant, body)
        if isinstance(body, CompletionBody) and body.echo and not any(choice.echo for choice in request.resume):
            return EchoJob(request, body, prompt, self._vocabulary, self._started.end_tokens)
        return GenerationJob(request, body, prompt, self._vocabulary, self._started.end_tokens)


def _describe(error: Exception) -> str:
    if type(error).__name__ == "EngineDeadError":
        return "its engine core has died, perhaps for lack of memory. Restart the worker."
    return f"{error!r}. Restart the worker."
