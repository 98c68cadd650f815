"""/v1/files, through the official client."""

import asyncio
import random
import time

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import FileObject

from jetfarm.broker import shelf
from jetfarm.config import MIB
from jetfarm.ingest.gateway.batches import upload
from jetfarm.ingest.gateway.batches.form import Form
from tests.servers import until

FORM = {"content-type": "multipart/form-data; boundary=edge"}
END = b"--edge--\r\n"


def part(name, value, filename=None):
    named = f'; filename="{filename}"' if filename else ""
    return f'--edge\r\nContent-Disposition: form-data; name="{name}"{named}\r\n\r\n'.encode() + value + b"\r\n"


PURPOSE, FILE = part("purpose", b"batch"), part("file", b"{}", "in.jsonl")


async def put(client, data=b"{}", purpose="batch", **more):
    return await client.files.create(file=("in.jsonl", data), purpose=purpose, **more)


async def until_nothing_is_kept(gateway):
    async def empty():
        size, _ = await shelf.space(gateway.services.connection)
        return not size and not await gateway.services.store.files.names()

    await until(empty)


async def test_a_file_is_the_same_at_every_gateway_for_its_tenant_alone_until_it_is_deleted(rig, gateways):
    await rig.start(workers=0)
    first, second = await gateways(), await gateways()
    data = random.Random(0).randbytes(5 * shelf.PIECE_BYTES + 7)
    made = await first.openai.files.create(file=("résumé; <b>.jsonl", data), purpose="batch")
    await first.kill()

    assert FileObject.model_validate(made.to_dict()) == await second.openai.files.retrieve(made.id)
    assert (made.bytes, made.filename, made.expires_at) == (len(data), "résumé; <b>.jsonl", made.created_at + 2_592_000)
    assert (await second.openai.files.content(made.id)).content == data
    other = second.client("other").files
    assert (await other.list()).data == []
    for ask in (other.retrieve, other.content, other.delete):
        with pytest.raises(openai.NotFoundError):
            await ask(made.id)
    for name in ("*", ">", "file-*", "a b"):
        with pytest.raises(openai.NotFoundError):
            await second.openai.files.retrieve(name)

    assert (await second.openai.files.delete(made.id)).deleted
    with pytest.raises(openai.NotFoundError):
        await second.openai.files.content(made.id)
    await until_nothing_is_kept(second)


async def test_files_are_listed_in_pages_also_while_they_are_deleted_or_expire(rig, gateways, monkeypatch):
    await rig.start(workers=0)
    gateway = await gateways()
    files = gateway.openai.files
    ids = [(await put(gateway.openai, purpose=purpose)).id for purpose in ["batch", "user_data"] * 3]
    assert [each.id async for each in files.list(limit=4)] == ids[::-1]
    assert [each.id async for each in files.list(limit=1, order="asc", purpose="batch")] == ids[::2]
    assert [(await files.list(limit=limit)).has_more for limit in (5, 6)] == [True, False]
    for wrong in ({"limit": 0}, {"limit": 10_001}, {"order": "up"}, {"after": "x"}):
        with pytest.raises(openai.BadRequestError) as refused:
            await files.list(**wrong)
        assert [refused.value.param] == list(wrong)
    assert [(await files.delete(each.id)).id async for each in files.list(limit=2)] == ids[::-1]

    lasting = await put(gateway.openai, purpose="user_data")
    brief = await put(gateway.openai, expires_after={"anchor": "created_at", "seconds": 3600})
    assert (lasting.expires_at, brief.expires_at) == (None, brief.created_at + 3600)
    monkeypatch.setattr(time, "time", lambda: brief.expires_at)
    assert [each.id async for each in files.list()] == [lasting.id]
    with pytest.raises(openai.NotFoundError):
        await files.content(brief.id)
    await gateway.services.store.sweep()
    assert await gateway.services.store.files.names() == [("default", lasting.id)]


async def test_a_bad_upload_is_refused_by_name_and_leaves_nothing(rig, gateways):
    await rig.start(workers=0)
    gateway = await gateways()
    anchor = part("expires_after[anchor]", b"created_at")
    for body, param in [
        (PURPOSE + END, "file"),
        (FILE + END, "purpose"),
        (PURPOSE + part("file", b"x" * MIB, "cut"), "file"),
        (PURPOSE + FILE + FILE + END, "file"),
        (PURPOSE + part("file", b"", "empty") + END, "file"),
        (PURPOSE + part("file", b"no name") + END, "file"),
        (part("file", b"x" * MIB, "long") + part("purpose", b"\xff") + END, "purpose"),
        (FILE + part("purpose", b"x" * 1000) + END, "purpose"),
        (PURPOSE + FILE + part("colour", b"red") + END, "colour"),
        (PURPOSE + FILE + anchor + END, "expires_after.seconds"),
        (PURPOSE + FILE + anchor + part("expires_after[seconds]", b"59") + END, "expires_after.seconds"),
        (PURPOSE + FILE + part("expires_after[seconds]", b"3600") + END, "expires_after.anchor"),
        (b"--edge\r\n\x00\r\n", None),
    ]:
        response = await gateway.http.post("/v1/files", data=iter_of(body), headers=FORM)
        assert (response.status, (await response.json())["error"]["param"]) == (400, param), body[:200]
    assert (await gateway.http.post("/v1/files", json={"purpose": "batch"})).status == 400
    await until_nothing_is_kept(gateway)


async def iter_of(body):
    yield body


async def test_an_upload_is_stored_as_it_comes_and_cut_off_at_the_limit_or_a_hang_up(rig, gateways, monkeypatch):
    monkeypatch.setattr(upload, "FILE_BYTES", MIB)
    await rig.start(workers=0)
    gateway = await gateways()
    head = b"POST /v1/files HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\ncontent-type: "
    half = PURPOSE + part("file", b"x" * (MIB // 2 + 1000), "endless")

    async def stored():
        return (await shelf.space(gateway.services.connection))[0] >= MIB // 2

    for hangs_up in (False, True):
        reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
        writer.write(head + FORM["content-type"].encode() + b"\r\n\r\n%x\r\n%b\r\n" % (len(half), half))
        await until(stored)
        assert (await gateway.openai.files.list()).data == []
        if not hangs_up:
            writer.write(b"%x\r\n%b\r\n" % (MIB // 2, b"x" * (MIB // 2)))
            assert b" 413 " in await reader.readline()
        writer.close()
        await until_nothing_is_kept(gateway)
    assert (await put(gateway.openai, b"x" * MIB)).bytes == MIB


async def test_a_tenants_room_holds_across_gateways_and_so_does_the_farms(rig, gateways):
    await rig.start(workers=0, tenants={"default": {"files_mb": 1}}, streams={"files_mb": 4})
    both, data = [await gateways(), await gateways()], b"x" * (MIB * 2 // 5)
    tried = await asyncio.gather(*(put(each.openai, data) for each in both * 3), return_exceptions=True)
    kept = [each for each in tried if isinstance(each, FileObject)]
    assert len(kept) == 2
    assert {each.code for each in tried if each not in kept} == {"storage_limit_exceeded"}

    async def settled():
        return len(await both[0].services.store.files.names()) == 2

    await until(settled)
    await both[0].openai.files.delete(kept[0].id)
    await put(both[1].openai, data)
    with pytest.raises(openai.InternalServerError, match=r"streams\.files_mb"):
        await put(both[0].client("other"), b"x" * 3 * MIB)


@settings(max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([b"\r\n", b"--", b"edg", b"\r", b"x", b"\xff"])), st.integers(1, 40), st.booleans())
def test_a_form_gives_the_files_very_bytes_however_it_is_cut(bits, size, file_first):
    data = b"".join(bits)
    body = b"".join([PURPOSE, part("file", data, "a")][:: -1 if file_first else 1]) + END
    form = Form(FORM["content-type"])
    for start in range(0, len(body), size):
        form.feed(body[start : start + size])
    form.finish()
    assert (form.data, form.fields, form.filename) == (data, {"purpose": "batch"}, "a")
