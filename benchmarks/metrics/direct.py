"""The CPU time of everything that the roles record for one job, with no farm around it to add noise."""

import time

from benchmarks.load.jobs import MODEL, Shape, answer
from jetfarm.config import Config
from jetfarm.db import figures as ledger_figures
from jetfarm.db.bills import bill_of
from jetfarm.dispatcher import figures as dispatcher_figures
from jetfarm.dispatcher.planner import Planner
from jetfarm.protocol.fleet import Batch, Ticket
from jetfarm.protocol.results import Chunk
from jetfarm.protocol.transcript import Ending, Meter, Transcript
from jetfarm.workers import figures as worker_figures
from jetfarm.workers.engines.interface import Output

BATCH_JOBS = 16  # a loaded farm's batches are larger, and so cheaper for each job
BATCHES = 1000
TRIES = 7


def recording_us(shape: Shape) -> float:
    """The median of several tries."""
    config = Config()
    ticket = Ticket(
        key="0", id="0", run="", tenant="default", model=MODEL, priority="standard", seq=1, queued_ns=1, ack_subject=""
    )
    output = Output(0, [Chunk(0, 0, *answer(shape.answer), "stop")], done=True, prompt_tokens=shape.prompt)
    transcript = Transcript()
    transcript.meter = Meter(shape.prompt, completion_tokens=shape.answer, served_model=MODEL)
    new = [bill_of("0", transcript.result(ticket, Ending("ok"), 10**9))] * BATCH_JOBS
    batch = Batch(id="0", epoch=0, tickets=[ticket] * BATCH_JOBS)
    dispatcher = dispatcher_figures.Figures(Planner(config, "0"), lambda _: True)
    worker, ledger = worker_figures.Figures(MODEL, config.tenants), ledger_figures.Figures(config)

    def once() -> float:
        began_s = time.process_time()
        for _ in range(BATCHES):
            dispatcher.note_batch(MODEL, batch, config.dispatcher.batch_tokens)
            now_ns = time.time_ns()
            for each in batch.tickets:
                worker.note_taken(each, watch := worker_figures.Stopwatch(time.time_ns()))
                worker.note_output(each, watch, output, now_ns + 10**9)
            ledger.note(new)
        return (time.process_time() - began_s) / (BATCHES * BATCH_JOBS) * 1e6

    return sorted(once() for _ in range(TRIES))[TRIES // 2]
