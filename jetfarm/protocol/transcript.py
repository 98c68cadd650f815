"""A job's history: the records of its token log, and the result that they add up to."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from jetfarm.protocol import limits
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.money import Price, Usage
from jetfarm.protocol.results import Choice, Chunk, Error, Result, Status, ToolCall


class Ending(msgspec.Struct, frozen=True, omit_defaults=True):
    status: Status
    error: Error | None = None
    scores: list[float] | None = None
    score_tokens: list[int] | None = None
    embeddings: list[list[float]] | None = None
    worker: str = ""


def failure(code: str, message: str, *, retryable: bool = False) -> Ending:
    return Ending("error", Error(code, message[: limits.ERROR_CHARS], retryable))


CANCELLED = Ending("cancelled")
EXPIRED = failure("deadline_exceeded", "The job's deadline passed before it finished.", retryable=True)


class Meter(msgspec.Struct, frozen=True, omit_defaults=True):
    """The totals that chunks do not show, what wrote the chunks, and at what price."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    worker_us: int = 0
    completion_tokens: int = 0  # only from an engine whose chunks have no token ids to count
    served_model: str = ""
    provider: str = ""
    price: Price = Price()  # here, since a dispatcher that ends a stream cannot know whose price applies
    edition: str = ""


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """One entry of a token log. `n` counts from 0, so a reader sees any gap."""

    v: int = limits.VERSION
    n: int
    digest: str
    writer: str
    chunks: list[Chunk] = []
    meter: Meter = Meter()
    end: Ending | None = None


def calls_beyond(seen: Sequence[ToolCall], whole: Sequence[ToolCall]) -> list[ToolCall]:
    """The pieces that take a reader from the calls that it has seen to the whole ones."""
    rests = (
        ToolCall(call.index, arguments=call.arguments[len(begun.arguments) :])
        for begun, call in zip(seen, whole, strict=False)
    )
    return [*(rest for rest in rests if rest.arguments), *whole[len(seen) :]]


class Transcript:
    """Chunks joined by choice."""

    def __init__(self) -> None:
        self._choices: dict[int, Choice] = {}
        self.meter = Meter()

    def add(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            choice = self._choices.get(chunk.index)
            if choice is None:
                choice = self._choices[chunk.index] = Choice(chunk.index, "", [])
            choice.text += chunk.text
            choice.token_ids += chunk.token_ids
            choice.finish_reason = chunk.finish_reason or choice.finish_reason
            if chunk.logprobs is not None:
                if choice.logprobs is None:
                    choice.logprobs = []
                choice.logprobs += chunk.logprobs
            choice.echo = chunk.echo or choice.echo
            for piece in chunk.tool_calls:
                if piece.index >= len(choice.tool_calls):
                    choice.tool_calls.append(piece)
                else:
                    call = choice.tool_calls[piece.index]
                    choice.tool_calls[piece.index] = msgspec.structs.replace(
                        call, arguments=call.arguments + piece.arguments
                    )

    def choices(self) -> list[Choice]:
        """Copies, which later chunks leave alone."""
        return [
            Choice(
                index,
                choice.text,
                choice.token_ids[:],
                choice.finish_reason,
                choice.logprobs and choice.logprobs[:],
                choice.tool_calls[:],
                choice.echo,
            )
            for index, choice in sorted(self._choices.items())
        ]

    def rest_of(self, result: Result) -> Iterator[Chunk]:
        """The chunks that take a reader from here to the result."""
        for whole in result.choices:
            seen = self._choices.get(whole.index) or Choice(whole.index, "", [])
            offset = len(seen.token_ids)
            token_ids, text = whole.token_ids[offset:], whole.text[len(seen.text) :]
            calls, echo = calls_beyond(seen.tool_calls, whole.tool_calls), None if seen.echo else whole.echo
            if token_ids or text or calls or echo or whole.finish_reason != seen.finish_reason:
                logprobs = whole.logprobs and whole.logprobs[len(seen.logprobs or ()) :]
                yield Chunk(whole.index, offset, token_ids, text, whole.finish_reason, logprobs, calls, echo)

    def result(self, ticket: Ticket, ending: Ending, finished_ns: int) -> Result:
        choices = self.choices()
        if ending.status == "cancelled":
            for choice in choices:
                choice.finish_reason = choice.finish_reason or "cancelled"
        generated = self.meter.completion_tokens or sum(len(choice.token_ids) for choice in choices)
        free = ending.status == "error"
        usage = Usage() if free else Usage(self.meter.prompt_tokens, self.meter.cached_tokens, generated)
        return Result(
            id=ticket.id,
            run=ticket.run,
            tenant=ticket.tenant,
            model=ticket.model,
            kind=ticket.kind,
            priority=ticket.priority,
            digest=ticket.digest,
            status=ending.status,
            choices=choices,
            scores=ending.scores,
            score_tokens=ending.score_tokens,
            embeddings=ending.embeddings,
            error=ending.error,
            usage=usage,
            price=self.meter.price,
            cost_nanos=self.meter.price.cost_nanos(usage),
            served_model=self.meter.served_model,
            provider=self.meter.provider,
            edition=self.meter.edition,
            worker=ending.worker,
            worker_us=self.meter.worker_us,
            trace_id=ticket.trace.trace_id if ticket.trace else "",
            queued_ns=ticket.queued_ns,
            finished_ns=finished_ns,
        )
