import asyncio
import hashlib
import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from aiohttp import web

from jetfarm.broker import jetstream, permissions
from jetfarm.broker.streams import stream_configs
from jetfarm.cli.doctor import models, rounds, screen, services
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.launcher import migrate
from jetfarm.cli.nats_binary import find_nats_server
from jetfarm.cli.place import Place
from jetfarm.protocol.subjects import Subjects
from jetfarm.workers.engines import checkup
from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch import native
from tests.servers import NatsServer, free_port, until
from tests.workers.engines.tiny import tiny_tokenizer
from tests.workers.engines.torch.embedding.models import save_cross_encoder
from tests.workers.engines.upstream.fake import Fake

PASSWORD = "hunter22"
LIGHT = """
import sys
sys.modules.update(dict.fromkeys(["sqlalchemy", "psycopg", "torch", "transformers", "aiohttp", "opentelemetry"]))
from jetfarm.__main__ import main
main()
"""


def by_check(findings):
    assert PASSWORD not in screen.as_json(findings)
    assert all(finding.fix for finding in findings if finding.status in ("warn", "fail"))
    return {each.check: f"{each.status}: {each.detail} {each.fix}" for each in findings}


async def broker(folder, url=None, config="", tenant="default", limit_s=60):
    (folder / "farm.toml").write_text(config)
    place = Place(folder / "home", url, None, folder / "farm.toml")
    return by_check(await rounds._within(limit_s, "broker", services.broker(place, tenant)))


async def database(folder, url):
    return by_check([each async for each in services.database(Place(folder, None, url))])["database"]


def engine(folder, model, **options):
    return by_check(list(checkup.examine("torch", str(folder), EngineOptions(str(model), **options))))


def test_a_sound_machine_passes_and_is_left_as_it_was(cli, tiny_model):
    report = json.loads(cli("doctor", "--model", tiny_model, "--json").stdout)
    found = {each["check"]: each["status"] for each in report["checks"]}
    own = ("config", "extras", "broker", "database", "kernel", "model.access", "model.support", "model.memory")
    assert (report["ok"], {found[check] for check in own}) == (True, {"ok"})
    assert not list(cli.folder.iterdir())


def test_a_light_install_names_each_missing_extra_and_hides_passwords(cli):
    port = free_port()
    cli.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{port}"
    urls = [f"--nats=nats://me:{PASSWORD}@127.0.0.1:{port}", f"--db=postgresql://me:{PASSWORD}@127.0.0.1:{port}/x"]
    done = cli.finish(cli.spawn(sys.executable, "-c", LIGHT, "doctor", "--model=m", *urls), 1)
    failures = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("FAIL")]
    assert failures == ["tracing", "broker", "database", "engine"]
    assert all(text in done.stdout for text in ("connection refused", "'.[otel]'", "'.[server]'", "'.[torch]'"))
    assert PASSWORD not in done.stdout + done.stderr


async def test_a_wrong_config_is_a_finding(tmp_path):
    (path := tmp_path / "farm.toml").write_text(f'[nats]\npasword = "{PASSWORD}"\n')
    found = by_check(await rounds.examine(rounds.Asked(tmp_path, None, None, path, "default", None, EngineFlags(), 60)))
    assert found["config"].startswith("fail")
    assert "pasword" in found["config"]


async def test_a_local_farm_needs_a_server_and_a_home(tmp_path, monkeypatch):
    monkeypatch.setenv("JETFARM_NATS_SERVER", str(tmp_path / "none"))
    (tmp_path / "home").write_text("")
    found = await broker(tmp_path)
    assert "fail: JETFARM_NATS_SERVER names" in found["broker"]
    assert "Pass another --home" in found["broker.room"]


async def test_a_broker_is_examined_without_a_change_before_and_after_its_streams_exist(tmp_path, rig):
    config = f'prefix = "{rig.prefix}"\n'
    streams = len(stream_configs(Subjects(rig.prefix), rig.config.streams))
    for _ in range(2):
        assert f"{streams} do not exist yet" in (await broker(tmp_path, rig.url, config))["broker.room"]
    assert "in no cluster" in (await broker(tmp_path, rig.url, "[streams]\nreplicas = 3"))["broker.room"]
    rig.configure(streams={"jobs_mb": 1})
    await rig.stop(await rig.add_dispatcher())
    found = await broker(tmp_path, rig.url, config)
    assert (len(found), {text[:3] for text in found.values()}) == (5, {"ok:"})
    connection = await rig.connection()
    assert await jetstream.consumer_info(connection, connection.names.jobs_stream, "doctor") is None
    await jetstream.append(connection, connection.names.under("jobs.bulk.m.t"), b"x" * 1_000_000)
    assert "95% full" in (await broker(tmp_path, rig.url, config))["broker.room"]


async def test_each_fault_of_an_account_is_named(tmp_path):
    def account(name, limits="jetstream: enabled", rights=""):
        return f"{name} {{ {limits}\nusers: [{{user: {name}, password: {PASSWORD}\n{rights}}}] }}\n"

    cases = {
        "plain": ({"limits": ""}, "broker.jetstream", "jetstream: enabled"),
        "small": ({"limits": "jetstream {max_file: 100MB}"}, "broker.room", "has room for 100"),
        "few": ({"limits": "jetstream {max_streams: 2}"}, "broker.room", "max_streams"),
        "reader": (
            {"rights": 'permissions {publish {deny: "$JS.API.STREAM.CREATE.>"}}'},
            "broker.permissions",
            "CREATE",
        ),
        "deaf": (
            {"rights": 'permissions {subscribe {allow: "jetfarm.inbox.>"}}'},
            "broker.permissions",
            "subscribe to",
        ),
        "mute": ({"rights": 'permissions {publish {allow: "$JS.>"}}'}, "broker.permissions", "publish to jetfarm."),
    }
    accounts = "".join(account(name, **settings) for name, (settings, _, _) in cases.items())
    with NatsServer(tmp_path / "nats", f"accounts {{\n{accounts}}}") as server:
        for name, (_, check, words) in cases.items():
            found = (await broker(tmp_path, server.url.replace("//", f"//{name}:{PASSWORD}@")))[check]
            assert found.startswith("fail"), name
            assert words in found
        for login in (f"nobody:{PASSWORD}", f"plain:{PASSWORD}/x", f"plain:{PASSWORD},x"):
            assert (await broker(tmp_path, server.url.replace("//", f"//{login}@")))["broker"].startswith("fail")
        server.process.send_signal(signal.SIGSTOP)
        assert "did not finish in 0.2 s" in (await broker(tmp_path, server.url, limit_s=0.2))["broker"]


async def test_a_tenants_login_is_told_apart(tmp_path, monkeypatch):
    for name in ("JETFARM_PASSWORD", "JETFARM_PASSWORD_acme"):
        monkeypatch.setenv(name, PASSWORD)
    with NatsServer(tmp_path / "nats", permissions.accounts(Subjects("jetfarm"), ["acme"])) as server:
        url = server.url.replace("//", f"//acme:{PASSWORD}@")
        assert (await broker(tmp_path, url, tenant="acme"))["broker.permissions"].startswith("warn")
        assert "--tenant" in (await broker(tmp_path, url))["broker.permissions"]
        assert (await broker(tmp_path, url.replace("acme", "jetfarm")))["broker.permissions"].startswith("ok")


async def test_a_server_without_jetstream_fails(tmp_path):
    port = free_port()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        [find_nats_server(), "-a", "127.0.0.1", "-p", str(port)], stderr=subprocess.DEVNULL
    ) as server:
        try:
            await until(listens)
            assert "with -js" in (await broker(tmp_path, f"nats://127.0.0.1:{port}"))["broker.jetstream"]
        finally:
            server.kill()


async def test_a_database_must_be_migrated(tmp_path, db_url):
    for _ in range(2):
        assert "Run `jetfarm migrate`" in await database(tmp_path, db_url)
    migrate(db_url)
    assert (await database(tmp_path, db_url)).startswith("ok")


async def test_a_database_that_is_away_broken_or_misnamed_fails(tmp_path):
    (tmp_path / "junk.db").write_text("junk" * 100)
    for url, words in {
        f"postgresql://me:{PASSWORD}@127.0.0.1:{free_port()}/x": "Start the server",
        f"sqlite:///{tmp_path}/junk.db": "not a database",
        f"mysql://me:{PASSWORD}@127.0.0.1/x": "not supported",
    }.items():
        found = await database(tmp_path, url)
        assert found.startswith("fail")
        assert words in found


@pytest.mark.parametrize(
    ("settings", "check", "words"),
    [
        ({"model_type": "mamba"}, "model.support", "does not run"),
        ({"intermediate_size": 10**11}, "model.memory", "Use a smaller model"),
    ],
)
def test_a_model_that_would_not_start_fails(tmp_path, tiny_model, settings, check, words):
    path = Path(shutil.copytree(tiny_model, tmp_path / "model"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    found = engine(tmp_path, path.parent)[check]
    assert found.startswith("fail")
    assert words in found
    (path.parent / "model.safetensors").unlink()
    assert "has no weights" in engine(tmp_path, path.parent)["model.access"]


def test_a_missing_folder_device_or_kernel_is_named(tmp_path, monkeypatch):
    found = engine(tmp_path, tmp_path / "none", device=f"cuda:{torch.cuda.device_count()}")
    assert "fail: There is no folder" in found["model.access"]
    assert "fail: There is no device" in found["device"]
    monkeypatch.setattr(native, "_library", lambda: None)
    assert "warn: The CPU kernels are not built" in engine(tmp_path, "", device="cpu")["kernel"]


async def test_a_hub_is_asked_for_no_weights_and_its_refusals_are_told_apart(tmp_path, tiny_model, monkeypatch):
    fetched, port = [], free_port()

    async def hub(request):
        name, path = request.path.split("/")[2], Path(tiny_model, request.path.rpartition("/")[2])
        headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha1(path.name.encode()).hexdigest()}"'}
        if name in ("GatedRepo", "RepoNotFound"):
            return web.Response(status=401, headers={"X-Error-Code": name})
        if not path.is_file():
            return web.Response(status=404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        data = path.read_bytes()[request.http_range]
        fetched.extend([path.name] * (request.method == "GET" and "Range" not in request.headers))
        return web.Response(body=data, headers=headers)

    async def ask(*names):
        program = (
            "import sys; from jetfarm.workers.engines import checkup;"
            "print([checkup.access(name, sys.argv[1]).detail for name in sys.argv[2:]])"
        )
        command = [sys.executable, "-c", program, tmp_path / "scratch", *names]
        return await asyncio.to_thread(subprocess.check_output, command, text=True)

    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    for name in ("HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    assert "cannot be reached" in await ask("org/open")
    runner = web.ServerRunner(web.Server(hub), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        said = await ask("org/GatedRepo", "org/RepoNotFound")
        (checks,) = models.checks(Place(tmp_path), "org/open", EngineFlags())
        found = by_check([each async for each in checks])
    finally:
        await runner.cleanup()
    assert "org/GatedRepo is gated" in said
    assert "no model org/RepoNotFound" in said
    assert [found.get(f"model.{part}", "")[:3] for part in ("access", "support", "memory")] == ["ok:"] * 3, str(found)
    assert "config.json" in fetched
    assert "model.safetensors" not in fetched
    assert not (tmp_path / "cache").exists()


async def test_an_engine_that_hangs_or_crashes_is_a_finding(tmp_path, monkeypatch):
    for program, limit_s, words in (("time.sleep(600)", 0.2, "did not finish"), ("os._exit(9)", 60, "status 9")):
        monkeypatch.setattr(models, "CHECKUP", (sys.executable, "-c", f"import os, time; {program}"))
        (checks,) = models.checks(Place(tmp_path), "m", EngineFlags())
        assert words in str(by_check(await rounds._within(limit_s, "model", checks)))


async def test_a_providers_key_is_tried_with_no_job(tmp_path, monkeypatch):
    async def found(key):
        monkeypatch.setenv("PROVIDER_KEY", key)
        flags = EngineFlags(upstream_url=fake.url, upstream_key_env="PROVIDER_KEY")
        return by_check([each async for each in models.checks(Place(tmp_path), "llama", flags)[0]])["provider"]

    fake = Fake()
    await fake.start()
    try:
        assert (await found(fake.key)).startswith("ok")
        assert "Check the key in PROVIDER_KEY" in await found(PASSWORD)
    finally:
        await fake.stop()
    assert "is down" in await found(fake.key)
    assert not fake.posts


def test_a_cross_encoder_is_checked_as_one(tmp_path):
    assert "a bert model that reranks" in engine(tmp_path, save_cross_encoder(tmp_path))["model.support"]


def test_an_embedder_is_checked_as_one(tmp_path):
    config = transformers.BertConfig(
        vocab_size=400, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    found = engine(tmp_path, tmp_path)
    assert "a bert model that embeds" in found["model.support"]
    assert found["model.memory"].startswith("ok")
