"""A job as the sequences that vLLM runs for it, and their news as its outputs. Nothing here imports vLLM."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jetfarm.protocol.bodies import Generation
from jetfarm.protocol.results import Error
from jetfarm.workers.engines.choices import BROKEN_LOGITS, LOGPROB_FLOOR, MISMATCHED_LOG, ChoiceWriter, Logprobs
from jetfarm.workers.engines.detokenizer import Vocabulary
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.prompts import Prompt, ScorePrompt

CONTEXT_TOKENS = "jetfarm_context_tokens"  # tells our scheduler where a score's context ends
ANSWERED_TOKENS = "jetfarm_answered_tokens"  # tells it how many of a prompt's last tokens are an earlier answer
EXPIRES_AT = "jetfarm_expires_at"  # tells it when the pages that a prefill worker offers can no longer be trusted
HELD_TOKENS = "jetfarm_held_tokens"  # tells a prefill worker's connector how much of the prompt the decoder has


@dataclass(frozen=True, slots=True)
class Sequence:
    index: int  # of the choice or the input
    tokens: list[int]
    parameters: dict[str, object]  # of vLLM's SamplingParams, or its PoolingParams
    grammar: str | None = None


@dataclass(frozen=True, slots=True)
class Transfer:
    """The way to the pages of a job's first sequence."""

    parameters: dict[str, Any]  # vLLM's `kv_transfer_params`
    expires_at: float  # by the wall clock, which also runs while a machine sleeps


@dataclass(slots=True)
class News:
    """What one step made of one sequence."""

    tokens: list[int]
    cached_tokens: int | None = None  # in its first news
    logprobs: list[Logprobs] = field(default_factory=list)  # for each token, if they were asked for
    prompt_logprobs: list[float] = field(default_factory=list)  # only those beyond the cache hit are meaningful
    prompt_tops: list[list[tuple[int, float]]] = field(default_factory=list)  # beside those, if they were asked for
    vector: list[float] | None = None
    transfer: dict[str, Any] | None = None  # the `kv_transfer_params` for a decoder, once a prefill has ended


class Job(ABC):
    def __init__(self, request: Request, prompt_tokens: int, sequences: int) -> None:
        self.request = request
        self.unfinished = sequences
        self.busy_s = 0.0
        self.error: Error | None = None
        self.shaped_by = ""  # the parameter that gave it a grammar
        self._prompt_tokens = prompt_tokens
        self._cached_tokens: int | None = None  # None until it has run

    @property
    def done(self) -> bool:
        return not self.unfinished or self.error is not None

    @abstractmethod
    def sequences(self) -> Iterator[Sequence]:
        """Made one by one, since a thousand choices may share a long context."""

    def take(self, index: int, news: News) -> bool:
        """Returns whether that sequence has ended."""
        if news.cached_tokens is not None:
            self._note_cached(news.cached_tokens)
        ended = self._take(index, news)
        self.unfinished -= ended
        return ended

    def fail(self) -> None:
        """vLLM has ended a sequence with an error, and tells no more than that."""
        if self.shaped_by and self.request.resume:
            self.error = Error("interrupted", "The job's worker was lost, and vLLM could not continue it.", True)
        elif self.shaped_by:
            self.error = Error("engine_error", f"vLLM could not follow the schema in `{self.shaped_by}`. Simplify it.")
        else:
            self.error = Error("engine_error", "vLLM ended the job early, with the reason `error`.")

    def report(self, aborted: bool = False) -> Output:
        """The news since the last report."""
        ran = self._cached_tokens is not None or bool(self.request.resume)
        output = Output(
            self.request.id,
            done=self.done or aborted,
            aborted=aborted,
            error=self.error,
            prompt_tokens=self._prompt_tokens if ran else 0,
            cached_tokens=min(self._cached_tokens or 0, self._prompt_tokens),
            busy_s=self.busy_s,
        )
        if self.error is None:
            self._add_answer(output)
        return output

    def _note_cached(self, tokens: int) -> None:
        """The prompt is charged once, as the sequence that computed it found it."""
        self._cached_tokens = tokens if self._cached_tokens is None else min(tokens, self._cached_tokens)

    @abstractmethod
    def _take(self, index: int, news: News) -> bool: ...

    @abstractmethod
    def _add_answer(self, output: Output) -> None: ...


class GenerationJob(Job):
    """A sequence for each choice. vLLM only samples: text and stop strings are ours, as on every engine."""

    def __init__(
        self, request: Request, body: Generation, prompt: Prompt, vocabulary: Vocabulary, end_tokens: frozenset[int]
    ) -> None:
        super().__init__(request, len(prompt.tokens), 0)
        self._body = body
        self._prompt = prompt.tokens
        self._grammar = prompt.grammar
        if prompt.grammar:
            self.shaped_by = "tools" if prompt.calls else "response_format"
        self._end_tokens = end_tokens
        self._logged = {choice.index: choice for choice in request.resume}
        self._writers: dict[int, ChoiceWriter] = {}
        for index in range(body.n):
            earlier = self._logged.get(index)
            if earlier is None or earlier.finish_reason is None:
                writer = ChoiceWriter(index, body, prompt.max_tokens, vocabulary, end_tokens, prompt.calls)
                self._writers[index] = writer
                if earlier is not None and not writer.replay(earlier):
                    self.error = MISMATCHED_LOG
                elif writer.generated and not writer.finish_reason:
                    self.error = self.error or _obstacle_to_continuing(body)
                self.unfinished += not writer.finish_reason

    def sequences(self) -> Iterator[Sequence]:
        for index, writer in self._writers.items():
            if not writer.finish_reason:
                earlier = self._logged[index].token_ids if index in self._logged else []
                yield Sequence(index, self._prompt + earlier, self._parameters(index, writer), self._grammar)

    def _parameters(self, index: int, writer: ChoiceWriter) -> dict[str, object]:
        body = self._body
        return {
            "max_tokens": writer.tokens_left,
            "min_tokens": max(0, body.min_tokens - writer.generated),
            "temperature": body.temperature if body.top_p else 0.0,  # vLLM refuses a top_p of 0, which is greedy
            "top_p": body.top_p or 1.0,
            "top_k": max(0, body.top_k),
            "min_p": body.min_p,
            "presence_penalty": body.presence_penalty,
            "frequency_penalty": body.frequency_penalty,
            "repetition_penalty": body.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in body.logit_bias.items()} if body.logit_bias else None,
            "seed": None if body.seed is None else _seed_of_choice(body.seed, index),
            "logprobs": body.alternatives,
            "ignore_eos": True,
            "stop_token_ids": list(self._end_tokens),
            "extra_args": {ANSWERED_TOKENS: writer.generated} if self._grammar else None,
        }

    def _take(self, index: int, news: News) -> bool:
        writer, wanted = self._writers[index], self._body.alternatives
        for at, token in enumerate(news.tokens):
            logprobs = None
            if wanted is not None:  # each row is as wide as the batch's widest
                logprobs = Logprobs(news.logprobs[at].chosen, news.logprobs[at].top[:wanted])
                if math.isnan(logprobs.chosen):
                    self.error = BROKEN_LOGITS
            writer.append(token, logprobs)
            if writer.finish_reason:
                return True
        return False

    def _add_answer(self, output: Output) -> None:
        for writer in self._writers.values():
            if output.aborted and not writer.finish_reason:
                writer.finish("cancelled")
            if chunk := writer.take_chunk():
                output.chunks.append(chunk)


def _obstacle_to_continuing(body: Generation) -> Error | None:
    """vLLM can take the logged tokens only as more prompt."""
    if body.presence_penalty or body.frequency_penalty:
        cause = "its penalties would not count the tokens already streamed"
    elif body.seed is not None and body.temperature and body.top_p:
        cause = "its `seed` would not give the tokens that it gives from the start"
    else:
        return None
    return Error("interrupted", f"The job's worker was lost, and vLLM cannot continue it: {cause}.", True)


def _seed_of_choice(seed: int, index: int) -> int:
    """Adding the index, as vLLM does, would give neighbouring seeds the same choices."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()) >> 1


class ScoreJob(Job):
    """A sequence for each choice: the context and all but the choice's last token, which vLLM is made to sample.

    So a choice of one token needs no prompt logprobs, and a choice may end at the very end of the model's context.
    """

    def __init__(self, request: Request, prompt: ScorePrompt) -> None:
        super().__init__(request, len(prompt.context) + sum(map(len, prompt.choices)), len(prompt.choices))
        self._prompt = prompt
        self._scores = [0.0] * len(prompt.choices)

    def sequences(self) -> Iterator[Sequence]:
        context = self._prompt.context
        for index, choice in enumerate(self._prompt.choices):
            parameters: dict[str, object] = {
                "max_tokens": 1,
                "temperature": 0.0,
                "allowed_token_ids": [choice[-1]],
                "logprobs": 0,
                "prompt_logprobs": 0 if len(choice) > 1 else None,
                "skip_reading_prefix_cache": False,
                "extra_args": {CONTEXT_TOKENS: len(context)},
            }
            yield Sequence(index, context + choice[:-1].tolist(), parameters)

    def _take(self, index: int, news: News) -> bool:
        choice = self._prompt.choices[index]
        logprobs = [*news.prompt_logprobs[len(news.prompt_logprobs) + 1 - len(choice) :], news.logprobs[0].chosen]
        if any(map(math.isnan, logprobs)):
            self.error = BROKEN_LOGITS
        elif (news.cached_tokens or 0) >= len(self._prompt.context) or len(logprobs) != len(choice):
            self.error = Error("engine_error", "This vLLM took a choice from its cache, so the choice has no score.")
        self._scores[index] = math.fsum(max(logprob, LOGPROB_FLOOR) for logprob in logprobs)
        return True

    def _add_answer(self, output: Output) -> None:
        if self.done:
            output.scores = self._scores
            output.score_tokens = [len(choice) for choice in self._prompt.choices]


class EmbedJob(Job):
    """A sequence for each input."""

    def __init__(self, request: Request, inputs: list[list[int]], dimensions: int | None) -> None:
        super().__init__(request, sum(map(len, inputs)), len(inputs))
        self._inputs = inputs
        self._dimensions = dimensions
        self._vectors: list[list[float]] = [[] for _ in inputs]

    def sequences(self) -> Iterator[Sequence]:
        for index, tokens in enumerate(self._inputs):
            yield Sequence(index, tokens, {"task": "embed", "dimensions": self._dimensions})

    def _note_cached(self, tokens: int) -> None:
        self._cached_tokens = (self._cached_tokens or 0) + tokens

    def _take(self, index: int, news: News) -> bool:
        self._vectors[index] = news.vector or []
        if not news.vector or not math.isfinite(sum(news.vector)):
            self.error = Error("engine_error", f"The vector of input {index} is not numbers. Try --dtype float32.")
        return True

    def _add_answer(self, output: Output) -> None:
        if self.done:
            output.embeddings = self._vectors
