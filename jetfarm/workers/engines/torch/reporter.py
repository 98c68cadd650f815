"""Turns the stepping thread's reports into outputs, on a thread of its own, while the next step computes."""

import logging
import queue
import threading
import time

from jetfarm.workers.engines.interface import EngineFailed
from jetfarm.workers.engines.outbox import Outbox
from jetfarm.workers.engines.torch.job import Report
from jetfarm.workers.engines.torch.scheduler import URGENT

log = logging.getLogger(__name__)

# A step opens with Python and small torch calls, any of which would lose the GIL to this thread and then to the event
# loop. After this long it is in its arithmetic, and needs none.
_OPENING_S = 0.003


class Reporter:
    """A job's outputs keep their order. What waits here is bounded by the jobs that the engine holds."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._queue: queue.SimpleQueue[tuple[float, list[Report]] | EngineFailed] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="jetfarm-reports", daemon=True)

    def put(self, reports: list[Report], stepping: bool) -> None:
        """`stepping` says that another step follows. An urgent job waits for no other thread."""
        others = [report for report in reports if report.job.priority != URGENT]
        if len(others) < len(reports):
            self._write([report for report in reports if report.job.priority == URGENT])
        if others:
            self._queue.put((time.monotonic() + stepping * _OPENING_S, others))

    def stop(self, failure: EngineFailed) -> None:
        """Fail the outbox, behind the reports that came before."""
        self._queue.put(failure)

    def _run(self) -> None:
        try:
            while not isinstance(message := self._queue.get(), EngineFailed):
                due_s, reports = message
                if (wait_s := due_s - time.monotonic()) > 0:
                    time.sleep(wait_s)
                self._write(reports)
        except Exception as error:
            log.exception("The engine failed")
            message = EngineFailed(f"The engine failed: {error!r}. Restart the worker.")
        self._outbox.fail(message)

    def _write(self, reports: list[Report]) -> None:
        self._outbox.put([output for output in map(Report.write, reports) if output.done or output.chunks])
