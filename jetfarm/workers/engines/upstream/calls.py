"""One attempt at a job, of whichever kind."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

from jetfarm.protocol.bodies import Body, ChatBody, CompletionBody, EmbedBody, RerankBody, ScoreBody
from jetfarm.protocol.money import Usage
from jetfarm.workers.engines.upstream import payloads, scoring, wire
from jetfarm.workers.engines.upstream.answer import Answer
from jetfarm.workers.engines.upstream.dialects import GENERIC, VLLM, Profile
from jetfarm.workers.engines.upstream.endpoint import Endpoint
from jetfarm.workers.engines.upstream.faults import Blame, Fault


@dataclass(slots=True)
class Habits:
    """What a server's answers have shown of it."""

    takes_stream_options: bool = True
    counts_streams: bool = True


class Call:
    def __init__(self, profile: Profile, habits: Habits, tenant: str, body: Body) -> None:
        self.answer: Answer | None = None
        self.scores: list[float] | None = None
        self.score_tokens: list[int] | None = None
        self.embeddings: list[list[float]] | None = None
        self._profile = profile
        self._habits = habits
        self._tenant = tenant
        self._body = body
        self._prompt_tokens = 0

    @property
    def usage(self) -> Usage:
        return self.answer.usage if self.answer else Usage(self._prompt_tokens)

    async def run(self, endpoint: Endpoint, on_news: Callable[[], None] | None = None) -> None:
        """`on_news` is for a job that is streamed. Raises Fault."""
        body = self._body
        if isinstance(body, ScoreBody):
            scored = await scoring.score(endpoint, self._profile, self._tenant, body)
            self.scores, self.score_tokens, self._prompt_tokens = scored
        elif isinstance(body, EmbedBody):
            await self._embed(endpoint, body)
        else:
            assert not isinstance(body, RerankBody)  # no dialect serves it
            await self._generate(endpoint, body, on_news)

    async def _generate(
        self, endpoint: Endpoint, body: ChatBody | CompletionBody, on_news: Callable[[], None] | None
    ) -> None:
        answer = self.answer = Answer(self._profile, body)
        dialect, habits = self._profile.dialect, self._habits

        if isinstance(body, CompletionBody) and body.echo:
            recited = None
            if payloads.needs_recital(body):
                recital = payloads.recital(self._profile, self._tenant, body)
                recited = await endpoint.post(payloads.PATHS["completion"], recital, wire.Event)
            answer.take_echo(body, recited)
            if not body.token_limit:
                return

        def take(event: wire.Event) -> bool:
            answer.take(event)
            if on_news:
                on_news()
            return not answer.cut_short

        path, payload = payloads.PATHS[payloads.kind_of(body)], payloads.generation(self._profile, self._tenant, body)
        # Even for a job that is not streamed: a cancelled one keeps its text, and no proxy sees an idle connection.
        can_stream = dialect.streams_json or not body.answer_schema
        stream = payload["stream"] = can_stream and (bool(on_news) or habits.counts_streams)
        options = {}
        if stream and habits.takes_stream_options:
            options["stream_options"] = {"include_usage": True} | (
                {"continuous_usage_stats": True} if dialect is VLLM else {}
            )
        try:
            await endpoint.stream(path, payload | options, take)
        except Fault as fault:
            if answer.finished and fault.blame is not Blame.JOB:
                return  # only the usage is lost, which is no reason to pay for the answer twice
            if not (options and dialect is GENERIC and fault.status in (400, 422) and "stream_options" in fault.cause):
                raise
            await endpoint.stream(path, payload, take)
            habits.takes_stream_options = False
        answer.check_whole()
        if stream and not answer.cut_short and dialect is GENERIC:
            habits.counts_streams = answer.counted

    async def _embed(self, endpoint: Endpoint, body: EmbedBody) -> None:
        payload = payloads.embedding(self._profile, self._tenant, body)
        reply = await endpoint.post(payloads.PATHS["embed"], payload, wire.Vectors)
        told = {at if each.index is None else each.index: each.embedding for at, each in enumerate(reply.data)}
        if sorted(told) != list(range(len(body.inputs))):
            raise Fault(Blame.UNKNOWN, f"{len(told):,} vectors for {len(body.inputs):,} inputs")
        vectors = [_floats(told[index]) for index in sorted(told)]
        if body.dimensions and any(len(vector) != body.dimensions for vector in vectors):
            raise Fault(Blame.JOB, "The provider ignored `dimensions`. Leave it out.", "unsupported_feature")
        self.embeddings = vectors
        self._prompt_tokens = (reply.usage.prompt_tokens if reply.usage else 0) or payloads.guess_prompt_tokens(body)


def _floats(vector: list[float] | bytes) -> list[float]:
    if isinstance(vector, bytes):
        vector = [] if len(vector) % 4 else list(struct.unpack(f"<{len(vector) // 4}f", vector))
    if not vector or not all(map(math.isfinite, vector)):
        raise Fault(Blame.UNKNOWN, "a vector that is empty, or is not all numbers")
    return vector
