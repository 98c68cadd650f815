"""An event loop on virtual time that runs many processes, each with its own clocks, and can freeze or kill one."""

import asyncio
import contextvars
import heapq
import itertools
import math
import warnings
from collections import deque

EPOCH_S = 1_800_000_000
MOST_STEPS = 2_000_000

_PROCESS = contextvars.ContextVar("process")


class Process:
    """Owns every task and timer that descends from its `context`."""

    def __init__(self, name, rate=1.0, booted_s=0.0, skew_s=0.0):
        self.name = name
        self.rate = rate  # of its monotonic clock
        self.booted_s = booted_s
        self.skew_s = skew_s  # of its wall clock
        self.dead = False
        self.parked = None  # while it is frozen, the steps that fell due
        self.fuse = None  # [steps left, what happens then]
        self.troubled_s = -math.inf  # until when an injected fault last affected it
        self.context = contextvars.Context()
        self.context.run(_PROCESS.set, self)


class Step:
    __slots__ = ("args", "callback", "context")

    def __init__(self, callback, args, context):
        self.callback, self.args, self.context = callback, args, context

    def cancel(self):
        self.callback = self.args = None


class Task(asyncio.Task):
    """Hashed by its number, so that a set of tasks has the same order in every run."""

    def __init__(self, work, number, **options):
        self.number = number
        super().__init__(work, **options)

    def __hash__(self):
        return self.number


class Loop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.now_s = 0.0  # the true time, which only the broker and the checks see
        self.outside = Process("broker")
        self.errors = []
        self._ready = deque()
        self._timers = []
        self._numbers = itertools.count()
        # Held until the end, or the garbage collector would run a dead process's `finally` blocks.
        self._tasks = []
        self._closing = False

    @property
    def process(self):
        return _PROCESS.get(self.outside)

    def time(self):
        process = _PROCESS.get(self.outside)
        return process.booted_s + self.now_s * process.rate

    def wall_ns(self):
        return EPOCH_S * 10**9 + int((self.now_s + self.process.skew_s) * 1e9)

    def call_soon(self, callback, *args, context=None):
        step = Step(callback, args, context or contextvars.copy_context())
        self._ready.append(step)
        return step

    def call_later(self, delay, callback, *args, context=None):
        step = Step(callback, args, context or contextvars.copy_context())
        heapq.heappush(self._timers, (self.now_s + delay / self.process.rate, next(self._numbers), step))
        return step

    def call_at(self, when, callback, *args, context=None):
        return self.call_later(when - self.time(), callback, *args, context=context)

    def after(self, delay_s, callback, *args, process=None):
        """A timer on the true clock. It belongs to no process, unless one is named."""
        step = Step(callback, args, (process or self.outside).context)
        heapq.heappush(self._timers, (self.now_s + delay_s, next(self._numbers), step))
        return step

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        self._tasks.append(Task(coro, next(self._numbers), loop=self, name=name, context=context))
        return self._tasks[-1]

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        if not self._closing:
            self.errors.append((self.process.name, context.get("exception") or RuntimeError(context["message"])))

    def freeze(self, process):
        if process.parked is None:
            process.parked = []

    def thaw(self, process):
        parked, process.parked = process.parked or [], None
        self._ready.extend(parked)

    def run(self, work):
        """Run `work` to its end or until an error, then unwind every task that is left."""
        asyncio._set_running_loop(self)
        try:
            main = self.create_task(work, context=self.outside.context.copy())
            self._run_until(lambda: main.done() or self.errors)
            return main.result() if main.done() else None
        finally:
            self._unwind()
            asyncio._set_running_loop(None)

    def _run_until(self, finished):
        ready, timers = self._ready, self._timers
        for _ in range(MOST_STEPS):
            if ready:
                step = ready.popleft()
            elif finished():
                return
            else:
                due_s, _, step = heapq.heappop(timers)
                if due_s > self.now_s:
                    self.now_s = due_s
            if step.callback is None:
                continue
            process = step.context[_PROCESS]
            if process.dead:
                continue
            if process.parked is not None:
                process.parked.append(step)
                continue
            try:
                step.context.run(step.callback, *step.args)
            except Exception as error:
                self.errors.append((process.name, error))
            if process.fuse:
                process.fuse[0] -= 1
                if process.fuse[0] < 0:
                    self.outside.context.run(process.fuse.pop())
                    process.fuse = None
        self.errors.append(("the farm", RuntimeError(f"It is still busy after {MOST_STEPS:,} steps.")))

    def _unwind(self):
        self._closing = True
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # as any crash leaves some
            self._end_tasks()

    def _end_tasks(self):
        for task in self._tasks:
            task._log_destroy_pending = False
            work = task.get_coro()
            # A clean-up that awaits is interrupted again, until the coroutine has ended.
            while work.cr_frame is not None:
                try:
                    self.outside.context.run(work.throw, asyncio.CancelledError())
                except (asyncio.CancelledError, Exception):
                    break
