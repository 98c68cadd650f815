"""A score job: its choices as branches from one context, with no position's logits computed twice.

Taken in sorted order, each choice starts with some tokens of the one before and inherits their logprobs. The token at
which it parts is read from the row that an earlier branch computes. Only what follows needs a branch of its own:

    context ─┬─ Yes ─┬─ , ── it ── is       branch 1 computes the rows after `context`, `Yes`, `,` and `it`
             │       └─ .                   no branch
             └─ No ── way                   branch 2 computes the row after `No`
"""

import math
from array import array
from collections.abc import Iterator

from jetfarm.workers.engines.choices import BROKEN_LOGITS
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.prompts import ScorePrompt
from jetfarm.workers.engines.torch.job import Job
from jetfarm.workers.engines.torch.scheduler import Sequence


class ScoreJob(Job):
    def __init__(self, request: Request, prompt: ScorePrompt) -> None:
        super().__init__(request, len(prompt.context) + sum(map(len, prompt.choices)), len(prompt.context))
        self.context = array("i", prompt.context)
        self.choices = prompt.choices
        self._logprobs = [array("d", bytes(8 * len(choice))) for choice in self.choices]
        self._order: list[tuple[int, int]] = []  # each choice, and how many tokens it inherits
        owners: list[Branch] = []  # by depth: who computes that row of the previous choice
        previous = array("i")
        for index in sorted(range(len(self.choices)), key=self.choices.__getitem__):
            choice = self.choices[index]
            common = next((at for at, token in enumerate(previous) if token != choice[at]), len(previous))
            self._order.append((index, common))
            if common < len(previous):
                owners[common].partings.setdefault(common, []).append(index)
            del owners[common + 1 :]
            if len(owners) < len(choice):
                branch = Branch(self, request, index, len(owners))
                self.sequences.append(branch)
                owners += [branch] * (len(choice) - len(owners))
            previous = choice
        self.unfinished = len(self.sequences)

    def record(self, choice: int, depth: int, logprob: float) -> None:
        self._logprobs[choice][depth] = logprob
        if math.isnan(logprob):
            self.error = BROKEN_LOGITS

    def _add_answer(self, output: Output, lengths: list[int]) -> None:
        if self.done:
            previous = array("d")
            for index, common in self._order:
                self._logprobs[index][:common] = previous[:common]
                previous = self._logprobs[index]
            output.scores = [math.fsum(logprobs) for logprobs in self._logprobs]
            output.score_tokens = [len(choice) for choice in self.choices]


class Branch(Sequence):
    """The context and one choice, short of its last token, which predicts nothing that is wanted."""

    def __init__(self, job: ScoreJob, request: Request, choice: int, depth: int) -> None:
        tokens = job.context + job.choices[choice][:-1]
        super().__init__(request.tenant, request.priority, tokens, len(job.context) - 1 + depth)
        self.job = job
        self.partings: dict[int, list[int]] = {}  # by depth: the other choices that need that row
        self._choice = choice

    def readers(self, stop: int) -> Iterator[tuple[int, list[int]]]:
        """For each wanted position before `stop`: its depth, and the choices whose token there it predicts."""
        last_of_context = len(self.job.context) - 1
        for depth in range(self.logits_from - last_of_context, stop - last_of_context):
            yield depth, [self._choice, *self.partings.get(depth, ())]
