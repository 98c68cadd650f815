"""`python -m benchmarks.bulk`. docs/benchmarks.md gives the method. The exit status is 1 if a target is missed."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.bulk import command, files
from benchmarks.bulk.targets import Size, verdicts
from benchmarks.harness import cpu_name, usable_cpus
from benchmarks.load import overhead
from benchmarks.load.__main__ import count
from benchmarks.load.processes import Failed
from jetfarm.cli import loop
from jetfarm.cli.nats_binary import find_nats_server
from jetfarm.errors import JetfarmError


async def measure(rows: int, kind: str, rounds: int) -> Size:
    print(f"\n== {rows:,} rows of {kind}", flush=True)
    farms, runs = [], []
    with tempfile.TemporaryDirectory(prefix="jetfarm-bulk-") as folder:
        files.write_input(source := Path(folder, f"in.{kind}"), rows)
        for _ in range(rounds):
            farms.append(await overhead.time_farm(rows, files.SHAPE))
            print(f"  farm     {farms[-1]}", flush=True)
            runs.append(await command.measure(source, rows))
            print(f"  command  {runs[-1].timing}; {runs[-1].peak_bytes / 1e6:.0f} MB", flush=True)
    return Size(
        rows,
        statistics.median(run.timing.jobs_per_s for run in runs),
        statistics.median(farm.jobs_per_s for farm in farms),
        max(run.peak_bytes for run in runs),
    )


async def run(options: argparse.Namespace) -> bool:
    """Whether every target is met."""
    version = subprocess.check_output([find_nats_server(), "--version"], text=True).strip()
    print(f"{cpu_name()}, {len(usable_cpus())} cores; {version}")
    small = await measure(max(1, options.rows // 10), options.format, options.rounds)
    large = await measure(options.rows, options.format, options.rounds)
    print("\nEvery output row and every bill is right.")
    found = verdicts(small, large)
    for words, met in found:
        print(f"{'met' if met else 'MISSED':<7}{words}")
    return all(met for _, met in found)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.bulk", description="JETFARM_NATS_SERVER names the server to run."
    )
    parser.add_argument(
        "--rows",
        type=count,
        default=1_000_000,
        metavar="N",
        help="the large file; the small one is a tenth (1,000,000)",
    )
    parser.add_argument("--format", choices=files.FORMATS, default="parquet", help="of the input and the output")
    parser.add_argument("--rounds", type=count, default=1, metavar="N", help="of each side at each size (1)")
    try:
        met = loop.run(run(parser.parse_args()))
    except (Failed, JetfarmError) as error:
        sys.exit(str(error))
    except loop.Interrupted as interrupted:
        sys.exit(interrupted.exit_status)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
