"""The drafter that asks a small model. It has its own KV cache, and follows an answer only while it is asked to."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.generation import Answer
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, Copy, PagePool, Tokens
from jetfarm.workers.engines.torch.picking import keep_only, send
from jetfarm.workers.engines.torch.runner import Runner
from jetfarm.workers.engines.torch.sampling import Draw, Draws, Sampler
from jetfarm.workers.engines.torch.scheduler import Sequence, Span
from jetfarm.workers.engines.torch.speculation.chances import CONFIDENCES
from jetfarm.workers.engines.torch.speculation.controller import MOST_MODEL_DRAFTS
from jetfarm.workers.engines.torch.speculation.guess import Guess, Source

LONGEST_LAG = 8  # that an answer's first pass of a step makes up on its way
PASS_ROWS = MOST_MODEL_DRAFTS * LONGEST_LAG


class _Shadow(Sequence):
    """An answer as the draft model knows it: its first `sure` tokens, and then guesses. Only the first are shared."""

    sure = 0


class DraftModel:
    def __init__(
        self, runner: Runner, sampler: Sampler, pages: int, context_tokens: int, vocabulary: int, target_vocabulary: int
    ) -> None:
        """The two models have the same tokens, but may pad their embeddings to different sizes."""
        self.pool = PagePool(pages)
        self.runner = runner
        self._sampler = sampler
        self.context_tokens = min(context_tokens, (pages - 1) * PAGE_TOKENS)  # one page is for the source of a copy
        self._vocabulary = vocabulary
        self._target_vocabulary = target_vocabulary
        self._shadows: OrderedDict[Answer, _Shadow] = OrderedDict()  # the longest unused first

    def room(self, answer: Answer) -> int:
        """The most tokens that it could draft for the answer from here on."""
        return min(answer.tokens_left - 1, self.context_tokens - len(answer.tokens) + 1)

    def follows(self, answer: Answer) -> bool:
        return answer in self._shadows

    def lag(self, answer: Answer) -> int:
        """The rows that it takes to guess the answer's next token."""
        if shadow := self._shadows.get(answer):
            self._align(shadow, answer)
            return len(answer.tokens) - shadow.computed
        return len(answer.tokens) - self.pool.cached(answer.table.tenant, answer.tokens, len(answer.tokens) - 1)

    def catch_up(self, answer: Answer, most_rows: int, in_use: Collection[Answer]) -> int:
        """Compute some of the tokens that it lags by, and return how many: none if its cache has no room."""
        copies: list[Copy] = []
        shadow = self._shadows.get(answer) or _Shadow(answer.table.tenant, 0, (), 0)
        self._align(shadow, answer)
        while not self.follows(answer):
            if opened := self.pool.open(shadow.table, shadow.tokens, len(shadow.tokens) - 1):
                self._shadows[answer] = shadow
                shadow.computed, copy = opened
                copies += [copy] if copy else []
            elif not self._evict(in_use):
                return 0
        if not self._grow(answer, in_use):
            return 0
        span = Span(shadow, shadow.computed, min(shadow.sure, shadow.computed + min(most_rows, PASS_ROWS)))
        shadow.logits_from = shadow.sure
        hidden = self.runner.forward(Batch.of([span], copies))
        if hidden.is_cuda:  # the caller times this, and nothing here reads a result
            torch.cuda.current_stream(hidden.device).synchronize()
        for copy in copies:
            self.pool.drop(copy.source)
        shadow.computed = span.stop
        self.pool.publish(shadow.table, shadow.tokens, span.stop)
        return span.stop - span.start

    def extend(self, guesses: Mapping[Answer, Guess], in_use: Collection[Answer]) -> tuple[int, dict[Answer, Guess]]:
        """One pass, for answers that it has caught up with. Returns its rows, and the guesses that grew by a token.

        That token is drawn with the answer's own settings and noise, so at any temperature it tends to be the one that
        the large model draws. It is -1 where the logits are not numbers.
        """
        spans: dict[Answer, Span[_Shadow]] = {}
        for answer, guess in guesses.items():
            shadow = self._shadows[answer]
            if guess.tokens:
                shadow.tokens.extend(self._known(guess.tokens[-1:]))
            else:
                self._align(shadow, answer)
            if self._grow(answer, in_use):
                shadow.logits_from = len(shadow.tokens) - 1
                spans[answer] = Span(shadow, shadow.computed, len(shadow.tokens))
        if not spans:
            return 0, {}
        batch = Batch.of(list(spans.values()), [])
        draws = [
            Draw(answer.job.settings, answer.noise_key, answer.tokens, guesses[answer].tokens, answer.guide)
            for answer in spans
        ]
        picks: list[tuple[int, float]] = []
        for rows, logits in self.runner.logits(self.runner.forward(batch)):
            picks += self._pick(logits, draws[rows])
        longer = {}
        for (answer, span), (token, confidence) in zip(spans.items(), picks, strict=True):
            span.sequence.computed, guess = span.stop, guesses[answer]
            grade = bisect_right(CONFIDENCES, confidence) if token >= 0 else 0
            longer[answer] = Guess(Source.MODEL, (*guess.tokens, token), (*guess.grades, grade))
        return len(batch.tokens), longer

    def release(self, answer: Answer) -> None:
        """Stop following the answer. Its tokens stay cached for its tenant until their pages are needed."""
        if shadow := self._shadows.pop(answer, None):
            self._align(shadow, answer)
            self.pool.close(shadow.table, shadow.tokens, shadow.computed)

    def _pick(self, logits: Tensor, draws: list[Draw]) -> list[tuple[int, float]]:
        """Each row's token, and its probability at the answer's temperature."""
        if lacking := self._target_vocabulary - logits.shape[1]:
            logits = functional.pad(logits, (0, lacking), value=-torch.inf).contiguous()  # cuts if it is negative
        temperatures = np.array([[draw.settings.body.temperature or 1] for draw in draws], np.float32)
        scaled = logits / send(temperatures.clip(0.01), logits.device)
        columns = Draws.of(draws)
        if (masks := self._sampler.masks(columns, logits.shape[1])) is not None:
            keep_only(scaled, masks)
        probabilities = scaled.softmax(-1)
        tokens = self._sampler.choose(logits, columns)
        confidences = probabilities.gather(1, tokens[:, None].clamp(min=0).long())[:, 0]
        both = torch.stack((tokens.float(), confidences), 1).tolist()  # one wait for a GPU
        return [(int(token), confidence) for token, confidence in both]

    def _align(self, shadow: _Shadow, answer: Answer) -> None:
        """Replace the guesses with what the answer has gained. Those that were right stay computed."""
        gained, right = self._known(answer.tokens[shadow.sure :]), shadow.sure
        for guessed, token in zip(shadow.tokens[shadow.sure :], gained, strict=False):
            if guessed != token:
                break
            right += 1
        del shadow.tokens[shadow.sure :]
        shadow.tokens.extend(gained)
        shadow.sure = len(shadow.tokens)
        shadow.computed = min(shadow.computed, right, shadow.sure - 1)

    def _known(self, tokens: "Tokens | tuple[int, ...]") -> Collection[int]:
        """A token in the large model's padding may be beyond this one's embedding. Any stand-in only spoils a guess."""
        if self._vocabulary >= self._target_vocabulary:
            return tokens
        return [token if token < self._vocabulary else 0 for token in tokens]

    def _grow(self, answer: Answer, in_use: Collection[Answer]) -> bool:
        shadow = self._shadows[answer]
        self._shadows.move_to_end(answer)
        while not self.pool.grow(shadow.table, len(shadow.tokens)):
            if not self._evict(in_use):
                return False
        return True

    def _evict(self, in_use: Collection[Answer]) -> bool:
        victim = next((answer for answer in self._shadows if answer not in in_use), None)
        if victim:
            self.release(victim)
        return victim is not None
