"""The demo and the examples, on the real model."""

import json
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_demo_answers_a_file_and_shows_the_bill(cli):
    shown = cli.finish(cli.spawn(sys.executable, EXAMPLES / "demo.py")).stdout
    assert "The capital of France is Paris." in shown
    model, jobs, *_, cost = shown.splitlines()[-1].split()
    assert (model, jobs) == (MODEL, "17")
    assert float(cost) > 0


def test_the_examples_publish_subscribe_and_score(cli):
    cli.env["JETFARM_NATS"] = cli.up("--model", MODEL).nats
    subscriber = cli.spawn(sys.executable, EXAMPLES / "subscribe.py")
    assert "Published 5 jobs" in cli.finish(cli.spawn(sys.executable, EXAMPLES / "publish.py")).stdout
    assert "France: Paris\n" in [subscriber.stdout.readline() for _ in range(5)]

    scored = cli.finish(cli.spawn(EXAMPLES / "score.sh")).stdout
    assert [json.loads(line)["best"] for line in scored.splitlines()] == [0, 1, 0, 1, 0, 1]
