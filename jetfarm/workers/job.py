"""One job in a worker's custody, from its ticket to its stored result."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import msgspec

from jetfarm.broker import custody, objects
from jetfarm.broker.connection import Connection
from jetfarm.broker.tokens import Fenced, TokenLog
from jetfarm.errors import InvalidJob
from jetfarm.protocol import jobs, limits
from jetfarm.protocol.bodies import Body, CompletionBody, parse_body
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.results import Chunk
from jetfarm.protocol.subjects import PRIORITIES
from jetfarm.protocol.transcript import CANCELLED, Ending, Meter, Transcript, failure
from jetfarm.telemetry import trail
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.figures import Stopwatch

# Between appends to a job's log, for each stream that the worker serves: about 2,000 appends a second in all.
APPEND_GAP_S = 0.0005

ELSEWHERE = failure("interrupted", "The stream lost its worker, and another model cannot continue it.", retryable=True)


class HeldJob:
    def __init__(self, connection: Connection, worker: str, source: Meter, ticket: Ticket, request_id: int) -> None:
        self.ticket = ticket
        self.request_id = request_id
        self.verdict: Ending | None = None  # set when the job is cancelled or passes its deadline
        self.returned = False  # it is to run on another worker
        self.outgrown = False  # because it is too long for this one
        self.tokens = 0  # computed here, once it has ended
        self.split = False  # its engine may ask for a hand-over
        self.watch = Stopwatch(time.time_ns())
        self._connection = connection
        self._worker = worker
        self._source = source
        self._chunks: list[Chunk] = []
        self._latest = Output(request_id)
        self._news = asyncio.Event()

    @property
    def priority(self) -> int:
        return PRIORITIES.index("standard" if self.ticket.promoted else self.ticket.priority)

    def report(self, output: Output) -> None:
        """Take the engine's news. What comes while an append is under way is coalesced into the next."""
        self._chunks += output.chunks
        self._latest = output
        self._news.set()

    async def run(self, submit: Callable[[Request], None], streams: Callable[[], int]) -> None:
        """Returns once the delivery is acknowledged, another holder has taken the job over, or it is `returned`."""
        connection, ticket = self._connection, self.ticket
        try:
            body = await self._body()
        except InvalidJob as error:
            return await custody.end_early(connection, ticket, failure(error.code, str(error)))
        token_log = None
        if ticket.stream and (token_log := await custody.take_over(connection, ticket)) is None:
            return None
        if self.verdict:
            return await custody.end_early(connection, ticket, self.verdict)
        transcript = token_log.transcript if token_log else Transcript()
        begun, earlier, source = transcript.choices(), transcript.meter, self._source
        if begun and (earlier.served_model, earlier.provider) != (source.served_model, source.provider):
            return await custody.end_early(connection, ticket, ELSEWHERE)
        if ticket.roomier and body.truncate and not begun:  # nothing is cut while another worker could take it whole
            body = msgspec.structs.replace(body, truncate=False)
        names = ticket.id, ticket.run, ticket.trace and trail.onward(ticket.trace)
        streamed = token_log is not None
        submit(Request(self.request_id, ticket.tenant, self.priority, body, streamed, begun, *names, self.split))
        if token_log and not begun and isinstance(body, CompletionBody) and body.echo and not await self._echo_fits():
            token_log = None  # so readers take the whole from the result
        with contextlib.suppress(Fenced):
            if ending := await self._relay(earlier if begun else Meter(), transcript, token_log, streams):
                await custody.finish(connection, ticket, transcript, ending)
        return None

    async def _body(self) -> Body:
        data, ref = self.ticket.body, self.ticket.body_ref
        if ref is None:
            return parse_body(self.ticket.kind, jobs.decode_map(data))
        data = await objects.get(self._connection, self.ticket.tenant, ref, limits.BODY_BYTES)
        return jobs.checked_body(self.ticket.model, self.ticket.kind, jobs.decode_map(data))[0]

    async def _echo_fits(self) -> bool:
        """Waits for the echo and puts its chunk first, since readers need it before any choice's text."""
        while not (self._latest.done or any(chunk.echo for chunk in self._chunks)):
            self._news.clear()
            await self._news.wait()
        self._chunks.sort(key=lambda chunk: chunk.echo is None)
        return not self._chunks or len(msgspec.msgpack.encode(self._chunks[0].echo)) <= limits.INLINE_BYTES

    async def _relay(
        self, earlier: Meter, transcript: Transcript, token_log: TokenLog | None, streams: Callable[[], int]
    ) -> Ending | None:
        while True:
            await self._news.wait()
            self._news.clear()
            chunks, self._chunks, output = self._chunks, [], self._latest
            too_long = output.error is not None and output.error.code == "context_length_exceeded"
            self.outgrown = too_long and self.ticket.roomier
            if output.returned or self.outgrown:
                self.returned = True
                return None
            self.tokens += sum(len(chunk.token_ids) for chunk in chunks)
            # The prompt is charged as the first worker found it: computing it again is our cost.
            first = earlier if earlier.prompt_tokens else output
            meter = Meter(
                first.prompt_tokens,
                first.cached_tokens,
                earlier.worker_us + round((output.busy_s + self.watch.prefill_s) * 1e6),
                output.completion_tokens or earlier.completion_tokens,
                self._source.served_model,
                self._source.provider,
                self.ticket.price,
                self._source.edition,
            )
            ending = self._ending(output) if output.done else None
            if token_log:
                await token_log.append(chunks, meter, ending)
            else:
                transcript.add(chunks)
                transcript.meter = meter
            if ending:
                self.tokens += output.prompt_tokens - output.cached_tokens + output.completion_tokens
                return ending
            if token_log:
                await asyncio.sleep(streams() * APPEND_GAP_S)

    def _ending(self, output: Output) -> Ending:
        if output.error:
            return Ending("error", output.error, worker=self._worker)
        if output.aborted:
            verdict = self.verdict or CANCELLED
            return Ending(verdict.status, verdict.error, worker=self._worker)
        scores, counts = output.scores, output.score_tokens
        return Ending("ok", scores=scores, score_tokens=counts, embeddings=output.embeddings, worker=self._worker)
