"""A file's way into NATS, a piece at a time."""

import contextlib
import time
from collections.abc import Mapping

from msgspec.structs import replace
from starlette.requests import Request

from jetfarm.broker import shelf
from jetfarm.broker.shelf import Content, Kept
from jetfarm.config import MIB, TenantSettings
from jetfarm.errors import JetfarmError
from jetfarm.ingest.gateway import reading
from jetfarm.ingest.gateway.batches.form import Form
from jetfarm.ingest.gateway.batches.records import FILE_PREFIX, KEPT_S, File, made_s, new_id
from jetfarm.ingest.gateway.batches.store import MOST_FILES
from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.ingest.gateway.services import Services
from jetfarm.ingest.gateway.waiting import with_the_broker

FILE_BYTES = 256 * MIB
FORM_BYTES = 64 * 1024  # around the file
UPLOAD_S = 3600  # after which its pieces are taken for those of a gateway that died
CLOCKS_APART_S = 60
UPLOADS_SHARE = 0.75  # of the stream. The rest is for the output of batches under way
LEAST_KEPT_S = 3600
PURPOSES = ("batch", "assistants", "evals", "fine-tune", "user_data", "vision")


def tenant_bytes(services: Services, tenant: str) -> int:
    return services.config.tenants.get(tenant, TenantSettings()).files_mb * MIB


def no_room(most_bytes: int) -> Refusal:
    message = f"A tenant may keep {MOST_FILES:,} files of {most_bytes:,} bytes in all. Delete some."
    return Refusal(429, "storage_limit_exceeded", message, headers={"x-should-retry": "false"})


async def upload(services: Services, tenant: str, request: Request) -> File:
    """Raises Refusal, and then nothing is kept."""
    form, stated = Form(request.headers.get("content-type", "")), request.headers.get("content-length", "")
    claimed = min(int(stated), FILE_BYTES) if stated.isdecimal() and len(stated) <= 18 else FILE_BYTES
    id = new_id(FILE_PREFIX)
    file = File(id=id, tenant=tenant, content=Content(id, claimed), whole=False, expires_s=made_s(id) + UPLOAD_S)
    try:
        async with with_the_broker():
            claim = await services.store.files.put(tenant, id, file)
        assert claim, "the id is new"
        content = await _receive(services, claim, form, request)
        kept_s = _kept_s(form.fields)
        file = replace(file, content=content, whole=True, filename=form.filename, purpose=form.fields["purpose"])
        file = replace(file, expires_s=kept_s and made_s(id) + kept_s)
        async with with_the_broker():
            if not await services.store.files.put(tenant, id, file, claim.seq):
                raise _too_slow()
    except BaseException:
        services.tasks.spawn(_abandon(services, file))
        raise
    return file


async def _receive(services: Services, claim: Kept[File], form: Form, request: Request) -> Content:
    file, connection, most_bytes = claim.record, services.connection, tenant_bytes(services, claim.record.tenant)
    async with with_the_broker():
        count, size = await services.store.taken(file.tenant, before=claim.seq)
        farm_size, farm_bytes = await shelf.space(connection)
    content = Content(file.id)

    async def write(length: int) -> Content:
        data = bytes(form.data[:length])
        del form.data[:length]
        async with with_the_broker():
            return await shelf.extend(connection, file.tenant, content, "upload", data)

    async for piece in reading.pieces(request, FILE_BYTES + FORM_BYTES):
        form.feed(piece)
        if (own := content.size + len(form.data)) > FILE_BYTES:
            raise Refusal(413, "too_large", f"The file is over the limit of {FILE_BYTES:,} bytes.", param="file")
        if count >= MOST_FILES or size + own > most_bytes:
            raise no_room(most_bytes)
        if farm_size + own > farm_bytes * UPLOADS_SHARE:
            message = "The farm has no room for more files. Delete some, or raise streams.files_mb."
            raise Refusal(503, "storage_full", message, retry_after_s=60, headers={"x-should-retry": "false"})
        if file.is_over(time.time() + CLOCKS_APART_S):
            raise _too_slow()
        while len(form.data) >= shelf.PIECE_BYTES:
            content = await write(shelf.PIECE_BYTES)
    form.finish()
    if not (content.size or form.data):
        raise Refusal(400, "invalid_value", "`file` is empty.", param="file")
    return await write(len(form.data))


def _too_slow() -> Refusal:
    return Refusal(408, "incomplete_body", f"An upload may take up to {UPLOAD_S // 60} minutes.")


def _kept_s(fields: Mapping[str, str]) -> int | None:
    if fields["purpose"] not in PURPOSES:
        raise Refusal(400, "invalid_value", f"`purpose` must be one of: {', '.join(PURPOSES)}.", param="purpose")
    anchor, seconds = fields.get("expires_after[anchor]"), fields.get("expires_after[seconds]", "")
    if anchor is None and not seconds:
        return KEPT_S if fields["purpose"] == "batch" else None
    return checked_expiry("expires_after", anchor, int(seconds) if seconds.isdecimal() else None)


def checked_expiry(name: str, anchor: str | None, seconds: int | None) -> int:
    if anchor != "created_at":
        raise Refusal(400, "invalid_value", f"`{name}.anchor` must be created_at.", param=f"{name}.anchor")
    if seconds is None or not LEAST_KEPT_S <= seconds <= KEPT_S:
        message = f"`{name}.seconds` must be from {LEAST_KEPT_S:,} to {KEPT_S:,}."
        raise Refusal(400, "invalid_value", message, param=f"{name}.seconds")
    return seconds


async def _abandon(services: Services, file: File) -> None:
    with contextlib.suppress(JetfarmError):  # then the sweep does it
        await services.store.files.change(file.tenant, file.id, lambda stored: replace(stored, expires_s=0))
        await services.store.clear_away(file.tenant, file.id)
