"""A chat or completion job: its choices, where each ends, and the chunks that report them."""

import secrets
from collections.abc import Collection

from jetfarm.protocol.bodies import ChatBody, Generation
from jetfarm.protocol.results import Choice, Chunk, Error, FinishReason, TokenLogprob
from jetfarm.workers.engines.detokenizer import Detokenizer, Vocabulary
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.prompts import Prompt
from jetfarm.workers.engines.torch.job import Job
from jetfarm.workers.engines.torch.sampling import Logprobs, Settings, mix
from jetfarm.workers.engines.torch.scheduler import Sequence
from jetfarm.workers.engines.torch.speculation import Guess

_INTERRUPTED = Error("interrupted", "The text that an earlier worker streamed does not match its tokens.", True)


class GenerationJob(Job):
    def __init__(
        self, request: Request, body: Generation, prompt: Prompt, vocabulary: Vocabulary, end_tokens: Collection[int]
    ) -> None:
        super().__init__(request, len(prompt.tokens), len(prompt.tokens))
        self.settings = Settings(body, len(prompt.tokens), end_tokens)
        self.vocabulary = vocabulary
        self.max_tokens = prompt.max_tokens
        self.noise_key = mix(0, secrets.randbits(64) if body.seed is None else body.seed)
        self._answers: list[Answer] = []
        logged = {choice.index: choice for choice in request.resume}
        for index in range(body.n):
            earlier = logged.get(index)
            if earlier is None or earlier.finish_reason is None:
                answer = Answer(self, request, index, prompt.tokens)
                if earlier is not None:
                    answer.replay(earlier)
                self._answers.append(answer)
        self.sequences = [answer for answer in self._answers if not answer.finish_reason]
        self.unfinished = len(self.sequences)

    def _add_answer(self, output: Output) -> None:
        for answer in self._answers:
            if output.aborted and not answer.finish_reason:
                answer.finish("cancelled")
            if chunk := answer.take_chunk():
                output.chunks.append(chunk)


class Answer(Sequence):
    """One choice."""

    def __init__(self, job: GenerationJob, request: Request, index: int, prompt: list[int]) -> None:
        super().__init__(request.tenant, request.priority, prompt, len(prompt) - 1)
        body = job.settings.body
        self.job = job
        self.noise_key = mix(job.noise_key, index)
        self.greedy = body.temperature == 0
        self.guess: Guess | None = None
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._detokenizer = Detokenizer(job.vocabulary, body.stop_strings, opening=isinstance(body, ChatBody))
        self._generated = 0
        self._reported = 0
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._closed = False

    @property
    def tokens_left(self) -> int:
        return self.job.max_tokens - self._generated

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        settings = self.job.settings
        self.logits_from = len(self.tokens)
        self.tokens.append(token)
        self._generated += 1
        if logprobs:
            label = self.job.vocabulary.label
            top = [TokenLogprob(other, label(other), logprob) for other, logprob in logprobs.top]
            self._logprobs.append(TokenLogprob(token, label(token), logprobs.chosen, top))
        if token in settings.end_tokens:
            self.finish("stop")
            return
        self._texts.append(self._detokenizer.add(token, self._generated > settings.body.min_tokens))
        if self._detokenizer.stopped:
            self.finish("stop")
        elif self._generated >= self.job.max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._texts.append(self._detokenizer.finish())

    def replay(self, logged: Choice) -> None:
        """Reach the state in which another worker left this choice, owing only the text that it had not released."""
        for token in logged.token_ids:
            if self.finish_reason:
                break
            self.append(token)
        text = "".join(self._texts)
        if self._generated < len(logged.token_ids) or not text.startswith(logged.text):
            self.job.error = _INTERRUPTED
        self._texts, self._reported = [text[len(logged.text) :]], self._generated

    def take_chunk(self) -> Chunk | None:
        if self._closed or (self._reported == self._generated and not self.finish_reason):
            return None
        settings = self.job.settings
        chunk = Chunk(
            index=self._index,
            offset=self._reported,
            token_ids=self.tokens[settings.prompt_tokens + self._reported :].tolist(),
            text="".join(self._texts),
            finish_reason=self.finish_reason,
            logprobs=None if settings.alternatives is None else self._logprobs,
        )
        self._reported, self._texts, self._logprobs = self._generated, [], []
        self._closed = self.finish_reason is not None
        return chunk
