"""`jetfarm status --watch` and an operator's key, as processes."""

import asyncio
import json
import signal
import sys

from tests.rig import MODEL


async def test_watching_follows_the_farm_until_it_is_interrupted(rig, tmp_path):
    farm = await rig.start()
    (config := tmp_path / "farm.toml").write_text(f'prefix = "{rig.prefix}"\n')
    flags = [f"--nats={rig.url}", f"--db={rig.db_url}", f"--config={config}", f"--home={tmp_path}"]
    command = [sys.executable, "-m", "jetfarm", "status", "--watch", *flags]
    watcher = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        await watcher.stdout.readuntil(b"Workers serving: 1. Unfinished jobs: 0.")
        await farm.submit(model=MODEL, prompt="x", run="nightly", metadata={"fault": "error"})
        await watcher.stdout.readuntil(b"The script says so.")
    finally:
        watcher.send_signal(signal.SIGINT)
        await watcher.communicate()
    assert watcher.returncode == 130


def test_an_operators_key_has_no_tenant(cli):
    assert "either --tenant" in cli("keys", "create", "--operator", "--tenant=acme", status=2).stderr
    assert "for an operator" in cli("keys", "create", "--operator").stderr
    assert [row["tenant"] for row in json.loads(cli("keys", "list", "--json").stdout)] == [None]
