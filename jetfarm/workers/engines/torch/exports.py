"""Prompts that are computed for a decode worker. Policy only: no tensors, I/O or clock.

Each is scheduled like any prompt, and holds its pages as they appear in the prefix cache, until it is dropped.
"""

from collections.abc import Callable

from jetfarm.protocol.bodies import CompletionBody
from jetfarm.workers.engines.interface import Output, Request
from jetfarm.workers.engines.splitting import PrefillRequest
from jetfarm.workers.engines.torch.job import Job
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS, PagePool, PageTable
from jetfarm.workers.engines.torch.recitals import Recital


class Export(Job):
    """Another thread may read the first `ready` tokens' pages. What it read is sound if there is then no `failure`."""

    def __init__(self, prefill: PrefillRequest, changed: Callable[[], None]) -> None:
        request = Request(prefill.id, prefill.tenant, prefill.priority, CompletionBody(prompt=""))
        super().__init__(request, 0, 0)
        recital = Recital(self, request, list(prefill.missing.tokens), None)
        self.sequences, self.unfinished = [recital], 1
        self.tokens = recital.tokens
        self.table = PageTable(prefill.tenant)
        self.ready = 0
        self.failure = ""
        self.changed = changed

    def _add_answer(self, output: Output, lengths: list[int]) -> None:
        """Its answer is its pages."""


class Exports:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._all: dict[int, Export] = {}  # oldest first

    def add(self, export: Export) -> bool:
        """Whether any of it has yet to be computed."""
        self._all[export.id] = export
        self._follow(export)
        return export.ready < len(export.tokens)

    def advance(self) -> None:
        """After a step."""
        for export in self._all.values():
            # One that waits for its turn holds no more, since those ahead of it need the room.
            begun = not export.unfinished or export.sequences[0].computed
            if begun and export.ready < len(export.tokens) and not export.failure:
                self._follow(export)

    def drop(self, export: Export) -> None:
        del self._all[export.id]
        self._fail(export, "The prompt was dropped.")

    def reclaim(self, priority: int) -> bool:
        holders = [each for each in self._all.values() if each.table.pages and each.priority >= priority]
        if holders:
            self._fail(max(reversed(holders), key=lambda each: each.priority), "Its KV cache is full.")
        return bool(holders)

    def _follow(self, export: Export) -> None:
        self._pool.follow(export.table, export.tokens)
        ready = len(export.table.pages) * PAGE_TOKENS
        if ready < len(export.tokens) and not export.unfinished:  # it ended beside a suspended twin
            self._fail(export, "Some pages did not stay in its cache.")
        elif ready > export.ready:
            export.ready = ready
            export.changed()

    def _fail(self, export: Export, failure: str) -> None:
        export.failure = failure
        self._pool.close(export.table, export.tokens, 0)
        export.changed()
