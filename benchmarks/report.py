"""Sets the two sides' measurements against the targets, and prints them."""

import math
import statistics
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.farm_side import FarmRun
from benchmarks.floor import Floor
from benchmarks.vllm_side import VllmRun
from benchmarks.workloads import Answers

GB = 10**9


@dataclass(frozen=True)
class Comparison:
    """One workload. A side that was skipped is None or empty."""

    name: str
    target: float
    floor: Floor
    farm: FarmRun | None
    vllm: dict[str, Answers]  # by mode

    @property
    def best_vllm(self) -> tuple[str, Answers] | None:
        return min(self.vllm.items(), key=lambda item: item[1].seconds, default=None)

    @property
    def ratio(self) -> float | None:
        return self.best_vllm[1].seconds / self.farm.answers.seconds if self.farm and self.best_vllm else None


@dataclass(frozen=True)
class Check:
    subject: str
    finding: str
    met: bool


def limit_checks(comparisons: list[Comparison], eager: VllmRun | None) -> list[Check]:
    """Failed rows, memory, answers and start-up."""
    runs = [comparison.farm for comparison in comparisons if comparison.farm]
    if not runs:
        return []
    failed = sum(run.failed_rows for run in runs)
    fullest = max(runs, key=lambda run: run.peak_rss_bytes - run.weight_bytes - run.kv_bytes)
    allowed = fullest.weight_bytes + fullest.kv_bytes + GB
    memory = (
        f"{fullest.peak_rss_bytes / GB:.2f} GB; allowed {allowed / GB:.2f} GB "
        f"(weights {fullest.weight_bytes / GB:.2f} + KV budget {fullest.kv_bytes / GB:.2f} + 1)"
    )
    checks = [
        Check("Failed rows", str(failed), failed == 0),
        Check("Worker's peak RSS", memory, 0 < fullest.peak_rss_bytes <= allowed),
    ]
    pairs = [(each.name, each.farm.answers, each.best_vllm[1]) for each in comparisons if each.farm and each.best_vllm]
    if pairs:
        unlike = [name for name, ours, theirs in pairs if not alike(ours, theirs)]
        checks.append(Check("Workloads whose answers are unlike vLLM's", ", ".join(unlike) or "none", not unlike))
    if eager:
        ready_s = statistics.median(run.ready_s for run in runs)
        finding = f"{ready_s:.1f} s; allowed {eager.startup_s / 2:.1f} s (half of vLLM's eager start-up)"
        checks.append(Check("Time to ready", finding, ready_s < eager.startup_s / 2))
    return checks


def alike(ours: Answers, theirs: Answers) -> bool:
    """Loose enough for 16-bit rounding, and tight enough that no time is won by shorter or wrong answers."""
    if ours.texts and theirs.texts:
        same = [(a or "")[:16] == (b or "")[:16] for a, b in zip(ours.texts, theirs.texts, strict=True)]
    else:
        rows = zip(ours.scores or [], theirs.scores or [], strict=True)
        same = [all(abs(x - y) < 1 for x, y in zip(a, b, strict=True)) if a and b else False for a, b in rows]
    return sum(same) >= len(same) * 2 / 3 and ours.output_tokens >= 0.95 * theirs.output_tokens


def agreement(ours: Answers, theirs: Answers) -> str:
    """Rounding differs between engines, so in 16 bits a long greedy answer often takes another turn somewhere."""
    if ours.texts and theirs.texts:
        same = sum(a == b for a, b in zip(ours.texts, theirs.texts, strict=True))
        return f"{same}/{len(ours.texts)} texts identical"
    rows = list(zip(ours.scores or [], theirs.scores or [], strict=True))
    scored = [(a, b) for a, b in rows if a and b]
    same = sum(a.index(max(a)) == b.index(max(b)) for a, b in scored)
    gap = max((abs(x - y) for a, b in scored for x, y in zip(a, b, strict=True)), default=math.nan)
    return f"{same}/{len(rows)} same best choice; scores within {gap:.2g}"


def show(heading: str, comparisons: list[Comparison], checks: list[Check], notes: list[str]) -> None:
    speed = _table("Workload", "jetfarm", "vLLM", "Ratio", "Target", "", "Floor", "vLLM's modes")
    work = _table("Workload", "Prompt tokens", "Distinct", "Output: jetfarm", "Output: vLLM", "Agreement")
    for each in comparisons:
        ours = each.farm.answers if each.farm else None
        theirs = each.best_vllm[1] if each.best_vllm else None
        speed.add_row(
            each.name,
            f"{ours.seconds:.2f} s" if ours else "-",
            f"{theirs.seconds:.2f} s" if theirs else "-",
            f"{each.ratio:.2f}x" if each.ratio else "-",
            f"{each.target:.1f}x",
            _verdict(each.ratio >= each.target) if each.ratio else "-",
            f"{each.floor.seconds:.2f} s",
            ", ".join(f"{mode} {answers.seconds:.2f} s" for mode, answers in each.vllm.items()) or "-",
        )
        work.add_row(
            each.name,
            f"{each.floor.prompt_tokens:,}",
            f"{each.floor.distinct_tokens:,}",
            f"{ours.output_tokens:,}" if ours else "-",
            f"{theirs.output_tokens:,}" if theirs else "-",
            agreement(ours, theirs) if ours and theirs else "-",
        )
    console = Console(width=120, highlight=False, markup=False)
    console.print(f"\n{heading}", speed, work, sep="\n")
    for check in checks:
        console.print(f"{check.subject}: {check.finding}: {_verdict(check.met)}")
    for note in notes:
        console.print(f"Note: {note}")


def _table(*columns: str) -> Table:
    return Table(*columns, box=box.MARKDOWN)


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
