"""A chat or completion job: a sequence for each of its choices."""

import secrets
from collections.abc import Collection

from jetfarm.protocol.bodies import Generation
from jetfarm.protocol.results import FinishReason
from jetfarm.workers.engines.choices import MISMATCHED_LOG, ChoiceWriter, Logprobs
from jetfarm.workers.engines.detokenizer import Vocabulary
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.prompts import Prompt
from jetfarm.workers.engines.torch.job import Job
from jetfarm.workers.engines.torch.sampling import Settings, mix
from jetfarm.workers.engines.torch.scheduler import Sequence


class GenerationJob(Job):
    def __init__(
        self, request: Request, body: Generation, prompt: Prompt, vocabulary: Vocabulary, end_tokens: Collection[int]
    ) -> None:
        super().__init__(request, len(prompt.tokens), len(prompt.tokens))
        self.settings = Settings(body, len(prompt.tokens), end_tokens)
        self.noise_key = mix(0, secrets.randbits(64) if body.seed is None else body.seed)
        self._answers: list[Answer] = []
        logged = {choice.index: choice for choice in request.resume}
        for index in range(body.n):
            earlier = logged.get(index)
            if earlier is None or earlier.finish_reason is None:
                writer = ChoiceWriter(index, body, prompt.max_tokens, vocabulary, end_tokens)
                if earlier is not None and not writer.replay(earlier):
                    self.error = MISMATCHED_LOG
                tokens = prompt.tokens + earlier.token_ids if earlier else prompt.tokens
                self._answers.append(Answer(self, request, index, tokens, writer))
        self.sequences = [answer for answer in self._answers if not answer.finish_reason]
        self.unfinished = len(self.sequences)

    def _add_answer(self, output: Output) -> None:
        for answer in self._answers:
            if output.aborted and not answer.finish_reason:
                answer.writer.finish("cancelled")
            if chunk := answer.writer.take_chunk():
                output.chunks.append(chunk)


class Answer(Sequence):
    """One choice."""

    def __init__(
        self, job: GenerationJob, request: Request, index: int, tokens: list[int], writer: ChoiceWriter
    ) -> None:
        super().__init__(request.tenant, request.priority, tokens, len(tokens) - 1)
        self.job = job
        self.writer = writer
        self.noise_key = mix(job.noise_key, index)
        self.greedy = job.settings.body.temperature == 0

    @property
    def tokens_left(self) -> int:
        return self.writer.tokens_left

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.writer.finish_reason

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        self.logits_from = len(self.tokens)
        self.tokens.append(token)
        self.writer.append(token, logprobs)
