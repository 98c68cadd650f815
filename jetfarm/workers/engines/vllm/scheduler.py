"""Our additions to vLLM's scheduler. They run in its engine-core process.

vLLM's priority policy only orders the waiting: it preempts when a running sequence needs a block, never to admit one.
And it reads its prefix cache for the whole of a prompt or for none, where scoring needs it for the context alone.
It also trusts a KV connector's pages however late they come, and loads a shared prefix once for each prompt.
"""

import itertools
import math
import time
from typing import Any

from vllm import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from jetfarm.workers.engines.vllm.guidance import Grammars
from jetfarm.workers.engines.vllm.jobs import CONTEXT_TOKENS, EXPIRES_AT

INTERACTIVE = 0


class FarmScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.structured_output_manager._create_grammar = Grammars(self.structured_output_manager).create
        if self.connector and self.vllm_config.kv_transfer_config.kv_role == "kv_consumer":
            self._connector_match = self.connector.get_num_new_matched_tokens
            self.connector.get_num_new_matched_tokens = self._match
            # The worker can call only the core's own methods.
            EngineCore.jetfarm_held_tokens, EngineCore.jetfarm_withdraw = _held_tokens, _withdraw

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if any(queue and queue.peek_request().priority == INTERACTIVE for queue in self._queues):
            self._make_room()
        self.running.sort(key=lambda request: request.priority != INTERACTIVE)  # tokens are dealt in this order
        return super().schedule(*args, **kwargs)

    @property
    def _queues(self) -> tuple[Any, Any]:
        """The first has the sequences whose pages are being loaded, or have been. They have blocks, but no slot."""
        return self.kv_holding_waiting, self.waiting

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
        urgent = [
            request
            for queue in self._queues
            for request in itertools.takewhile(lambda request: request.priority == INTERACTIVE, queue)
            if request.status != RequestStatus.WAITING_FOR_REMOTE_KVS
            or request.request_id in self.finished_recving_kv_req_ids
        ]
        if not urgent:
            return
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
        if request.num_computed_tokens:
            return int((request.num_tokens - request.num_computed_tokens) // self.block_size + 1)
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

    def _match(self, request: Any, held_tokens: int) -> Any:
        """A sequence waits while another loads its next block, and then has a cache hit, as it would with no split."""
        at = (held_tokens + self.block_size) // self.hash_block_size - 1
        if wanted := request.block_hashes[at : at + 1]:
            for other in self._inflight_prefills:
                loads = other.status == RequestStatus.WAITING_FOR_REMOTE_KVS and other.num_computed_tokens > held_tokens
                if loads and other.block_hashes[at : at + 1] == wanted:
                    return None, False
        return self._connector_match(request, held_tokens)

    def _update_waiting_for_remote_kv(self, request: Any) -> None:
        """NIXL reads the prefill worker's memory, where another prompt's pages may lie once the offer has expired."""
        marks = request.sampling_params.extra_args if request.sampling_params else None
        if marks and marks.get(EXPIRES_AT, math.inf) < time.time():
            request.num_computed_tokens = 0
            self.failed_recving_kv_req_ids.add(request.request_id)
        super()._update_waiting_for_remote_kv(request)


def _held_tokens(core: Any, tokens: list[int], salt: str) -> int:
    """How many of a prompt's tokens the prefix cache has."""
    probe = Request("", tokens, SamplingParams(), None, cache_salt=salt, block_hasher=core.request_block_hasher)
    return int(core.scheduler._get_local_prefix_cache_hit(probe)[1])


def _withdraw(core: Any, name: str) -> bool:
    """End a sequence that still waits for its pages. Once it has cached any, a second try would count them as a hit."""
    request = core.scheduler.requests.get(name)
    if request is None or request.is_finished():
        return False
    begun = request.num_computed_tokens or request.num_preemptions
    if begun and request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
        return False
    core.abort_requests([name])
    return True


class AsyncFarmScheduler(FarmScheduler, AsyncScheduler):  # type: ignore[misc]
    """For when vLLM schedules one step while it runs another, as it does on a GPU."""


class _Shortened:
    """A request that seems to end early. vLLM always computes a request's last token."""

    def __init__(self, request: Any, num_tokens: int) -> None:
        self._request = request
        self.num_tokens = num_tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)
