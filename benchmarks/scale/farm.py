"""The production planner and scaler between a modelled queue and modelled workers, a second at a time.

They get what a dispatcher gets: the queue's length, the jobs at its front with no word of their answers' lengths, and
leases. Their settings are the defaults, so they must measure the workers' speed and start-up time.
"""

import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass

from benchmarks.scale.load import Job
from jetfarm.config import Config
from jetfarm.dispatcher.entry import Entry
from jetfarm.dispatcher.measure import OPEN_ENDED_TOKENS, PROMPT_TOKENS_A_STEP, Size
from jetfarm.dispatcher.planner import Planner
from jetfarm.dispatcher.scaling.scaler import Scaler
from jetfarm.protocol.fleet import Lease, Receipt, Ticket
from jetfarm.protocol.subjects import Lane

LANE = Lane("standard", "model", "tenant")
DEADLINE_S = 900.0
START_S = 120.0
FULL_RUN_S = 15.0  # that the mean job takes on a full worker, which sets its slots
HALF_SPEED_FILL = 0.25  # a batch that is less full makes less of the card
KV_TOKENS = 10**9  # slots bind first


def work_of(job: Job) -> float:
    """In generated tokens."""
    return job.prompt_tokens / PROMPT_TOKENS_A_STEP + job.answer_tokens


@dataclass(frozen=True)
class Outcome:
    worker_hours: float
    late: int
    p95_wait_s: float  # from a job's arrival until the worker that finishes it has it
    slowest_s: float  # from arrival to end
    most_workers: int
    starts: int


class _Worker:
    """Its jobs share its speed equally."""

    def __init__(self, name: str, speed: float, slots: int, ready_s: float) -> None:
        self.name, self.ready_s, self.leaving_s = name, ready_s, math.inf
        self.held: dict[int, Job] = {}
        self._speed, self._slots = speed, slots
        self._ends: list[tuple[float, int]] = []  # by the progress at which each is done
        self._ended: dict[int, int] = {}
        self._progress = self._tokens = self._density = self._busy_s = 0.0
        self._serial = 0

    def take(self, seq: int, job: Job) -> None:
        self.held[seq] = job
        self._density += (job.prompt_tokens + job.answer_tokens) / work_of(job)
        heapq.heappush(self._ends, (self._progress + work_of(job), seq))

    def run_a_second(self) -> list[int]:
        left_s, self._ended = 1.0, {}
        while self._ends and left_s > 0:
            fill = len(self.held) / self._slots
            each = self._speed * (1 + HALF_SPEED_FILL) * fill / (fill + HALF_SPEED_FILL) / len(self.held)
            needed_s = (self._ends[0][0] - self._progress) / each
            seconds = min(needed_s, left_s)
            self._progress += each * seconds
            self._tokens += each * seconds * self._density
            self._busy_s += seconds
            if needed_s <= left_s:
                job = self.held.pop(seq := heapq.heappop(self._ends)[1])
                self._ended[seq] = job.prompt_tokens + job.answer_tokens
                self._density -= self._ended[seq] / work_of(job)
            left_s -= seconds
        return list(self._ended)

    def lease(self, *, stopped: bool = False) -> Lease:
        self._serial += 1
        serving = self.leaving_s == math.inf
        return Lease(
            worker=self.name,
            model=LANE.model,
            serial=self._serial,
            epoch=0,
            ttl_s=5,
            state="stopped" if stopped else "serving" if serving else "draining",
            kinds=("chat",),
            context_tokens=131_072,
            slots=self._slots,
            kv_tokens=KV_TOKENS,
            free_slots=(self._slots - len(self.held)) * serving,
            free_tokens=KV_TOKENS * serving,
            held=list(self.held),
            ended=self._ended,
            running=len(self.held),
            start_s=START_S,
            decode_tokens=int(self._tokens),
            busy_s=self._busy_s,
        )


class Farm:
    def __init__(self, jobs: list[Job], speed: float, fixed: int | None) -> None:
        """A `fixed` fleet is up from the first second for free. Otherwise the farm begins asleep."""
        self._jobs, self._speed, self._fixed = jobs, speed, fixed
        self._slots = max(round(speed * FULL_RUN_S / (sum(map(work_of, jobs)) / len(jobs))), 1)
        self._config = Config()
        self._planner = Planner(self._config, "dispatcher")
        self._scaler = Scaler(self._config, self._planner)
        self._names = map(str, itertools.count())
        self._workers = {
            name: _Worker(name, speed, self._slots, 0) for name in itertools.islice(self._names, fixed or 0)
        }
        self._queue: deque[int] = deque()
        self._waits_s = [0.0] * len(jobs)
        self._took_s: list[float] = []
        self._came = self._starts = 0

    def run(self) -> Outcome:
        """Every worker is paid for from when it is asked for until it has drained, or the last job has ended."""
        now_s = paid_s = most = 0
        while len(self._took_s) < len(self._jobs):
            while self._came < len(self._jobs) and self._jobs[self._came].at_s <= now_s:
                self._queue.append(self._came)
                self._came += 1
            self._dispatch(now_s)
            if self._fixed is None:
                self._follow(now_s)
            now_s, paid_s, most = now_s + 1, paid_s + len(self._workers), max(most, len(self._workers))
            self._work(now_s)
        late = sum(seconds > DEADLINE_S for seconds in self._took_s)
        p95_s = sorted(self._waits_s)[len(self._jobs) * 95 // 100]
        return Outcome(paid_s / 3600, late, p95_s, max(self._took_s), most, self._starts)

    def _dispatch(self, now_s: float) -> None:
        planner = self._planner
        planner.tick(now_s, now_s)
        for _ in range(min(planner.room(LANE, 0), len(self._queue))):
            planner.add(self._entry(self._queue.popleft()))
        while batches := planner.plan(now_s) or planner.plan(planner.next_due_s() or now_s):
            for name, batch in batches:
                for ticket in batch.tickets:
                    self._workers[name].take(ticket.seq, job := self._jobs[ticket.seq - 1])
                    self._waits_s[ticket.seq - 1] = now_s - job.at_s
                planner.answered(name, batch, Receipt(True, self._workers[name].lease()), now_s)

    def _entry(self, index: int) -> Entry:
        job = self._jobs[index]
        ticket = Ticket(
            key=str(index),
            id="",
            run="",
            tenant=LANE.tenant,
            model=LANE.model,
            priority=LANE.priority,
            kind="chat",
            deadline=job.at_s + DEADLINE_S,
            seq=index + 1,
            queued_ns=int(job.at_s * 1e9),
            ack_subject="",
        )
        return Entry(ticket, LANE, Size((), job.prompt_tokens, OPEN_ENDED_TOKENS, 1))

    def _follow(self, now_s: float) -> None:
        self._scaler.look({LANE: self._came - len(self._took_s)}, lambda _: True, now_s, now_s, paused=False)
        staying = [worker for worker in self._workers.values() if worker.leaving_s == math.inf]
        for scale in self._scaler.own():
            for worker in staying[scale.desired :]:
                worker.leaving_s = now_s
            for name in itertools.islice(self._names, max(scale.desired - len(staying), 0)):
                self._workers[name] = _Worker(name, self._speed, self._slots, now_s + START_S)
                self._starts += 1

    def _work(self, now_s: float) -> None:
        for worker in list(self._workers.values()):
            self._took_s += [now_s - self._jobs[seq - 1].at_s for seq in worker.run_a_second()]
            draining_s = now_s - worker.leaving_s
            stopped = draining_s >= (self._config.worker.drain_s if worker.held else 0)
            if now_s >= worker.ready_s:
                self._planner.hear(worker.lease(stopped=stopped), now_s)
            if stopped:
                del self._workers[worker.name]
        returned, self._planner.returned = self._planner.returned, []  # what a drain cut short begins again
        self._queue.extendleft(entry.ticket.seq - 1 for entry in returned)
