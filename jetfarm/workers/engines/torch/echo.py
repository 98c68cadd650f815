"""The two ends of `echo`: reading a prompt's scores from its logits, and handing them to the job's first chunk."""

from itertools import accumulate, pairwise

import msgspec
import numpy as np
from torch import Tensor

from jetfarm.protocol.bodies import CompletionBody
from jetfarm.protocol.results import Chunk
from jetfarm.workers.engines.detokenizer import Vocabulary
from jetfarm.workers.engines.echo_text import echo_of
from jetfarm.workers.engines.interface import Request
from jetfarm.workers.engines.torch.job import Job
from jetfarm.workers.engines.torch.recitals import Recital, Recitals
from jetfarm.workers.engines.torch.runner import Runner
from jetfarm.workers.engines.torch.sampling import Sampler
from jetfarm.workers.engines.torch.scheduler import Sequence, Span


class Reading:
    """One step's rows of recitals. They are laid out before it runs, since an interruption may move a recital on."""

    def __init__(self, spans: list[tuple[Span[Sequence], Recital]]) -> None:
        bounds = list(accumulate((span.logit_rows for span, _ in spans), initial=0))
        self._parts = [(*pair, slice(*rows)) for pair, rows in zip(spans, pairwise(bounds), strict=True)]
        self._alternatives = max(recital.sheet.alternatives if recital.sheet else 0 for _, recital in spans)
        # Of each row: the next token, which is 0 at a prompt's end, and then the likeliest.
        self._tokens = np.zeros((bounds[-1], 1 + self._alternatives), np.int32)
        self._logprobs = np.empty(self._tokens.shape, np.float32)
        for span, recital, rows in self._parts:
            following = recital.tokens[span.stop - span.logit_rows + 1 : span.stop + 1]
            self._tokens[rows.start : rows.start + len(following), 0] = following

    def take(self, hidden: Tensor, runner: Runner, sampler: Sampler) -> None:
        """`hidden` has the spans' rows that need logits, in order."""
        for rows, logits in runner.logits(hidden):
            if self._alternatives:
                self._tokens[rows, 1:] = logits.topk(self._alternatives).indices.cpu().numpy()
            places = np.arange(len(logits)).repeat(1 + self._alternatives)
            logprobs = sampler.logprobs(logits, places.tolist(), self._tokens[rows].ravel().tolist())
            self._logprobs[rows] = np.reshape(logprobs, (len(logits), -1))

    def hand_to(self, recitals: Recitals) -> None:
        for span, recital, rows in self._parts:
            if not span.void:
                recitals.record(recital, span.stop, self._tokens[rows, 1:], self._logprobs[rows])


class OwedEcho:
    """The prompt of a job that has yet to give it back."""

    def __init__(
        self, job: Job, request: Request, body: CompletionBody, tokens: list[int], vocabulary: Vocabulary
    ) -> None:
        self._body, self._tokens, self._vocabulary = body, tokens, vocabulary
        # With no answer to compute it for, the prompt is still computed, as it is charged, and so comes to be cached.
        needed = body.logprobs is not None or body.token_limit == 0
        self.recital = Recital(job, request, tokens, body.logprobs) if needed else None

    def added_to(self, chunk: Chunk) -> Chunk:
        """A job that was cancelled before its prompt was scored has only the text."""
        sheet = self.recital.sheet if self.recital and self.recital.finished else None
        return msgspec.structs.replace(chunk, echo=echo_of(self._body, self._tokens, self._vocabulary, sheet))
