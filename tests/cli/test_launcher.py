import json
import signal
import urllib.request

import psutil
import pytest

from tests.servers import until


def test_a_private_farm_runs_a_batch_file_and_its_bills_are_complete_when_it_stops(cli, tiny_model, db_url):
    body = {"model": tiny_model, "max_tokens": 3, "min_tokens": 3, "prompt": "Hello"}
    lines = [{"custom_id": f"id-{n}", "method": "POST", "url": "/v1/completions", "body": body} for n in range(50)]
    (cli.folder / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    cli("run", "in.jsonl", "-o", "out.jsonl", "--db", db_url)

    assert cli.processes() == []
    written = [json.loads(line) for line in (cli.folder / "out.jsonl").read_bytes().splitlines()]
    assert [line["custom_id"] for line in written] == [line["custom_id"] for line in lines]
    [bill] = json.loads(cli("usage", "--db", db_url, "--json").stdout)
    assert (bill["jobs"], bill["completion_tokens"]) == (50, 150)


def test_an_unknown_model_gets_a_short_message_and_leaves_nothing_running(cli):
    error = cli("submit", "--model=./no/such/model", "Hello", status=2).stderr
    assert "./no/such/model" in error
    assert len(error.splitlines()) <= 2
    assert cli.processes() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
async def test_no_process_outlives_up_and_its_home_keeps_the_queue(cli, number):
    farm = cli.up("--workers=0")
    cli("submit", "--model=m", "Hello", "--detach")
    assert len(cli.processes()) >= 4
    farm.send_signal(number)
    cli.finish(farm, {signal.SIGHUP: 129, signal.SIGKILL: -9}.get(number, 0))
    await until(lambda: not cli.processes())
    assert "No farm is running" in cli("status", status=1).stderr

    cli.up("--workers=0")
    assert [queue["jobs"] for queue in json.loads(cli("status", "--json").stdout)["queues"]] == [1]


@pytest.mark.parametrize("moment", ["loading", "running"])
async def test_ctrl_c_ends_a_private_farm_and_leaves_no_output(cli, tiny_model, moment):
    (cli.folder / "in.jsonl").write_text("".join(f'{{"prompt": "Hello {n}"}}\n' for n in range(50_000)))
    command = cli.start("run", "in.jsonl", "-o", "out.jsonl", "--model", tiny_model, "--max-tokens=100")
    if moment == "loading":
        await until(lambda: cli.roles(command, "worker"))
    else:
        await until(lambda: json.loads(cli.start("status", "--json").communicate()[0] or "{}").get("results"))
    command.send_signal(signal.SIGINT)
    cli.finish(command, 130)
    assert cli.processes() == []
    journal = {"out.jsonl.jetfarm"}  # from which the run would resume
    assert {path.name for path in cli.folder.iterdir()} - journal == {"in.jsonl", "my home"}
    if moment == "running":
        assert json.loads(cli("usage", "--json").stdout)[0]["completion_tokens"] > 0


async def test_up_restarts_each_dead_role(cli, tiny_model):
    farm = cli.up("--model", tiny_model)
    roles = [child for child in psutil.Process(farm.pid).children() if child.name() != "sh"]
    assert len(roles) == 5
    for child in roles:
        child.kill()
    restarts = (line.split()[2] for line in farm.stderr if "restarts in 0.5 s" in line)
    assert {next(restarts) for _ in roles} == {"nats-server", "dispatcher", "ledger", "gateway", "worker"}
    await until(lambda: cli.start("status").wait() == 0)
    cli("submit", "--model", tiny_model, "Hello", "--max-tokens=2")
    assert json.loads(cli("usage", "--json").stdout)[0]["jobs"] == 1
    with urllib.request.urlopen(f"{farm.http}/v1/models") as response:  # on the port that it had
        assert [model["id"] for model in json.load(response)["data"]] == [tiny_model]
