"""A record as Markdown."""

from collections.abc import Iterator, Sequence

from benchmarks.answers import agreement
from benchmarks.speed import verdicts
from benchmarks.speed.plan import SESSIONS
from benchmarks.speed.record import Record
from benchmarks.speed.verdicts import Race

Cells = dict[str, str]  # by column


def markdown(record: Record) -> str:
    races = verdicts.against_vllm(record)
    tables = {
        "Against vLLM": [_against_vllm(record, race) for race in races],
        "The work, and vLLM's sessions": [_work(record, race) for race in races],
        "Where the time goes": [_split(race) for race in races if race.ours],
        "Speculation": [_speculation(record, race) for race in verdicts.speculation(record)],
        "Quantisation": [_quantisation(record, race) for race in verdicts.quantisation(record)],
        "Checks": [
            {"Check": check.subject, "Result": check.finding, "Limit": check.limit, "Verdict": check.verdict}
            for check in verdicts.checks(record)
        ],
    }
    blocks = [f"#### {title}\n\n{_table(rows)}" for title, rows in tables.items() if rows]
    notes = "\n".join(f"- {note}" for note in _notes(record))
    return "\n\n".join(filter(None, [heading(record) + ".", *blocks, notes]))


def heading(record: Record) -> str:
    setup, speed = record.setup, f"best matrix speed {record.flops_per_s / 1e9:.0f} GFLOP/s"
    facts = [f"{setup.cpu}, {setup.cores} cores", f"{setup.dtype}, seed {setup.seed}", speed, record.vllm_package]
    return "; ".join(filter(None, facts))


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}\u00d7"


def _against_vllm(record: Record, race: Race) -> Cells:
    floor = None if race.workload in verdicts.SPECULATION else record.floors.get(race.workload)
    return {
        "Workload": race.title,
        "jetfarm": f"{race.ours.answers.seconds:.2f} s" if race.ours else "-",
        "vLLM": f"{race.theirs.seconds:.2f} s" if race.theirs else "-",
        **_judgement(race),
        "Floor": f"{floor.seconds:.2f} s" if floor else "-",
        "Agreement": _agreement(race),
    }


def _work(record: Record, race: Race) -> Cells:
    floor, peers = record.floors.get(race.workload), record.peers(race.workload)
    return {
        "Workload": race.title,
        "Prompt tokens": f"{floor.prompt_tokens:,}" if floor else "-",
        "Distinct": f"{floor.distinct_tokens:,}" if floor else "-",
        "Output tokens, ours and vLLM's": _output_tokens(race),
        "vLLM": ", ".join(f"{name} {answers.seconds:.2f} s" for name, answers in peers.items()) or "-",
    }


def _split(race: Race) -> Cells:
    split = verdicts.time_split(race.ours) if race.ours else {}
    shares = {kind.capitalize(): f"{seconds / sum(split.values()):.0%}" for kind, seconds in split.items()}
    return {"Workload": race.title} | shares


def _speculation(record: Record, race: Race) -> Cells:
    pairing = next(each for each in verdicts.SPECULATION.values() if each.title == race.title)
    drafted, accepted = (race.ours.effort.drafted_tokens, race.ours.effort.accepted_tokens) if race.ours else (0, 0)
    return {
        "Workload": race.title,
        "On": _rounds(record, race.workload, pairing.side),
        "Off": _rounds(record, race.workload, pairing.baseline),
        **_judgement(race),
        "Draft tokens accepted": f"{accepted:,} of {drafted:,}" + (f" ({accepted / drafted:.0%})" if drafted else ""),
        "Agreement": _agreement(race),
    }


def _quantisation(record: Record, race: Race) -> Cells:
    pairing = next(each for each in verdicts.QUANTISATION.values() if each.title == race.title)
    return {
        "Workload": race.title,
        "Quantised": _rounds(record, race.workload, pairing.side),
        record.setup.dtype: _rounds(record, race.workload, pairing.baseline),
        "Output tokens": _output_tokens(race),
        **_judgement(race),
    }


def _judgement(race: Race) -> Cells:
    return {"Ratio": times(race.ratio), "Target": times(race.target), "Verdict": race.verdict}


def _rounds(record: Record, workload: str, side: str) -> str:
    runs = record.runs(workload, side)
    return ", ".join(f"{run.answers.seconds:.2f}" for run in runs) + " s" if runs else "-"


def _agreement(race: Race) -> str:
    return agreement(race.ours.answers, race.theirs) if race.ours and race.theirs else "-"


def _output_tokens(race: Race) -> str:
    sides = (race.ours.answers if race.ours else None, race.theirs)
    return " and ".join(f"{side.output_tokens:,}" if side else "-" for side in sides)


def _notes(record: Record) -> Iterator[str]:
    setup = record.setup
    if setup.quick:
        yield "QUICK RUN: a few short rows, all on the small model. Its figures mean nothing."
    if skipped := [name for name in record.skipped if name != "default-block"]:
        yield f"PARTIAL RUN: these vLLM sessions were skipped: {', '.join(skipped)}."
    if "int8" in record.parts and not setup.vnni:
        yield "This CPU has no VNNI, so int8's speed is reported and not judged."
    if setup.dtype != setup.best_dtype and {"int8", "int4"} & set(record.parts):
        yield f"This CPU's best dtype is {setup.best_dtype}, so the speed of quantisation is reported and not judged."
    for name, why in record.failures.items():
        who = "vLLM" if name in SESSIONS else "jetfarm"
        yield f"Not measured: {who}, {name}. {' '.join(why.split())[-400:]}"
    yield from record.notes


def _table(rows: Sequence[Cells]) -> str:
    header, *lines = ("| " + " | ".join(cells) + " |" for cells in (rows[0], *(row.values() for row in rows)))
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])
