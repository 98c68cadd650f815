"""`python -m benchmarks.load`. Each part's module gives its method. The exit status is 1 if a target is missed."""

import argparse
import subprocess
import sys

from benchmarks.harness import cpu_name, usable_cpus
from benchmarks.load import fairness, memory, overhead
from benchmarks.load.processes import Failed
from jetfarm.cli import loop
from jetfarm.cli.nats_binary import find_nats_server
from jetfarm.errors import JetfarmError

PARTS = ("overhead", "memory", "fairness")
SIZES = {
    "overhead-jobs": (50_000, "jobs in each round"),
    "rounds": (3, "rounds of the farm, and of the bare chain"),
    "memory-jobs": (1_000_000, "the deep queue; the shallow one is a tenth"),
    "fairness-jobs": (2000, "the small tenant's jobs"),
}


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


async def run(options: argparse.Namespace) -> list[str]:
    """The parts that missed their targets."""
    measures = {
        "overhead": lambda: overhead.measure(options.overhead_jobs, options.rounds),
        "memory": lambda: memory.measure(options.memory_jobs),
        "fairness": lambda: fairness.measure(options.fairness_jobs),
    }
    version = subprocess.check_output([find_nats_server(), "--version"], text=True).strip()
    print(f"{cpu_name()}, {len(usable_cpus())} cores; {version}")
    missed = []
    for part in options.parts:
        print(f"\n== {part}")
        if not await measures[part]():
            missed.append(part)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.load", description="JETFARM_NATS_SERVER names the server to run."
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for name, (default, meaning) in SIZES.items():
        parser.add_argument(f"--{name}", type=count, default=default, metavar="N", help=f"{meaning} ({default:,})")
    try:
        missed = loop.run(run(parser.parse_args()))
    except (Failed, JetfarmError) as error:
        sys.exit(str(error))
    except loop.Interrupted as interrupted:
        sys.exit(interrupted.exit_status)
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
