"""How likely a guessed token is to be accepted. Policy only: no tensors, I/O or clock."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jetfarm.workers.engines.torch.speculation.guess import Guess, Source

# A draft model's grade is the place of its own probability for the token among these.
CONFIDENCES = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
_TEMPERATURES = (0.0, 0.5, 0.85, 1.2)  # each range between these is learnt apart

# Log-odds to start from: by grade, and what each range of temperatures adds.
_GRADES = {
    Source.OWN: (-1.6, -1.2, -0.6, -0.2, 0.0, 0.6, 0.2, 1.2, 0.4, 1.8, 0.6, 2.4, 0.8, 3.0, 1.0, 3.4),
    Source.EARLIER: (-1.8, -1.8, -1.0, -0.6, -0.4, 0.2, 0.0, 0.8, 0.2, 1.2, 0.4, 1.6, 0.6, 2.0, 0.8, 2.6),
    Source.MODEL: (-1.2, -0.8, -0.3, 0.2, 0.7, 1.3, 2.0, 2.7, 3.6),
}
_HEATS = {
    Source.OWN: (0.0, -0.1, -0.3, -0.6, -1.5),
    Source.EARLIER: (0.0, -0.1, -0.3, -0.6, -1.5),
    Source.MODEL: (0.0, 0.0, 0.0, 0.0, 0.0),
}
_UNSEEN = (0.9, 0.8, 0.6, 0.3, -0.3)  # of a token that the draft model has yet to guess

_GRADE_RATE, _SOURCE_RATE, _FORM_RATE, _UNSEEN_RATE = 0.1, 0.03, 0.1, 0.1
_FORGETTING = 0.97
_MOST_LEARNT = 4.0  # so that the way back is never long


class Form:
    """How one answer differs from others at its temperature."""

    __slots__ = ("by_source", "heat", "unseen")

    def __init__(self, temperature: float) -> None:
        self.heat = bisect_left(_TEMPERATURES, temperature)
        self.by_source = [0.0] * len(Source)
        self.unseen = 0.0


class Chances:
    """A logistic regression that learns from every token whose guess was put to the test."""

    def __init__(self) -> None:
        self._by_grade: defaultdict[tuple[int, Source, int], float] = defaultdict(float)
        self._by_source: defaultdict[tuple[int, Source], float] = defaultdict(float)
        self._unseen = [0.0] * len(_UNSEEN)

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
        return _logistic(_UNSEEN[form.heat] + self._unseen[form.heat] + form.unseen)

    def observe(self, form: Form, guess: Guess, produced: Sequence[int]) -> None:
        """A guess that got no row counts too, as far as its first token, so drafting can resume."""
        heat, source = form.heat, guess.source
        for guessed, grade, token in zip(guess.tokens, guess.grades, produced, strict=False):
            error = (guessed == token) - self._single(form, source, grade)
            self._by_grade[heat, source, grade] = _moved(self._by_grade[heat, source, grade], _GRADE_RATE * error)
            self._by_source[heat, source] = _moved(self._by_source[heat, source], _SOURCE_RATE * error)
            form.by_source[source] = _moved(form.by_source[source], _FORM_RATE * error)
            if source == Source.MODEL:
                error = (guessed == token) - self.unseen(form)
                self._unseen[heat] = _moved(self._unseen[heat], _UNSEEN_RATE * error)
                form.unseen = _moved(form.unseen, _FORM_RATE * error)
            if guessed != token:
                return

    def forgive_model(self, forms: Sequence[Form]) -> None:
        """Forget a little of the draft model's failures. One that does not run cannot show that it has improved."""
        for heat in {form.heat for form in forms}:
            self._unseen[heat] = max(self._unseen[heat], self._unseen[heat] * _FORGETTING)
        for form in forms:
            form.unseen = max(form.unseen, form.unseen * _FORGETTING)

    def _single(self, form: Form, source: Source, grade: int) -> float:
        heat = form.heat
        learnt = self._by_grade[heat, source, grade] + self._by_source[heat, source] + form.by_source[source]
        return _logistic(_GRADES[source][grade] + _HEATS[source][heat] + learnt)


def _logistic(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))


def _moved(weight: float, change: float) -> float:
    return max(-_MOST_LEARNT, min(weight + change, _MOST_LEARNT))
