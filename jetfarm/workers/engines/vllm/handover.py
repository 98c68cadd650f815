"""The two sides of a hand-over. The connector moves the pages, and the workers carry one small piece that says where.

The piece is sealed with the layout, the tenant and the tokens, so a decoder never fetches another prompt's pages.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from jetfarm.protocol.bodies import CompletionBody
from jetfarm.workers.engines.interface import Missing, Output, Request
from jetfarm.workers.engines.splitting import HandOverFailed, Piece, PrefillRequest
from jetfarm.workers.engines.vllm.jobs import HELD_TOKENS, GenerationJob, Job, News, Sequence, Transfer

if TYPE_CHECKING:
    from jetfarm.workers.engines.vllm.session import Session

Task = Callable[[], list[Output]]  # to run on the engine's thread

LEAST_TOKENS = 64  # a decoder that lacks no more than these computes them
_SEAL_BYTES = 32


class _Offer(msgspec.Struct):
    parameters: dict[str, Any]  # vLLM's `kv_transfer_params`
    # From when it was asked for. Later the prefill worker may have put another prompt's pages in the same place.
    valid_s: float


def _seal(layout: str, tenant: str, missing: Missing, offer: bytes) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode([layout, tenant, list(missing.tokens), offer])).digest()


def _nothing_missing(request_id: int) -> Output:
    return Output(request_id, missing=Missing(()))


class PrefillJob(Job):
    """vLLM samples one token, which is thrown away. The job's answer is `outcome`."""

    def __init__(self, request: PrefillRequest, layout: str, lease_s: float) -> None:
        tokens = list(request.missing.tokens)
        super().__init__(Request(request.id, request.tenant, request.priority, CompletionBody(prompt=tokens)), 0, 1)
        self.outcome: Future[Piece | str] = Future()  # a text says why there is no piece
        self._missing, self._tokens = request.missing, tokens
        self._layout, self._lease_s = layout, lease_s
        self._began_s = time.monotonic()
        self._piece: Piece | None = None

    def sequences(self) -> Iterator[Sequence]:
        wanted = {"kv_transfer_params": {"do_remote_decode": True, HELD_TOKENS: self._missing.held}}
        yield Sequence(0, self._tokens, {"max_tokens": 1, "temperature": 0.0, "extra_args": wanted})

    def _take(self, index: int, news: News) -> bool:
        if news.transfer:
            valid_s = time.monotonic() - self._began_s + self._lease_s * 2 / 3
            offer = msgspec.msgpack.encode(_Offer(news.transfer, valid_s))
            seal = _seal(self._layout, self.request.tenant, self._missing, offer)
            self._piece = Piece(self._missing.held, len(self._tokens), seal + offer, self.busy_s)
        return True

    def _add_answer(self, output: Output) -> None:
        """It has no output."""

    def settle(self, cause: str) -> None:
        if not self.outcome.done():
            self.outcome.set_result(self._piece or (self.error.message if self.error else cause))


@dataclass(slots=True)
class _Waiting:
    job: Job
    missing: Missing
    asked_at: float = 0.0
    transfer: Transfer | None = None


class Decoder:
    """Holds each job back from vLLM while its prompt is computed elsewhere. Only `store` is for other threads."""

    def __init__(self, session: "Session", layout: str, post: Callable[[Task], None]) -> None:
        self._session, self._layout, self._post = session, layout, post
        self._waiting: dict[int, _Waiting] = {}
        self._questions: set[asyncio.Task[int]] = set()

    def add(self, job: Job) -> list[Output]:
        first = next(job.sequences(), None) if job.request.split and isinstance(job, GenerationJob) else None
        # A page has no logits, so a prompt that is to be scored is computed here.
        if job.done or not first or first.parameters.get("prompt_logprobs") is not None:
            return [_nothing_missing(job.request.id)] * job.request.split + self._session.add(job)
        self._waiting[job.request.id] = _Waiting(job, Missing(first.tokens))
        self._consult(self._session.held_tokens(job.request.tenant, first.tokens), partial(self._ask, job.request.id))
        return []

    def _consult(self, question: Coroutine[Any, Any, int], then: Callable[[int | None], list[Output]]) -> None:
        """Other jobs go on while the core answers. `then` gets None if it does not."""

        def answered(task: asyncio.Task[int]) -> None:
            self._questions.remove(task)
            self._post(partial(then, None if task.cancelled() or task.exception() else task.result()))

        self._questions.add(task := asyncio.create_task(question))
        task.add_done_callback(answered)

    def _ask(self, request_id: int, held: int | None) -> list[Output]:
        if not (waiting := self._waiting.get(request_id)):
            return []
        if held is None or len(waiting.missing.tokens) - held <= LEAST_TOKENS:
            return [_nothing_missing(request_id), *self.proceed(request_id)]
        waiting.missing, waiting.asked_at = Missing(waiting.missing.tokens, held), time.time()
        return [Output(request_id, missing=waiting.missing)]

    def store(self, request_id: int, piece: Piece) -> None:
        if not (waiting := self._waiting.get(request_id)):
            raise HandOverFailed("The job no longer waits for its prompt.")
        seal, data = bytes(piece.data[:_SEAL_BYTES]), bytes(piece.data[_SEAL_BYTES:])
        if seal != _seal(self._layout, waiting.job.request.tenant, waiting.missing, data):
            raise HandOverFailed("The piece is damaged, or is for another model, tenant or prompt.")
        offer = msgspec.msgpack.decode(data, type=_Offer)
        waiting.transfer = Transfer(offer.parameters, waiting.asked_at + offer.valid_s)

    def proceed(self, request_id: int) -> list[Output]:
        if not (waiting := self._waiting.pop(request_id, None)):
            return []
        if not waiting.transfer or (left_s := waiting.transfer.expires_at - time.time()) <= 0:
            return self._session.add(waiting.job)
        asyncio.get_running_loop().call_later(left_s, self._post, partial(self._expire, request_id))
        return self._session.add(waiting.job, waiting.transfer)

    def _expire(self, request_id: int) -> list[Output]:
        """vLLM would wait for ever on a prefill worker that has frozen."""
        session = self._session
        self._consult(session.withdraw(request_id), lambda waited: session.run_unaided(request_id) if waited else [])
        return []

    def abort(self, request_id: int) -> list[Output]:
        waiting = self._waiting.pop(request_id, None)
        return [waiting.job.report(aborted=True)] if waiting else self._session.abort(request_id)
