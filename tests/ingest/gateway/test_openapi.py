"""`/openapi.json`, and schemathesis on it. JETFARM_FUZZ gives it other flags than FIXED_CASES."""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import jsonschema_rs
import msgspec
import pytest
import schemathesis

from jetfarm.db import keys
from jetfarm.ingest.gateway.operations import OPERATIONS
from jetfarm.ingest.openai_requests import BadRequest, translate
from jetfarm.protocol.results import Error
from tests.deployment import Role
from tests.rig import MODEL
from tests.scripted import ScriptedEngine

HELLO = [{"role": "user", "content": "Hello"}]
FIXED_CASES = "--phases=examples,fuzzing --max-examples=12 --generation-deterministic"
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# A fuzzed `priority` request may rightly find the one worker taken by earlier ones.
SETTINGS = f"""
hooks = {json.dumps(str(Path(__file__).with_name("fuzz_hooks.py")))}
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "503"]
"""


class SmallContext(ScriptedEngine):
    """As a real model, it refuses a huge `max_tokens` and takes no orders from `metadata`."""

    def submit(self, requests):
        super().submit([self._unscripted(request) for request in requests])

    def _unscripted(self, request):
        return dataclasses.replace(request, body=msgspec.structs.replace(request.body, metadata=None))

    def _step(self, request_id, most_tokens):
        if (getattr(self._running[request_id][0].body, "token_limit", 0) or 0) > 300:
            return self._end(request_id, error=Error("context_length_exceeded", "The prompt is too long."))
        return super()._step(request_id, most_tokens)


@pytest.fixture
async def served(rig, tmp_path):
    """A real `jetfarm gateway` with a key, its `document` and a session. The farm has no worker yet."""
    await rig.start(workers=0)
    # For another model, a `background` stream would rightly wait for ever.
    secret, key = keys.mint("fuzz", time.time(), models=[MODEL])
    keys.add(rig.db, key)
    (config := tmp_path / "farm.toml").write_text(f'prefix = "{rig.prefix}"\n')
    command = [sys.executable, "-m", "jetfarm", "gateway", f"--nats={rig.url}", f"--db={rig.db_url}"]
    role = Role("gateway", [*command, f"--config={config}", f"--home={tmp_path}"], None, tmp_path / "gateway.log")
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(role.kill)
        await role.until_status(200)
        role.url, role.bearer = f"http://127.0.0.1:{role.port}", f"Bearer {secret}"
        role.http = aiohttp.ClientSession(role.url, headers={"authorization": role.bearer})
        stack.push_async_callback(role.http.close)
        role.document = json.loads((await role.get("/openapi.json"))[1])
        yield role


def validator(document, schema):
    return jsonschema_rs.validator_for({**schema, "components": document["components"]})


async def real_names(served):
    """For the parameters that name something: random text alone would get no further than a 404."""
    job = await served.http.post("/v1/chat/completions", json={"model": MODEL, "messages": HELLO, "background": True})
    row = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"model": MODEL, "prompt": "a"}}

    async def upload():
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", json.dumps(row).encode(), filename="a.jsonl")
        return (await (await served.http.post("/v1/files", data=form)).json())["id"]

    fields = {"input_file_id": await upload(), "completion_window": "24h"}
    # Cancelled while there is no worker, so that cancelling it again is allowed however long the fuzzing takes.
    waiting = await served.http.post("/v1/batches", json=fields | {"endpoint": row["url"]})
    batch_id = (await waiting.json())["id"]
    assert (await served.http.post(f"/v1/batches/{batch_id}/cancel")).status == 200
    return fields | {
        "model": MODEL,
        "job_id": (await job.json())["id"],
        "file_id": await upload(),
        "batch_id": batch_id,
    }


def with_names(document, names):
    for operation in (each for verbs in document["paths"].values() for each in verbs.values()):
        for parameter in operation["parameters"]:
            if name := names.get(parameter["name"]):
                parameter["example"] = name
        if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
            schema = document["components"]["schemas"].get(
                body["schema"].get("$ref", "").split("/")[-1], body["schema"]
            )
            for name in names.keys() & schema["properties"].keys():
                schema["properties"][name] = {"type": "string", "enum": [names[name]]}
    return document


async def test_every_route_is_described_and_fuzzing_finds_no_failure(rig, served, tmp_path):
    document = served.document
    schemathesis.openapi.from_dict(document).validate()
    described = {
        f"{verb.upper()} {path}": each for path, verbs in document["paths"].items() for verb, each in verbs.items()
    }
    assert described.keys() == OPERATIONS.keys()
    for name, operation in described.items():
        verb, path = name.split()
        async with aiohttp.request(verb, served.url + re.sub(r"{\w+}", "x", path)) as keyless:
            assert (keyless.status == 401) == bool(operation["security"]), name

    (tmp_path / "openapi.json").write_text(json.dumps(with_names(document, await real_names(served))))
    await rig.add_worker(engine=SmallContext())
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    cases = os.environ.get("JETFARM_FUZZ", FIXED_CASES)
    command = [
        *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run", "openapi.json"),
        *(f"--url={served.url}", f"--header=Authorization: {served.bearer}", f"--checks={CHECKS}", *cases.split()),
        *("--request-timeout=15", "--max-redirects=0", "--suppress-health-check=all", "--no-shrink", "--no-color"),
    ]
    done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
    metrics = (await served.get("/metrics"))[1]
    print(done.stdout, done.stderr, *re.findall(r"jetfarm_gateway_requests_total.*", metrics), sep="\n")
    assert "Traceback" not in served.log.read_text()
    assert done.returncode == 0
    assert 'status="500"' not in metrics
    for path in document["paths"] if cases == FIXED_CASES else ():
        assert f'route="{path}",status="200"' in metrics.replace(":path}", "}")


async def test_events_and_requests_are_as_described(gateway):
    document = await (await gateway.http.get("/openapi.json")).json()
    more = {"model": MODEL, "n": 2, "stream": True, "stream_options": {"include_usage": True}}
    for path, body in (("/v1/chat/completions", {"messages": HELLO}), ("/v1/completions", {"prompt": ["a", "b"]})):
        content = document["paths"][path]["post"]["responses"]["200"]["content"]
        check = validator(document, {"anyOf": content["text/event-stream"]["x-events"]})
        *events, last = re.findall("data: (.*)", await (await gateway.http.post(path, json=body | more)).text())
        assert (last, len(events) > 2) == ("[DONE]", True)
        for event in events:
            check.validate(json.loads(event))

    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    chats = validator(document, {"$ref": "#/components/schemas/ChatRequest"})
    for extra, allowed in [
        ({"tools": [tool], "temperature": None, "store": False, "safety_identifier": "a"}, True),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}}, True),
        ({"store": True}, False),
        ({"temperature": 3}, False),
        ({"logit_bias": {"1x": 1}}, False),
        ({"audio": {}}, False),
    ]:
        body = {"model": MODEL, "messages": HELLO, **extra}
        assert chats.is_valid(body) == allowed, extra
        with contextlib.nullcontext() if allowed else pytest.raises(BadRequest):
            translate("chat", body)
