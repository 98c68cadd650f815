"""How likely a guessed token is to be accepted. Policy only: no tensors, I/O or clock."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jetfarm.workers.engines.torch.speculation.guess import Guess, Source

# A draft model's grade is the place of its own probability for the token among these.
CONFIDENCES = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
_TEMPERATURES = (0.0, 0.5, 0.85, 1.2)  # each range between these is learnt apart

# Log-odds to start from: by grade, and what each range of temperatures adds.
_GRADES = {
    Source.OWN: (-1.8, -0.9, -1.2, 0.1, -1.2, 0.5, -0.8, 1.0, -0.4, 1.8, 0.0, 2.2, 0.0, 3.0, 0.0, 4.0),
    Source.EARLIER: (-2.6, -1.6, -2.0, -0.5, -1.6, -0.3, -1.2, 0.4, -0.8, 1.2, -0.4, 2.2, 0.0, 2.6, 0.0, 2.8),
    Source.MODEL: (-1.4, -1.2, -0.5, 0.1, 0.7, 1.3, 1.8, 3.0, 4.0),
}
_HEATS = {
    Source.OWN: (0.0, -0.1, -0.2, -0.6, -2.0),
    Source.EARLIER: (0.0, -0.1, -0.2, -0.6, -2.0),
    Source.MODEL: (0.0, 0.0, 0.0, 0.3, 0.8),  # where the noise decides, both models draw the same unlikely tokens
}
_UNSEEN = (0.9, 0.8, 0.6, 0.3, 0.0)  # of a token that the draft model has yet to guess

_FORGETTING = 0.97
_MOST_LEARNT = 5.0  # so that the way back is never long


@dataclass(slots=True)
class _Weight:
    """What has been learnt to add to the log-odds. Its steps shrink as the evidence grows, down to `least_rate`."""

    rate: float
    least_rate: float
    value: float = 0.0

    def learn(self, hit: bool, chance: float) -> None:
        self.rate = max(self.least_rate, 1 / (1 / self.rate + chance * (1 - chance)))
        self.value = max(-_MOST_LEARNT, min(self.value + self.rate * (hit - chance), _MOST_LEARNT))

    def forgive(self) -> None:
        self.value = max(self.value, self.value * _FORGETTING)


class Form:
    """How one answer differs from others at its temperature."""

    __slots__ = ("by_source", "heat", "unseen")

    def __init__(self, temperature: float) -> None:
        self.heat = bisect_left(_TEMPERATURES, temperature)
        self.by_source = [_Weight(0.1, 0.05) for _ in Source]
        self.unseen = _Weight(0.15, 0.1)


class Chances:
    """A logistic regression that learns from every token whose guess was put to the test."""

    def __init__(self) -> None:
        self._by_grade = defaultdict[tuple[int, Source, int], _Weight](lambda: _Weight(0.3, 0.05))
        self._by_source = defaultdict[tuple[int, Source], _Weight](lambda: _Weight(0.3, 0.03))
        self._unseen = [_Weight(1.0, 0.1) for _ in _UNSEEN]

    def of(self, form: Form, guess: Guess) -> Iterator[float]:
        """For each token, the chance that it is accepted, which takes all before it."""
        chance = 1.0
        for token, grade in zip(guess.tokens, guess.grades, strict=True):
            if token < 0:
                return
            chance *= self._single(form, guess.source, grade)
            yield chance

    def unseen(self, form: Form) -> float:
        """The chance that the draft model's next token is right, before it says how sure it is."""
        return _logistic(_UNSEEN[form.heat] + self._unseen[form.heat].value + form.unseen.value)

    def observe(self, form: Form, guess: Guess, produced: Sequence[int]) -> None:
        """A guess that got no row counts too, as far as its first token, so drafting can resume."""
        source = guess.source
        for guessed, grade, token in zip(guess.tokens, guess.grades, produced, strict=False):
            chance = self._single(form, source, grade)
            for weight in self._weights(form, source, grade):
                weight.learn(guessed == token, chance)
            if source == Source.MODEL:
                chance = self.unseen(form)
                for weight in (self._unseen[form.heat], form.unseen):
                    weight.learn(guessed == token, chance)
            if guessed != token:
                return

    def forgive_model(self, forms: Sequence[Form]) -> None:
        """Forget a little of the draft model's failures. One that does not run cannot show that it has improved."""
        for heat in {form.heat for form in forms}:
            self._unseen[heat].forgive()
        for form in forms:
            form.unseen.forgive()

    def _single(self, form: Form, source: Source, grade: int) -> float:
        first, second, third = self._weights(form, source, grade)
        return _logistic(_GRADES[source][grade] + _HEATS[source][form.heat] + first.value + second.value + third.value)

    def _weights(self, form: Form, source: Source, grade: int) -> tuple[_Weight, _Weight, _Weight]:
        return self._by_grade[form.heat, source, grade], self._by_source[form.heat, source], form.by_source[source]


def _logistic(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))
