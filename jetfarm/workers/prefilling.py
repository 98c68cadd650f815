"""A prefill worker's side of hand-overs. It has custody of nothing, so it may drop any of them."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jetfarm.broker import handovers, signals
from jetfarm.broker.connection import Connection
from jetfarm.broker.handovers import Answer, Ask, Call, Complete, Failed, Leave, Offer, Pending, Read
from jetfarm.protocol import limits
from jetfarm.tasks import Tasks
from jetfarm.workers.engines.interface import Missing
from jetfarm.workers.engines.splitting import HandOverFailed, Piece, PrefillRequest, SplittingEngine
from jetfarm.workers.figures import Traffic
from jetfarm.workers.tally import Claim, Load

HOLD_S = 0.2  # before a decoder that waits for a piece is told that this worker is alive
PATIENCE_LEASES = 2  # of a decoder's silence, before its prompt is dropped

Coming = tuple[Answer, Piece | None]


@dataclass(slots=True)
class _Prompt:
    request_id: int
    claim: Claim
    coming: asyncio.Task[Coming]  # the piece after the one on offer, so there are at most two
    offered: Piece | None = None
    silent_s: float = 0.0


class Prefiller:
    def __init__(
        self,
        connection: Connection,
        engine: SplittingEngine,
        fingerprint: str,
        traffic: Traffic,
        load: Load,
        request_ids: Iterator[int],
        tasks: Tasks,
        changed: Callable[[], None],
    ) -> None:
        self.taking = True
        self.pieces = 0  # that the engine has given; those from its cache take no step
        self._connection = connection
        self._engine = engine
        self._fingerprint = fingerprint
        self._traffic = traffic
        self._load = load
        self._request_ids = request_ids
        self._tasks = tasks
        self._changed = changed
        self._prompts: dict[str, _Prompt] = {}

    def __len__(self) -> int:
        return len(self._prompts)

    @property
    def waits_for_engine(self) -> bool:
        return not all(prompt.coming.done() for prompt in self._prompts.values())

    def on_call(self, call: Call, reply: str) -> None:
        if isinstance(call, Leave):
            self._drop(call.id)
        elif isinstance(call, Ask):
            self._tasks.spawn(signals.announce(self._connection, reply, self._take(call)))
        elif isinstance(call, Read):
            self._tasks.spawn(self._connection.send(reply, self._fragment(call)))
        elif prompt := self._prompts.get(call.id):
            prompt.silent_s, prompt.offered = 0.0, None
            self._tasks.spawn(self._offer(call.id, prompt, reply))
        else:
            self._tasks.spawn(signals.announce(self._connection, reply, Failed("failed", handovers.DROPPED)))

    def age(self, seconds: float, lease_s: float) -> None:
        """Drop the prompts of decoders that have died."""
        for handover_id, prompt in list(self._prompts.items()):
            prompt.silent_s += seconds
            if prompt.silent_s > PATIENCE_LEASES * lease_s:
                self._drop(handover_id)

    def drop_all(self) -> None:
        for handover_id in list(self._prompts):
            self._drop(handover_id)

    def _take(self, ask: Ask) -> Answer:
        claim = Claim("standard" if ask.priority else "interactive", len(ask.tokens))
        if ask.fingerprint != self._fingerprint:
            return Failed("mismatched", "Its model, revision, dtype, quantisation or KV layout is another.")
        if not self.taking:
            return Failed("refused", "It is stopping.")
        if ask.id in self._prompts or not self._load.fits([claim], self._engine.capacity()):
            return Failed("refused", "It is full.")
        request_id = next(self._request_ids)
        missing = Missing(ask.tokens, ask.held, ask.parameters)
        self._engine.prefill(PrefillRequest(request_id, ask.tenant, ask.priority, missing))
        self._prompts[ask.id] = _Prompt(request_id, claim, asyncio.create_task(self._prepare(ask.id, request_id)))
        self._load.count(claim, 1)
        self._changed()
        return Pending()

    def _fragment(self, read: Read) -> bytes:
        prompt = self._prompts.get(read.id)
        if not (prompt and prompt.offered):
            return b""
        prompt.silent_s = 0.0
        return bytes(memoryview(prompt.offered.data)[read.offset : read.offset + handovers.FRAGMENT_BYTES])

    async def _prepare(self, handover_id: str, request_id: int) -> Coming:
        try:
            piece = await self._engine.next_piece(request_id)
        except HandOverFailed as error:
            return Failed("failed", str(error)[: limits.ERROR_CHARS]), None
        if piece is None:
            return Complete(), None
        self.pieces += 1
        checksum = await asyncio.to_thread(handovers.checksum, handover_id, piece.start, piece.stop, piece.data)
        return Offer(piece.start, piece.stop, len(piece.data), checksum, piece.busy_s), piece

    async def _offer(self, handover_id: str, prompt: _Prompt, reply: str) -> None:
        coming = prompt.coming
        await asyncio.wait([coming], timeout=HOLD_S)
        answer: Answer = Pending()
        if coming.done() and coming is prompt.coming and handover_id in self._prompts:
            answer, prompt.offered = coming.result()
            if prompt.offered:
                self._traffic.note("sent", prompt.offered)
                prompt.coming = asyncio.create_task(self._prepare(handover_id, prompt.request_id))
        await signals.announce(self._connection, reply, answer)

    def _drop(self, handover_id: str) -> None:
        if prompt := self._prompts.pop(handover_id, None):
            prompt.coming.cancel()
            self._engine.abort(prompt.request_id)
            self._load.count(prompt.claim, -1)
            self._changed()
