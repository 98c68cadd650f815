"""Every metric, by its name without the prefix. The docs list the same."""

from typing import Literal, NamedTuple

PREFIX = "jetfarm_"

# Buckets' upper ends. A bulk job may rightly wait for hours.
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600, 14_400, 86_400)
TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
SHARES = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1)


class Kind(NamedTuple):
    type: Literal["counter", "gauge", "histogram"]
    help: str
    ends: tuple[float, ...] = ()


CATALOGUE = {
    "ready": Kind("gauge", "1 while /readyz succeeds."),
    # The dispatcher's
    "unfinished_jobs": Kind("gauge", "Accepted jobs with no result yet."),
    "queue_jobs": Kind("gauge", "Jobs that no worker has yet."),
    "queue_age_seconds": Kind("gauge", "The wait so far of the oldest job that no worker has."),
    "workers": Kind("gauge", "Workers with a lease, prefill workers aside: serving, paused or draining."),
    "prefill_workers": Kind("gauge", "Prefill workers with a lease. Absent while there is none."),
    "desired_workers": Kind("gauge", "The workers that an autoscaler should run."),
    "unbilled_results": Kind("gauge", "Results that no ledger has billed yet."),
    "ledger_lag_seconds": Kind("gauge", "The age of the oldest unbilled result."),
    "dead_letters": Kind("gauge", "Kept messages that no result could answer."),
    "stream_fill_ratio": Kind("gauge", "The share in use of the size of jobs, results or tokens."),
    "batch_fill_ratio": Kind("histogram", "A batch's estimated tokens over dispatcher.batch_tokens.", SHARES),
    "retries_total": Kind("counter", "Jobs that came from the queue again, mostly after a worker was lost."),
    "dispatcher_deliveries_total": Kind("counter", "Jobs taken from the queue."),
    "dispatcher_batches_total": Kind("counter", "Batches sent to workers."),
    "dispatcher_lapses_total": Kind(
        "counter", "Leases that this dispatcher saw lapse. Standbys see the same ones, so use max."
    ),
    # The worker's
    "time_to_first_token_seconds": Kind("histogram", "From a streamed job's acceptance to its first token.", SECONDS),
    "time_per_output_token_seconds": Kind(
        "histogram",
        "A job's mean time for a token: after the first if streamed, else with its prompt's share.",
        TOKEN_SECONDS,
    ),
    "queue_wait_seconds": Kind("histogram", "From a job's acceptance until a worker took it.", SECONDS),
    "worker_running_jobs": Kind("gauge", "Jobs that it holds."),
    "worker_slots": Kind("gauge", "Sequences that it offers to hold."),
    "worker_kv_used_ratio": Kind("gauge", "The share of its KV cache that unfinished jobs hold."),
    "worker_busy_seconds_total": Kind("counter", "Its engine's busy time. The rate is its busy share."),
    "worker_jobs_total": Kind("counter", "Jobs that it ended."),
    "worker_prefill_tokens_total": Kind("counter", "Prompt tokens computed."),
    "worker_decode_tokens_total": Kind("counter", "Tokens generated."),
    "worker_prompt_tokens_total": Kind("counter", "Prompt tokens of the jobs that it ended."),
    "worker_cached_tokens_total": Kind("counter", "Those of them that its prefix cache held."),
    "worker_drafted_tokens_total": Kind("counter", "Tokens drafted by speculation."),
    "worker_accepted_tokens_total": Kind("counter", "Drafted tokens that were kept."),
    "worker_preemptions_total": Kind("counter", "Times that a running job gave way."),
    "worker_handovers_total": Kind(
        "counter", "Hand-overs that it asked for: complete, cancelled, refused, mismatched, silent, damaged or failed."
    ),
    "worker_handover_tokens_total": Kind("counter", "Prompt tokens whose KV pages it has sent or received."),
    "worker_handover_bytes_total": Kind("counter", "Their bytes that went through NATS."),
    "worker_cost_total": Kind("counter", "What it has cost, busy or idle."),
    "work_cost_total": Kind("counter", "What the jobs' share of the workers' time has cost."),
    "gpu_busy_ratio": Kind("gauge", "The share of recent time in which the GPU ran a kernel."),
    "gpu_memory_used_bytes": Kind("gauge", "The GPU's memory in use, by any process."),
    "gpu_memory_bytes": Kind("gauge", "The GPU's whole memory."),
    # The ledger's
    "results_total": Kind("counter", "Results: ok, error or cancelled."),
    "errors_total": Kind("counter", "Failed jobs, by their error's code."),
    "job_seconds": Kind("histogram", "From a successful job's acceptance to its result.", SECONDS),
    "billed_tokens_total": Kind("counter", "Tokens billed: input, cached_input or output. The three do not overlap."),
    "billed_total": Kind("counter", "What was billed."),
    "bills_total": Kind("counter", "Bills inserted."),
    # The gateway's
    "gateway_open_requests": Kind("gauge", "Requests under way."),
    "gateway_keys_stale": Kind("gauge", "1 while it cannot read the keys, and goes on with its copy."),
    "gateway_requests_total": Kind("counter", "Requests ended. 499 is a client that left."),
    "gateway_request_seconds": Kind("histogram", "A request's whole time, streaming included.", SECONDS),
    "response_cache_lookups_total": Kind("counter", "Lookups in the response cache: hit or miss."),
}
