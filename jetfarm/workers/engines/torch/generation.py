"""A chat or completion job: a sequence for each of its choices."""

import secrets
from collections import deque
from collections.abc import Callable, Collection
from itertools import takewhile

from jetfarm.protocol.bodies import CompletionBody, Generation
from jetfarm.workers.engines.choices import MISMATCHED_LOG, ChoiceWriter, Logprobs
from jetfarm.workers.engines.detokenizer import Vocabulary
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.prompts import Prompt
from jetfarm.workers.engines.torch.echo import OwedEcho
from jetfarm.workers.engines.torch.guide import Guide
from jetfarm.workers.engines.torch.job import Job
from jetfarm.workers.engines.torch.sampling import Settings, mix
from jetfarm.workers.engines.torch.scheduler import Sequence


class GenerationJob(Job):
    def __init__(
        self, request: Request, body: Generation, prompt: Prompt, vocabulary: Vocabulary, end_tokens: Collection[int]
    ) -> None:
        super().__init__(request, len(prompt.tokens), len(prompt.tokens))
        self.settings = Settings(body, len(prompt.tokens), end_tokens)
        self.max_tokens = prompt.max_tokens
        self.tenant, self.grammar = request.tenant, prompt.grammar
        self.noise_key = mix(0, secrets.randbits(64) if body.seed is None else body.seed)
        self._writers: list[ChoiceWriter] = []  # also of choices that need no more tokens, but owe some text
        logged = {choice.index: choice for choice in request.resume}
        self._echo = None
        if isinstance(body, CompletionBody) and body.echo and not (0 in logged and logged[0].echo):
            self._echo = OwedEcho(self, request, body, prompt.tokens, vocabulary)
            self.sequences += filter(None, [self._echo.recital])
        for index in range(body.n):
            earlier = logged.get(index)
            if earlier is None or earlier.finish_reason is None:
                writer = ChoiceWriter(index, body, prompt.max_tokens, vocabulary, end_tokens, prompt.calls)
                self._writers.append(writer)
                if earlier is not None and not writer.replay(earlier):
                    self.error = MISMATCHED_LOG
                if not writer.finish_reason and self.max_tokens:
                    tokens = prompt.tokens + earlier.token_ids if earlier else prompt.tokens
                    self.sequences.append(Answer(self, request, index, tokens, writer))
        self.unfinished = len(self.sequences)

    def follow(self, new_guide: Callable[[], Guide]) -> None:
        """Put each choice under the job's compiled grammar, before the engine takes the job."""
        for answer in self.sequences:
            if isinstance(answer, Answer) and self.error is None:
                answer.follow(new_guide())

    def _add_answer(self, output: Output, lengths: list[int]) -> None:
        for answer, length in zip(self.sequences, lengths, strict=True):
            if isinstance(answer, Answer) and answer.found_cached is not None:  # forced tokens count once it has run
                answer.write(length)
        for writer in self._writers:
            if output.done and not writer.finish_reason:  # unless it was aborted, its `max_tokens` is 0
                writer.finish("cancelled" if output.aborted else "length")
            if chunk := writer.take_chunk():
                if self._echo and not chunk.index:
                    chunk, self._echo = self._echo.added_to(chunk), None
                output.chunks.append(chunk)


class Answer(Sequence):
    """One choice. It knows only where it ends, and its writer follows behind with the text."""

    def __init__(
        self,
        job: GenerationJob,
        request: Request,
        index: int,
        tokens: list[int],
        writer: ChoiceWriter,
    ) -> None:
        super().__init__(request.tenant, request.priority, tokens, len(tokens) - 1, job.max_tokens)
        settings, body = job.settings, job.settings.body
        self.job = job
        self.noise_key = mix(job.noise_key, index)
        self.knobs = settings.knobs(self.noise_key)
        self.greedy = body.temperature == 0
        self.finished = False
        self.guide: Guide | None = None
        # Unless it is watched, a token that neither ends it nor is its last may bypass `append`.
        self.watched = bool(body.stop_strings) or settings.alternatives is not None
        self._writer = writer
        self._logprobs: deque[Logprobs] | None = None if settings.alternatives is None else deque()  # not written yet
        self._text = None  # its own reading of the text, since a stop string must end it in that very step
        if body.stop_strings:
            self._text = writer.twin()
            for token in tokens[settings.prompt_tokens :]:
                self._text.append(token)

    @property
    def tokens_left(self) -> int:
        return self.job.max_tokens + self.job.settings.prompt_tokens - len(self.tokens)

    def follow(self, guide: Guide) -> None:
        """Replay what another worker wrote. What is forced from there is computed with the prompt."""
        self.guide, self.watched = guide, True
        self.knobs = self.job.settings.knobs(self.noise_key, guided=True)
        if not all(map(guide.take, self.tokens[self.job.settings.prompt_tokens :])):
            self.job.error = MISMATCHED_LOG
        while self._text is None and self._may_skip_ahead and self.forced_draft(1):  # only a step may end it
            self.append(guide.forced[0])

    @property
    def _may_skip_ahead(self) -> bool:
        """A forced token needs no logits, unless its logprob is wanted."""
        return self._logprobs is None and not self.finished and self.job.error is None

    def skip_ahead(self) -> int:
        """Append the tokens that the grammar forces, and return how many."""
        before = len(self.tokens)
        while self.guide and self.guide.forced and self._may_skip_ahead:
            self.append(self.guide.forced[0])
        return len(self.tokens) - before

    def forced_draft(self, most: int) -> tuple[int, ...]:
        """The forced tokens that were not skipped, as a draft that is sure to be accepted."""
        forced = self.guide.forced[: min(most, self.tokens_left - 1)] if self.guide else ()
        return tuple(takewhile(lambda token: token not in self.job.settings.end_tokens, forced))

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        settings = self.job.settings
        if self.guide and not self.guide.take(token):
            self.job.error = self.guide.error
        self.logits_from = len(self.tokens)
        self.tokens.append(token)
        if logprobs and self._logprobs is not None:
            self._logprobs.append(logprobs)
        generated = len(self.tokens) - settings.prompt_tokens
        self.finished = token in settings.end_tokens or generated >= self.job.max_tokens
        if self._text and not self.finished:
            self._text.append(token)
            self.finished = self._text.finish_reason is not None

    def write(self, length: int) -> None:
        """Bring the writer up to the first `length` tokens."""
        tokens = self.tokens[self.job.settings.prompt_tokens + self._writer.generated : length].tolist()
        if self._logprobs is None:
            self._writer.extend(tokens)
        else:
            for token in tokens:
                self._writer.append(token, self._logprobs.popleft())
