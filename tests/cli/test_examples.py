"""The demo and the examples, on the real model."""

import json
import sys
from pathlib import Path

import openai
import pytest

from tests.cli.conftest import Cli

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    commands = Cli(tmp_path_factory.mktemp("real"))
    commands.farm = commands.up("--model", MODEL, "--config", EXAMPLES / "prices.toml")
    yield commands
    commands.close()


def test_the_demo_answers_a_file_and_shows_the_bill(cli):
    shown = cli.finish(cli.spawn(sys.executable, EXAMPLES / "demo.py")).stdout
    assert "The capital of France is Paris." in shown
    model, jobs, *_, cost = shown.splitlines()[-1].split()
    assert "Rome" in shown.partition("$ curl")[2].partition("$ jetfarm")[0]
    assert (model, jobs) == (MODEL, "18")
    assert float(cost) > 0


def test_the_examples_publish_subscribe_and_score(cli, real):
    cli.env["JETFARM_NATS"] = real.farm.nats
    subscriber = cli.spawn(sys.executable, EXAMPLES / "subscribe.py")
    assert "Published 5 jobs" in cli.finish(cli.spawn(sys.executable, EXAMPLES / "publish.py")).stdout
    assert "France: Paris\n" in [subscriber.stdout.readline() for _ in range(5)]

    scored = cli.finish(cli.spawn(EXAMPLES / "score.sh")).stdout
    assert [json.loads(line)["best"] for line in scored.splitlines()] == [0, 1, 0, 1, 0, 1]


def test_openais_client_chats_with_up_and_the_keys_tenant_is_billed(real):
    asked = {"model": MODEL, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    asked |= {"temperature": 0, "max_tokens": 12}
    with openai.OpenAI(base_url=f"{real.farm.http}/v1", api_key="any", max_retries=0) as client:
        whole = client.chat.completions.create(**asked).choices[0].message.content
        assert "Paris" in whole

        client.api_key = real("keys", "create", "--tenant=acme").stdout.strip()
        *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole

        [bill] = json.loads(real("usage", "--tenant=acme", "--json").stdout)
        assert (bill["jobs"], bill["completion_tokens"]) == (1, last.usage.completion_tokens)
        assert client.get("/usage", cast_to=object)["total"]["cost"] == bill["cost"] != "0"
