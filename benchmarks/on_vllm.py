"""Time the whole farm on vLLM against vLLM's offline API, in one run. Exits with status 1 if a target is missed."""

import argparse
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import workloads
from benchmarks.answers import Answers, agreement, alike
from benchmarks.farm_side import FarmRun, standing_farm
from benchmarks.harness import cpu_name, exit_with_verdict, fetch, progress, usable_cpus, write_record
from benchmarks.vllm_side import Vllm
from benchmarks.workloads import BATCHES, MODEL, Workload
from jetfarm.config import MIB
from jetfarm.workers.engines import host

TARGET = 0.95
SMALL_CACHE = "small-cache"
SMALL_CACHE_TARGET = 1.5
NAMES = (*BATCHES, SMALL_CACHE)


@dataclass(frozen=True)
class Comparison:
    name: str
    target: float
    farm: FarmRun
    vllm: Answers
    mode: str  # vLLM's fastest

    @property
    def ratio(self) -> float:
        return self.vllm.seconds / self.farm.answers.seconds

    @property
    def verdict(self) -> str:
        if self.farm.failed_rows:
            return f"MISSED: {self.farm.failed_rows} rows failed"
        if not alike(self.farm.answers, self.vllm):
            return "MISSED: other answers"
        return "met" if self.ratio >= self.target else "MISSED"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_vllm", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks the workloads' rows")
    parser.add_argument(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="with auto, the farm chooses and vLLM is given the same",
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=NAMES,
        default=list(NAMES),
        help=f"{SMALL_CACHE} is tenants, with a KV cache that holds a quarter of its prefixes",
    )
    parser.add_argument("--repeats", type=int, default=1, help="runs of each workload on each side; the median counts")
    parser.add_argument(
        "--mode",
        choices=("compiled", "eager", "both"),
        default="compiled",
        help="eager leaves both sides uncompiled, for a quick look; with both, vLLM's faster mode counts",
    )
    parser.add_argument("--rows", type=int, help="only the first rows of each workload, for a quick look")
    parser.add_argument("--json", type=Path, default=Path("build/benchmark-vllm.json"), help="where the record goes")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or (arguments.rows is not None and arguments.rows < 1):
        parser.error("--repeats and --rows take 1 or more")
    return arguments


def quarter_of_the_prefixes_bytes(workload: Workload, dtype: str) -> int:
    prefixes = {row["body"]["messages"][0]["content"] for row in workload.rows}
    tokens = sum(len(workloads.tokenizer().encode(prefix).ids) for prefix in prefixes)
    return workloads.cache_bytes(MODEL, dtype, tokens // 4)


def compare(
    arguments: argparse.Namespace, vllm: Vllm, chosen: list[Workload], dtype: str, kv_bytes: int | None = None
) -> list[Comparison]:
    """One load on each side. vLLM gets the dtype and the KV cache that the farm's worker reports."""
    flags = ["--engine", "vllm", "--dtype", dtype]
    if arguments.mode == "eager":
        flags += ["--engine-arg", "enforce_eager=true"]
    ours: dict[str, FarmRun] = {}
    progress("jetfarm: starting, which takes minutes")
    with standing_farm(*flags, python=str(vllm.python), kv_bytes=kv_bytes) as farm:
        for workload in chosen:
            runs = sorted((farm.run(workload) for _ in range(arguments.repeats)), key=lambda run: run.answers.seconds)
            run = ours[workload.name] = replace(runs[len(runs) // 2], failed_rows=max(r.failed_rows for r in runs))
            progress(f"jetfarm, {workload.name}: {run.answers.seconds:.2f} s, after {farm.ready_s:.0f} s to start")
    theirs = {}
    for mode in ("compiled", "eager") if arguments.mode == "both" else (arguments.mode,):
        progress(f"vLLM, {mode}: this takes minutes")
        settings = {"enforce_eager": mode == "eager", "kv_cache_memory_bytes": run.kv_bytes}
        theirs[mode] = vllm.run(mode, chosen, run.dtype, arguments.repeats, **settings)
    comparisons = []
    for workload in chosen:
        _, mode = min((session.answers[workload.name].seconds, mode) for mode, session in theirs.items())
        best = theirs[mode].answers[workload.name]
        target = SMALL_CACHE_TARGET if workload.name == SMALL_CACHE else TARGET
        comparisons.append(Comparison(workload.name, target, ours[workload.name], best, mode))
    return comparisons


def build(name: str, arguments: argparse.Namespace) -> Workload:
    whole = workloads.build("tenants" if name == SMALL_CACHE else name, arguments.seed)
    return replace(whole, name=name, rows=whole.rows[: arguments.rows])


def measure(arguments: argparse.Namespace) -> bool:
    fetch(MODEL)
    vllm = Vllm()
    chosen = {name: build(name, arguments) for name in arguments.workloads}
    small = chosen.pop(SMALL_CACHE, None)
    comparisons = compare(arguments, vllm, list(chosen.values()), arguments.dtype) if chosen else []
    if small:
        dtype = host.best_dtype() if arguments.dtype == "auto" else arguments.dtype
        comparisons += compare(arguments, vllm, [small], dtype, quarter_of_the_prefixes_bytes(small, dtype))

    notes = list(vllm.handicaps)
    if partial := bool(arguments.rows or arguments.mode == "eager"):
        notes.append("PARTIAL RUN (--rows or --mode eager): it does not show whether the targets are met.")
    met = all(each.verdict == "met" for each in comparisons)
    cpu, cores, dtype = cpu_name(), len(usable_cpus()), comparisons[0].farm.dtype
    show(f"{MODEL}, {dtype}, seed {arguments.seed}\n{cpu}, {cores} cores; {vllm.package}", comparisons, notes)
    record = {
        "model": MODEL,
        "dtype": dtype,
        "seed": arguments.seed,
        "cpu": cpu,
        "cores": cores,
        "package": vllm.package,
        "met": None if partial else met,
        "notes": notes,
        "workloads": [{"ratio": each.ratio, "verdict": each.verdict} | asdict(each) for each in comparisons],
    }
    write_record(arguments.json, record)
    print(f"The record, with every answer, is in {arguments.json}.")
    return met


def show(heading: str, comparisons: list[Comparison], notes: list[str]) -> None:
    speed = Table("Workload", "KV cache", "jetfarm", "vLLM", "Ratio", "Target", "", box=box.MARKDOWN)
    work = Table("Workload", "Cached: jetfarm", "Cached: vLLM", "Output tokens", "Agreement", box=box.MARKDOWN)
    for each in comparisons:
        ours, theirs = each.farm.answers, each.vllm
        speed.add_row(
            each.name,
            f"{each.farm.kv_bytes // MIB:,} MiB",
            f"{ours.seconds:.2f} s",
            f"{theirs.seconds:.2f} s ({each.mode})",
            f"{each.ratio:.2f}x",
            f"{each.target:.2f}x",
            each.verdict,
        )
        # A score job is charged its context once, where vLLM counts it for every choice.
        cached = (f"{side.cached_tokens:,}" if ours.texts else "-" for side in (ours, theirs))
        output = f"{ours.output_tokens:,} and {theirs.output_tokens:,}"
        work.add_row(each.name, *cached, output, agreement(ours, theirs))
    console = Console(width=120, highlight=False, markup=False)
    console.print(f"\n{heading}", speed, work, *(f"Note: {note}" for note in notes), sep="\n")


def main() -> None:
    arguments = parse_arguments()
    exit_with_verdict(lambda: measure(arguments))


if __name__ == "__main__":
    main()
