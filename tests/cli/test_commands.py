import json
import signal
import subprocess
import sys
import urllib.request
from decimal import Decimal

import pytest

from tests.servers import free_port


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(text):
    return [json.loads(line) for line in text.split("\n") if line]


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jetfarm", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "sqlalchemy", "numpy", "prometheus_client"}
    assert "dispatcher" in done.stdout


def test_submit_streams_the_answer_that_results_prints_and_usage_bills(standing, tiny_model):
    streamed = standing("submit", "--model", tiny_model, "Hello", "--max-tokens=9", "--run=one", "--id=a", "--seed=1")
    [result] = read_rows(standing("results", "a", "--run=one").stdout)
    assert streamed.stdout == result["text"].replace("\r\n", "\n").replace("\r", "\n") + "\n"
    assert read_rows(standing("results", "a").stdout) == read_rows(standing("results", "--run=one").stdout) == [result]

    [row] = json.loads(standing("usage", "--by=run", "--run=one", "--json").stdout)
    assert row.items() >= {"run": "one", "jobs": 1, "cost": result["cost"], **result["usage"]}.items()
    assert Decimal(row["cost"]) * 10**6 == row["prompt_tokens"] + Decimal("2.5") * row["completion_tokens"] > 0
    assert result["cost"] in standing("usage", "--by=run").stdout


def test_a_job_for_an_unserved_model_waits_says_why_and_can_be_cancelled(standing):
    detached = standing("submit", "--model=absent [red]", "Hello", "--detach", "--run=any")
    waiting = standing.start("submit", "--model=absent [red]", "Hello")
    reason = "no worker serves the model 'absent [red]'"
    assert reason in detached.stderr
    assert reason in waiting.stderr.readline()
    assert reason in standing("status").stdout
    assert sum(queue["jobs"] for queue in json.loads(standing("status", "--json").stdout)["queues"]) == 2

    job_id = detached.stdout.strip()
    assert "no result" in standing("results", job_id, status=1).stderr
    standing("cancel", job_id)
    assert read_rows(standing("results", job_id, "--follow").stdout)[0]["status"] == "cancelled"
    waiting.send_signal(signal.SIGINT)
    standing.finish(waiting, 130)


def test_run_keeps_a_tables_columns_and_fails_a_long_row_alone(standing, tiny_model, tmp_path):
    rows = [{"id": 1, "text": "Hi"}, {"id": 2, "text": "word " * 5000}, {"id": 3, "text": "Bye"}]
    source, output, summary = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", tmp_path / "sum.json"
    arguments = ["run", source, "-o", output, "--model", tiny_model, "--prompt=Say {text}", "--max-tokens=4"]
    assert "in.jsonl, line 2" in standing(*arguments, "--summary", summary, status=3).stderr

    written, totals = read_rows(output.read_text()), json.loads(summary.read_text())
    assert [{name: row[name] for name in ("id", "text")} for row in written] == rows
    assert [row["error"] and row["error"].split(":")[0] for row in written] == [None, "context_length_exceeded", None]
    assert totals.items() >= {"rows": 3, "failed": 1, "resumed": 0}.items()
    assert totals["completion_tokens"] == sum(row["completion_tokens"] for row in written) > 0
    [bill] = json.loads(standing("usage", "--run", totals["run"], "--json").stdout)
    assert all(bill[name] == totals[name] for name in ("prompt_tokens", "cached_tokens", "completion_tokens", "cost"))

    standing(*arguments, "--truncate")
    assert [row["error"] for row in read_rows(output.read_text())] == [None] * 3


def test_score_takes_choices_from_a_column_or_a_flag(standing, tiny_model, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "The sky is", "choices": [" blue", " a very long road"]}])
    standing("score", source, "-o", tmp_path / "a.jsonl", "--model", tiny_model)
    standing("score", source, "-o", tmp_path / "b.jsonl", "--model", tiny_model, "--choices= a very long road, blue")
    [a], [b] = read_rows((tmp_path / "a.jsonl").read_text()), read_rows((tmp_path / "b.jsonl").read_text())
    assert a["logprobs"] == pytest.approx(b["logprobs"][::-1], abs=1e-3)
    assert (a["best"], b["best"], a["error"]) == (0, 1, None)


def test_the_port_serves_health_and_metrics(standing):
    def get(path):
        with urllib.request.urlopen(standing.farm.http + path) as response:
            return response.read().decode()

    assert (get("/healthz"), get("/readyz")) == ("ok\n", "ready\n")
    metrics = get("/metrics")
    assert 'state="serving"} 1.0' in metrics
    for role in ("dispatcher", "ledger", "worker", "gateway"):
        assert metrics.count(f'role="{role}"}} 1.0') == 1
    assert "jetfarm_worker_decode_tokens_total{" in metrics
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get("/v1/nothing")


def test_a_second_farm_is_refused_the_home_and_the_ports(standing, cli):
    assert "already running" in standing("up", "--workers=0", status=1).stderr
    for flag, url in (("--port", standing.farm.http), ("--nats-port", standing.farm.nats)):
        port = url.rpartition(":")[2]
        error = cli("up", "--workers=0", "--port=0", "--nats-port=0", f"{flag}={port}", status=1).stderr
        assert error == f"jetfarm: Port {port} is in use. Stop what is using it, or pass another {flag}.\n"


@pytest.mark.parametrize("command", [["status"], ["submit", "--model=m", "x"], ["dispatcher"], ["worker", "--model=m"]])
def test_an_unreachable_broker_gets_one_line(cli, command):
    url = f"nats://127.0.0.1:{free_port()}"
    [line] = cli(*command, "--nats", url, status=1).stderr.splitlines()
    assert f"Cannot connect to NATS at {url}" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "missing.jsonl", "-o", "out.jsonl", "--model=m"], "missing.jsonl: No such file"),
        (["run", "in.jsonl", "-o", "out.doc", "--model=m"], "extension"),
        (["run", "in.jsonl", "--model=m"], "-o"),
        (["run", "in.jsonl", "--model=m", "--dry-run", "--summary=bad.toml"], "is no summary"),
        (["run", "in.jsonl", "-o", "out.jsonl", "--model=m", "--detach"], "jetfarm up"),
        (["run", "in.jsonl", "-o", "out.jsonl", "--model=m", "--max-cost=$5"], "--max-cost takes an amount"),
        (["run", "in.jsonl", "-o", "in.jsonl", "--model=m"], "different files"),
        (["run", "in.jsonl", "-o", "nowhere/out.jsonl", "--model=m"], "does not exist"),
        (["run", "in.jsonl", "-o", "out.jsonl"], "--model"),
        (["run", "in.jsonl", "-o", "out.jsonl", "--model=m", "--prompt={promt}"], "Did you mean 'prompt'"),
        (["score", "in.jsonl", "-o", "out.jsonl", "--model=m", "--choices=a,b"], "--output-prefix"),
        (["submit", "--model=m", "x", "--detach"], "jetfarm up"),
        (["up", "--workers=0", "--config=bad.toml"], "bad.toml, line 2: dispatcher.batch_token"),
        (["submit", "--model=m", "x", "--run=a\tb"], "control character"),
        (["up"], "--model"),
        (["up", "--model=m", "--quantize=fp8"], "int8 or int4"),
        (["up", "--config=torch.toml"], "torch.toml, line 2: models.m.quantize"),
        (["worker", "--model=m", "--config=torch.toml"], "torch.toml, line 2: models.m.quantize"),
        (["worker", "--model=m", "--engine=upstream"], "--upstream-url"),
        (["worker", "--model=m", "--upstream-url=http://127.0.0.1:1/v1", "--threads=2"], "--threads"),
        (["submit", "--model=m", "x", "--deadline=nan"], "--deadline"),
        (["submit", "--model=m", "x", "--session=a\tb"], "control character"),
        (["cancel"], "--run"),
        (["usage", "--from=2031-02-01", "--to=2031-01-31"], "--from 2031-02-01 is after --to"),
        (["keys", "create", "--tenant=a", "--nats=nats://127.0.0.1:1"], "Name it with --db"),
        (["migrate", "--db=mysql://x"], "not supported"),
    ],
)
def test_bad_arguments_exit_with_2_before_any_farm_starts(cli, arguments, cause):
    write_rows(cli.folder / "in.jsonl", [{"prompt": "x", "best": 1}])
    (cli.folder / "bad.toml").write_text("[dispatcher]\nbatch_token = 5\n")
    (cli.folder / "torch.toml").write_text("[models.m]\nquantize = 'fp8'\n")
    assert cause in cli(*arguments, status=2).stderr
    assert not cli.home.exists()


def test_compare_reads_what_run_and_score_wrote(standing, tiny_model):
    rows = [{"prompt": "The quick", "label": "dog"}, {"prompt": "x " * 999, "label": "fox"}]
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "The", "n": 2}}
    write_rows(standing.folder / "a.jsonl", rows)
    write_rows(standing.folder / "b.jsonl", [line])
    for kind, command, options, failed in (
        ("run", ["run", "a.jsonl", "--max-tokens=3", "--output-prefix=new_"], [], 1),
        ("score", ["score", "a.jsonl", "--choices= fox, dog"], ["--choices= fox, dog"], 1),
        ("batch", ["run", "b.jsonl", "--max-tokens=3"], [], 0),
    ):
        standing(*command, "--model", tiny_model, "-o", "compared.jsonl", "--overwrite", status=3 * failed)
        report = json.loads(standing("compare", "compared.jsonl", "compared.jsonl", "--json", *options).stdout)
        assert (report["kind"], report["agreeing"], report["errors_b"]["count"]) == (kind, 1, failed)
        assert bool(report["accuracy"]) == (kind != "batch")


def test_migrate_prepares_a_database_that_usage_then_reads(cli, db_url):
    assert "jetfarm migrate" in cli("usage", "--db", db_url, status=1).stderr
    assert "up to date" in cli("migrate", "--db", db_url).stdout
    assert json.loads(cli("usage", "--db", db_url, "--json").stdout) == []
