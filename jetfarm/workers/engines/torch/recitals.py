"""Prompts that are scored for `echo`, with little computed twice. Policy only: no tensors, I/O or clock.

A cached prefix has no logits, so a prompt can skip only as much of it as has been scored before. Recent prompts' scores
are therefore kept. A prompt that starts like one still under way waits for it, and then takes its scores and its pages.
A job's answers wait for its recital in the same way.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from jetfarm.workers.engines.choices import BROKEN_LOGITS, Logprobs
from jetfarm.workers.engines.interface import Request
from jetfarm.workers.engines.torch.job import Job
from jetfarm.workers.engines.torch.pages import Tokens
from jetfarm.workers.engines.torch.scheduler import Scheduler, Sequence

KEPT_BYTES = 32 << 20
_SHEET_BYTES = 1024  # of the objects around a sheet's numbers
_WORTH_WAITING_TOKENS = 16

T = TypeVar("T")
Key = tuple[tuple[str, int, int], bytes]  # who may share, and the tokens


class Sheet:
    """A prompt's scores. Row `i` is read from the logits at position `i`, and so is about token `i + 1`."""

    def __init__(self, tenant: str, tokens: Tokens, alternatives: int) -> None:
        self.key: Key = (tenant, alternatives, 0), tokens.tobytes()
        self.alternatives = alternatives
        self.likeliest = np.zeros((len(tokens) - 1, alternatives), np.int32)
        self.logprobs = np.zeros((len(tokens) - 1, 1 + alternatives), np.float32)  # the token's own, then theirs

    @property
    def size_bytes(self) -> int:
        return _SHEET_BYTES + len(self.key[1]) + self.likeliest.nbytes + self.logprobs.nbytes

    def fill(self, start: int, likeliest: NDArray[np.int32], logprobs: NDArray[np.float32]) -> None:
        """From row `start` on. Rows and columns beyond the sheet's are left out."""
        rows = min(len(logprobs), len(self.logprobs) - start)
        self.likeliest[start : start + rows] = likeliest[:rows, : self.alternatives]
        self.logprobs[start : start + rows] = logprobs[:rows, : 1 + self.alternatives]

    def __iter__(self) -> Iterator[Logprobs]:
        for likeliest, (chosen, *top) in zip(self.likeliest.tolist(), self.logprobs.tolist(), strict=True):
            yield Logprobs(chosen, list(zip(likeliest, top, strict=True)))


class Recital(Sequence):
    """A job's prompt, put through the model ahead of its answers. It has no sheet if no logprobs are wanted."""

    def __init__(self, job: Job, request: Request, tokens: list[int], alternatives: int | None) -> None:
        super().__init__(request.tenant, request.priority, tokens, len(tokens) - 1 if alternatives is None else 0)
        self.job = job
        self.sheet = None if alternatives is None else Sheet(request.tenant, self.tokens, alternatives)
        self.finished = False
        self.leader: Recital | None = None  # which it waits for
        self.followers: dict[Recital, None] = {}  # in order of arrival


class _Prefixes(Generic[T]):
    """Values by their tokens. The keys are sorted, so the one with the longest common start is a neighbour."""

    def __init__(self) -> None:
        self.values: dict[Key, T] = {}  # oldest first
        self._keys: list[Key] = []

    def put(self, key: Key, value: T) -> None:
        insort(self._keys, key)
        self.values[key] = value

    def pop(self, key: Key) -> T:
        del self._keys[bisect_left(self._keys, key)]
        return self.values.pop(key)

    def closest(self, key: Key) -> tuple[int, T | None]:
        """How many tokens it has in common with the key, and its value."""
        at = bisect_left(self._keys, key)
        near = [other for other in self._keys[max(0, at - 1) : at + 1] if other[0] == key[0]]
        common, best = max(((common_tokens(key[1], other[1]), other) for other in near), default=(0, key))
        return common, self.values[best] if common else None


class Recitals:
    """Holds sequences back from the scheduler until it is their turn. They keep their place in its queue."""

    def __init__(self, scheduler: Scheduler[Sequence]) -> None:
        self._scheduler = scheduler
        self._kept: _Prefixes[Sheet] = _Prefixes()
        self._kept_bytes = 0
        self._leaders: _Prefixes[Recital] = _Prefixes()

    def add(self, job: Job) -> None:
        """The scheduler has just been given the job's sequences."""
        if isinstance(recital := job.sequences[0], Recital):
            for sequence in job.sequences:
                self._scheduler.remove(sequence)
            self._start(recital)

    def record(self, recital: Recital, stop: int, likeliest: NDArray[np.int32], logprobs: NDArray[np.float32]) -> None:
        """A step has computed the recital up to `stop`. The arrays have a row for each position that had logits."""
        job, start = recital.job, recital.logits_from
        recital.logits_from = max(start, stop)
        if recital.sheet:
            recital.sheet.fill(start, likeliest, logprobs)
            if np.isnan(recital.sheet.logprobs[start:stop]).any():
                job.error = BROKEN_LOGITS
        if stop == len(recital.tokens) and job.error is None:
            recital.finished = True
            job.unfinished -= 1
            self._scheduler.remove(recital)
            for answer in job.sequences[1:]:
                self._scheduler.put_back(answer)
            if recital.sheet:
                self._keep(recital.sheet)
            self.retire(job)

    def retire(self, job: Job) -> None:
        """The job's recital, if it has one, has finished or never will."""
        recital = job.sequences[0]
        if not isinstance(recital, Recital) or not recital.sheet:
            return
        if recital.leader:
            del recital.leader.followers[recital]
            recital.leader = None
        if self._leaders.values.get(key := _leader_key(recital, recital.sheet)) is recital:
            self._leaders.pop(key)
        followers, recital.followers = recital.followers, {}
        for follower in followers:
            follower.leader = None
            self._start(follower)

    def _start(self, recital: Recital) -> None:
        if sheet := recital.sheet:
            known, earlier = self._kept.closest(sheet.key)
            coming, leader = self._leaders.closest(key := _leader_key(recital, sheet))
            if leader and coming >= known + _WORTH_WAITING_TOKENS:
                recital.leader, leader.followers[recital] = leader, None
                return
            if earlier:
                recital.logits_from = known - 1
                sheet.fill(0, earlier.likeliest[: known - 1], earlier.logprobs[: known - 1])
            if key not in self._leaders.values:
                self._leaders.put(key, recital)
        self._scheduler.put_back(recital)

    def _keep(self, sheet: Sheet) -> None:
        if sheet.key in self._kept.values:
            self._kept_bytes -= self._kept.pop(sheet.key).size_bytes
        self._kept.put(sheet.key, sheet)
        self._kept_bytes += sheet.size_bytes
        while self._kept_bytes > KEPT_BYTES:
            self._kept_bytes -= self._kept.pop(next(iter(self._kept.values))).size_bytes


def _leader_key(recital: Recital, sheet: Sheet) -> Key:
    """Nobody waits for a job of another priority."""
    return (recital.table.tenant, sheet.alternatives, recital.rank[0]), sheet.key[1]


def common_tokens(first: bytes, second: bytes) -> int:
    ours, theirs = np.frombuffer(first, np.int32), np.frombuffer(second, np.int32)
    size = min(len(ours), len(theirs))
    differences = np.flatnonzero(ours[:size] != theirs[:size])
    return int(differences[0]) if len(differences) else size
