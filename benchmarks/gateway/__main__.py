"""`python -m benchmarks.gateway`. docs/benchmarks.md gives the method. The exit status is 1 if a target is missed."""

import argparse
import sys

from benchmarks.gateway import peer, speed, streams
from benchmarks.harness import cpu_name, usable_cpus
from benchmarks.load.__main__ import count
from benchmarks.load.processes import Failed
from jetfarm.cli import loop, ports
from jetfarm.errors import JetfarmError

PARTS = ("speed", "streams")
SIZES = {
    "clients": (64, "requests at once, under load"),
    "seconds": (2, "of each side's turn"),
    "rounds": (3, "turns of each side, in each case"),
    "streams": (2000, "held open at once"),
    "hold": (10, "seconds for which they are"),
}


async def run(options: argparse.Namespace) -> list[str]:
    """The parts that missed their targets."""
    cores = len(usable_cpus())
    workers = [] if options.alone else options.litellm_workers or sorted({1, cores})
    measures = {
        "speed": lambda: speed.measure(options.clients, options.seconds, options.rounds, workers),
        "streams": lambda: streams.measure(options.streams, options.hold),
    }
    print(f"{cpu_name()}, {cores} cores; {peer.PACKAGE if workers else 'no peer, so speed is not judged'}")
    missed = []
    for part in options.parts:
        print(f"\n== {part}")
        if not await measures[part]():
            missed.append(part)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateway")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    for name, (default, meaning) in SIZES.items():
        parser.add_argument(f"--{name}", type=count, default=default, metavar="N", help=f"{meaning} ({default:,})")
    parser.add_argument(
        "--litellm-workers", nargs="+", type=count, metavar="N", help="a proxy with each (1, and one for each core)"
    )
    parser.add_argument("--alone", action="store_true", help="time only jetfarm, as for a profile")
    ports.allow_many_connections()
    try:
        missed = loop.run(run(parser.parse_args()))
    except (Failed, JetfarmError) as error:
        sys.exit(str(error))
    except loop.Interrupted as interrupted:
        sys.exit(interrupted.exit_status)
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
