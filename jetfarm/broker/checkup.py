"""Whether a broker can carry a farm. No request here changes anything."""

import contextlib
from collections.abc import AsyncIterator

import msgspec

from jetfarm.broker import jetstream
from jetfarm.broker.connection import Connection, NoResponders, NotPermitted
from jetfarm.broker.jetstream import ApiError, Reply, StreamInfo
from jetfarm.broker.streams import stream_configs
from jetfarm.config import MIB, StreamSettings
from jetfarm.errors import BrokerUnavailable
from jetfarm.protocol.findings import Finding

NEARLY_FULL = 0.9
_NOT_FOR_ACCOUNT = 10039


class _Limits(msgspec.Struct):
    max_storage: int = -1
    max_streams: int = -1


class _Tier(msgspec.Struct):
    storage: int = 0
    streams: int = 0
    limits: _Limits = msgspec.field(default_factory=_Limits)


class _Problem(msgspec.Struct):
    err_code: int = 0
    description: str = ""


class _Account(_Tier):
    error: _Problem | None = None
    tiers: dict[str, _Tier] = {}  # where the limits depend on the number of replicas


def version(connection: Connection) -> Finding:
    detail = f"nats-server {connection.client.version}"
    if connection.old_cluster:
        fault = f"{detail}, in a cluster that can lose jobs when a node fails."
        return Finding("broker.version", "warn", fault, "Upgrade every node to 2.11 or newer.")
    return Finding("broker.version", "ok", f"{detail}.")


async def examine(connection: Connection, settings: StreamSettings) -> AsyncIterator[Finding]:
    """For the roles' login. Raises BrokerUnavailable if the server stops answering."""
    try:
        try:
            account = msgspec.json.decode((await connection.request("$JS.API.INFO")).data, type=_Account)
        except NoResponders:
            fix = "Start nats-server with -js, or add `jetstream {}` to its configuration."
            yield Finding("broker.jetstream", "fail", "JetStream is off.", fix)
            return
        if account.error:
            fix = "Bring up most of the cluster's nodes, and read their logs."
            if account.error.err_code == _NOT_FOR_ACCOUNT:
                fix = "Start nats-server with -js, and give the login's account, if it has one, `jetstream: enabled`."
            yield Finding("broker.jetstream", "fail", f"NATS says: {account.error.description}.", fix)
            return
        yield Finding("broker.jetstream", "ok", "JetStream is on.")
        yield await _room(connection, settings, account.tiers.get(f"R{settings.replicas}", account))
        await _try_permissions(connection)
    except NotPermitted as error:
        names = connection.names.under(">")
        fix = f"Let the roles' user publish to {names}, $JS.> and $O.>, and subscribe to {names}."
        yield Finding("broker.permissions", "fail", str(error), fix)
    else:
        yield Finding("broker.permissions", "ok", "This login may manage the streams, and talk to the other roles.")


async def _room(connection: Connection, settings: StreamSettings, account: _Tier) -> Finding:
    check = "broker.room"
    if settings.replicas > 1 and not connection.client.clustered:
        detail = f"streams.replicas is {settings.replicas}, and this server is in no cluster."
        return Finding(check, "fail", detail, "Set it to 1, or connect to a cluster.")
    configs = stream_configs(connection.names, settings)
    infos = {str(config["name"]): await _stream(connection, str(config["name"])) for config in configs}
    existing = {name: info for name, info in infos.items() if info}
    missing = len(configs) - len(existing)
    need = sum(int(str(config["max_bytes"])) for config in configs)
    others = account.storage - sum(info.state.bytes * info.config.num_replicas for info in existing.values())
    limits, sizes = account.limits, f"The streams reserve {need // MIB:,} MiB"
    if 0 <= limits.max_storage < need + max(others, 0):
        detail = f"{sizes}, and the account has room for {max(limits.max_storage - others, 0) // MIB:,}."
        return Finding(check, "fail", detail, "Raise the account's max_file, or lower the sizes under [streams].")
    if 0 < limits.max_streams < account.streams + missing:
        detail = f"The farm needs {missing} more streams, and the account may have {limits.max_streams} in all."
        return Finding(check, "fail", detail, "Raise the account's max_streams. A tenant's large jobs take one more.")
    # The others drop their oldest messages, and are meant to fill up.
    fills = {name: info.fill for name, info in existing.items() if _refuses(configs, name)}
    if fills and fills[fullest := max(fills, key=fills.__getitem__)] >= NEARLY_FULL:
        fix = "Raise its size under [streams]. `jetfarm status` tells why it does not drain."
        return Finding(check, "warn", f"The stream {fullest} is {fills[fullest]:.0%} full.", fix)
    if missing and limits.max_storage < 0:
        detail = f"{sizes}. {missing} do not exist yet, and NATS does not tell clients the server's own limit."
        fix = "Make sure that the server's max_file_store is larger, and start a dispatcher, which creates them."
        return Finding(check, "warn", detail, fix)
    return Finding(check, "ok", f"{sizes}, and {'the account has room for them' if missing else 'all exist'}.")


def _refuses(configs: list[dict[str, object]], name: str) -> bool:
    return any(config["name"] == name and config["discard"] == "new" for config in configs)


async def _stream(connection: Connection, name: str) -> StreamInfo | None:
    info = msgspec.json.decode((await connection.request(f"$JS.API.STREAM.INFO.{name}")).data, type=StreamInfo)
    if info.error and info.error.err_code != jetstream.STREAM_NOT_FOUND:
        raise BrokerUnavailable(f"The stream {name} is unavailable: {info.error.description}.")
    return None if info.error else info


async def _try_permissions(connection: Connection) -> None:
    """Raises NotPermitted."""
    names = connection.names
    async with connection.listen(names.leases, lambda _: None):
        # The server checks the permission first, and then refuses a body that is no JSON.
        for verb in (f"STREAM.CREATE.{names.jobs_stream}", f"CONSUMER.CREATE.{names.jobs_stream}.doctor.none"):
            with contextlib.suppress(ApiError, BrokerUnavailable):
                await jetstream.call_once(connection, f"$JS.API.{verb}", b"?", Reply)
    if "violation for subscription" in str(connection.client.last_error).lower():
        raise NotPermitted(f"This NATS user may not subscribe to {names.leases}.")
    with contextlib.suppress(BrokerUnavailable):  # no dispatcher need be running
        await connection.request(names.status, msgspec.msgpack.encode(None))
