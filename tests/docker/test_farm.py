"""The compose file's farm, on real NATS, Postgres, Prometheus and a real model."""

import asyncio
import contextlib
import json
import math
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request

import pytest
import yaml

import jetfarm
from jetfarm.db import bills
from jetfarm.db.database import Database
from jetfarm.errors import JetfarmError
from tests.docker.engine import run_script
from tests.docker.stack import Stack
from tests.docker.tools import DOCKER, ROOT, flags_of
from tests.postgres import Postgres
from tests.servers import WAIT_S, until

ROLES = ("gateway", "worker", "dispatcher", "ledger")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Postgres() as postgres, contextlib.closing(Stack(tmp_path_factory.mktemp("compose"), postgres)) as stack:
        stack.up()
        stack.key = stack.run("gateway", "keys", "create", "--tenant=acme").strip()
        stack.model = flags_of(stack.services["worker"]["command"])["--model"]
        yield stack


def fetch(url, body=None, **headers):
    """The status and the body."""
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=WAIT_S)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read()


def chat(stack, text, key=None, **body):
    body = {"model": stack.model, "messages": [{"role": "user", "content": text}], "max_tokens": 8, **body}
    headers = {"Authorization": f"Bearer {key or stack.key}", "Content-Type": "application/json"}
    return fetch(f"http://{stack.address('gateway', 8000)}/v1/chat/completions", body, **headers)


def connect(stack):
    return jetfarm.connect(stack.environment("dispatcher")["JETFARM_NATS"], tenant="acme")


def billed(stack):
    """Every bill, once the audit has found them equal to the results."""
    stack.run("ledger", "audit")
    with contextlib.closing(Database(stack.environment("ledger")["JETFARM_DB"])) as db:
        return list(bills.bills_since(db, 0))


def test_a_request_is_answered_and_billed(stack):
    answer = json.loads(chat(stack, "What is the capital of France?", temperature=0)[1])
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert chat(stack, "Hello.", key="wrong")[0] == 401
    bill = billed(stack)[-1]
    assert (bill.tenant, bill.completion_tokens) == ("acme", answer["usage"]["completion_tokens"])
    assert bill.cost_nanos > 0


def test_the_doctor_passes_beside_the_gateway(stack):
    """The config also has a model for vLLM, which is not installed here."""
    found = {
        check["check"]: check["status"] for check in json.loads(stack.run("gateway", "doctor", "--json"))["checks"]
    }
    assert [found[check] for check in ("broker", "broker.permissions", "database")] == ["ok"] * 3


@pytest.mark.parametrize("login", ["", "jetfarm:wrong@"])
async def test_nats_wants_its_password(stack, login):
    with pytest.raises(JetfarmError, match=r"(?i)authoriz|login"):
        async with jetfarm.connect(f"nats://{login}{stack.address('nats', 4222)}"):
            pass


async def test_prometheus_has_data_for_the_dashboard_the_alerts_and_keda(stack):
    dashboard = json.loads((DOCKER / "grafana/dashboards/jetfarm.json").read_text())
    queries = {target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())}
    queries |= {re.fullmatch(r"label_values\((.*), model\)", dashboard["templating"]["list"][0]["query"])[1]}
    _, scaler = yaml.safe_load_all((DOCKER / "kubernetes/worker-cpu.yaml").read_text())
    queries |= {scaler["spec"]["triggers"][0]["metadata"]["query"], "count(up == 1) == 4"}
    queries |= set(re.findall(r"jetfarm_\w+", (DOCKER / "prometheus/alerts.yml").read_text()))
    # A fallback would hide a wrong name, and only a lost worker makes a retry.
    queries = {query if "retries" in query else query.removesuffix(" or vector(0)") for query in queries}
    catalogue = set(re.findall(r"jetfarm_\w+", (ROOT / "docs/metrics.md").read_text()))
    named = set(re.findall(r"jetfarm_\w+", " ".join(queries)))
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in named} <= catalogue

    def ask(path, **parameters):
        url = f"http://{stack.address('prometheus', 9090)}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        status, body = fetch(url)
        assert status == 200, (parameters, body)
        return json.loads(body)["data"]

    def values(query):
        found = ask("query", query=query.replace("$model", ".*").replace("$__rate_interval", "1m"))
        return [float(series["value"][1]) for series in found["result"]]

    async def all_have_data():
        assert chat(stack, "Name a colour.", stream=True, max_tokens=3)[0] == 200
        assert chat(stack, "Say too much. " * 3000)[0] == 400
        queries.difference_update([each for each in queries if any(map(math.isfinite, values(each)))])
        await asyncio.sleep(0.5)  # a scrape's interval
        return not queries

    try:
        await until(all_have_data)
    except AssertionError as error:
        raise AssertionError(f"No data for {sorted(queries)}") from error
    assert values('ALERTS{alertstate="firing"}') == []
    assert {rule["health"] for group in ask("rules")["groups"] for rule in group["rules"]} == {"ok"}


async def test_a_backup_restores_every_job_result_bill_and_key(stack):
    async def submit(farm, name):
        options = {"model": stack.model, "run": "kept", "max_tokens": 3}  # sampled, so a second run would differ
        return [await farm.submit(prompt=f"Item {n} is", id=f"{name}-{n}", **options) for n in range(5)]

    async def all_results():
        found = {}
        async with connect(stack) as farm, asyncio.timeout(WAIT_S):
            async for result in farm.results(run="kept"):
                assert found.setdefault(result.id, result) is result
                if len(found) == 15:
                    break
        return found

    async with connect(stack) as farm:
        ended = [await job.result() for job in await submit(farm, "billed")]
        before = billed(stack)
        stack.stop("ledger")
        assert not stack.is_healthy("ledger")
        ended += [await job.result() for job in await submit(farm, "unbilled")]
        stack.processes["worker"].send_signal(signal.SIGSTOP)
        await submit(farm, "unfinished")
    run_script(stack, "backup", "a backup")
    assert stack.is_healthy("nats")
    assert stack.is_healthy("ledger")
    assert "exists" in run_script(stack, "backup", "a backup", status=2)
    assert "has both" in run_script(stack, "restore", "a backup", status=2)

    stack.kill(*ROLES, "nats")
    stack.remove_volume("streams")
    stack.remove_volume("database")
    run_script(stack, "restore", "a backup")
    results = await all_results()
    assert [results[result.id] for result in ended] == ended
    assert not any(result.error for result in results.values())
    assert chat(stack, "Hello.")[0] == 200
    after = billed(stack)
    assert set(before) <= set(after)
    assert sorted(bill.job_id for bill in after if bill.run == "kept") == sorted(results)

    # The gateway is left out from here on, and the worker is a scripted one, which starts at once.
    stack.kill(*ROLES)
    del stack.services["worker"], stack.services["gateway"]
    stack.remove_volume("database")
    assert "Restored the streams" not in run_script(stack, "restore", "a backup")
    assert billed(stack) == after

    stack.kill(*ROLES, "nats")
    stack.remove_volume("streams")
    assert "Restored the database" not in run_script(stack, "restore", "a backup")
    command = [sys.executable, "-m", "tests.scripted", f"--model={stack.model}"]
    stack.processes["worker"] = subprocess.Popen(command, cwd=ROOT, env=stack.environment("dispatcher"))
    assert (await all_results())["unfinished-0"] != results["unfinished-0"]  # it ran again
    differences = stack.run("ledger", "audit", "--json", status=1)
    assert sorted(json.loads(line)["kind"] for line in differences.splitlines()) == ["mismatch"] * 5 + ["no_result"]
    with contextlib.closing(Database(stack.environment("ledger")["JETFARM_DB"])) as db:
        assert list(bills.bills_since(db, 0)) == after


def test_a_damaged_backup_is_refused(stack):
    folder = stack.folder / "damaged"
    folder.mkdir()
    for name in ("streams.tar", "database.dump", "checksums"):
        (folder / name).write_text("cut short")
    assert "not a whole, undamaged backup" in run_script(stack, "restore", "damaged", status=2)
