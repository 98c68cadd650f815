"""`jetfarm gateway`, `keys` and `usage` as processes, beside the rig's farm."""

import asyncio
import csv
import io
import json
import signal
import sys
import time
from contextlib import closing

import aiohttp
import openai
import pytest

from jetfarm.cli.keys import expiry_s
from jetfarm.db import bills, keys
from jetfarm.db.database import Database
from jetfarm.errors import BadInput
from tests.db.test_bills import ended
from tests.rig import MODEL, slow
from tests.servers import free_port, until

PROMPT = "The vault's code is swordfish"
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": PROMPT}], "max_tokens": 3}


async def start_gateway(cli, rig, *flags):
    (cli.folder / "farm.toml").write_text(f'prefix = "{rig.prefix}"\n[gateway]\ndrain_s = 600\n')
    cli.env |= {"JETFARM_NATS": rig.url, "JETFARM_DB": rig.db_url, "JETFARM_LOG": "debug"}
    process = cli.start("gateway", "--config=farm.toml", f"--port={(port := free_port())}", *flags)
    assert await asyncio.to_thread(process.stdout.readline) == "ready\n", process.stderr.read()
    return process, f"http://127.0.0.1:{port}"


def client_of(url, key):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


async def test_on_postgres_a_key_lives_until_it_is_revoked_a_nul_is_billed_and_the_log_has_no_secret(
    cli, rig, postgres
):
    async def command(*arguments):
        return await asyncio.to_thread(cli, *arguments)

    rig.db_url = postgres.new_database()
    await rig.start()
    gateway, url = await start_gateway(cli, rig)
    created = await command("keys", "create", "--tenant=acme", f"--model={MODEL}", "--expires=2d", "--name=ci")
    key = created.stdout.removesuffix("\n")
    assert keys.is_well_formed(key)

    async with client_of(url, key) as client, client_of(url, key + "x") as stranger:
        notes = [{}, {"user": "a\0b"}, {"metadata": {"k\0": "v\0"}}, {}]
        await asyncio.gather(*(client.chat.completions.create(**CHAT, **note) for note in notes))
        billed = [(bill.tenant, bill.completion_tokens, bill.cost_nanos > 0) for bill in await rig.settled()]
        assert billed == [("acme", 3, True)] * 4

        for who, fault in ((stranger, {}), (client, {"n": PROMPT}), (client, {"metadata": {"fault": "error"}})):
            with pytest.raises(openai.APIStatusError):
                await who.chat.completions.create(**CHAT, **fault)

        async def refused():
            [answer] = await asyncio.gather(client.get("/models", cast_to=object), return_exceptions=True)
            return isinstance(answer, openai.AuthenticationError)

        assert not await refused()
        revoked = await command("keys", "revoke", key)
        await until(refused)

    listed = await command("keys", "list", "--json")
    [row] = json.loads(listed.stdout)
    assert row.items() >= {"id": key[:15], "tenant": "acme", "name": "ci", "state": "revoked"}.items()
    assert (row["models"], row["expires"] > row["created"]) == ([MODEL], True)
    async with aiohttp.ClientSession(url) as http, http.get("/metrics") as response:
        metrics = await response.text()
    assert 'jetfarm_gateway_requests_total{route="/v1/chat/completions",status="200"} 4.0' in metrics

    gateway.terminate()
    log = (await asyncio.to_thread(cli.finish, gateway)).stderr
    assert url in log
    for secret in ("swordfish", key[16:]):
        assert secret not in log + metrics + created.stderr + revoked.stdout + listed.stdout


async def test_sigterm_lets_streams_go_on_and_a_second_signal_cancels_them(cli, rig):
    await rig.start()
    gateway, url = await start_gateway(cli, rig, "--host=0.0.0.0")
    async with client_of(url, "any") as client:
        with pytest.raises(openai.AuthenticationError):  # off loopback
            await client.chat.completions.create(**CHAT)
        client.api_key, key = keys.mint("acme", time.time())
        keys.add(rig.db, key)
        endless = CHAT | {"max_tokens": 100_000, "metadata": slow(), "stream": True}
        async with await client.chat.completions.create(**endless) as stream:
            gateway.terminate()

            async def closed():
                [answer] = await asyncio.gather(client.get("/models", cast_to=object), return_exceptions=True)
                return isinstance(answer, openai.APIConnectionError)

            await until(closed)
            for _ in range(30):
                await anext(stream)
            assert gateway.poll() is None
            gateway.send_signal(signal.SIGTERM)
            assert "jetfarm keys create" in (await asyncio.to_thread(cli.finish, gateway)).stderr
    [bill] = await rig.settled()
    assert (bill.status, bill.completion_tokens >= 28) == ("cancelled", True)


def test_the_gateway_names_the_extra_that_it_lacks(cli):
    program = "import sys; sys.modules['fastapi'] = None; from jetfarm.__main__ import main; main()"
    [line] = cli.finish(cli.spawn(sys.executable, "-c", program, "gateway"), 1).stderr.splitlines()
    assert "pip install '.[server]'" in line


def test_a_home_takes_a_key_before_any_farm_and_exports_its_usage_as_text(cli):
    key = cli("keys", "create", "--tenant=[red]acme", "--priority=bulk").stdout.strip()
    assert cli("keys", "list").stdout.splitlines()[-1].split()[:6] == [
        key[:15],
        "[red]acme",
        "-",
        "active",
        "all",
        "bulk",
    ]
    assert cli.home.stat().st_mode & 0o777 == 0o700

    runs = ["=1+1", "@SUM(A1)", 'a,"b"', "Zoë", "too early", "too late"]
    days = [1, 1, 2, 2, 0, 3]
    with closing(Database(f"sqlite:///{cli.home / 'bills.db'}")) as db:
        bills.record(db, [ended(n, run=run, finished_ns=days[n] * bills.DAY_NS) for n, run in enumerate(runs)])
    exported = cli("usage", "--by=run", "--from=1970-01-02", "--to=1970-01-03", "--csv").stdout
    found = [(row["run"], row["cost"]) for row in csv.DictReader(io.StringIO(exported))]
    assert found == [(run, "0.000000007") for run in ("'=1+1", "'@SUM(A1)", "Zoë", 'a,"b"')]


@pytest.mark.parametrize(
    ("text", "expected"), [("90m", 5500), ("1970-01-02", 86_400), ("1970-01-02T01:00+01:00", 86_400)]
)
def test_an_expiry_is_a_span_or_a_time(text, expected):
    assert expiry_s(text, 100) == expected


@pytest.mark.parametrize("text", ["", "90", "0d", "-1d", "1970-01-01", "2031-02-30", "999999999999w"])
def test_a_bad_expiry_is_refused(text):
    with pytest.raises(BadInput, match="--expires"):
        expiry_s(text, 100)
