"""The workloads. A seed fixes every byte, so the order of the random draws must not change."""

import csv
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any

from tokenizers import Tokenizer

from benchmarks import datasets
from benchmarks.harness import fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BATCHES = ("classify", "generate", "tenants", "score")

Row = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    draw: Callable[[Random], list[Row]]
    model: str = MODEL
    one_at_a_time: bool = False


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    rows: list[Row]
    one_at_a_time: bool = False

    @property
    def is_scoring(self) -> bool:
        return "choices" in self.rows[0]

    def write(self, path: Path) -> None:
        """As a table to score, or as an OpenAI Batch file."""
        rows = (row if self.is_scoring else row | {"body": {"model": self.model} | row["body"]} for row in self.rows)
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")


def build(name: str, seed: int) -> Workload:
    recipe = RECIPES[name]
    return Workload(name, recipe.model, recipe.draw(Random(seed)), recipe.one_at_a_time)


@cache
def tokenizer() -> Tokenizer:
    """Both models have this one."""
    return Tokenizer.from_file(str(fetch(MODEL) / "tokenizer.json"))


def cache_bytes(model: str, dtype: str, tokens: int) -> int:
    """The KV cache that so many tokens take."""
    config = json.loads((fetch(model) / "config.json").read_text("utf-8"))
    head_size = config["hidden_size"] // config["num_attention_heads"]
    numbers: int = config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head_size  # keys and values
    return tokens * numbers * (4 if dtype == "float32" else 2)


def _classify(rng: Random, count: int = 256) -> list[Row]:
    """Short messages behind one long instruction."""
    labels = ", ".join(json.loads(datasets.BANKING_LABELS.text()))
    instruction = f"Classify the customer's message. Answer with one label from: {labels}"
    messages = [row["text"] for row in csv.DictReader(io.StringIO(datasets.BANKING_MESSAGES.text(), newline=""))]
    return [
        _batch_row(f"classify-{i}", system=instruction, user=message, max_tokens=12)
        for i, message in enumerate(rng.sample(messages, count))
    ]


def _generate(rng: Random, count: int = 128) -> list[Row]:
    """Questions that share almost nothing and have long answers."""
    return [
        _batch_row(f"generate-{i}", user=question, max_tokens=128)
        for i, (question, _) in enumerate(rng.sample(_word_problems(), count))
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


def _edit(rng: Random) -> list[Row]:
    """Answers that repeat much of the prompt."""
    ask = "Rename the function to `solve` and print the whole code again.\n```python\n{prompt}{canonical_solution}```"
    return [
        _batch_row(f"edit-{i}", user=ask.format(**task), max_tokens=96)
        for i, task in enumerate(rng.sample(_lines(datasets.HUMANEVAL), 4))
    ]


def _converse(rng: Random) -> list[Row]:
    """Open-ended answers."""
    return [
        _batch_row(f"converse-{i}", user=question["turns"][0], max_tokens=96)
        for i, question in enumerate(rng.sample(_lines(datasets.MT_BENCH), 4))
    ]


def _hot(rng: Random) -> list[Row]:
    """The same, sampled where drafts are seldom right. The seeds make every farm write the same tokens."""
    return [row | {"body": row["body"] | {"temperature": 1.5, "seed": rng.randrange(2**31)}} for row in _converse(rng)]


def _long(rng: Random) -> list[Row]:
    """Prompts of 4,000 tokens, and the chat template's few, that share nothing: worked examples, then a question."""
    rows, problems = [], rng.sample(_word_problems(), 4 * 64)
    for i in range(4):
        (question, _), *shots = problems[i::4]
        room = 4000 - len(tokenizer().encode(question).ids)
        examples = tokenizer().encode("\n\n".join(_example(*shot) for shot in shots)).ids[:room]
        rows.append(_batch_row(f"long-{i}", system=tokenizer().decode(examples), user=question, max_tokens=128))
    return rows


def _passages(rng: Random, pairs: int) -> list[Row]:
    """Text to take the perplexity of: all but each passage's first word is scored as its one choice."""
    problems, talks = rng.sample(_word_problems(), pairs), rng.sample(_lines(datasets.MT_BENCH), pairs)
    pieces = [each for problem, talk in zip(problems, talks, strict=True) for each in (problem, talk["turns"])]
    parted = ("\n".join(each).partition(" ") for each in pieces)
    return [{"prompt": first, "choices": [space + rest]} for first, space, rest in parted]


def _lines(dataset: datasets.Dataset) -> list[Row]:
    return [json.loads(line) for line in dataset.text().splitlines()]


def _word_problems() -> list[tuple[str, str]]:
    return [(row["question"], row["answer"]) for row in _lines(datasets.GSM8K)]


def _example(question: str, answer: str) -> str:
    return f"Q: {question}\nA: {answer}"


def _batch_row(custom_id: str, *, user: str, max_tokens: int, system: str = "") -> Row:
    messages = [{"role": role, "content": text} for role, text in (("system", system), ("user", user)) if text]
    return {
        "custom_id": custom_id,
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"messages": messages, "max_tokens": max_tokens, "temperature": 0},
    }


# In the order in which `make bench` runs them.
RECIPES = {
    "generate": Recipe(_generate),
    "classify": Recipe(_classify),
    "tenfold": Recipe(partial(_classify, count=2560)),
    "tenants": Recipe(_tenants),
    "score": Recipe(_score),
    "long": Recipe(_long),
    "passages": Recipe(partial(_passages, pairs=16)),
    "large": Recipe(partial(_generate, count=16), LARGE_MODEL),
    "edit": Recipe(_edit, LARGE_MODEL, one_at_a_time=True),
    "converse": Recipe(_converse, LARGE_MODEL, one_at_a_time=True),
    "hot": Recipe(_hot, LARGE_MODEL, one_at_a_time=True),
    "large-passages": Recipe(partial(_passages, pairs=8), LARGE_MODEL),
}
