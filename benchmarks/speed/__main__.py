"""Time the whole farm against vLLM and against itself. Exits with status 1 if a target is missed or not measured."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.harness import cpu_name, exit_with_verdict, progress, usable_cpus, write_record
from benchmarks.speed import chart, tables, verdicts
from benchmarks.speed.measure import Measurer
from benchmarks.speed.plan import PARTS, SESSIONS
from benchmarks.speed.record import Record, Setup, load
from jetfarm.errors import JetfarmError
from jetfarm.workers.engines import host

VNNI_FLAGS = {"avx512_vnni", "avx_vnni"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(PARTS), default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    add("--seed", type=int, default=0, help="picks the workloads' rows")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto", help="of both sides")
    add("--repeats", type=int, default=1, help="rounds of each measurement")
    add("--skip", choices=("compiled", "vllm"), help="leave out vLLM's compiled mode, or all of vLLM")
    add("--default-block", action="store_true", help="also time eager vLLM at its default block size")
    add("--quick", action="store_true", help="a few short rows on the small model: checks only that it all runs")
    add("--json", type=Path, default=Path("build/benchmark.json"), help="where the record goes")
    add("--chart", type=Path, default=Path("build/benchmark.svg"), help="where the chart goes")
    add("--show", nargs="+", type=Path, metavar="RECORD", help="measure nothing; later records amend the first")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats takes 1 or more")
    return arguments


def measure(arguments: argparse.Namespace) -> Record:
    best, vnni = host.best_dtype(), bool(VNNI_FLAGS & host.cpu_flags())
    dtype = best if arguments.dtype == "auto" else arguments.dtype
    setup = Setup(cpu_name(), len(usable_cpus()), vnni, best, dtype, arguments.seed, arguments.quick)
    unwanted = {"compiled": arguments.skip or arguments.quick, "default-block": not arguments.default_block}
    skipped = [name for name in SESSIONS if arguments.skip == "vllm" or unwanted.get(name)]
    record = Record(setup, [name for name in PARTS if name in arguments.parts], skipped=skipped)
    Measurer(record, arguments.repeats, partial(write_record, arguments.json, record)).run()
    progress(f"The record, with every answer, is in {arguments.json}.")
    return record


def run(arguments: argparse.Namespace) -> bool:
    record = load(arguments.show) if arguments.show else measure(arguments)
    print(tables.markdown(record))
    try:
        arguments.chart.parent.mkdir(parents=True, exist_ok=True)
        arguments.chart.write_text(chart.svg(record), "utf-8")
    except OSError as error:
        raise JetfarmError(
            f"Cannot write the chart {arguments.chart}: {error.strerror}. Give another --chart."
        ) from error
    progress(f"The chart is in {arguments.chart}.")
    return verdicts.all_met(record)


if __name__ == "__main__":
    exit_with_verdict(partial(run, parse_arguments()))
