"""Time the same prompts with a JSON schema and without. Exits with status 1 if a schema costs over 10%."""

import argparse
import csv
import io
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from llguidance import LLMatcher, LLTokenizer

from benchmarks import datasets, workloads
from benchmarks.farm_side import Farm, FarmRun, standing_farm
from benchmarks.harness import cpu_name, exit_with_verdict, progress, usable_cpus
from benchmarks.workloads import MODEL, Row, Workload
from jetfarm.errors import JetfarmError
from jetfarm.protocol.bodies import ChatBody, parse_body
from jetfarm.workers.engines.grammars import grammar_of

LEAST_SPEED = 0.9
MAX_TOKENS = 96
LONE_ROWS = 4


def _object(**fields: Row) -> Row:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _messages(rng: Random, count: int) -> list[str]:
    texts = [row["text"] for row in csv.DictReader(io.StringIO(datasets.BANKING_MESSAGES.text(), newline=""))]
    asked = "Describe this message to a bank in JSON: its topic, mood, urgency and a summary."
    return [f"{asked}\n{text}" for text in rng.sample(texts, count)]


def _questions(rng: Random, count: int) -> list[str]:
    rows = rng.sample(workloads.build("generate", 0).rows, count)
    return [f"Explain at length, in JSON.\n{row['body']['messages'][-1]['content']}" for row in rows]


@dataclass(frozen=True)
class Case:
    prompts: Callable[[Random, int], list[str]]
    schema: Row
    lone: bool = False  # each row runs by itself


_RECORD = _object(
    topic={"enum": ["card", "transfer", "top_up", "exchange_rate", "cash_withdrawal", "identity", "other"]},
    mood={"enum": ["calm", "worried", "angry"]},
    urgency={"type": "integer", "minimum": 1, "maximum": 5},
    needs_a_person={"type": "boolean"},
    summary={"type": "string", "maxLength": 80},
)
_PROSE = _object(explanation={"type": "string"}, answer={"type": "string"})
CASES = {
    "record": Case(_messages, _RECORD),
    "prose": Case(_questions, _PROSE),
    "lone-prose": Case(_questions, _PROSE, lone=True),
}


@dataclass(frozen=True)
class Pass:
    texts: list[str]
    tokens: int
    seconds: float
    drafts_accepted: int

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


def _run(farm: Farm, bodies: Sequence[Row], lone: bool) -> Pass:
    """A lone row is timed by the engine's own clock, since the command's start would outweigh it."""
    rows = [
        {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body}
        for number, body in enumerate(bodies)
    ]
    whole = Workload("schema", MODEL, rows)
    runs: list[FarmRun] = [farm.run(replace(whole, rows=[row])) for row in rows] if lone else [farm.run(whole)]
    if failed := sum(run.failed_rows for run in runs):
        raise JetfarmError(f"{failed} of the {len(rows)} rows failed.")
    return Pass(
        [text or "" for run in runs for text in run.answers.texts or ()],
        sum(run.answers.output_tokens for run in runs),
        sum(run.effort.busy_s if lone else run.answers.seconds for run in runs),
        sum(run.effort.accepted_tokens for run in runs),
    )


def _tokens_of(text: str) -> list[int]:
    return list(workloads.tokenizer().encode(text, add_special_tokens=False).ids)


def _forced_share(body: Row, texts: Sequence[str]) -> float:
    """Of the answers' tokens. It also checks that each answer is one that the schema allows, as far as it goes."""
    parsed = parse_body("chat", body)
    assert isinstance(parsed, ChatBody)
    start = LLMatcher(LLTokenizer(workloads.tokenizer().to_str()), grammar_of(parsed) or "", log_level=0)
    forced = []
    for text in texts:
        matcher = start.deep_copy()
        for token in _tokens_of(text):
            forced.append(bool(matcher.compute_ff_tokens()))
            if not matcher.consume_token(token):
                raise JetfarmError(f"An answer breaks its schema: {json.dumps(text)}")
        forced += [True] * matcher.is_stopped()  # the end token
    return statistics.mean(forced)


def _measure(farm: Farm, name: str, rows: int, rounds: int) -> bool:
    case = CASES[name]
    prompts = case.prompts(Random(0), min(rows, LONE_ROWS) if case.lone else rows)
    asked = [{"messages": [{"role": "user", "content": prompt}], "temperature": 0} for prompt in prompts]
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": case.schema}}
    guided = [body | {"max_tokens": MAX_TOKENS, "response_format": response_format} for body in asked]
    progress(f"{name}: finding the answers' lengths")
    first = _run(farm, guided, case.lone)
    # Each free answer is as long as its twin, so that both sides have the same prompts, tokens and batch sizes.
    lengths = [min(MAX_TOKENS, len(_tokens_of(text)) + 1) for text in first.texts]
    free = [body | {"min_tokens": length, "max_tokens": length} for body, length in zip(asked, lengths, strict=True)]
    pairs = []
    for number in range(rounds):
        progress(f"{name}: round {number + 1} of {rounds}")
        turn = -1 if number % 2 else 1
        pairs.append([_run(farm, bodies, case.lone) for bodies in (free, guided)[::turn]][::turn])
    ratios = [ours.tokens_per_s / theirs.tokens_per_s for theirs, ours in pairs]
    speeds = [f"{statistics.median(each.tokens_per_s for each in side):.0f}" for side in zip(*pairs, strict=True)]
    drafted = " / ".join(f"{each.drafts_accepted / each.tokens:.0%}" for each in pairs[-1])
    ratio = statistics.median(ratios)
    cells = [name, str(len(prompts)), f"{first.tokens:,}", f"{_forced_share(guided[0], first.texts):.0%}", drafted]
    verdict = f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}){'' if ratio >= LEAST_SPEED else ', a miss'}"
    print(f"| {' | '.join([*cells, *speeds, verdict])} |", flush=True)
    return ratio >= LEAST_SPEED


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated; by default, all")
    parser.add_argument("--rows", type=int, default=128, choices=range(1, 129), metavar="N", help="up to 128")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    options = parser.parse_args()
    print(f"{MODEL} on {len(usable_cpus())} cores of {cpu_name()}\n")
    print("| Case | Rows | Tokens | Forced | Drafted, free / schema | Free, tokens/s | Schema | Ratio (at least 0.9) |")
    print("|---" * 8 + "|")
    with standing_farm() as farm:
        met = [_measure(farm, name, options.rows, options.rounds) for name in options.case or CASES]
    return all(met)


if __name__ == "__main__":
    exit_with_verdict(main)
