"""What no JSON library or HTTP client would send, so that fuzzing does not either."""

import asyncio
import json
import socket

from jetfarm.ingest.gateway import heads, reading, server
from tests.rig import MODEL

CHAT = b'{"model": "%b", "messages": [{"role": "user", "content": "a"}]' % MODEL.encode()
SCHEMA = b'"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": %b}}'


async def exchange(gateway, head, body=b""):
    """The status and the body, of bytes sent as they are."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(gateway.url.rpartition(":")[2]))
    writer.write(head + b"\r\nhost: localhost\r\nconnection: close\r\n\r\n" + body)
    answer = await reader.read()
    writer.close()
    return int(answer.split()[1]), answer.partition(b"\r\n\r\n")[2]


async def chat(gateway, fields=b'"n": 1', header=b"x: y"):
    body = b"%b, %b}" % (CHAT, fields)
    return await exchange(
        gateway, b"POST /v1/chat/completions HTTP/1.1\r\n%b\r\ncontent-length: %d" % (header, len(body)), body
    )


async def test_odd_numbers_and_broken_unicode_are_refused_by_field(gateway):
    for fields, param in [
        (b'"temperature": NaN', "temperature"),
        (b'"top_p": -Infinity', "top_p"),
        (b'"temperature": 1e999', "temperature"),
        (b'"temperature": 1' + b"0" * 400, "temperature"),
        (b'"logit_bias": {"1": NaN}', "logit_bias[...]"),
        (b'"seed": 9223372036854775808', "seed"),
        (b'"max_tokens": 1' + b"0" * 30, "max_tokens"),
        (b'"n": 1' + b"0" * 5000, None),  # more digits than Python reads
        (rb'"user": "\ud83d"', "user"),
        (rb'"stop": ["\udc00"]', "stop[0]"),
        (rb'"metadata": {"\ud83d": "a"}', r"metadata.\ud83d"),
        (rb'"messages": [{"role": "user", "content": "\ud83d"}]', "messages[0].content"),
        (rb'"messages": [{"role": "\ud83d", "content": "a"}]', "messages[0].role"),
        (rb'"stream": true, "stream_options": {"\ud83d": 1}', r"stream_options.\ud83d"),
        (rb'"\ud83d": 1', r"\ud83d"),
        (SCHEMA % b'{"maximum": NaN}', "response_format.json_schema.schema"),
        (SCHEMA % rb'{"title": "\ud83d"}', "response_format.json_schema.schema.title"),
        (SCHEMA % (b'{"not":' * 100 + b"{}" + b"}" * 100), "response_format.json_schema.schema"),
    ]:
        status, body = await chat(gateway, fields)
        assert (status, json.loads(body)["error"]["param"]) == (400, param), body


async def test_nesting_is_limited_at_exactly_the_stated_depth(gateway):
    for depth, code in (
        (reading.JSON_DEPTH, "invalid_value"),
        (reading.JSON_DEPTH + 1, "too_deep"),
        (10**6, "too_deep"),
    ):
        status, body = await chat(gateway, b'"user": ' + b"[" * (depth - 1) + b"]" * (depth - 1))
        assert (status, json.loads(body)["error"]["code"]) == (400, code)


async def test_odd_headers_and_paths_get_an_answer(gateway):
    for header, status in [
        (b"idempotency-key: \xff\xfe * >", 200),
        (b"idempotency-key:", 400),
        (b"idempotency-key: " + b"k" * 256, 400),
        (b"last-event-id: 1", 400),
        (b"cache-control: \xff,,=", 200),
        (b"content-type: text/\xff; charset=nothing", 200),
        (b"connection: upgrade, http2-settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAA", 200),
        (b"x: " + b"y" * (heads.HEAD_BYTES - 1000), 200),
        (b"content-encoding: gzip", 415),
        (b"content-length: -1", 400),
        (b"no colon", 400),
    ]:
        assert (await chat(gateway, header=header))[0] == status, header
    assert (await chat(gateway, b'"stream": true', b"idempotency-key: k"))[0] == 200
    for event_id in (b"\xb2", b"-1", b"9" * 5000, b".,"):
        assert (await chat(gateway, b'"stream": true', b"idempotency-key: k\r\nlast-event-id: " + event_id))[0] == 400
    for head, status in [
        (b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d" % (reading.JSON_BYTES + 1), 413),
        (b"POST /v1/completions HTTP/1.1", 400),
        (b"GET /v1/models/%ff%00%ed%a0%bd%0d%0a HTTP/1.1", 404),
        (b"GET /v1/jobs/*.%3E/events HTTP/1.1", 404),
        (b"DELETE /v1/models HTTP/1.1", 405),
    ]:
        assert (await exchange(gateway, head))[0] == status, head


async def test_a_body_that_stops_or_that_finds_no_room_is_refused(gateway, monkeypatch):
    monkeypatch.setattr(reading, "HELD_BYTES", 500)
    assert (await chat(gateway, b" " * 500 + b'"n": 1'))[0] == 503
    assert (await chat(gateway))[0] == 200
    monkeypatch.setattr(reading, "SILENCE_S", 0.01)
    assert (await exchange(gateway, b"POST /v1/completions HTTP/1.1\r\ncontent-length: 9", b"{"))[0] == 408


async def test_a_head_may_neither_go_on_nor_stop_for_ever(rig, gateways, monkeypatch):
    monkeypatch.setattr(server, "IDLE_CONNECTION_S", 0.2)
    await rig.start(workers=0)
    port = int((await gateways()).url.rpartition(":")[2])
    for sent, answer in (b"", b""), (b"GET / HT", b""), (b"GET /".ljust(heads.HEAD_BYTES, b"a"), b"HTTP/1.1 431"):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(client, sent)
            assert await asyncio.get_running_loop().sock_recv(client, 12) == answer
