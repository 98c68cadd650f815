"""Our additions to vLLM's scheduler. They run in its engine-core process.

vLLM's priority policy only orders the waiting: it preempts when a running sequence needs a block, never to admit one.
And it reads its prefix cache for the whole of a prompt or for none, where scoring needs it for the context alone.
"""

import itertools
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from jetfarm.workers.engines.vllm.guidance import Grammars
from jetfarm.workers.engines.vllm.jobs import CONTEXT_TOKENS

INTERACTIVE = 0


class FarmScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.structured_output_manager._create_grammar = Grammars(self.structured_output_manager).create

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self.waiting and self.waiting.peek_request().priority == INTERACTIVE:
            self._make_room()
        self.running.sort(key=lambda request: request.priority != INTERACTIVE)  # tokens are dealt in this order
        return super().schedule(*args, **kwargs)

    def _make_room(self) -> None:
        """Give the waiting interactive sequences this step's tokens, and preempt until they have slots and blocks.

        What a victim has computed stays in the prefix cache for as long as there is room.
        """
        victims = sorted(
            (request for request in self.running if request.priority > INTERACTIVE),
            key=lambda request: (request.priority, request.arrival_time),
        )
        if not victims:
            return
        urgent = list(itertools.takewhile(lambda request: request.priority == INTERACTIVE, self.waiting))
        # Running sequences are served first, so a long prompt would take every token of many steps. It sits this out.
        for request in victims:
            if request.is_prefill_chunk:
                request.next_decode_eligible_step = self.current_step + 2
        victims = list(filter(self._request_blocks_can_be_freed, victims))  # a KV connector may still be writing
        blocks = 0
        for slots, request in enumerate(urgent, 1):
            blocks += self._blocks_wanted(request)
            while victims and (len(self.running) + slots > self.max_num_active_reqs or self._free_blocks_now < blocks):
                self._evict(victims.pop())
            if not victims:
                return

    @property
    def _free_blocks_now(self) -> int:
        return int(self.kv_cache_manager.block_pool.get_num_free_blocks())

    def _blocks_wanted(self, request: Any) -> int:
        groups = self._get_local_prefix_cache_hit(request)[0].blocks
        in_use = sum(block.ref_cnt > 0 for group in groups for block in group)  # shared, so they cost nothing
        return int(len(groups) * (request.num_tokens // self.block_size + 1) - in_use)

    def _evict(self, request: Any) -> None:
        self.running.remove(request)
        self._preempt_request(request, time.monotonic())
        # It may be admitted again in this very step, and the model runner must then be sent all of its tokens.
        self.prev_step_scheduled_req_ids.discard(request.request_id)

    def _get_local_prefix_cache_hit(self, request: Any) -> Any:
        """A cached position has no logits, so a score's hit stops short of the last token of its context."""
        marks = request.sampling_params and request.sampling_params.extra_args
        if marks and CONTEXT_TOKENS in marks:
            request = _Shortened(request, marks[CONTEXT_TOKENS])
        return super()._get_local_prefix_cache_hit(request)


class AsyncFarmScheduler(FarmScheduler, AsyncScheduler):  # type: ignore[misc]
    """For when vLLM schedules one step while it runs another, as it does on a GPU."""


class _Shortened:
    """A request that seems to end early. vLLM always computes a request's last token."""

    def __init__(self, request: Any, num_tokens: int) -> None:
        self._request = request
        self.num_tokens = num_tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)
