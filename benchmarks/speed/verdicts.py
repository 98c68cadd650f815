"""Sets a record against the targets. What should have been measured and was not is never met."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from benchmarks.answers import Answers, alike, identical_texts
from benchmarks.farm_side import FarmRun
from benchmarks.speed.plan import MODES, PARTS
from benchmarks.speed.record import Record
from benchmarks.workloads import BATCHES, RECIPES

GB = 10**9
VLLM_TARGETS = {"classify": 2.5, "generate": 1.35, "tenants": 1.6, "score": 8.0}
NO_SLOWER = 1 / 1.03
NEAR_TIES = 0.02  # the share of float32 texts that may differ when only the rounding does
INT8_PERPLEXITY = 1.02
INT4_WEIGHTS = 0.4
SAME_MEMORY = 1.1


class Verdict(StrEnum):
    MET = "met"
    MISSED = "MISSED"
    ABSENT = "NOT MEASURED"
    REPORTED = "reported"  # it has no target, or none on this machine


@dataclass(frozen=True)
class Pairing:
    """Two sides of the farm on one workload."""

    title: str
    workload: str
    side: str
    baseline: str
    target: float


SPECULATION = {
    "edit": Pairing("edit, suffix index", "edit", "default", "off", 2.0),
    "converse": Pairing("converse, draft model", "converse", "draft", "off", 1.6),
    "full-batch": Pairing("generate, suffix index", "generate", "default", "off", NO_SLOWER),
    "hot": Pairing("converse at 1.5, draft model", "hot", "draft", "off", NO_SLOWER),
}
QUANTISATION = {
    "int8": Pairing("generate, int8", "generate", "int8", "default", 1.3),
    "int4": Pairing("converse, int4", "converse", "int4", "off", 1.8),
}
_PASSAGES = {"int8": "passages", "int4": "large-passages"}


@dataclass(frozen=True)
class Race:
    title: str
    workload: str
    ours: FarmRun | None
    theirs: Answers | None
    rival: str  # vLLM's session, or the farm's other side
    ratio: float | None  # above 1, ours is faster
    target: float | None
    verdict: Verdict


@dataclass(frozen=True)
class Check:
    subject: str
    finding: str
    limit: str
    verdict: Verdict


def against_vllm(record: Record) -> list[Race]:
    races = []
    for name in (*BATCHES, "large", "long", "edit", "converse"):
        if name not in record.parts:
            continue
        ours, peers, target = (
            record.median(name, PARTS[name].sides[name][0]),
            record.peers(name),
            VLLM_TARGETS.get(name),
        )
        rival = min(peers, key=lambda session: peers[session].seconds, default="")
        theirs = peers.get(rival)
        ratio = theirs.seconds / ours.answers.seconds if ours and theirs else None
        # A target is against the faster of vLLM's modes, so it takes both to judge it.
        needed = MODES if target else PARTS[name].sessions[:1]
        lacking = set(needed) - set(peers)
        if not ours or lacking - set(record.skipped):
            verdict = Verdict.ABSENT
        else:
            verdict = _at_least(ratio, target) if target and not lacking else Verdict.REPORTED
        races.append(Race(name, name, ours, theirs, rival, ratio, target, verdict))
    return races


def speculation(record: Record) -> list[Race]:
    return [_race(record, pairing) for part, pairing in SPECULATION.items() if part in record.parts]


def quantisation(record: Record) -> list[Race]:
    best_float = record.setup.dtype == record.setup.best_dtype
    return [
        _race(record, pairing, judged=best_float and (part != "int8" or record.setup.vnni), by_token=True)
        for part, pairing in QUANTISATION.items()
        if part in record.parts
    ]


def checks(record: Record) -> list[Check]:
    found = [*_quantised(record), *_scale(record), *_answers(record), *_worker(record)]
    failed = sum(run.failed_rows for runs in record.farm.values() for run in runs)
    return [*found, Check("Failed rows", f"{failed:,}", "None", _holds(not failed))]


def all_met(record: Record) -> bool:
    """A quick run is too small for its figures to count, so it only has to measure everything."""
    results: list[Race | Check] = [*against_vllm(record), *speculation(record), *quantisation(record), *checks(record)]
    bad = {Verdict.ABSENT} if record.setup.quick else {Verdict.ABSENT, Verdict.MISSED}
    return not any(result.verdict in bad for result in results)


def time_split(run: FarmRun) -> dict[str, float]:
    """Seconds. What the engine's steps spend outside the kernels is Python, and the rest of the run is the farm."""
    kernels = {kind: run.effort.kernel_s.get(kind, 0.0) for kind in ("products", "attention", "sampling", "other")}
    engine_s = max(run.effort.busy_s, sum(kernels.values()))
    return kernels | {"Python": engine_s - sum(kernels.values()), "farm": max(run.answers.seconds - engine_s, 0.0)}


def _race(record: Record, pairing: Pairing, *, judged: bool = True, by_token: bool = False) -> Race:
    """The fastest round of each side counts, since a neighbour on the host can only add time."""
    ours, other = (record.fastest(pairing.workload, side) for side in (pairing.side, pairing.baseline))
    theirs, ratio = other.answers if other else None, None
    if ours and theirs and ours.answers.output_tokens and theirs.output_tokens:
        ratio = theirs.seconds / ours.answers.seconds
        if by_token:  # a quantised model writes other answers, and must win nothing by ending them sooner
            ratio *= ours.answers.output_tokens / theirs.output_tokens
    verdict = _at_least(ratio, pairing.target) if judged or ratio is None else Verdict.REPORTED
    return Race(pairing.title, pairing.workload, ours, theirs, pairing.baseline, ratio, pairing.target, verdict)


def _quantised(record: Record) -> Iterator[Check]:
    for part, pairing in QUANTISATION.items():
        if part not in record.parts:
            continue
        subject, limit = f"Perplexity, {part}", f"Within {INT8_PERPLEXITY - 1:.0%}" if part == "int8" else ""
        ours, theirs = (_perplexity(record, _PASSAGES[part], side) for side in (pairing.side, pairing.baseline))
        if ours and theirs:
            tokens = record.scored_tokens[_PASSAGES[part]]
            finding = f"{ours:.3f} against {theirs:.3f}, on {tokens:,} tokens: {ours / theirs - 1:+.1%}"
            yield Check(
                subject, finding, limit, _holds(ours <= theirs * INT8_PERPLEXITY) if limit else Verdict.REPORTED
            )
        else:
            yield Check(subject, "-", limit, Verdict.ABSENT)
    if "int4" in record.parts and (run := record.median("converse", "int4")):
        share = run.weight_bytes / (2 * record.large_parameters)
        finding = f"{run.weight_bytes / GB:.2f} GB, {share:.0%} of bfloat16's"
        finding += f"; the whole farm held {run.farm_peak_bytes / GB:.2f} GB"
        if other := record.median("converse", "off"):
            finding += f" against {other.farm_peak_bytes / GB:.2f}"
        yield Check("Weights, int4", finding, f"{INT4_WEIGHTS:.0%}", _holds(0 < share <= INT4_WEIGHTS))


def _perplexity(record: Record, workload: str, side: str) -> float | None:
    run = record.median(workload, side)
    if not run or not run.answers.scores or not all(run.answers.scores):
        return None
    return math.exp(-sum(row[0] for row in run.answers.scores if row) / record.scored_tokens[workload])


def _scale(record: Record) -> Iterator[Check]:
    if "scale" not in record.parts:
        return
    few, many = (record.fastest(workload, "fixed-cache") for workload in ("classify", "tenfold"))
    if not (few and many):
        yield Check("Ten times the rows", "-", "", Verdict.ABSENT)
        return
    few_s, many_s = few.answers.seconds, many.answers.seconds
    finding = f"{many_s:.1f} s against {few_s:.1f} s: {many_s / few_s:.2f} times"
    yield Check("Ten times the rows: time", finding, "10 times", _holds(many_s <= 10 * few_s))
    before, after = (
        max(run.farm_peak_bytes for run in record.runs(workload, "fixed-cache")) for workload in ("classify", "tenfold")
    )
    finding = f"{after / GB:.2f} GB against {before / GB:.2f} GB: {after / before - 1:+.1%}"
    limit = f"Within {SAME_MEMORY - 1:.0%}"
    yield Check("Ten times the rows: memory", finding, limit, _holds(after <= before * SAME_MEMORY))


def _answers(record: Record) -> Iterator[Check]:
    pairs = [(race.title, race.ours.answers, race.theirs) for race in against_vllm(record) if race.ours and race.theirs]
    if pairs:
        unlike = [title for title, ours, theirs in pairs if not alike(ours, theirs)]
        yield Check("Answers unlike vLLM's", "; ".join(unlike) or "None", "None", _holds(not unlike))
    pairs = [(race.title, race.ours.answers, race.theirs) for race in speculation(record) if race.ours and race.theirs]
    if pairs:
        # Torch's 16-bit products round a row by its batch. The native ones, which count their time, do not.
        native = any(run.effort.kernel_s.get("products") for name in RECIPES for run in record.runs(name, "off"))
        strict = native or record.setup.dtype == "float32"
        changed = [title for title, ours, theirs in pairs if not _unchanged(ours, theirs, strict)]
        yield Check("Answers changed by speculation", "; ".join(changed) or "None", "None", _holds(not changed))


def _unchanged(ours: Answers, theirs: Answers, strict: bool) -> bool:
    exact = identical_texts(ours, theirs) >= (1 - NEAR_TIES) * len(ours.texts or ())
    return alike(ours, theirs) and (exact or not strict)


def _worker(record: Record) -> Iterator[Check]:
    runs = [run for workload in (*BATCHES, "long") for run in record.runs(workload, "default")]
    if not runs:
        return
    run = max(runs, key=lambda run: run.worker_peak_bytes)
    allowed = run.weight_bytes + run.kv_bytes + GB
    finding, limit = f"{run.worker_peak_bytes / GB:.2f} GB", f"{allowed / GB:.2f} GB: weights, KV budget and 1 GB"
    yield Check("The worker's peak memory", finding, limit, _holds(0 < run.worker_peak_bytes <= allowed))
    if eager := record.vllm.get("eager"):
        runs += record.runs("generate", "off") + record.runs("classify", "fixed-cache")
        ready_s, allowed_s = statistics.median({run.ready_s for run in runs}), eager.startup_s / 2
        limit = f"{allowed_s:.1f} s: half of eager vLLM's"
        yield Check("Time to ready", f"{ready_s:.1f} s", limit, _holds(ready_s < allowed_s))


def _at_least(ratio: float | None, target: float) -> Verdict:
    return Verdict.ABSENT if ratio is None else _holds(ratio >= target)


def _holds(condition: bool) -> Verdict:
    return Verdict.MET if condition else Verdict.MISSED
