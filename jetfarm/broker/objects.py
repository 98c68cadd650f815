"""Large bodies and results, in a NATS object store for each tenant."""

import asyncio
import io
import secrets

import nats.errors
import nats.js.errors
from nats.js.object_store import ObjectStore

from jetfarm.broker import jetstream, streams
from jetfarm.broker.connection import Connection, Retries
from jetfarm.config import MIB, StreamSettings
from jetfarm.errors import BrokerUnavailable, InvalidJob, QueueFull
from jetfarm.protocol.results import ObjectRef

# A role gives up on a full bucket at once: while it waited, it would keep a slot from other tenants.
HOLDER_WAIT_S = 0.0
_TIMEOUT_S = 30.0


def bucket_stream(connection: Connection, tenant: str) -> str:
    return f"OBJ_{connection.names.bucket(tenant)}"


class _Names(jetstream.Reply):
    streams: list[str] | None = None


async def bucket_streams(connection: Connection) -> list[str]:
    """The streams behind this farm's buckets."""
    found = (await jetstream.api(connection, "STREAM.NAMES", _Names, {"subject": "$O.>"})).streams or []
    return [stream for stream in found if stream.startswith(f"OBJ_{connection.names.prefix}_")]


async def declare_bucket(connection: Connection, stream: str, settings: StreamSettings) -> None:
    bucket = stream.removeprefix("OBJ_")
    config: dict[str, object] = {
        "name": stream,
        "subjects": [f"$O.{bucket}.C.>", f"$O.{bucket}.M.>"],
        "storage": "file",
        "num_replicas": settings.replicas,
        "discard": "new",
        "max_bytes": settings.objects_mb * MIB,
        "allow_rollup_hdrs": True,
    }
    await streams.declare(connection, config)


async def _store(connection: Connection, tenant: str) -> ObjectStore:
    return await connection.client.jetstream().object_store(connection.names.bucket(tenant))


async def put(connection: Connection, tenant: str, data: bytes, full_wait_s: float | None) -> ObjectRef:
    """Raises QueueFull once the bucket has had no room for `full_wait_s`; None waits for ever.

    The client purges by filter when it replaces an object or fails midway, which harms readers on 2.9.10. So each
    object gets a new name, and none is begun without room for it.
    """
    retries, while_full = connection.retries(), Retries(connection, full_wait_s)
    full = QueueFull(f"The tenant's object store has no room for {len(data):,} bytes. Raise streams.objects_mb.")
    while True:
        name = secrets.token_hex(16)
        try:
            store = await _store(connection, tenant)
            info = await jetstream.stream_info(connection, bucket_stream(connection, tenant))
            if not 0 < info.config.max_bytes < info.state.bytes + len(data) * 1.01:
                await store.put(name, data)
                return ObjectRef(name)
        except nats.js.errors.BucketNotFoundError:
            await _ask_for_bucket(connection, tenant)
            await retries.pause(BrokerUnavailable("No dispatcher has created the tenant's object store."))
            continue
        except nats.errors.Error as error:
            if getattr(error, "err_code", None) != 10077:
                await retries.pause(BrokerUnavailable(f"Cannot write to the object store: {error}"))
                continue
        await while_full.pause(full)


async def _ask_for_bucket(connection: Connection, tenant: str) -> None:
    # Dispatchers create streams: they have the sizes, the replica count and the permission.
    await connection.send(connection.names.bucket_request(tenant))


async def get(connection: Connection, tenant: str, ref: ObjectRef, most_bytes: int) -> bytes:
    """Raises InvalidJob if the object is missing, damaged or too large."""
    retries = connection.retries()
    stalls = 0
    while True:
        try:
            return await _read(await _store(connection, tenant), ref.name, most_bytes)
        except (nats.js.errors.NotFoundError, nats.js.errors.ObjectDeletedError):
            raise InvalidJob(f"The object {ref.name!r} is not in the tenant's bucket.", "missing_object") from None
        except (nats.errors.Error, TimeoutError) as error:
            damaged = isinstance(
                error, _Stalled | nats.js.errors.DigestMismatchError | nats.js.errors.BadObjectMetaError
            )
            stalls += damaged and connection.connected
            if stalls == 3:
                raise InvalidJob(f"The object {ref.name!r} is incomplete or damaged.", "missing_object") from None
            await retries.pause(BrokerUnavailable(f"Cannot read from the object store: {error}"))


class _Stalled(TimeoutError):
    pass


class _Bounded(io.BytesIO):
    """An object's stated size is its writer's word, so the bytes are counted too."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def check(self, size: int) -> None:
        if size > self._most_bytes:
            raise InvalidJob(
                f"The object is {size:,} bytes or more, and the limit is {self._most_bytes:,}.", "too_large"
            )

    def write(self, data: bytes, /) -> int:  # type: ignore[override]
        self.check(self.tell() + len(data))
        return super().write(data)


async def _read(store: ObjectStore, name: str, most_bytes: int) -> bytes:
    buffer = _Bounded(most_bytes)
    try:
        info = await store.get_info(name)
        if info.is_link():
            raise InvalidJob(f"The object {name!r} is a link, which could lead out of the tenant's bucket.")
        buffer.check(info.size or 0)
        # Without `writeinto` the client is quadratic; without a timeout it hangs on missing chunks.
        reader = asyncio.ensure_future(store.get(name, writeinto=buffer))
        try:
            if not (await asyncio.wait([reader], timeout=_TIMEOUT_S))[0]:
                raise _Stalled
            reader.result()
        finally:
            reader.cancel()
    except InvalidJob:
        raise
    except (ValueError, TypeError, AttributeError, KeyError):
        raise InvalidJob(f"The object {name!r} has malformed metadata.", "missing_object") from None
    return buffer.getvalue()
