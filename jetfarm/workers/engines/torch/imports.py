"""Jobs that wait for their prompt's pages from a prefill worker. Policy only: no tensors, I/O or clock.

Pages that arrive go into the prefix cache, and the job is then scheduled like any other. So it computes whatever did
not come, and its choices, its draft model and later jobs need know nothing of the hand-over.
"""

import threading
from collections.abc import Callable, Mapping
from itertools import takewhile

from jetfarm.workers.engines.interface import Missing
from jetfarm.workers.engines.torch.job import Job
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, PagePool, PageTable
from jetfarm.workers.engines.torch.recitals import common_tokens
from jetfarm.workers.engines.torch.scheduler import URGENT

FEWEST_TOKENS = 32  # a job that lacks fewer computes them
NOTHING = Missing(())


class Import:
    def __init__(self, job: Job) -> None:
        first = job.sequences[0]  # the others share what it has
        self.job = job
        self.shareable = first.tokens[: first.logits_from]
        self.tokens = self.shareable[: _whole(len(self.shareable))]
        self.table = PageTable(first.table.tenant)  # while pieces may come, it has a page for every token
        self.lock = threading.Lock()  # held to write to those pages, and to give them up
        self.stored = 0  # tokens whose keys and values are in them
        self.asked = False
        self.leader: Import | None = None  # an earlier one that starts alike, which it waits for
        self.shared = 0  # tokens in common with that
        self.lacked = 0  # the free pages that it wanted, when there were too few


class Imports:
    def __init__(self, pool: PagePool, jobs: Mapping[int, Job], queue: Callable[[Job], None]) -> None:
        """`jobs` are all of the engine's, oldest first, and `queue` gives one to the scheduler."""
        self.waiting: dict[int, Import] = {}  # oldest first
        self.ask: Callable[[int, Missing], None] = lambda request_id, missing: None
        self._pool = pool
        self._jobs = jobs
        self._queue = queue
        self._queued: dict[int, Import] = {}  # they hold their pages until they are admitted

    def add(self, job: Job) -> None:
        new = Import(job)
        own = new.shareable.tobytes()
        for other in (*self._queued.values(), *self.waiting.values()):
            if other.table.tenant == new.table.tenant and other.job.priority <= job.priority:
                shared = common_tokens(own, other.job.sequences[0].tokens.tobytes())
                if shared > new.shared:
                    new.leader, new.shared = other, shared
        self.waiting[job.id] = new
        self._try(new)

    def publish(self, request_id: int) -> None:
        """More of it has been stored, which others may now share."""
        if each := self.waiting.get(request_id):
            self._pool.publish(each.table, each.tokens, each.stored)
            for follower in [other for other in self.waiting.values() if other.leader is each]:
                self._try(follower)

    def proceed(self, request_id: int) -> None:
        if (each := self.waiting.get(request_id)) and each.asked:
            self._release(each)
            self._try_all()

    def advance(self) -> None:
        """After a step."""
        for request_id, each in list(self._queued.items()):
            if each.job.sequences[0].found_cached is not None:
                self._close(self._queued.pop(request_id))

    def drop(self, request_id: int) -> None:
        """Any job has ended."""
        if each := self.waiting.pop(request_id, None) or self._queued.pop(request_id, None):
            self._close(each)
            for other in self.waiting.values():
                if other.leader is each:
                    other.leader, other.shared = None, 0
        if self.waiting:
            self._try_all()

    def reclaim(self, priority: int) -> bool:
        """The job goes on waiting, until its worker finds that no piece can be stored."""
        everyone = (*self._queued.values(), *self.waiting.values())
        holders = [each for each in everyone if each.table.pages and each.job.priority >= priority]
        if holders:
            self._close(max(reversed(holders), key=lambda each: each.job.priority))
        return bool(holders)

    def _try_all(self) -> None:
        last_priority = self._last_priority()
        for each in list(self.waiting.values()):
            if not (each.asked or (each.lacked > self._pool.available and self._may_wait(each.job, last_priority))):
                self._try(each)

    def _last_priority(self) -> int:
        return max((job.priority for job in self._jobs.values()), default=URGENT)

    def _may_wait(self, job: Job, last_priority: int) -> bool:
        """For room, as it would in the scheduler: only for older jobs, and not if it could preempt another."""
        return job.priority == last_priority and next(iter(self._jobs)) != job.id

    def _try(self, new: Import) -> None:
        """Ask for what it lacks, schedule it without, or leave it for later."""
        pool, job, table, leader = self._pool, new.job, new.table, new.leader
        if leader and leader.job.id in self.waiting:
            wanted = min(_whole(new.shared), len(leader.tokens))
            if pool.cached(table.tenant, new.tokens, wanted) < wanted:
                return
        new.leader = None
        # As if its leader had been computed here. What comes of its own hand-over does not count.
        cached = max(pool.cached(table.tenant, new.shareable, len(new.shareable)), new.shared, self._coming(new))
        if len(new.tokens) - cached >= FEWEST_TOKENS:
            pool.follow(table, new.tokens)
            new.stored = len(table.pages) * PAGE_TOKENS
            spare = pool.size // 16 if pool.held > len(table.pages) else 0  # for running sequences to grow into
            new.lacked = (len(new.tokens) - new.stored) // PAGE_TOKENS + spare
            if new.lacked <= pool.available:
                pool.grow(table, len(new.tokens))
                new.asked, job.found_cached = True, cached
                self.ask(job.id, Missing(new.tokens, new.stored))
                return
            self._close(new)
            if self._may_wait(job, self._last_priority()):
                return
        if new.shared:
            job.found_cached = cached
        self.ask(job.id, NOTHING)
        self._release(new)

    def _coming(self, new: Import) -> int:
        """How much of it is in a prompt that this engine computes first. With no split, it would share that."""
        own, most = new.shareable.tobytes(), 0
        for other in takewhile(lambda other: other is not new.job, self._jobs.values()):
            first = other.sequences[0]
            ahead = other.priority <= new.job.priority and other.id not in self.waiting
            if ahead and first.table.tenant == new.table.tenant and first.computed < len(first.tokens) - 1:
                most = max(most, common_tokens(own, first.tokens.tobytes()))
        return most

    def _release(self, each: Import) -> None:
        del self.waiting[each.job.id]
        self._close(each)
        if each.asked:
            each.asked = False  # so that no late piece is written
            self._pool.follow(each.table, each.tokens)
            self._queued[each.job.id] = each
        self._queue(each.job)

    def _close(self, each: Import) -> None:
        with each.lock:
            self._pool.close(each.table, each.tokens, each.stored)
            each.stored = 0


def _whole(tokens: int) -> int:
    return tokens - tokens % PAGE_TOKENS
