"""The page in headless Chromium, in front of a real farm, and the route that it draws from."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import time

import pytest

from jetfarm.db import keys
from jetfarm.db.database import Database
from jetfarm.ingest.bulk import pace
from jetfarm.ingest.gateway.batches.runner import Runner
from jetfarm.ingest.gateway.door import KeyDoor
from jetfarm.ingest.gateway.page import routes
from jetfarm.ingest.glance import observer
from jetfarm.protocol.results import Error
from jetfarm.tasks import Tasks
from tests.ingest.bulk.runs import Files, batch_line
from tests.ingest.gateway.test_door import get, new_key, verdict
from tests.rig import MODEL
from tests.scripted import ScriptedEngine
from tests.servers import until

HOSTILE = "<img src=x onerror=\"document.title='run'\"></td><script>alert(1)</script>" + "W" * 150
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Rude(ScriptedEngine):
    def _fault(self, request, fault):
        self._end(request.id, error=Error("engine_error", fault))


@pytest.fixture
async def shown(rig, gateways, monkeypatch):
    """Call it for a gateway with the page."""
    monkeypatch.setattr(observer, "FRESH_S", 0.02)
    async with Tasks() as tasks:

        async def start(bills=None):
            door, watching = KeyDoor(rig.db, loopback=True), observer.Observer(await rig.connection(), bills or rig.db)
            tasks.spawn(door.keep_reading())
            tasks.spawn(watching.keep_observing())
            await door.started.wait()
            return await gateways(door, [routes.router(watching, door)])

        start.tasks = tasks
        yield start


@pytest.fixture
async def page():
    """A script's error, a broken policy or a request to another host fails the test."""
    program = os.environ.get("JETFARM_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("JETFARM_REQUIRE_CHROMIUM") else pytest.skip)("Chromium is not installed")
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=FLAGS)
        page, faults = await browser.new_page(), []
        page.urls = []
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on(
            "console", lambda said: said.type != "error" or "Failed to load" in said.text or faults.append(said.text)
        )
        page.on("request", lambda request: page.urls.append(request.url))
        yield page
        assert all(url.startswith(page.urls[0]) for url in page.urls), page.urls
        await browser.close()
    assert not faults


async def sees(page, where, text):
    await page.locator(where).filter(has_text=text).first.wait_for()


async def test_the_page_is_live_shows_text_as_text_and_fits_a_phone_in_the_dark(rig, shown, page):
    farm = await rig.start(workers=0)
    response = await page.goto((await shown()).url)
    assert "default-src 'none'" in response.headers["content-security-policy"]
    await sees(page, "#workers", "No worker holds a lease")
    await sees(page, "#queues", "Nothing is waiting")

    await farm.submit(model=MODEL, prompt="x", max_tokens=1000, run=HOSTILE)
    await farm.submit(model=MODEL, prompt="x", run=HOSTILE, metadata={"fault": HOSTILE})
    await farm.submit(model="<b>absent</b>", prompt="x", run="stuck")
    engine = await rig.add_worker(engine=Rude())
    await sees(page, "#errors", HOSTILE)
    await sees(page, "#runs tr", f"{HOSTILE}default · {MODEL}2 jobs · 1 failed")
    await sees(page, "#runs tr", "0 of about 1waiting")
    await sees(page, "#queues", "no worker serves the model '<b>absent</b>'")
    await sees(page, "#workers", engine.worker.name)
    await sees(page, "#spend", "0.006")
    assert await page.locator("#farm :is(img, script, b)").count() == 0
    assert await page.get_by_role("img", name="Throughput over").count() == 1

    async def brightness():
        colour = await page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
        return max(map(int, colour[4:-1].split(",")))

    assert await brightness() > 200
    await page.emulate_media(color_scheme="dark")
    assert await brightness() < 50
    for width in (320, 390, 768, 1100):
        await page.set_viewport_size({"width": width, "height": 800})
        await page.evaluate("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
        assert await page.evaluate("document.documentElement.scrollWidth") <= width


async def test_a_key_opens_only_its_own_and_an_outage_is_named(rig, shown, page, nats_server, tmp_path):
    await rig.start()
    for tenant in ("acme", "globex"):
        farm = await rig.client(tenant=tenant)
        await farm.submit(model=MODEL, prompt="x", run=f"{tenant}-run", metadata={"fault": "error"})
    await rig.settled()
    await farm.submit(model="globex-model", prompt="x")
    acme, operator = new_key(rig.db), new_key(rig.db, None)
    gateway = await shown()
    assert await verdict(gateway, operator) == (403, "operator_key")
    assert await verdict(gateway, path="/v1/status") == (401, "missing_api_key")
    for span in ("15m", "1h", "24h"):
        _, own = await get(gateway, acme, f"/v1/status?span={span}")
        assert (own["activity"]["total"]["jobs"], own["unfinished"], own["workers"]) == (1, 0, None)
        assert "globex" not in json.dumps(own)

    async def enter(key):
        await page.get_by_label("Key", exact=True).fill(key)
        await page.keyboard.press("Enter")

    await page.goto(gateway.url)
    await enter("wrong")
    await sees(page, "#refusal", "not one of this farm's")
    await enter(acme)
    await sees(page, "#runs", "acme-run")
    assert await page.get_by_role("heading", name="Workers").is_hidden()
    await page.get_by_role("button", name="Forget key").click()
    assert "acme" not in await page.content()
    await enter(operator)
    await sees(page, "#runs", "globex-run")
    await page.reload()
    await sees(page, "#queues", "globex-model")
    assert not any("jf-" in url for url in page.urls)

    nats_server.kill()
    await page.get_by_role("button", name="1 hour").click()
    await sees(page, "#notices", "The broker is not answering")
    await sees(page, "#runs", "acme-run")
    keys.revoke(rig.db, operator, time.time())
    await sees(page, "#refusal", "is revoked")
    await gateway.kill()
    await enter(acme)
    await sees(page, "#notices", "The gateway is not answering")


async def test_a_frozen_broker_and_a_missing_database_are_named_and_recovered_from(
    rig, shown, nats_server, tmp_path, monkeypatch
):
    await rig.start(workers=0)
    with contextlib.closing(Database(f"sqlite:///{tmp_path / 'later.db'}")) as bills:
        gateway = await shown(bills)

        async def away():
            _, glance = await get(gateway, path="/v1/status")
            return [notice["text"].split()[1] for notice in glance["notices"]]

        async def until_away(*expected):
            async def reached():
                return await away() == list(expected)

            await until(reached)

        await until_away("database")
        monkeypatch.setattr(observer, "BROKER_TIMEOUT_S", 0.3)
        nats_server.process.send_signal(signal.SIGSTOP)
        try:
            await until_away("broker", "database")
        finally:
            nats_server.process.send_signal(signal.SIGCONT)
        bills.migrate()
        await until_away()


async def test_a_run_over_a_file_and_a_batch_show_their_totals(rig, shown, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "FIRST_JOBS", 4)  # so that the queue holds only a part of the rows
    farm = await rig.start(workers=0)
    gateway, files = await shown(), Files(tmp_path)
    shown.tasks.spawn(Runner(gateway.services).keep_running())

    async def until_run(source, **expected):
        async def reached():
            runs = (await get(gateway, path="/v1/status"))[1]["runs"]
            return any(run["source"] == source and run | expected == run for run in runs)

        await until(reached)

    files.write([f"row {number}" for number in range(30)])
    running = asyncio.create_task(files(farm))
    await until_run("file", state="waiting", done=0, total=30, estimated=False)
    lines = "".join(batch_line(f"row-{number}") for number in range(7))
    file = await gateway.openai.files.create(file=("a.jsonl", lines.encode()), purpose="batch")
    batch = await gateway.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    await until_run("batch", run=batch.id, state="waiting", total=7)

    await rig.add_worker()
    await running
    await until_run("file", state="done", done=30, total=30)
    await until_run("batch", state="done", done=7)
