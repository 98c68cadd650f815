"""Time live streams beside long prompts, on a split fleet and on a mixed one. Exits with status 1 on a miss."""

import argparse
import asyncio
from random import Random

from benchmarks.harness import cpu_name, exit_with_verdict, progress
from benchmarks.split import loads
from benchmarks.split.farms import pair
from benchmarks.split.loads import Prompts
from benchmarks.split.verdict import Side, judge, milliseconds
from benchmarks.workloads import MODEL
from jetfarm.errors import JetfarmError

# Of one core's time, what the arriving prompts take. Their hand-over adds about a quarter, and that must fit too.
PROMPT_SHARE = 0.7
PATIENCE_S = 900.0  # for each farm
LONE_PROMPTS = 2  # the first also warms the farm up
LENGTH_SAMPLES = 7
NEVER_TOKENS = 2**31


async def measure(arguments: argparse.Namespace, interval_s: float | None, *, split: bool) -> Side:
    """The first farm sets the interval, by the time that it takes over a lone prompt."""
    prompts, rng = Prompts(arguments.seed), Random(arguments.seed)
    lone = [prompts.long(arguments.prompt_tokens) for _ in range(LONE_PROMPTS)]
    short = [prompts.line(loads.BATCH_TOKENS) for _ in range(arguments.short_jobs)]
    long = [prompts.long(arguments.prompt_tokens) for _ in range(arguments.long_jobs)]
    async with pair(arguments.dtype, split=split) as workers, asyncio.timeout(PATIENCE_S):
        lone_s = min([(await loads.ask(workers.farm, job)).first_token_s for job in lone])
        interval_s = interval_s or lone_s / PROMPT_SHARE
        batches = []
        for jobs in (short, long):
            await workers.idle_leases()  # or the worker that ended last would still look full, and get none
            batches.append(await loads.batch(workers.farm, jobs))
        count = max(round(arguments.seconds / interval_s), 2)
        jobs = [prompts.long(arguments.prompt_tokens) for _ in range(count)]
        moments_s = [(index + rng.uniform(0, 0.25)) * interval_s for index in range(count)]
        before = await workers.idle_leases()
        live = await loads.live(workers.farm, prompts, arguments.streams, jobs, moments_s)
        after = await workers.idle_leases()
    prefilled = [last.prefill_tokens - first.prefill_tokens for first, last in zip(before, after, strict=True)]
    handed = sum(tokens for tokens, lease in zip(prefilled, after, strict=True) if lease.role == "prefill")
    return Side(live, batches[0], batches[1], lone_s, interval_s, after[0].dtype, handed / sum(prefilled))


async def compare(arguments: argparse.Namespace) -> bool:
    progress("Two mixed workers")
    mixed = await measure(arguments, None, split=False)
    progress("One prefill and one decode worker")
    split = await measure(arguments, mixed.interval_s, split=True)
    print(
        f"{MODEL}, {mixed.dtype}; {cpu_name()}, one core a worker\n"
        f"{arguments.streams} live streams, and {len(mixed.live.prompt_firsts_s)} prompts of "
        f"{arguments.prompt_tokens:,} tokens, one every {mixed.interval_s:.1f} s\n"
    )
    return judge(mixed, split)


async def sweep(arguments: argparse.Namespace) -> bool:
    """What `dispatcher.handover_tokens` is chosen by. It has no target."""
    cells: dict[int, list[float]] = {tokens: [] for tokens in arguments.lengths}
    for name, threshold in (("Computed by the decoder", NEVER_TOKENS), ("Handed over", 1)):
        progress(name)
        prompts = Prompts(arguments.seed)
        async with (
            pair(arguments.dtype, split=True, handover_tokens=threshold) as workers,
            asyncio.timeout(PATIENCE_S),
        ):
            for tokens, row in cells.items():
                row += await loads.beside_a_stream(workers.farm, prompts, tokens, LENGTH_SAMPLES)
    print("| Prompt tokens | First token, local | Longest gap, local | First token, handed over | Longest gap |")
    print("|---|---|---|---|---|")
    for tokens, row in cells.items():
        print(f"| {tokens:,} | {' | '.join(map(milliseconds, row))} |")
    return True


def run(arguments: argparse.Namespace) -> bool:
    try:
        return asyncio.run(sweep(arguments) if arguments.lengths else compare(arguments))
    except TimeoutError:
        raise JetfarmError(f"A farm did not finish in {PATIENCE_S:.0f} s. Run it on a quiet machine.") from None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.split", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks the prompts and the moments")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto")
    parser.add_argument("--streams", type=int, default=8, help="that are live at any time")
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--seconds", type=int, default=60, help="for about which prompts arrive")
    parser.add_argument("--short-jobs", type=int, default=128, help="in the batch that idles the prefill worker")
    parser.add_argument("--long-jobs", type=int, default=6, help="in the batch that idles the decode worker")
    parser.add_argument("--lengths", type=int, nargs="+", help="instead: time such prompts, handed over and not")
    arguments = parser.parse_args()
    counts = (arguments.streams, arguments.short_jobs, arguments.long_jobs, arguments.seconds)
    if not all(1 <= count <= 256 for count in counts):
        parser.error("--streams, --short-jobs, --long-jobs and --seconds go from 1 to 256")
    if not all(8 <= tokens <= 4000 for tokens in (arguments.prompt_tokens, *(arguments.lengths or ()))):
        parser.error("a prompt has from 8 to 4,000 tokens")
    exit_with_verdict(lambda: run(arguments))


if __name__ == "__main__":
    main()
