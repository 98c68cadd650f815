"""Adds drafts to a step, and learns from how it went."""

from collections.abc import Sequence as Many

from jetfarm.workers.engines.torch.generation import Answer
from jetfarm.workers.engines.torch.scheduler import Plan, Scheduler, Sequence, Span
from jetfarm.workers.engines.torch.speculation import Controller, Guess, guess_from_repeats


class Speculator:
    """The spans handed in are those of answers that sample a token in this step."""

    def __init__(self, scheduler: Scheduler[Sequence], controller: Controller) -> None:
        self._scheduler = scheduler
        self._controller = controller
        self._guesses: dict[Answer, Guess] = {}

    def draft(self, plan: Plan[Sequence], ready: Many[tuple[Span[Sequence], Answer]]) -> None:
        """Extend spans with drafts. The step's alarm is not armed yet."""
        break_even = self._controller.break_even(sum(span.stop - span.start for span in plan.spans))
        if break_even >= 1:
            return
        for span, answer in ready:
            if guess := guess_from_repeats(answer.tokens):
                self._guesses[answer] = guess
                if length := min(self._controller.length(guess, answer.greedy, break_even), answer.tokens_left - 1):
                    self._scheduler.extend(plan, span, guess.tokens[:length])

    def observe(self, plan: Plan[Sequence], ready: Many[tuple[Span[Sequence], Answer]], seconds: float) -> None:
        """The answers have their new tokens. `seconds` is the step's time without that of `draft`."""
        for span, answer in ready if self._guesses else ():
            if guess := self._guesses.pop(answer, None):
                produced = list(answer.tokens[span.stop - len(span.draft) :])
                self._controller.observe_tokens(guess, answer.greedy, produced)
        if not plan.prefilling and len(ready) == len(plan.spans):
            self._controller.observe_step(sum(span.stop - span.start for span in plan.spans), seconds)

    def retire(self, answer: Answer) -> None:
        """The answer has ended, however it did. Called once, after the `observe` of its last step."""
        self._guesses.pop(answer, None)
