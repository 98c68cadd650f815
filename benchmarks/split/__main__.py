"""Time live streams beside long prompts, on a split fleet and on a mixed one. Exits with status 1 on a miss."""

import argparse
import asyncio
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from benchmarks.harness import cpu_name, exit_with_verdict, progress
from benchmarks.split import loads
from benchmarks.split.farms import pair
from benchmarks.split.loads import Live, Prompts
from benchmarks.workloads import MODEL
from jetfarm.errors import JetfarmError

LEAST_GAIN = 2.0
PROMPT_SHARE = 0.8  # of one core's time that the arriving prompts take
PATIENCE_S = 900.0  # for each farm
LENGTH_SAMPLES = 7
NEVER_TOKENS = 2**31


@dataclass(frozen=True)
class Side:
    live: Live
    batch_tokens_per_s: float
    interval_s: float  # between prompts
    dtype: str
    prefilled: dict[str, int]  # by role, in the live part


def p99(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


async def measure(arguments: argparse.Namespace, interval_s: float | None, *, split: bool) -> Side:
    """The first farm sets the interval, by the time that it takes over a lone prompt."""
    prompts, rng = Prompts(arguments.seed), Random(arguments.seed)
    lone = prompts.long(arguments.prompt_tokens)
    batch = [prompts.line(loads.BATCH_TOKENS) for _ in range(arguments.batch_jobs)]
    async with pair(arguments.dtype, split=split) as workers, asyncio.timeout(PATIENCE_S):
        interval_s = interval_s or (await loads.ask(workers.farm, lone)).first_token_s / PROMPT_SHARE
        batch_tokens_per_s = await loads.batch(workers.farm, batch)
        count = max(round(arguments.seconds / interval_s), 2)
        jobs = [prompts.long(arguments.prompt_tokens) for _ in range(count)]
        moments_s = [(index + rng.uniform(0, 0.25)) * interval_s for index in range(count)]
        before = await workers.leases()
        live = await loads.live(workers.farm, prompts, arguments.streams, jobs, moments_s)
        prefilled = dict.fromkeys((lease.role for lease in before), 0)
        for first, last in zip(before, await workers.leases(), strict=True):
            prefilled[last.role] += last.prefill_tokens - first.prefill_tokens
    return Side(live, batch_tokens_per_s, interval_s, before[0].dtype, prefilled)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def _median_ms(seconds: Sequence[float]) -> str:
    return _ms(statistics.median(seconds)) if seconds else "-"


ROWS: dict[str, Callable[[Side], str]] = {
    "Gap between tokens, p99": lambda side: _ms(p99(side.live.gaps_s)),
    "Gap between tokens, median": lambda side: _median_ms(side.live.gaps_s),
    "Longest gap": lambda side: _ms(side.live.longest_gap_s),
    "Streams' tokens a second": lambda side: f"{side.live.stream_tokens_per_s:,.0f}",
    "Long prompts' tokens a second": lambda side: f"{side.live.prompt_tokens_per_s:,.0f}",
    "First token of a stream, median": lambda side: _median_ms(side.live.stream_firsts_s),
    "First token after a long prompt, median": lambda side: _median_ms(side.live.prompt_firsts_s),
    "Batch of short prompts, output tokens a second": lambda side: f"{side.batch_tokens_per_s:,.0f}",
}


def judge(mixed: Side, split: Side) -> bool:
    print("| | Two mixed workers | Prefill and decode |\n|---|---|---|")
    for name, cell in ROWS.items():
        print(f"| {name} | {cell(mixed)} | {cell(split)} |")
    gain = p99(mixed.live.gaps_s) / p99(split.live.gaps_s)
    share = split.prefilled["prefill"] / sum(split.prefilled.values())
    print(
        f"\nGaps timed: {len(mixed.live.gaps_s):,} mixed, {len(split.live.gaps_s):,} split. "
        f"The prefill worker computed {share:.0%} of the split farm's prompt tokens.\n"
        f"On the batch, the split farm has {split.batch_tokens_per_s / mixed.batch_tokens_per_s:.2f}x the throughput.\n"
        f"The p99 gap is {gain:.2f}x as short; target {LEAST_GAIN:.0f}x: {'met' if gain >= LEAST_GAIN else 'MISSED'}"
    )
    return gain >= LEAST_GAIN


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
    """What `dispatcher.hand_over_tokens` is chosen by. It has no target."""
    cells: dict[int, list[float]] = {tokens: [] for tokens in arguments.lengths}
    for name, threshold in (("Computed by the decoder", NEVER_TOKENS), ("Handed over", 1)):
        progress(name)
        prompts = Prompts(arguments.seed)
        async with (
            pair(arguments.dtype, split=True, hand_over_tokens=threshold) as workers,
            asyncio.timeout(PATIENCE_S),
        ):
            for tokens, row in cells.items():
                row += await loads.beside_a_stream(workers.farm, prompts, tokens, LENGTH_SAMPLES)
    print("| Prompt tokens | First token, local | Longest gap, local | First token, handed over | Longest gap |")
    print("|---|---|---|---|---|")
    for tokens, row in cells.items():
        print(f"| {tokens:,} | {' | '.join(map(_ms, row))} |")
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
    parser.add_argument("--seconds", type=int, default=36, help="for about which prompts arrive")
    parser.add_argument("--batch-jobs", type=int, default=48, help="in the case that splitting loses")
    parser.add_argument("--lengths", type=int, nargs="+", help="instead: time such prompts, handed over and not")
    arguments = parser.parse_args()
    if not all(1 <= count <= 256 for count in (arguments.streams, arguments.batch_jobs, arguments.seconds)):
        parser.error("--streams, --batch-jobs and --seconds go from 1 to 256")
    if not all(8 <= tokens <= 4000 for tokens in (arguments.prompt_tokens, *(arguments.lengths or ()))):
        parser.error("a prompt has from 8 to 4,000 tokens")
    exit_with_verdict(lambda: run(arguments))


if __name__ == "__main__":
    main()
