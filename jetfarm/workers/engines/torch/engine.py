"""The torch engine's threads: three that tokenise, one that steps, and one that writes the text.

submit ──▶ Intake ──▶ inbox ──▶ Core.step ──▶ Reporter ──▶ outbox ──▶ outputs

A job whose grammar is new goes to the inbox by way of the GrammarCache.
An interactive job also rings the alarm, so that the step in progress looks at the inbox.
A worker with a role has one more, the Porter's, which copies KV pages in or out while the steps go on.
"""

import atexit
import contextlib
import dataclasses
import gc
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from jetfarm.errors import InvalidJob
from jetfarm.protocol.bodies import EmbedBody, RerankBody, ScoreBody
from jetfarm.protocol.results import Error
from jetfarm.workers.engines.detokenizer import Vocabulary
from jetfarm.workers.engines.intake import Arrivals, Intake
from jetfarm.workers.engines.interface import (
    Capacity,
    Engine,
    EngineFailed,
    EngineOptions,
    Misconfigured,
    Output,
    Request,
)
from jetfarm.workers.engines.outbox import Outbox
from jetfarm.workers.engines.prompts import PromptBuilder
from jetfarm.workers.engines.splitting import Piece, PrefillRequest
from jetfarm.workers.engines.torch.grammar_cache import GrammarCache, NewGuide, lacking_features
from jetfarm.workers.engines.torch.job import Job, Report
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS
from jetfarm.workers.engines.torch.reporter import Reporter
from jetfarm.workers.engines.torch.scoring import ScoreJob

if TYPE_CHECKING:
    from jetfarm.workers.engines.torch.assembly import Parts

log = logging.getLogger(__name__)

_SWITCH_S = 0.001  # how long a step waits for the GIL when another thread is busy; Python's default is 5 ms

Message = Arrivals[Job] | int | Callable[[], None]  # an int is an abort, and a function the Porter's


class TorchEngine:
    """Implements `SplittingEngine` for a model that generates. The constructor blocks and fails as `start_engine`."""

    def __init__(self, options: EngineOptions) -> None:
        self._parts = _assemble(options)
        from jetfarm.workers.engines.torch.porter import Porter

        self._core = self._parts.core
        self._alarm = self._core.runner.alarm
        self._alarm.handler = self._interrupt
        offered = self._parts.capacity
        self._capacity = dataclasses.replace(offered, features=offered.features - lacking_features())
        self._grammars = GrammarCache(self._parts.tokenizer, self._parts.bounds.vocabulary_size, self._parts.end_tokens)
        self._warm_up_s = self._parts.kernel_seconds()
        self._vocabulary = Vocabulary(self._parts.tokenizer.backend_tokenizer)
        self._outbox = Outbox()
        self._reporter = Reporter(self._outbox)
        self._closed = False
        self._inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._porter = Porter(self._parts, options.quantize, self._post, self._outbox)
        # Jobs go on one by one, so that the first step overlaps the tokenising of the rest.
        self._intake: Intake[Job] = Intake(
            lambda: PromptBuilder(self._parts.tokenizer, self._parts.bounds),
            self._prepare,
            self._arrive,
            whole_batches=False,
        )
        self._threads = [threading.Thread(target=self._run, name="jetfarm-engine", daemon=True), self._reporter.thread]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)  # a thread that is inside torch when the interpreter ends aborts the process

    def submit(self, requests: Sequence[Request]) -> None:
        self._intake.submit(requests)

    def abort(self, request_id: int) -> None:
        if not self._porter.drop_export(request_id):
            self._intake.abort(request_id)

    def capacity(self) -> Capacity:
        return self._capacity

    async def outputs(self) -> list[Output]:
        return await self._outbox.take()

    def kv_layout(self) -> str:
        return self._porter.layout

    def prefill(self, request: PrefillRequest) -> None:
        self._porter.prefill(request)

    async def next_piece(self, request_id: int) -> Piece | None:
        return await self._porter.next_piece(request_id)

    async def store(self, request_id: int, piece: Piece) -> None:
        await self._porter.store(request_id, piece)

    def proceed(self, request_id: int) -> None:
        self._porter.proceed(request_id)

    def close(self) -> None:
        """Stop after the step in progress. Unfinished requests get no output."""
        atexit.unregister(self.close)
        self._closed = True
        failure = EngineFailed("The engine was closed.")
        self._outbox.fail(failure)
        self._reporter.stop(failure)
        self._inbox.put(None)
        self._intake.close()
        self._grammars.close()
        self._porter.close()
        for thread in self._threads:
            thread.join(timeout=5)  # a hung step must not keep the process from ending

    def _arrive(self, message: Arrivals[Job] | int) -> None:
        """Jobs arrive one by one, and one that waits for its grammar holds up no other."""
        from jetfarm.workers.engines.torch.generation import GenerationJob

        job = None if isinstance(message, int) else next(iter(message.jobs.values()), None)
        if isinstance(message, int) or not (isinstance(job, GenerationJob) and job.grammar):
            self._post(message)
            return

        def receive(compiled: NewGuide | Error) -> None:
            if isinstance(compiled, Error):
                job.error = compiled
            else:
                job.follow(compiled)
            self._post(message)

        self._grammars.fetch(job.tenant, job.grammar, message.urgent, receive)

    def _post(self, message: Message, urgent: bool = False) -> None:
        self._inbox.put(message)
        if urgent or (isinstance(message, Arrivals) and message.urgent):
            self._alarm.ring()

    def _prepare(self, request: Request, builder: PromptBuilder) -> Job:
        from jetfarm.workers.engines.torch.generation import GenerationJob

        if isinstance(request.body, EmbedBody):
            message = "This model generates, and does not embed. Use an embedding model, such as all-MiniLM-L6-v2."
            raise InvalidJob(message, "unsupported_kind")
        if isinstance(request.body, RerankBody):
            message = "This model generates, and does not rerank. Use a cross-encoder, such as ms-marco-MiniLM-L6-v2."
            raise InvalidJob(message, "unsupported_kind")
        if isinstance(request.body, ScoreBody):
            return ScoreJob(request, builder.scoring(request.tenant, request.body))
        for choice in request.resume:
            builder.check_tokens(choice.token_ids, "The stream to resume")
        prompt = builder.generation(request.tenant, request.body)
        return GenerationJob(request, request.body, prompt, self._vocabulary, self._parts.end_tokens)

    def _run(self) -> None:
        import torch

        try:
            torch.set_num_threads(self._parts.threads)
            with torch.inference_mode():
                while not self._closed:
                    if reports := self._receive(wait=self._core.scheduler.idle):
                        self._publish(reports)
                    if not self._core.scheduler.idle:
                        self._publish(self._core.step())
        except Exception as error:
            log.exception("The engine failed")
            self._reporter.stop(EngineFailed(f"The engine failed: {error!r}. Restart the worker."))

    def _interrupt(self) -> None:
        """Runs in the middle of a step."""
        self._core.suspend()
        self._publish(self._receive(wait=False))
        while (reports := self._core.interject()) is not None:
            self._publish(reports)
            self._publish(self._receive(wait=False))

    def _receive(self, wait: bool) -> list[Report]:
        reports: list[Report] = []
        self._alarm.silence()
        while wait or not self._inbox.empty():
            message, wait = self._inbox.get(), False
            if isinstance(message, int):
                reports += self._core.abort(message)
            elif callable(message):
                message()
                self._publish([])
            elif message is not None:
                for job, aborted in self._intake.claim(message):
                    reports += self._core.add(job) + (self._core.abort(job.id) if aborted else [])
                self._outbox.put(message.refusals)
        return reports

    def _publish(self, reports: list[Report]) -> None:
        """The capacity first, so that whoever sees an output sees its effect."""
        scheduler = self._core.scheduler
        self._capacity = dataclasses.replace(
            self._capacity,
            kv_used_tokens=min(scheduler.pool.held * PAGE_TOKENS, self._capacity.kv_tokens),
            preemptions=scheduler.preemptions,
            kernel_s={kind: spent - self._warm_up_s[kind] for kind, spent in self._parts.kernel_seconds().items()},
            **vars(self._core.counters),
        )
        self._reporter.put(reports, stepping=not scheduler.idle)


def start_engine(options: EngineOptions) -> Engine:
    """The engine that suits the model. Blocks while it loads, and raises EngineFailed if it cannot."""
    with _starting(options):
        from jetfarm.workers.engines.torch.assembly import check_options
        from jetfarm.workers.engines.torch.embedding.assembly import assemble
        from jetfarm.workers.engines.torch.embedding.engine import EmbeddingEngine
        from jetfarm.workers.engines.torch.embedding.families import encodes
        from jetfarm.workers.engines.torch.model_files import ModelFiles

        check_options(options)
        files = ModelFiles(options.model)
        return EmbeddingEngine(assemble(options, files)) if encodes(files) else TorchEngine(options)


def _assemble(options: EngineOptions) -> "Parts":
    with _starting(options):
        from jetfarm.workers.engines.torch.assembly import assemble

        return assemble(options)


@contextlib.contextmanager
def _starting(options: EngineOptions) -> Iterator[None]:
    """Importing torch and transformers makes half a million objects that never die.

    Collecting among them would slow the start, and later stall a step now and then.
    """
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the model's
    sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_S))
    first, collecting = "jetfarm.workers.engines.torch.assembly" not in sys.modules, gc.isenabled()
    gc.disable()
    try:
        yield
    except EngineFailed:
        raise
    except Exception as error:  # a config can be wrong in more ways than can be foreseen
        log.debug("Cannot start", exc_info=True)
        cause = repr(error).splitlines()[0][:300]
        kind = EngineFailed if isinstance(error, MemoryError | OSError) else Misconfigured
        raise kind(
            f"Cannot run the model {options.model}: {cause}. Check its config.json; JETFARM_LOG=debug shows more."
        ) from error
    finally:
        if first:
            gc.freeze()
        if collecting:
            gc.enable()
