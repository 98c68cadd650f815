"""How a run ended: in words, and as the fields of `--summary`."""

import dataclasses
from pathlib import Path
from typing import Literal

import msgspec

from jetfarm.ingest.bulk.tally import StepTally, Tally
from jetfarm.protocol.money import money_text

Status = Literal["done", "detached", "stopped"]

CAUSES_SHOWN = 10
MOST_BYTES = 1024 * 1024
_COUNTS = ("rows", "done", "failed", "resumed", "duplicates", "prompt_tokens", "cached_tokens", "completion_tokens")


def fields(tally: Tally, status: Status, seconds: float) -> dict[str, object]:
    return {
        "status": status,
        "run": tally.run,
        **{name: getattr(tally, name) for name in _COUNTS},
        "cost": money_text(tally.cost_nanos),
        "seconds": round(seconds, 3),
        "errors": [dataclasses.asdict(cause) for cause in tally.errors],
        "labelled": tally.labelled,
        "accuracy": tally.accuracy,
        **({"steps": [_step_fields(step) for step in tally.steps]} if tally.steps else {}),
    }


def _step_fields(step: StepTally) -> dict[str, object]:
    named = dataclasses.asdict(step)
    named["cost"] = money_text(named.pop("cost_nanos"))
    return named


def may_replace(path: Path) -> bool:
    """Whether the file is absent, empty or an earlier summary."""
    try:
        with path.open("rb") as file:
            start = file.read(MOST_BYTES)
        return not start or "cached_tokens" in msgspec.json.decode(start, type=dict[str, msgspec.Raw])
    except FileNotFoundError:
        return True
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return False


def spent(tally: Tally | StepTally) -> str:
    return (
        f"Tokens: {tally.prompt_tokens:,} prompt ({tally.cached_tokens:,} cached), "
        f"{tally.completion_tokens:,} completion. Cost: {money_text(tally.cost_nanos)}."
    )


def steps(tally: Tally) -> list[str]:
    return [
        f"Step {step.name}: {_rows(step.done)}"
        + "".join(f", {count:,} {how}" for count, how in ((step.failed, "failed"), (step.skipped, "skipped")) if count)
        + (f". {spent(step)}" if step.model else ".")
        for step in tally.steps
    ]


def detached(tally: Tally) -> list[str]:
    return [
        f"The farm has the run {tally.run}, with {tally.done:,} of {_rows(tally.rows)} done. "
        "The same command collects it: without --detach it waits, and with it, only if every row is done."
    ]


def closing(tally: Tally, output: Path | None, seconds: float) -> list[str]:
    lines = [
        f"{_rows(cause.rows)} failed with {cause.code}. {_first(cause.rows, cause.example)}" for cause in tally.errors
    ]
    if rest := tally.errors[CAUSES_SHOWN:]:
        lines[CAUSES_SHOWN:] = [f"{_rows(sum(cause.rows for cause in rest))} failed for other causes."]
    if any(cause.code != "invalid_row" for cause in tally.errors):
        lines.append("With --retry-failed, the same command runs the failed rows alone.")
    if tally.resumed:
        lines.append(f"Resumed: earlier tries had sent {_rows(tally.resumed)}. --restart runs every row afresh.")
    if tally.duplicates:
        lines.append(f"Duplicates: {_rows(tally.duplicates)} took the answer of an identical row, free of charge.")
    if tally.accuracy is not None:
        lines.append(f"Accuracy: {tally.accuracy:.1%} ({tally.correct:,} of {tally.labelled:,} labelled and scored).")
    return [
        *lines,
        *steps(tally),
        f"Wrote {_rows(tally.rows)} to {output} in {seconds:.1f} s; {tally.failed:,} failed. {spent(tally)}",
    ]


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _first(count: int, message: str) -> str:
    """A message may quote a cell or a provider, and so hold what a terminal would obey."""
    return "The first: " * (count > 1) + "".join(each if each.isprintable() else " " for each in message)
