"""Which jobs to tokenise, so that a dry run of any size does a bounded amount of it."""

import random

_FEWEST_SAMPLES = 1000
_MOST_SAMPLES = 10_000
_STEADY_JOBS = 64  # for so many, the step stays as it is


class Sampler:
    """Takes every job until `budget` is spent, and then spreads about as much work again over the rest.

    A job's chance grows with its work, so a few huge ones are neither missed nor multiplied. The chances are laid end
    to end, and a point is drawn in each unit of their length: evenly, yet in step with no pattern in the rows.
    """

    def __init__(self, job_count: int, budget: int) -> None:
        self._job_count = max(job_count, 1)
        self._least_chance = _FEWEST_SAMPLES / self._job_count
        self._budget = budget
        self._random = random.Random(0)
        self._jobs = self._work = self._squares = 0
        self._step = 0.0  # the work of a job that is certain to be taken
        self._length, self._point = 0.0, self._random.random()

    def weight(self, work: int) -> float:
        """How many jobs like it this one stands for; 0 if it is not taken."""
        if self._work > self._budget and not (self._step and self._jobs % _STEADY_JOBS):
            samples = min(max(_FEWEST_SAMPLES, self._budget * self._work / self._squares), _MOST_SAMPLES)
            self._step = self._work / self._jobs * self._job_count / samples
        self._jobs += 1
        self._work += work
        self._squares += work * work
        if not self._step:
            return 1.0
        chance, before = max(work / self._step, self._least_chance), self._length
        if chance >= 1:
            return 1.0
        self._length += chance
        hits = int(before <= self._point < self._length)
        if self._length >= 1:
            self._length, self._point = self._length - 1, self._random.random()
            hits += self._point < self._length
        return hits / chance
