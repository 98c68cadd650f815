"""examples/permissions.conf on a real server with TLS, as a tenant's program meets it."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

import jetfarm
from jetfarm.broker import jetstream
from jetfarm.broker.permissions import accounts
from jetfarm.broker.progress import Progress, Told, telling
from jetfarm.cli.nats_binary import find_nats_server
from jetfarm.config import load_config
from jetfarm.protocol.subjects import Lane, Subjects, job_key
from tests.certificates import make_certificates
from tests.deployment import Deployment
from tests.rig import MODEL, Rig, slow
from tests.servers import NatsServer, until

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
NAMES = Subjects()


@pytest.fixture
def secured(tmp_path, monkeypatch):
    """A server that wants a client certificate and a password. `login(user)` gives both."""
    tls = make_certificates(tmp_path)
    for variable, user in (("", "jetfarm"), ("_acme", "acme"), ("_globex", "globex")):
        monkeypatch.setenv(f"JETFARM_PASSWORD{variable}", f"secret-of-{user}")
    config = f"""
        tls {{cert_file: "{tls["tls_cert"]}", key_file: "{tls["tls_key"]}", ca_file: "{tls["tls_ca"]}", verify: true}}
        {(EXAMPLES / "permissions.conf").read_text()}
    """
    with NatsServer(tmp_path / "nats", config) as server:
        server.login = lambda user: {"user": user, "password": f"secret-of-{user}", **tls}
        yield server


@pytest.fixture
async def farm(secured, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(secured.url, f"sqlite:///{tmp_path / 'bills.db'}", stack)
        rig.prefix = NAMES.prefix
        await rig.start(nats=secured.login("jetfarm"))
        rig.acme, rig.globex = [await rig.client(tenant=name, **secured.login(name)) for name in ("acme", "globex")]
        yield rig


def test_the_example_is_what_the_command_prints():
    tenants = load_config(EXAMPLES / "tenants.toml").tenants
    assert accounts(NAMES, tenants) == (EXAMPLES / "permissions.conf").read_text()


def test_odd_tenant_names_make_a_valid_file(tmp_path):
    text = accounts(NAMES, ["team-a", "team_a", 'a "b" $c }', "équipe.>"])
    (tmp_path / "nats.conf").write_text(text)
    env = {word.strip("$}]"): "x" for word in text.split() if word.startswith("$JETFARM_PASSWORD")}
    assert len(env) == 5
    subprocess.run([find_nats_server(), "-t", "-c", tmp_path / "nats.conf"], env=env, check=True)


async def test_a_tenant_can_do_all_that_the_sdk_offers(farm):
    acme = farm.acme
    job = await acme.submit(model=MODEL, prompt="x", max_tokens=10_000, stream=True, run="r", metadata=slow())
    early = job.stream()
    text = (await anext(early)).text + (await anext(early)).text
    assert (await anext(job.stream())).offset == 0
    await acme.cancel(run="r")
    assert text + "".join([chunk.text async for chunk in early]) == (await job.result()).text

    large = await acme.submit(model=MODEL, prompt="x" * 3_000_000, max_tokens=30, run="r", metadata={"width": "100000"})
    assert len((await large.result()).text) == 3_000_000
    assert [result.id async for result in acme.results("r", name="n", follow=False)] == [job.id, large.id]
    assert [result.id async for result in acme.results("r", name="n", follow=False)] == []
    assert "no worker" in await acme.why_waiting("absent")
    assert {bill.tenant for bill in await farm.settled()} == {"acme"}


async def test_a_login_is_good_only_for_its_own_tenant(farm, secured):
    with pytest.raises(jetfarm.JetfarmError, match="Check the tenant"):
        await farm.client(tenant="globex", **secured.login("acme"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"password": "wrong"}, "(?i)authorization"),
        ({"tls_ca": None}, "certificate"),
        ({"tls_key": "absent"}, "absent"),
    ],
)
async def test_a_wrong_login_is_refused_with_the_cause(secured, change, cause):
    with pytest.raises(jetfarm.JetfarmError, match=cause):
        await jetfarm.connect(secured.url, tenant="acme", **secured.login("acme") | change)


async def test_a_tenant_can_neither_publish_nor_read_as_another(farm, secured):
    secret = await farm.globex.submit(model=MODEL, prompt="x" * 300_000, id="a", stream=True)
    await secret.result()
    await (await farm.acme.submit(model=MODEL, prompt="x", id="own")).result()
    key, theirs = job_key("globex", "", "a"), NAMES.job(Lane("standard", MODEL, "globex"))
    job = json.dumps({"v": 1, "id": "forged", "kind": "completion", "body": {"prompt": "x"}}).encode()
    consumer = {"stream_name": NAMES.results_stream, "config": {"name": "c", "filter_subject": "jetfarm.results.>"}}
    calls = {
        theirs: job,
        NAMES.result("globex", job_key("globex", "", "b")): b"x",
        NAMES.result("acme", job_key("acme", "", "b")): b"x",
        NAMES.cancel("globex", key): b'{"jobs_seq": 99}',
        NAMES.status: b"",
        NAMES.account("acme"): b"x",
        NAMES.under("record.file.acme.a"): b"x",
        f"$JS.API.DIRECT.GET.{NAMES.files_stream}": b'{"seq": 1}',
        f"$JS.API.DIRECT.GET.{NAMES.cache_stream}": b'{"seq": 1}',
        f"$JS.API.DIRECT.GET.{NAMES.receipts_stream}": b'{"seq": 1}',
        f"$JS.API.DIRECT.GET.{NAMES.results_stream}.{NAMES.result('globex', key)}": b"",
        f"$JS.API.DIRECT.GET.{NAMES.results_stream}.jetfarm.results.*.*.*": b"",
        f"$JS.API.DIRECT.GET.{NAMES.results_stream}": b'{"seq": 1}',
        f"$JS.API.DIRECT.GET.{NAMES.results_stream}.{NAMES.result('acme', key)}": b'{"seq": 1}',
        f"$JS.API.DIRECT.GET.{NAMES.tokens_stream}.{NAMES.log('globex', key)}": b"",
        f"$JS.API.STREAM.MSG.GET.{NAMES.results_stream}": b'{"seq": 1}',
        f"$JS.API.STREAM.MSG.GET.OBJ_{NAMES.bucket('globex')}": b'{"seq": 1}',
        f"$JS.API.STREAM.INFO.{NAMES.jobs_stream}": b"",
        f"$JS.API.CONSUMER.NAMES.{NAMES.results_stream}": b"",
        f"$JS.API.CONSUMER.CREATE.{NAMES.results_stream}.c.jetfarm.results.>": json.dumps(consumer).encode(),
        f"$JS.API.CONSUMER.CREATE.{NAMES.results_stream}.c.jetfarm.results.acme.>": json.dumps(consumer).encode(),
        f"$JS.API.CONSUMER.MSG.NEXT.{NAMES.results_stream}.ledger": b'{"batch": 1, "no_wait": true}',
        f"$JS.API.CONSUMER.DELETE.{NAMES.results_stream}.ledger": b"",
    }
    connection = farm.acme._connection
    for subject, data in calls.items():
        with contextlib.suppress(jetfarm.JetfarmError):
            answer = await connection.request(subject, data, timeout_s=0.3)
            assert b'"error"' in answer.data or answer.status == "408", subject
            assert "ledger" not in subject

    heard = []
    async with contextlib.AsyncExitStack() as stack:
        for subject in ("jetfarm.tokens.globex.*", "jetfarm.done.*.*.*", "jetfarm.jobs.*.*.*", "jetfarm.batches.*"):
            await stack.enter_async_context(connection.listen(subject, heard.append))
        # A reply subject is the other way to name where a message goes.
        own = f"$JS.API.DIRECT.GET.{NAMES.results_stream}.{NAMES.result('acme', job_key('acme', '', 'own'))}"
        await connection.send(own, reply=theirs)
        assert (await connection.request(own)).data
        await (await farm.globex.submit(model=MODEL, prompt="x", id="b", stream=True)).result()
        await connection.client.flush()
    assert heard == []
    assert sorted(bill.job_id for bill in await farm.settled()) == ["a", "b", "own"]
    assert (await jetstream.stream_info(farm.operator, NAMES.jobs_stream)).state.last_seq == 3


async def test_every_role_and_command_logs_in_over_tls(secured, tmp_path):
    async with Deployment(tmp_path, secured.url, f"sqlite:///{tmp_path / 'bills.db'}") as deployment:
        await deployment.start(nats=secured.login("jetfarm"))
        async with jetfarm.connect(secured.url, tenant="acme", **secured.login("acme")) as acme:
            await (await acme.submit(model=MODEL, prompt="x")).result()
        assert "Checked 1 results and 1 bills" in await deployment.command("audit")


async def test_a_tenant_can_tell_only_its_own_progress(farm):
    told, connection = Told(), farm.acme._connection
    async with told.listening(farm.operator):
        await jetstream.stream_info(farm.operator, NAMES.jobs_stream)  # the server now has the subscription
        for tenant in ("globex", "acme"):
            async with telling(connection, tenant, lambda: Progress("nightly", 5, 5)):
                pass
        heard = await until(lambda: told.runs(0))
    assert [(tenant, progress.state) for tenant, progress, _ in heard] == [("acme", "done")]
