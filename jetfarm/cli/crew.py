"""The workers of one model under `jetfarm up --max-workers`, which come and go as its dispatcher wishes."""

import signal
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from jetfarm.cli.lineup import Launch
from jetfarm.cli.processes import Child
from jetfarm.config import Config
from jetfarm.config.scaling import scaling_of
from jetfarm.config.settings import key_text
from jetfarm.errors import BadInput


@dataclass(frozen=True)
class Span:
    first: int  # how many it starts with
    most: int


def span_of(config: Config, model: str, workers: int | None, max_workers: int) -> Span:
    settings = scaling_of(config, model)
    least, most = settings.min_workers, min(max_workers, settings.max_workers)
    if workers is not None and workers > max_workers:
        raise BadInput(f"--workers {workers} is above --max-workers {max_workers}.")
    if least is not None and least > max_workers:
        own = config.models[model].scaling if model in config.models else None
        key = ("models", model, "scaling") if own and own.min_workers is not None else ("scaling",)
        raise BadInput(f"{key_text((*key, 'min_workers'))} is {least}, which is above --max-workers {max_workers}.")
    listed = config.models[model].workers if model in config.models else None
    first = next(count for count in (workers, listed, least, 1) if count is not None)
    return Span(min(max(first, least or 0), most), most)


def wanted(config: Config, model: str, span: Span, desired: int, unix_s: float) -> int:
    """The schedule counts here too, since a dispatcher has no figure for an unlisted model before its first job."""
    settings = scaling_of(config, model)
    least = span.first if settings.min_workers is None else settings.min_workers
    return min(max(desired, least, settings.scheduled(unix_s)), span.most, settings.max_workers)


class Crew:
    """Each worker has a place of its own, with its cores or cards, which is free again once its process has ended."""

    def __init__(self, span: Span, launches: Sequence[Launch]) -> None:
        self.span = span
        self.launches = launches
        self.workers: dict[int, Child] = {}  # by place
        self.leaving: dict[Child, float] = {}  # with when each is killed

    @property
    def staying(self) -> dict[int, Child]:
        return {place: worker for place, worker in self.workers.items() if worker not in self.leaving}

    def clear_up(self, now_s: float) -> list[Child]:
        """Returns the workers that have left."""
        gone = [worker for worker in self.leaving if worker.fate]
        self.workers = {place: worker for place, worker in self.workers.items() if worker not in gone}
        for worker, kill_s in list(self.leaving.items()):
            if worker in gone:
                del self.leaving[worker]
            elif now_s >= kill_s:
                worker.process.kill()
        return gone

    def shrink(self, count: int, running: Callable[[Child], int | None], kill_s: float) -> list[Child]:
        """Those with no lease go first, then the least busy. One whose settings are wrong keeps its place."""
        able = [worker for worker in reversed(self.staying.values()) if not worker.retired]
        able.sort(key=lambda worker: -1 if (jobs := running(worker)) is None else jobs)
        for worker in (going := able[: max(len(able) - count, 0)]):
            self.leaving[worker] = kill_s
            worker.process.send_signal(signal.SIGTERM)
        return going

    def vacancy(self, count: int, unsettled: Collection[Launch]) -> int | None:
        """The place in which to start a worker now. None joins one that is down: it would most likely fail alike.

        Engines size themselves by the free memory, so none loads on a card on which another is `unsettled`.
        """
        staying = self.staying.values()
        if len(staying) >= count or any(worker.fate for worker in staying):
            return None
        busy = {gpu for launch in unsettled for gpu in launch.gpus}
        free = (place for place, launch in enumerate(self.launches) if busy.isdisjoint(launch.gpus))
        return next((place for place in free if place not in self.workers), None)
