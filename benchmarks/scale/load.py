"""The Azure trace at its own pace, with a burst."""

import csv
import random
from datetime import datetime
from typing import NamedTuple

from benchmarks.datasets import AZURE

BURST_S = 300.0
BURST_TIMES = 10


class Job(NamedTuple):
    at_s: float
    prompt_tokens: int
    answer_tokens: int


def azure() -> list[Job]:
    rows = list(csv.DictReader(AZURE.text().splitlines()))
    times = [datetime.fromisoformat(row["TIMESTAMP"] + "Z").timestamp() for row in rows]
    return [
        Job(at_s - times[0], int(row["ContextTokens"]), int(row["GeneratedTokens"]))
        for at_s, row in zip(times, rows, strict=True)
    ]


def with_burst(jobs: list[Job], place: float, seed: int) -> list[Job]:
    """Each job of five minutes comes nine more times, at random moments of them. `place` 0.5 is the trace's middle."""
    from_s, chance = (jobs[-1].at_s - BURST_S) * place, random.Random(seed)
    inside = [job for job in jobs if from_s <= job.at_s < from_s + BURST_S]
    return sorted(jobs + [job._replace(at_s=from_s + chance.random() * BURST_S) for job in inside * (BURST_TIMES - 1)])
