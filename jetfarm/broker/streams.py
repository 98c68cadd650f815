"""The farm's streams. Retention and republish cannot be changed once a stream exists."""

from jetfarm.broker import jetstream
from jetfarm.broker.connection import Connection
from jetfarm.broker.consumers import NS
from jetfarm.broker.jetstream import ApiError, Reply
from jetfarm.config import MIB, StreamSettings
from jetfarm.errors import JetfarmError
from jetfarm.protocol.subjects import PRIORITIES, Subjects

SMALL_STREAM_BYTES = 64 * MIB
DUPLICATE_WINDOW_S = 120.0
_INSUFFICIENT_STORAGE = 10047
_NO_PEERS = 10005


def stream_configs(names: Subjects, settings: StreamSettings) -> list[dict[str, object]]:
    # Discard-new and no max_age: a full stream refuses, where the defaults would drop accepted work.
    base = {"storage": "file", "num_replicas": settings.replicas, "discard": "new", "max_bytes": SMALL_STREAM_BYTES}
    own: list[dict[str, object]] = [
        {
            "name": names.results_stream,
            "subjects": [names.under("results.*.*.*")],
            "max_bytes": settings.results_mb * MIB,
            "allow_direct": True,
            "republish": {"src": names.under("results.>"), "dest": names.under("done.>")},
        },
        {
            "name": names.tokens_stream,
            "subjects": [names.under("log.*.*")],
            "max_bytes": settings.tokens_mb * MIB,
            "allow_direct": True,
            "republish": {"src": names.under("log.>"), "dest": names.under("tokens.>")},
        },
        {
            "name": names.cancels_stream,
            "subjects": [names.under("cancel.*.*")],
            "max_msgs_per_subject": 1,
            "max_msg_size": 1024,
        },
        {
            "name": names.cursors_stream,
            "subjects": [names.under("cursor.*.*"), names.horizon],
            "max_msgs_per_subject": 1,
            "max_msg_size": 1024,
            "allow_direct": True,
        },
        {"name": names.limits_stream, "subjects": [names.under("limit.*.*")], "max_msgs_per_subject": 1},
        {"name": names.dead_stream, "subjects": [names.under("dead.*")], "discard": "old"},
        {  # a receipt is older than its results, so it never outlasts them
            "name": names.receipts_stream,
            "subjects": [names.under("receipt.*.*")],
            "max_bytes": settings.receipts_mb * MIB,
            "max_age": int(settings.retention_s * NS),
            "duplicate_window": NS,
            "allow_direct": True,
        },
        {
            "name": names.cache_stream,
            "subjects": [names.under("cached.*.*")],
            "max_bytes": settings.cache_mb * MIB,
            "max_msgs_per_subject": 1,
            "discard": "old",
            "allow_direct": True,
        },
        {
            "name": names.files_stream,
            "subjects": [names.under("piece.*.*.*")],
            "max_bytes": settings.files_mb * MIB,
            "max_msgs_per_subject": 1,
            "allow_direct": True,
        },
        {
            "name": names.records_stream,
            "subjects": [names.under("record.*.*.*")],
            "max_bytes": settings.records_mb * MIB,
            "max_msgs_per_subject": 1,
        },
        {  # last, so that no job is accepted before its result has a place
            "name": names.jobs_stream,
            "subjects": [names.under("jobs", priority, "*.*") for priority in PRIORITIES],
            "retention": "workqueue",
            "max_bytes": settings.jobs_mb * MIB,
            "max_msgs_per_subject": settings.lane_jobs,
            "discard_new_per_subject": True,
            # A key dropped as a repeat must still have its result, so this may not outlast retention.
            "duplicate_window": int(min(DUPLICATE_WINDOW_S, settings.retention_s / 2) * NS),
        },
    ]
    return [base | config for config in own]


async def declare_streams(connection: Connection, settings: StreamSettings) -> None:
    for config in stream_configs(connection.names, settings):
        await declare(connection, config)


async def declare(connection: Connection, config: dict[str, object]) -> None:
    """Create the stream, or bring its limits up to date."""
    retries = connection.retries()
    while True:
        try:
            return await _create_or_update(connection, config)
        except ApiError as error:
            if error.code == _NO_PEERS and "storage" not in error.description:  # the cluster is still forming
                await retries.pause(error)
                continue
            advice = "Check the [streams] settings."
            if error.code == _INSUFFICIENT_STORAGE:
                advice = "Give JetStream more disk, or lower the sizes under [streams] in the config."
            raise JetfarmError(f"Cannot set up the stream {config['name']}: {error.description}. {advice}") from None


async def _create_or_update(connection: Connection, config: dict[str, object]) -> None:
    try:
        await jetstream.api(connection, f"STREAM.CREATE.{config['name']}", Reply, config)
    except ApiError as error:
        if error.code != jetstream.STREAM_NAME_IN_USE:
            raise
        await _refuse_to_shrink(connection, config)
        await jetstream.api(connection, f"STREAM.UPDATE.{config['name']}", Reply, config)


async def _refuse_to_shrink(connection: Connection, config: dict[str, object]) -> None:
    """The server meets a lowered limit by dropping the oldest messages, and a forgotten config would drop copies."""
    name, most_bytes, per_subject = str(config["name"]), config["max_bytes"], config.get("max_msgs_per_subject")
    by_lane = name == connection.names.jobs_stream
    info = await jetstream.stream_info(connection, name, ">" if by_lane else None)
    state, replicas = info.state, config["num_replicas"]
    if isinstance(replicas, int) and replicas < info.config.num_replicas:
        raise JetfarmError(
            f"The stream {name} has {info.config.num_replicas} replicas, and streams.replicas is {replicas}. "
            "Give this dispatcher the farm's --config. To have fewer on purpose, change the stream in NATS first."
        )
    too_large = config["discard"] == "new" and isinstance(most_bytes, int) and state.bytes > most_bytes
    too_many = isinstance(per_subject, int) and max(state.subjects.values(), default=0) > per_subject
    if too_large or too_many:
        raise JetfarmError(f"The stream {name} holds more than its new limit under [streams]. Let it drain first.")
