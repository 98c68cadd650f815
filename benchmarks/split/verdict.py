"""The two farms' figures side by side, and whether the split one met its target."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.split.loads import Live, Speeds

LEAST_GAIN = 2.0


@dataclass(frozen=True)
class Side:
    live: Live
    short_batch: Speeds
    long_batch: Speeds
    lone_s: float  # to the first token after a long prompt, on an idle farm
    interval_s: float  # between prompts
    dtype: str
    prefill_share: float  # of the live part's prompt tokens, what a prefill worker computed


def p99(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def _median(seconds: Sequence[float]) -> str:
    return milliseconds(statistics.median(seconds)) if seconds else "-"


ROWS: list[tuple[str, str, Callable[[Side], str]]] = [
    ("Live", "**Gap between tokens, p99**", lambda side: milliseconds(p99(side.live.gaps_s))),
    ("", "Gap between tokens, median", lambda side: _median(side.live.gaps_s)),
    ("", "Gap between chunks, p99", lambda side: milliseconds(p99(side.live.chunk_gaps_s))),
    ("", "Gap between chunks, longest", lambda side: milliseconds(max(side.live.chunk_gaps_s))),
    ("", "Streams' tokens a second", lambda side: f"{side.live.stream_tokens_per_s:,.0f}"),
    ("", "Long prompts' tokens a second", lambda side: f"{side.live.prompt_tokens_per_s:,.0f}"),
    ("", "First token of a stream, median", lambda side: _median(side.live.stream_firsts_s)),
    ("", "First token after a long prompt, median", lambda side: _median(side.live.prompt_firsts_s)),
    ("One long prompt", "First token", lambda side: milliseconds(side.lone_s)),
    ("Short batch", "Output tokens a second", lambda side: f"{side.short_batch.output_tokens_per_s:,.0f}"),
    ("Long batch", "Prompt tokens a second", lambda side: f"{side.long_batch.prompt_tokens_per_s:,.0f}"),
]


def judge(mixed: Side, split: Side) -> bool:
    print("| Load | Figure | Two mixed workers | Prefill and decode |\n|---|---|---|---|")
    for load, name, cell in ROWS:
        print(f"| {load} | {name} | {cell(mixed)} | {cell(split)} |")
    gain = p99(mixed.live.gaps_s) / p99(split.live.gaps_s)
    print(
        f"\nGaps timed: {len(mixed.live.gaps_s):,} mixed, {len(split.live.gaps_s):,} split. "
        f"The prefill worker computed {split.prefill_share:.0%} of the split farm's live prompt tokens.\n"
        f"The mixed farm's p99 gap is {gain:.2f}x the split farm's; target {LEAST_GAIN:.0f}x: "
        f"{'met' if gain >= LEAST_GAIN else 'MISSED'}"
    )
    return gain >= LEAST_GAIN
