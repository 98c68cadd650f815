"""A completion that gives its prompt back. The first choice's sequence scores the prompt on its way."""

import math
from collections.abc import Iterator

import msgspec

from jetfarm.protocol.bodies import CompletionBody
from jetfarm.protocol.results import Error
from jetfarm.workers.engines.choices import BROKEN_LOGITS, Logprobs
from jetfarm.workers.engines.detokenizer import Vocabulary
from jetfarm.workers.engines.echo_text import echo_of
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.prompts import Prompt
from jetfarm.workers.engines.vllm.jobs import GenerationJob, News, Sequence


class EchoJob(GenerationJob):
    """Only for a job whose log does not have the echo yet."""

    def __init__(
        self, request: Request, body: CompletionBody, prompt: Prompt, vocabulary: Vocabulary, end_tokens: frozenset[int]
    ) -> None:
        super().__init__(request, body, prompt, vocabulary, end_tokens)
        self._completion = body
        self._vocabulary = vocabulary
        self._scores: list[Logprobs] | None = None
        self._owed = True
        if not body.token_limit:
            self.unfinished = 1

    def sequences(self) -> Iterator[Sequence]:
        wanted, prompt = self._completion.logprobs, self._prompt
        if self._completion.token_limit:
            for sequence in super().sequences():
                if not sequence.index:
                    sequence.parameters["prompt_logprobs"] = wanted
                yield sequence
        else:  # vLLM must sample a token, and the prompt may fill the context: so it is made to sample the last one
            parameters: dict[str, object] = {"max_tokens": 1, "temperature": 0.0, "allowed_token_ids": prompt[-1:]}
            yield Sequence(0, prompt[:-1] or prompt, parameters | {"logprobs": wanted, "prompt_logprobs": wanted})

    def _take(self, index: int, news: News) -> bool:
        wanted = self._completion.logprobs
        if not index and wanted is not None and self._scores is None:
            self._score(news, wanted)
        return super()._take(index, news) if self._completion.token_limit else True

    def _score(self, news: News, wanted: int) -> None:
        tops = news.prompt_tops or [[] for _ in news.prompt_logprobs]
        sampled = [] if self._completion.token_limit else news.logprobs
        scores = [*map(Logprobs, news.prompt_logprobs, tops), *sampled][: len(self._prompt) - 1]
        self._scores = [Logprobs(each.chosen, each.top[:wanted]) for each in scores]
        if len(scores) != len(self._prompt) - 1:
            self.error = Error("engine_error", "vLLM did not score the whole prompt.")
        elif any(math.isnan(each.chosen) for each in scores):
            self.error = BROKEN_LOGITS

    def _add_answer(self, output: Output) -> None:
        if self.done and not self._completion.token_limit:
            for writer in self._writers.values():
                writer.finish("length")
        super()._add_answer(output)
        if self._owed and output.chunks and not output.chunks[0].index:
            echo = echo_of(self._completion, self._prompt, self._vocabulary, self._scores)
            output.chunks[0], self._owed = msgspec.structs.replace(output.chunks[0], echo=echo), False
