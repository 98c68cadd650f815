"""The four workloads. A seed fixes every byte, so the order of the random draws must not change."""

import csv
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from benchmarks import datasets

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    name: str
    target: float  # vLLM's time over ours must be at least this
    rows: list[Row]
    path: Path

    @property
    def is_scoring(self) -> bool:
        return "choices" in self.rows[0]


@dataclass(frozen=True)
class Answers:
    """What one side made of a workload, in row order: `texts`, or `scores` for each row's choices."""

    seconds: float
    output_tokens: int
    cached_tokens: int
    texts: list[str | None] | None = None
    scores: list[list[float] | None] | None = None


def build(name: str, seed: int, folder: Path) -> Workload:
    draw, target = RECIPES[name]
    rows = draw(Random(seed))
    path = folder / f"{name}.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    return Workload(name, target, rows, path)


def _classify(rng: Random) -> list[Row]:
    """256 short messages behind one long instruction."""
    labels = ", ".join(json.loads(datasets.BANKING_LABELS.text()))
    instruction = f"Classify the customer's message. Answer with one label from: {labels}"
    messages = [row["text"] for row in csv.DictReader(io.StringIO(datasets.BANKING_MESSAGES.text(), newline=""))]
    return [
        _batch_row(f"classify-{i}", system=instruction, user=message, max_tokens=12)
        for i, message in enumerate(rng.sample(messages, 256))
    ]


def _generate(rng: Random) -> list[Row]:
    """128 questions that share almost nothing and have long answers."""
    return [
        _batch_row(f"generate-{i}", user=question, max_tokens=128)
        for i, (question, _) in enumerate(rng.sample(_word_problems(), 128))
    ]


def _tenants(rng: Random) -> list[Row]:
    """16 few-shot prompts with 8 questions each, in mixed order."""
    tenants, shots, questions = 16, 4, 8
    drawn = iter(rng.sample(_word_problems(), tenants * (shots + questions)))
    rows = []
    for tenant in range(tenants):
        examples = "\n\n".join(_example(*next(drawn)) for _ in range(shots))
        for i in range(questions):
            rows.append(_batch_row(f"tenants-{tenant}-{i}", system=examples, user=next(drawn)[0], max_tokens=16))
    rng.shuffle(rows)
    return rows


def _score(rng: Random) -> list[Row]:
    """64 multiple-choice questions behind the same six examples."""
    shots, questions = 6, 64
    # The data lists the right option first.
    items = [(item["question"], list(item["mc1_targets"])) for item in json.loads(datasets.TRUTHFULQA.text())]
    drawn = rng.sample(items, shots + questions)
    examples = [_example(question, options[0]) for question, options in drawn[:shots]]
    rows = []
    for i, (question, options) in enumerate(drawn[shots:]):
        mixed = rng.sample(options, len(options))
        prompt = "\n\n".join([*examples, f"Q: {question}\nA:"])
        choices = [" " + option for option in mixed]
        rows.append({"id": f"score-{i}", "prompt": prompt, "choices": choices, "label": mixed.index(options[0])})
    return rows


def _word_problems() -> list[tuple[str, str]]:
    return [(row["question"], row["answer"]) for row in map(json.loads, datasets.GSM8K.text().splitlines())]


def _example(question: str, answer: str) -> str:
    return f"Q: {question}\nA: {answer}"


def _batch_row(custom_id: str, *, user: str, max_tokens: int, system: str = "") -> Row:
    messages = [{"role": role, "content": text} for role, text in (("system", system), ("user", user)) if text]
    return {
        "custom_id": custom_id,
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "temperature": 0},
    }


RECIPES: dict[str, tuple[Callable[[Random], list[Row]], float]] = {
    "classify": (_classify, 1.5),
    "generate": (_generate, 1.0),
    "tenants": (_tenants, 1.2),
    "score": (_score, 4.0),
}
