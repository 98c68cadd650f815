"""A job followed through the roles: by its result, the log, and spans sent over OTLP to a receiver of the test's."""

import asyncio
import json
import logging
import secrets
import signal

import openai
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from jetfarm.config import ProviderSettings
from jetfarm.telemetry import spans
from jetfarm.workers.engines.upstream.engine import UpstreamEngine
from tests.cli.conftest import cli  # noqa: F401
from tests.rig import MODEL
from tests.servers import free_port, until
from tests.workers.engines.upstream import fake

SECRET = "my secret prompt"
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 8}
SPAN_ID = "cd" * 8


def parent(trace_id, flags="01"):
    return f"00-{trace_id}-{SPAN_ID}-{flags}"


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


class Receiver:
    def __init__(self):
        self.port = free_port()
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.port}", "OTEL_BSP_SCHEDULE_DELAY": "20"}
        self.spans = []  # each with its service's name
        self.raw = b""

    async def handle(self, request):
        assert request.path == "/v1/traces"
        self.raw += (data := await request.read())
        for group in ExportTraceServiceRequest.FromString(data).resource_spans:
            service = attributes(group.resource)["service.name"]
            self.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
        return web.Response()

    def of(self, trace_id):
        return {span.name: span for _, span in self.spans if span.trace_id.hex() == trace_id}


@pytest.fixture
async def receiver():
    found = Receiver()
    runner = web.ServerRunner(web.Server(found.handle), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", found.port).start()
    yield found
    await asyncio.to_thread(spans.stop)
    await runner.cleanup()


@pytest.fixture
async def provider():
    server = fake.Fake()
    server.key = None
    await server.start()
    yield server
    await server.stop()


async def test_with_no_exporter_any_producers_context_reaches_the_worker_and_the_log(rig, caplog):
    caplog.set_level(logging.DEBUG, "jetfarm.jobs")
    farm = await rig.start()
    ids = {name: secrets.token_hex(16) for name in ("argument", "field", "header")}
    job = {"v": 1, "kind": "chat", "body": CHAT}
    await farm.submit(model=MODEL, id="argument", traceparent=parent(ids["argument"]), tracestate="a=1", **CHAT)
    await rig.publish(json.dumps(job | {"id": "field", "traceparent": parent(ids["field"])}).encode())
    await rig.publish(json.dumps(job | {"id": "header"}).encode(), headers={"traceparent": parent(ids["header"])})
    await rig.publish(json.dumps(job | {"id": "malformed", "traceparent": [1], "tracestate": 2}).encode())
    await farm.submit(model=MODEL, id="none", **CHAT)
    with TracerProvider().get_tracer("app").start_as_current_span("request") as span:
        await farm.submit(model=MODEL, id="span", **CHAT)
    ids |= {"span": f"{span.get_span_context().trace_id:032x}", "malformed": "", "none": ""}

    results = [await farm.job(name).result() for name in ids]
    assert {result.id: result.trace_id for result in results} == ids
    assert len({result.digest for result in results}) == 1
    traced = {request.job: request.trace for request in rig.engines[0].requests}
    assert traced["argument"].headers == {"traceparent": parent(ids["argument"]), "tracestate": "a=1"}
    await rig.settled()
    lines = [record.jetfarm for record in caplog.records if record.name == "jetfarm.jobs"]
    assert {(line["job"], line["trace_id"] or "") for line in lines} == set(ids.items())
    events = sorted(line["event"] for line in lines if line["job"] == "argument")
    assert events == ["admitted", "billed", "ended", "published", "started"]


async def test_spans_tell_of_refusals_and_failures_and_honour_the_sampled_flag(rig, receiver, monkeypatch):
    for name, value in receiver.env.items():
        monkeypatch.setenv(name, value)
    spans.start("worker")
    farm = await rig.start()
    refused, failing, unsampled = (secrets.token_hex(16) for _ in range(3))
    await rig.publish(json.dumps({"v": 9, "id": "refused", "traceparent": parent(refused)}).encode())
    await farm.submit(model=MODEL, traceparent=parent(failing), metadata={"fault": "error"}, **CHAT)
    quiet = await farm.submit(model=MODEL, traceparent=parent(unsampled, "00"), **CHAT)
    assert (await quiet.result()).trace_id == unsampled
    await rig.settled()
    await until(lambda: "run" in receiver.of(failing) and receiver.of(refused))
    await asyncio.to_thread(spans.stop)

    assert attributes(receiver.of(refused)["queue"])["error.type"] == "unsupported_version"
    run = receiver.of(failing)["run"]
    assert (run.status.code, attributes(run)["error.type"]) == (run.status.STATUS_CODE_ERROR, "engine_error")
    assert not receiver.of(unsampled)


async def test_an_outside_provider_is_not_told_of_the_trace(provider, rig):
    farm = await rig.start(workers=0)
    engine = await asyncio.to_thread(UpstreamEngine, fake.MODEL, ProviderSettings(url=provider.url))
    try:
        await rig.add_worker(engine=engine)
        result = await (await farm.submit(model=MODEL, traceparent=parent("ab" * 16), **CHAT)).result()
        await rig.stop(engine.worker)
    finally:
        engine.close()
    assert (result.trace_id, provider.prompts) == ("ab" * 16, [SECRET])
    assert not any("traceparent" in headers for headers in provider.headers)


async def test_a_whole_farm_logs_json_and_exports_each_jobs_spans_under_its_producers(cli, receiver, provider):  # noqa: F811
    (cli.folder / "farm.toml").write_text(f'[models.llama.providers.own]\nurl = "{provider.url}"\noutside = false\n')
    (cli.folder / "in.jsonl").write_text(json.dumps({"prompt": SECRET}) + "\n")
    by_gateway, by_file, by_batch = (secrets.token_hex(16) for _ in range(3))
    cli.env |= receiver.env | {"JETFARM_LOG_FORMAT": "json", "JETFARM_LOG": "debug", "TRACEPARENT": parent(by_file)}
    url = f"http://127.0.0.1:{(port := free_port())}/v1"
    key = (await asyncio.to_thread(cli, "keys", "create", "--tenant=acme")).stdout.strip()
    up = cli.start("up", "--config=farm.toml", f"--port={port}", "--nats-port=0")
    assert await asyncio.to_thread(up.stdout.readline) == "ready\n"

    async with openai.AsyncOpenAI(base_url=url, api_key=key) as client:
        await client.chat.completions.create(model="llama", extra_headers={"traceparent": parent(by_gateway)}, **CHAT)
        row = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"model": "llama", **CHAT}}
        file = await client.files.create(file=("in.jsonl", json.dumps(row).encode()), purpose="batch")
        await client.batches.create(
            input_file_id=file.id,
            endpoint=row["url"],
            completion_window="24h",
            extra_headers={"traceparent": parent(by_batch)},
        )
    await asyncio.to_thread(cli, "run", "in.jsonl", "-o", "out.jsonl", "--model=llama")
    await until(lambda: "run" in receiver.of(by_batch))
    up.send_signal(signal.SIGTERM)
    log = (await asyncio.to_thread(cli.finish, up)).stderr

    sent = {headers.get("traceparent") for headers in provider.headers}
    for trace_id in (by_gateway, by_file, by_batch):
        publish, queue, run = (receiver.of(trace_id)[name] for name in ("publish", "queue", "run"))
        assert publish.parent_span_id.hex() == SPAN_ID
        assert queue.parent_span_id == run.parent_span_id == publish.span_id
        assert queue.start_time_unix_nano <= queue.end_time_unix_nano == run.start_time_unix_nano
        counts = [attributes(run)[f"gen_ai.usage.{name}_tokens"] for name in ("input", "output")]
        assert (attributes(run)["jetfarm.status"], counts) == ("ok", [11, 7])
        assert f"00-{trace_id}-{run.span_id.hex()}-01" in sent
    assert {service for service, _ in receiver.spans} == {"jetfarm-gateway", "jetfarm-run", "jetfarm-worker"}

    lines = [line for line in map(json.loads, log.splitlines()) if line.get("trace_id") == by_gateway]
    assert {line["event"]: line["role"] for line in lines} == {
        "published": "gateway",
        "admitted": "dispatcher",
        "started": "worker",
        "ended": "worker",
        "billed": "ledger",
    }
    assert len({(line["job"], line["run"], line["tenant"]) for line in lines}) == 1
    assert not any(secret in log or secret.encode() in receiver.raw for secret in (SECRET, key))
