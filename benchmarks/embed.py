"""`make bench-embed`: `jetfarm embed` through a whole farm, one job for each row, against sentence-transformers."""

import argparse
import csv
import io
import json
import statistics
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.datasets import BANKING_MESSAGES
from benchmarks.farm_side import Farm, standing_farm
from benchmarks.harness import cpu_name, exit_with_verdict, progress, usable_cpus, write_record
from jetfarm.errors import JetfarmError

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEER_FOLDER = Path(sys.prefix, "sentence-transformers")  # where the Makefile installs it
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}  # of any number in any vector
WARM_UP_TEXTS = 256

Vectors = NDArray[np.float32]


@dataclass
class Record:
    cpu: str
    cores: int
    model: str
    dtype: str
    texts: int
    farm_s: list[float] = field(default_factory=list)  # by round
    engine_s: list[float] = field(default_factory=list)  # of those, with the engine busy
    peer_s: dict[int, list[float]] = field(default_factory=dict)  # by batch size, then round
    difference: float = 0.0

    @property
    def speed_up(self) -> float:
        """Over the peer at its best batch size, by the medians."""
        return min(map(statistics.median, self.peer_s.values())) / statistics.median(self.farm_s)

    def misses(self) -> list[str]:
        met = {"speed": self.speed_up >= 1, "agreement": self.difference <= TOLERANCES[self.dtype]}
        return [target for target in met if not met[target]]

    def report(self) -> str:
        sides = {"`jetfarm embed`": self.farm_s} | {f"`encode`, batches of {n}": s for n, s in self.peer_s.items()}
        lines = [f"{self.cpu}, {self.cores} cores; {self.model} in {self.dtype}; {self.texts:,} texts", ""]
        lines += ["| Side | Median, s | Range, s | Texts a second |", "|---|---|---|---|"]
        for name, times in sides.items():
            median = statistics.median(times)
            lines.append(f"| {name} | {median:.2f} | {min(times):.2f}-{max(times):.2f} | {self.texts / median:,.0f} |")
        lines += [
            "",
            f"The farm is {self.speed_up:.2f} times as fast as `encode` at its best batch size (target: 1).",
            f"Its engine was busy for {sum(self.engine_s) / sum(self.farm_s):.0%} of its time.",
            f"The vectors differ by at most {self.difference:.1e} (target: {TOLERANCES[self.dtype]:.0e}).",
        ]
        return "\n".join(lines + [f"Missed: {target}" for target in self.misses()])


def load_peer(model: str, dtype: str) -> Any:
    sys.path.append(str(PEER_FOLDER))
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise JetfarmError(f"Cannot import sentence-transformers: {error}. `make bench-embed` installs it.") from None
    return SentenceTransformer(model, device="cpu", model_kwargs={"dtype": dtype})


def run_farm(farm: Farm, model: str, texts: list[str]) -> tuple[Vectors, float, float]:
    """The vectors, the run's seconds, and the engine's."""
    source, output, summary_path = map(farm.new_stem().with_suffix, (".csv", ".jsonl", ".json"))
    with source.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([text] for text in ("text", *texts))
    flags = ("--model", model, "--prompt", "{text}", "--truncate")  # as `encode` does
    busy_s = farm.command("embed", source, "-o", output, "--summary", summary_path, *flags)
    summary = json.loads(summary_path.read_text("utf-8"))
    with output.open(encoding="utf-8") as lines:
        vectors = [json.loads(line)["embedding"] for line in lines]
    if summary["failed"] or len(vectors) != len(texts):
        raise JetfarmError(f"Of {len(texts):,} rows, the farm wrote {len(vectors):,} and failed {summary['failed']:,}.")
    return np.array(vectors, np.float32), summary["seconds"], busy_s


def measure(options: argparse.Namespace) -> bool:
    texts = [row["text"] for row in csv.DictReader(io.StringIO(BANKING_MESSAGES.text(), newline=""))]
    record = Record(cpu_name(), len(usable_cpus()), options.model, options.dtype, len(texts))
    peer = load_peer(options.model, options.dtype)
    with standing_farm("--device", "cpu", "--dtype", options.dtype, model=options.model) as farm:
        run_farm(farm, options.model, texts[:WARM_UP_TEXTS])
        for size in options.batch_sizes:
            peer.encode(texts[:WARM_UP_TEXTS], batch_size=size)
        for number in range(1, options.rounds + 1):
            ours, seconds, busy_s = run_farm(farm, options.model, texts)
            record.farm_s.append(seconds)
            record.engine_s.append(busy_s)
            progress(f"Round {number}: the farm took {seconds:.2f} s")
            for size in options.batch_sizes:
                started_s = time.perf_counter()
                theirs = peer.encode(texts, batch_size=size)
                record.peer_s.setdefault(size, []).append(time.perf_counter() - started_s)
                record.difference = float(np.maximum(record.difference, abs(ours - theirs).max()))  # keeps a NaN
                progress(f"Round {number}: batches of {size} took {record.peer_s[size][-1]:.2f} s")
    write_record(options.json, record)
    print(record.report())
    return not record.misses()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embed", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32", help="of both sides (float32)")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64, 128, 256], metavar="N")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    parser.add_argument("--json", type=Path, default=Path("build/benchmark-embed.json"), metavar="FILE")
    options = parser.parse_args()
    if min(options.rounds, *options.batch_sizes) < 1:
        parser.error("--rounds and --batch-sizes take numbers above 0")
    exit_with_verdict(lambda: measure(options))


if __name__ == "__main__":
    main()
