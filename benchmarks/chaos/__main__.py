import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks.chaos import steady
from benchmarks.chaos.storm import storm
from jetfarm.cli.nats_binary import find_nats_server

FAILOVER_S = 10
GROWTH = 0.05
PARTS = ("scripted", "real", "failover", "memory")


def run_storm(folder, options, real):
    jobs, faults = (options.real_jobs, options.real_faults) if real else (options.jobs, options.faults)
    outcome = uvloop.run(
        storm(
            folder,
            options.seed,
            jobs,
            faults,
            real=real,
            rejoin=options.rejoin,
            gap_s=4 if real else 2,
            say=print,
        )
    )
    print(f"{outcome.accepted:,} jobs, {outcome.streamed:,} of them streamed, in {outcome.seconds:.0f} s")
    print(
        f"{sum(outcome.faults.values())} faults:",
        ", ".join(f"{n} {kind}" for kind, n in sorted(outcome.faults.items())),
    )
    for problem, ids in outcome.violations.items():
        print(f"VIOLATION, {problem}: {len(ids):,} jobs, such as {ids[:10]}")
    if not outcome.violations:
        print("No job lost, no second result, no second bill, no broken stream.")
    return not outcome.violations


def run_part(part, folder, options):
    """Whether it met its target."""
    if part == "failover":
        seconds = uvloop.run(steady.failover_s(folder))
        print(f"A killed worker's streams flowed again within {seconds:.1f} s. The target is {FAILOVER_S} s.")
        return seconds <= FAILOVER_S
    if part == "memory":
        sizes = uvloop.run(steady.memory(folder, options.jobs))
        for name, (half, end) in sizes.items():
            print(f"{name}: {half / 1e6:.1f} MB halfway, {end / 1e6:.1f} MB at the end ({end / half - 1:+.1%})")
        print(f"The target over the second half of {options.jobs:,} jobs is at most {GROWTH:+.0%}.")
        return all(end / half - 1 <= GROWTH for half, end in sizes.values())
    return run_storm(folder, options, real=part == "real")


def main():
    parser = argparse.ArgumentParser(
        prog="make chaos ARGS=", description="JETFARM_NATS_SERVER names the server to run."
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for name, default in {"seed": 0, "jobs": 100_000, "faults": 110, "real-jobs": 600, "real-faults": 26}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default:,}")
    parser.add_argument(
        "--rejoin",
        choices=("auto", "intact", "empty"),
        default="auto",
        help="how a NATS node comes back: auto is intact, or empty before 2.11",
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    subprocess.run([find_nats_server(), "--version"], check=True)
    failed = []
    for part in options.parts:
        folder = Path(tempfile.mkdtemp(prefix=f"jetfarm-{part}-"))
        print(f"\n== {part}, seed {options.seed}. If it fails, its logs stay in {folder}")
        if run_part(part, folder, options):
            shutil.rmtree(folder)
        else:
            failed.append(part)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


main()
