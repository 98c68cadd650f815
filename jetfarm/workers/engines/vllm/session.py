"""The conversation with vLLM's engine core: sequences go in, and each step's news comes out as outputs.

It uses AsyncLLM's input processor and core client, but not its `generate`, which would detokenise, keep statistics
and wake a task for every token of every sequence, on the CPUs that the model needs.
"""

import dataclasses
import hashlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import EngineCoreEventType, FinishReason

from jetfarm.protocol import limits
from jetfarm.protocol.results import Error
from jetfarm.workers.engines.choices import LOGPROB_FLOOR, Logprobs
from jetfarm.workers.engines.grammars import explained
from jetfarm.workers.engines.interface import Capacity, Output
from jetfarm.workers.engines.vllm.jobs import EXPIRES_AT, EmbedJob, Job, News, Sequence, Transfer

JOB_SEQUENCES = limits.CHOICES  # the most of one job's sequences that are in vLLM at once


@dataclass(slots=True)
class _Open:
    """A job that has yet to end."""

    job: Job
    unsent: Iterator[Sequence]
    arrived_s: float = field(default_factory=time.time)
    sent: set[str] = field(default_factory=set)
    loading: Sequence | None = None  # was sent with a transfer, and has given no news yet


class Session:
    """For one event loop. Whoever calls `add`, `abort` or `digest` then awaits `flush`."""

    def __init__(self, llm: Any, capacity: Capacity, splits: bool) -> None:
        self.capacity = capacity
        self._splits = splits
        self._llm = llm
        self._tasks = ("embed",) if "embed" in capacity.kinds else ("generate",)
        self._jobs: dict[int, _Open] = {}
        self._sequences: dict[str, tuple[_Open, int]] = {}
        self._to_add: dict[str, Any] = {}
        self._to_abort: list[str] = []
        self._counted_until_s = 0.0
        # Time spent on prompts that have given no news yet, and so cannot be told apart.
        self._prefill_s, self._prefill_tokens = 0.0, 0

    def add(self, job: Job, transfer: Transfer | None = None) -> list[Output]:
        if not self._sequences:
            self._counted_until_s, self._prefill_s, self._prefill_tokens = time.monotonic(), 0.0, 0
        held = self._jobs[job.request.id] = _Open(job, job.sequences())
        if transfer:
            first = held.loading = next(held.unsent)
            marks = {"kv_transfer_params": transfer.parameters, EXPIRES_AT: transfer.expires_at}
            marks |= cast(dict[str, Any], first.parameters.get("extra_args") or {})
            marked = dataclasses.replace(first, parameters=first.parameters | {"extra_args": marks})
            self._send(held, _loading_name(job), marked)
        self._top_up(held)
        return [self._end(held)] if job.done else []

    async def withdraw(self, request_id: int) -> bool:
        """Whether the job was still waiting for its transfer. If so the core has dropped it: call `run_unaided`."""
        if not (held := self._jobs.get(request_id)) or not held.loading:
            return False
        return bool(await self._llm.engine_core.call_utility_async("jetfarm_withdraw", _loading_name(held.job)))

    def run_unaided(self, request_id: int) -> list[Output]:
        """It keeps its place in the queue."""
        if not (held := self._jobs.get(request_id)) or not (first := held.loading):
            return []
        self._drop(held, _loading_name(held.job), running=False)
        held.unsent, held.loading = itertools.chain([first], held.unsent), None
        self._top_up(held)
        return [self._end(held)] if held.job.done else []

    async def held_tokens(self, tenant: str, tokens: list[int]) -> int:
        """Only on a decoder. The core answers between two steps."""
        return int(await self._llm.engine_core.call_utility_async("jetfarm_held_tokens", tokens, _salt(tenant)))

    def abort(self, request_id: int) -> list[Output]:
        held = self._jobs.get(request_id)
        return [self._end(held, aborted=True)] if held else []

    async def flush(self) -> None:
        core = self._llm.engine_core
        if self._to_abort:
            names, self._to_abort = self._to_abort, []
            await core.abort_requests_async(names)
        while self._to_add:
            await core.add_request_async(self._to_add.pop(next(iter(self._to_add))))

    async def next_step(self) -> Any:
        """Raises once the core has died."""
        return await self._llm.engine_core.get_output_async()

    def digest(self, step: Any) -> list[Output]:
        row_s = self._count(step)
        touched: dict[int, _Open] = {}
        for raw in step.outputs:
            if (found := self._sequences.get(raw.request_id)) is None or found[0].job.error:
                continue  # aborted since
            held, index = found
            job = held.job
            if held.loading and held.loading.index == index:
                held.loading = None
            job.busy_s += self._prefill_share(raw.prefill_stats) if raw.prefill_stats else row_s
            answered = bool(raw.new_token_ids) or raw.pooling_output is not None
            if raw.finish_reason == FinishReason.ERROR:
                job.fail()
            elif answered and job.take(index, _news(raw, self._splits)):
                self._drop(held, raw.request_id, running=not raw.finished)
                self._top_up(held)
            elif raw.finished:
                job.error = Error("engine_error", f"vLLM ended the job early, with the reason `{raw.finish_reason}`.")
            if job.request.stream or job.done:
                touched[job.request.id] = held
        outputs = [self._end(held) if held.job.done else held.job.report() for held in touched.values()]
        return [output for output in outputs if output.done or output.chunks]

    def _top_up(self, held: _Open) -> None:
        job = held.job
        while not job.error and len(held.sent) < JOB_SEQUENCES and (sequence := next(held.unsent, None)):
            self._send(held, f"{job.request.id}-{sequence.index}", sequence)

    def _send(self, held: _Open, name: str, sequence: Sequence) -> None:
        job = held.job
        try:
            self._to_add[name] = self._core_request(held, name, sequence)
        except (ValueError, VLLMClientError) as error:
            message = f"vLLM refused the job: {error}"[: limits.ERROR_CHARS]
            if sequence.grammar and "rammar" in str(error):
                message = explained(str(error), sequence.grammar)
            job.error = Error("invalid_job", message)
        except Exception as error:  # nothing has reached the core, so it costs this job alone
            job.error = Error("engine_error", f"vLLM could not take the job: {error!r}"[: limits.ERROR_CHARS])
        else:
            held.sent.add(name)
            self._sequences[name] = (held, sequence.index)

    def _core_request(self, held: _Open, name: str, sequence: Sequence) -> Any:
        request = held.job.request
        if isinstance(held.job, EmbedJob):
            parameters = PoolingParams(**sequence.parameters)
        else:
            guide = sequence.grammar and StructuredOutputsParams(grammar=sequence.grammar)
            parameters = SamplingParams(
                **sequence.parameters, structured_outputs=guide, detokenize=False, skip_clone=True
            )
        return self._llm.input_processor.process_inputs(
            name,
            tokens_input(sequence.tokens, cache_salt=_salt(request.tenant)),
            parameters,
            supported_tasks=self._tasks,
            # A job's later sequences keep its place in the queue.
            arrival_time=held.arrived_s,
            priority=request.priority,
        )

    def _drop(self, held: _Open, name: str, running: bool) -> None:
        held.sent.remove(name)
        del self._sequences[name]
        if self._to_add.pop(name, None) is None and running:
            self._to_abort.append(name)

    def _end(self, held: _Open, aborted: bool = False) -> Output:
        del self._jobs[held.job.request.id]
        for name in list(held.sent):
            self._drop(held, name, running=True)
        return held.job.report(aborted)

    def _count(self, step: Any) -> float:
        """Add a step to the counters. Returns the seconds that it took for each sequence that was decoding."""
        stats, before = step.scheduler_stats, self.capacity
        details, drafts = stats and stats.iteration_details, stats and stats.spec_decoding_stats
        prefilled, decoded = (details.num_ctx_tokens, details.num_generation_tokens) if details else (0, 0)
        seconds = max(0.0, step.timestamp - self._counted_until_s) if prefilled + decoded else 0.0
        self._counted_until_s = max(self._counted_until_s, step.timestamp)
        token_s = seconds / (prefilled + decoded or 1)
        self._prefill_s += token_s * prefilled
        self._prefill_tokens += prefilled
        events = [event.type for raw in step.outputs if raw.events for event in raw.events]
        tokens = sum(len(raw.new_token_ids) for raw in step.outputs if not raw.kv_transfer_params)  # not a prefill's
        self.capacity = dataclasses.replace(
            before,
            kv_used_tokens=round(stats.kv_cache_usage * before.kv_tokens) if stats else before.kv_used_tokens,
            steps=before.steps + bool(prefilled + decoded),
            busy_s=before.busy_s + seconds,
            prefill_tokens=before.prefill_tokens + prefilled,
            decode_tokens=before.decode_tokens + tokens,
            drafted_tokens=before.drafted_tokens + (drafts.num_draft_tokens if drafts else 0),
            accepted_tokens=before.accepted_tokens + (drafts.num_accepted_tokens if drafts else 0),
            preemptions=before.preemptions + events.count(EngineCoreEventType.PREEMPTED),
        )
        return float(token_s * decoded / details.num_generation_requests) if decoded else 0.0

    def _prefill_share(self, prefill: Any) -> float:
        tokens = min(int(prefill.num_computed_tokens), self._prefill_tokens)
        seconds = self._prefill_s * tokens / (self._prefill_tokens or 1)
        self._prefill_s -= seconds
        self._prefill_tokens -= tokens
        return seconds


def _salt(tenant: str) -> str:
    return hashlib.sha256(tenant.encode()).hexdigest()


def _loading_name(job: Job) -> str:
    """It sorts before the job's other sequences, so that vLLM starts it first and they share its pages."""
    return f"{job.request.id}+"


def _news(raw: Any, splits: bool) -> News:
    news = News(raw.new_token_ids, transfer=raw.kv_transfer_params)
    if stats := raw.prefill_stats:  # vLLM counts what was handed over as cached, which would lower the bill
        news.cached_tokens = stats.num_local_cached_tokens if splits else stats.num_cached_tokens
    if rows := raw.new_logprobs:
        # Each row has the sampled token, then the likeliest ones.
        values = rows.logprobs.clip(LOGPROB_FLOOR, 0).tolist()
        for tokens, logprobs in zip(rows.logprob_token_ids.tolist(), values, strict=True):
            news.logprobs.append(Logprobs(logprobs[0], list(zip(tokens[1:], logprobs[1:], strict=True))))
    if rows := raw.new_prompt_logprobs_tensors:
        table = rows.logprobs.clip(LOGPROB_FLOOR, 0)
        news.prompt_logprobs = table[:, 0].tolist()
        if table.shape[1] > 1:
            tops = zip(rows.logprob_token_ids[:, 1:].tolist(), table[:, 1:].tolist(), strict=True)
            news.prompt_tops = [list(zip(*top, strict=True)) for top in tops]
    if raw.pooling_output is not None:
        news.vector = raw.pooling_output.tolist()
    return news
