"""Simulate autoscaling beside fixed fleets, on the Azure trace with a burst. Exits with status 1 on a miss."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.scale.compare import Case, Comparison, compare
from benchmarks.scale.load import azure
from jetfarm.errors import JetfarmError

MAIN = Case()
VARIANTS = (
    *(Case(burst=place) for place in (0.1, 0.3, 0.7, 0.9)),
    *(Case(workers=workers) for workers in (0.5, 2, 24)),
    *(Case(seed=seed) for seed in (1, 2)),
)


def simulate(case: Case) -> Comparison:
    return compare(azure(), case, peak=case == MAIN)


def fleets(found: Comparison) -> Table:
    headings = ("Fleet", "Workers", "Worker-hours", "Of the smallest fixed", "Late jobs", "p95 wait", "Slowest job")
    table, fixed_hours = Table(*headings, box=box.MARKDOWN), found.fixed.worker_hours
    table.add_row("The work itself", "", f"{found.work_hours:.2f}", f"{found.work_hours / fixed_hours:.1%}", "", "0 s")
    for name, each in (("Autoscaled", found.scaled), ("Smallest fixed", found.fixed), ("For the peak", found.peak)):
        if each:
            table.add_row(
                name,
                f"{'0 to ' if each.starts else ''}{each.most_workers}",
                f"{each.worker_hours:.2f}",
                f"{each.worker_hours / fixed_hours:.1%}",
                f"{each.late:,}",
                *(f"{seconds:.0f} s" for seconds in (each.p95_wait_s, each.slowest_s)),
            )
    return table


def variants(found: dict[Case, Comparison]) -> Table:
    headings = ("Burst at", "Usual workers", "Seed", "Smallest fixed", "The work itself", "Autoscaled", "Late jobs")
    table = Table(*headings, "p95 wait, autoscaled / fixed", box=box.MARKDOWN)
    for case, each in found.items():
        table.add_row(
            f"{case.burst:.0%}",
            f"{case.workers:g}",
            str(case.seed),
            str(each.fixed.most_workers),
            f"{each.work_hours / each.fixed.worker_hours:.1%}",
            f"{each.share:.1%}",
            f"{each.scaled.late:,}",
            f"{each.scaled.p95_wait_s:.0f} / {each.fixed.p95_wait_s:.0f} s",
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--variants", action="store_true", help="also other burst times, speeds and seeds")
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    cases, found = [MAIN, *(VARIANTS if arguments.variants else ())], {}
    try:
        with ProcessPoolExecutor(arguments.processes) as processes:
            for case, comparison in zip(cases, processes.map(simulate, cases), strict=True):
                print(f"{case}: {comparison}", file=sys.stderr, flush=True)
                found[case] = comparison
    except JetfarmError as error:
        sys.exit(str(error))
    # In some variants the work alone is above the target, so only their deadlines are judged.
    missed = [f"MISSED: {case}: {miss}" for case, each in found.items() for miss in each.misses(hours=case == MAIN)]
    tables = [fleets(found[MAIN]), *[variants(found)] * arguments.variants]
    Console(width=180, highlight=False, markup=False).print("Simulated:", *tables, *missed, sep="\n")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
