"""What one lane holds, in tokens and by when they are due, although the dispatcher sees only its front."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jetfarm.dispatcher.entry import Entry

UNSEEN_JOB_TOKENS = 1000.0  # until any job of the lane has been seen
MEMORY_JOBS = 500
DEADLINE_SHARE = 0.85  # of a job's time, by which it should be done; the rest is for what the estimates miss
MARK_S = 5.0
MOST_MARKS = 256
LONGEST_SKEW_S = 5.0  # between a job's end in a lease and its leaving JOBS


class Due(NamedTuple):
    in_s: float  # below 0 if it is late
    tokens: float


class Mean:
    """A ratio of two sums, in which older terms fade."""

    def __init__(self, first_guess: float) -> None:
        self.value = first_guess
        self._above = self._below = 0.0

    def add(self, above: float, below: float = 1.0) -> None:
        self._above += above - self._above / MEMORY_JOBS
        self._below += below - self._below / MEMORY_JOBS
        self.value = self._above / self._below


def _estimate(entry: Entry) -> int:
    return entry.size.prompt_tokens + entry.size.answer_tokens


class Backlog:
    def __init__(self) -> None:
        self.stored = 0
        self.active_s = 0.0
        self._ended = 0  # since the last count
        self._owed = 0  # jobs that left JOBS before their end was heard of
        self._owed_s = 0.0
        self._marks: deque[tuple[float, int]] = deque()  # when the stored jobs came, oldest first
        self._marked = 0
        self._estimate = Mean(UNSEEN_JOB_TOKENS)
        self._real_share = Mean(1.0)  # of an estimate, which takes `max_tokens` at its word and knows of no cache
        self._running_s = Mean(0.0)
        self._time_given_s: float | None = None  # by the deadline of the newest job seen
        self._seen_seq = 0

    @property
    def job_tokens(self) -> float:
        return self._estimate.value * self._real_share.value

    def allowance_s(self, wait_s: float) -> float:
        """How long a job that came now could wait for a worker."""
        return self._allowance_s(self._time_given_s, wait_s)

    def note_end(self, entry: Entry | None = None, tokens: int = 0, running_s: float = 0.0) -> None:
        self._ended += 1
        if entry and tokens and _estimate(entry):
            self._see(entry)
            self._real_share.add(tokens, _estimate(entry))
            self._running_s.add(running_s)

    def count(self, stored: int, held: Sequence[Entry], unix_s: float) -> int:
        """Returns how many jobs have come since the last count. JOBS tells only how many it holds."""
        for entry in sorted((e for e in held if e.ticket.seq > self._seen_seq), key=lambda e: e.ticket.seq):
            self._see(entry)
        if stored or self._ended:
            self.active_s = unix_s
        if not self._owed or unix_s - self._owed_s > LONGEST_SKEW_S:
            self._owed, self._owed_s = 0, unix_s
        change = stored - self.stored + self._ended - self._owed
        came, self._owed = max(change, 0), max(-change, 0)
        self.stored, self._ended = stored, 0
        self._mark(max(came, stored - self._marked), unix_s)
        return came

    def running_tokens(self, running: Sequence[Entry]) -> float:
        """On average they are half done."""
        return sum(map(_estimate, running)) * self._real_share.value / 2

    def dues(self, waiting: Sequence[Entry], unseen: int, wait_s: float, unix_s: float) -> Iterator[Due]:
        """The `unseen` jobs are the newest, and are taken to be like the last ones seen."""
        seen: defaultdict[tuple[int, float | None], int] = defaultdict(int)  # by the second, which is much quicker
        for entry in waiting:
            ticket, size = entry.ticket, entry.size
            seen[ticket.queued_ns // 10**9, ticket.deadline and ticket.deadline // 1] += (
                size.prompt_tokens + size.answer_tokens
            )
        for (queued_s, deadline), tokens in seen.items():
            allowance_s = self._allowance_s(None if deadline is None else deadline - queued_s, wait_s)
            yield Due(queued_s + allowance_s - unix_s, tokens * self._real_share.value)
        common = waiting[0].ticket.deadline if len(waiting) > 1 else None  # as when a whole run has one
        if any(entry.ticket.deadline != common for entry in waiting):
            common = None
        newest_s = max((queued_s for queued_s, _ in seen), default=unix_s)
        for index, (came_s, jobs) in enumerate(reversed(self._marks), 1):
            if unseen <= 0:
                break
            if index == len(self._marks):  # they may have been there long before this dispatcher looked
                came_s = min(came_s, newest_s)
            allowance_s = self._allowance_s(self._time_given_s if common is None else common - came_s, wait_s)
            yield Due(came_s + allowance_s - unix_s, min(jobs, unseen) * self.job_tokens)
            unseen -= jobs

    def _allowance_s(self, time_given_s: float | None, wait_s: float) -> float:
        return wait_s if time_given_s is None else time_given_s * DEADLINE_SHARE - self._running_s.value

    def _see(self, entry: Entry) -> None:
        ticket = entry.ticket
        if ticket.seq > self._seen_seq and _estimate(entry):  # one inherited from another dispatcher has no size
            self._seen_seq = ticket.seq
            self._estimate.add(_estimate(entry))
            self._time_given_s = None if ticket.deadline is None else ticket.deadline - ticket.queued_ns / 1e9

    def _mark(self, jobs: int, unix_s: float) -> None:
        marks = self._marks
        if jobs:
            self._marked += jobs
            came_s, earlier = marks.pop() if marks and unix_s - marks[-1][0] < MARK_S else (unix_s, 0)
            marks.append((came_s, earlier + jobs))
        while marks and self._marked - marks[0][1] >= self.stored:
            self._marked -= marks.popleft()[1]
        if len(marks) > MOST_MARKS:  # neighbours merge, under the earlier time
            pairs = [list(marks)[index : index + 2] for index in range(0, len(marks), 2)]
            self._marks = deque((pair[0][0], sum(jobs for _, jobs in pair)) for pair in pairs)
