"""`python -m tests.simulation`: run many seeds, or replay one with its trace."""

import argparse
import sys
from collections import Counter

from tests.simulation.run import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description="Run the seeded simulation.")
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default 0)")
    parser.add_argument("--seeds", type=int, default=1, help="how many to run (default 1)")
    parser.add_argument("--trace", action="count", default=0, help="print the events; twice, idle traffic too")
    parser.add_argument("--fingerprints", action="store_true", help="print only a hash of each seed's messages")
    options = parser.parse_args()
    counts, failed = Counter(), []
    for seed in range(options.seed, options.seed + options.seeds):
        outcome = simulate(seed, options.trace)
        counts += outcome.counts
        if options.fingerprints:
            print(outcome.fingerprint)
        elif outcome.violations:
            print(outcome.report(), flush=True)
        if outcome.violations:
            failed.append(seed)
    if not options.fingerprints:
        for name, count in sorted(counts.items()):
            print(f"{count:10,} {name}")
        print(f"{len(failed)} of {options.seeds} seeds failed.", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
