"""Real roles, scraped as Prometheus would."""

import asyncio
import json
import re
import sys

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.metrics.__main__ import time_farm
from jetfarm.db import keys
from jetfarm.metrics.catalogue import CATALOGUE, PREFIX
from tests.deployment import ROOT, Deployment, Role
from tests.postgres import Postgres
from tests.rig import MODEL, slow
from tests.servers import free_port, until

ROW = re.compile(r"^\| `(\w+)` \| (\w+) \|([^|]*)\| (\w+) \| (.*) \|$", re.MULTILINE)
DOCUMENTED = {name: rest for name, *rest in ROW.findall((ROOT / "docs/metrics.md").read_text())}
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "temperature": 0}
# The gateway of `jetfarm up`, and a worker whose jobs, of a millisecond each, cost 0.5.
GATEWAY = """
import os, sys; from pathlib import Path; from jetfarm.cli import gateway, loop, ports, place
place = place.Place(Path(sys.argv[1]), os.environ["JETFARM_NATS"], os.environ["JETFARM_DB"], Path(sys.argv[2]))
listener = ports.listen("127.0.0.1", int(sys.argv[4].partition("=")[2]))
loop.run(gateway.serve_gateway(place, listener, None, True, None, ("127.0.0.1", int(sys.argv[3]))))
"""
WORKER = """
import functools; from jetfarm.cli import roles; from tests import scripted
roles.serve_worker = functools.partial(roles.serve_worker, hourly_nanos=1_800_000 * 10**9)
scripted.main()
"""


class Scrape:
    def __init__(self, *texts):
        self.families = [family for text in texts for family in text_string_to_metric_families(text)]
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        found = [each for each in self.samples if each.name == PREFIX + name and each.labels.items() >= labels.items()]
        return sum(each.value for each in found)

    def series(self):
        return {(each.name, *sorted(each.labels.keys() - {"process"})) for each in self.samples}


def test_the_docs_list_the_catalogue():
    listed = {name: (kind, meaning.replace("`", "")) for name, (kind, _, _, meaning) in DOCUMENTED.items()}
    assert listed == {PREFIX + name: (kind.type, kind.help) for name, kind in CATALOGUE.items()}


async def test_one_port_or_many_tell_the_same_count_nothing_twice_and_tell_tenants_nothing(nats_server, tmp_path):
    def start(name, program, *arguments):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        farm.roles.append(Role(name, command, farm._env, tmp_path / f"own-{name}.log"))
        return farm.roles[-1]

    async def get(port, **headers):
        async with http.get(f"http://127.0.0.1:{port}/metrics", headers=headers) as response:
            return await response.text()

    async def whole():
        return Scrape(await get(own_port))

    async def one_by_one():
        return Scrape(*[await get(role.port) for role in farm.roles if role is not gateway and role.alive])

    async def until_scraped(condition):
        async def met():
            return condition(await whole())

        await until(met)

    async with (
        Deployment(tmp_path, nats_server.url, f"sqlite:///{tmp_path / 'bills.db'}") as farm,
        aiohttp.ClientSession() as http,
    ):
        await farm.start(workers=0, worker={"lease_s": 3}, **{"tenants.default": {"cache_s": 60}})
        gateway = start("gateway", GATEWAY, tmp_path, tmp_path / "farm.toml", own_port := free_port())
        standby, second_ledger = await farm.add("dispatcher", "ledger")
        await until(lambda: gateway.log.read_text().count("ready\n"))
        client = await farm.client(tenant="acme")

        # With no worker, jobs queue. A made-up model gets no label.
        jobs = await client.submit_many([{}] * 20, model=MODEL, prompt="abcd", max_tokens=3, priority="bulk")
        stray = await client.submit(model="made up", prompt="x")
        await until_scraped(
            lambda seen: seen("queue_age_seconds", model=MODEL) and seen("desired_workers", model=MODEL)
        )
        for seen in (await whole(), await one_by_one()):
            assert seen("queue_jobs", model=MODEL, priority="bulk") == 20
            assert (seen("queue_jobs", model="(other)"), seen("unfinished_jobs"), seen("workers")) == (1, 21, 0)
            assert sum(each.name == "jetfarm_ledger_lag_seconds" for each in seen.samples) == 1
        await stray.cancel()

        worker = start("worker", WORKER, f"--model={MODEL}")
        await asyncio.gather(*(job.result() for job in jobs))
        for change in ({}, {}, {"stream": True, "temperature": 1}, {"metadata": {"fault": "error"}, "temperature": 1}):
            async with http.post(f"http://127.0.0.1:{gateway.port}/v1/chat/completions", json=CHAT | change) as answer:
                await answer.read()
        await until_scraped(lambda seen: seen("results_total") == 25 and not seen("unfinished_jobs"))
        billed = await farm.bills()
        direct, farm_wide = await one_by_one(), await whole()
        for seen in (direct, farm_wide):
            assert (seen("workers"), seen("ready", role="ledger"), seen("ready", role="dispatcher")) == (1, 2, 2)
            assert [seen("results_total", status=status) for status in ("ok", "error", "cancelled")] == [23, 1, 1]
            assert (seen("errors_total", code="engine_error"), seen("job_seconds_count")) == (1, 23)
            assert (seen("time_to_first_token_seconds_count"), seen("queue_wait_seconds_count")) == (1, 23)
            assert round(seen("billed_total") * 1e9) == sum(bill.cost_nanos for bill in billed)
            assert (seen("billed_tokens_total", tenant="acme"), seen("work_cost_total", tenant="acme")) == (100, 10)
        assert [farm_wide("response_cache_lookups_total", outcome=each) for each in ("hit", "miss")] == [1, 1]
        assert direct.series() == {each for each in farm_wide.series() if not re.search("gateway|response", each[0])}

        # A worker that is lost costs a retry, and its time is in the usage report.
        long = await client.submit(model=MODEL, prompt="x", max_tokens=10**5, metadata=slow())
        await until_scraped(lambda seen: seen("worker_running_jobs") == 1 and not seen("queue_jobs"))
        served = (await whole()).families
        worker.kill()
        await until_scraped(lambda seen: seen("retries_total", model=MODEL))
        [acme] = json.loads(await farm.command("usage", "--json", "--tenant=acme"))
        assert (acme["work_cost"], acme["work_per_million"], acme["billed_per_million"]) == ("10", "100000", "4.1")

        # What is served is what the docs say.
        served += (await whole()).families
        labels = {}
        for family in served:
            name = family.name + "_total" * (family.type == "counter")
            for sample in family.samples:
                kind, listed, role, _ = DOCUMENTED[name]
                assert (family.type, role in ("all", sample.labels["process"].partition("-")[0])) == (kind, True)
                labels[name] = sample.labels.keys() - {"process", "le"}
                assert labels[name] == set(re.findall(r"\w+", listed))
        assert {
            name for name in DOCUMENTED.keys() - labels.keys() if not re.search("_gpu_|handover|prefill_workers", name)
        } == set()

        # With no ledger the lag grows.
        farm.ledger.kill()
        second_ledger.kill()
        await long.cancel()

        async def lagging():
            seen = await one_by_one()
            return seen("unbilled_results") == 1 and seen("ledger_lag_seconds") > 0

        await until(lagging)
        await farm.add("ledger")

        # The API's port.
        await until_scraped(lambda seen: seen("bills_total"))
        assert 'tenant="acme"' in await get(gateway.port)
        for headers in ({"X-Forwarded-For": "192.0.2.1"}, {"Host": "farm.example"}, {"Origin": "http://a.example"}):
            assert Scrape(await get(gateway.port, **headers)).series() == {("jetfarm_ready", "role")}
        keys.add(farm.db, keys.mint("zed", 0)[1])

        async def hidden():
            return "acme" not in (text := await get(gateway.port)) and "jetfarm_results_total" in text

        await until(hidden)
        assert 'tenant="acme"' in await get(own_port)

        nats_server.kill()
        for role in (gateway, standby):
            await role.until_status(503)
        assert (await whole()).series() >= {("jetfarm_ready", "role"), ("jetfarm_gateway_open_requests",)}
        assert (await whole())("ready") == (await one_by_one())("ready") == 0


async def test_an_idle_ledger_and_a_gateway_are_unready_while_postgres_is_away(nats_server, tmp_path):
    with Postgres() as own:
        async with Deployment(tmp_path, nats_server.url, own.new_database()) as farm:
            await farm.start(workers=0)
            [gateway] = await farm.add("gateway")
            await asyncio.to_thread(own.stop, immediate=True)
            for role in (farm.ledger, gateway):
                assert await role.get("/readyz") == (503, "the database is away\n")
                assert Scrape((await role.get("/metrics"))[1]).samples[0].value == 0
            assert (await gateway.get("/readyz?own"))[0] == 200
            await asyncio.to_thread(own.start)
            for role in (farm.ledger, gateway):
                await role.until_status(200)


async def test_the_benchmark_really_patches_recording_out():
    timing, _ = await time_farm(100, on=False)  # it fails if anything is counted
    assert timing.cpu_us.keys() >= {"dispatcher", "ledger", "worker"}
