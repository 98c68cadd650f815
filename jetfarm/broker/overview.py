"""The farm at a glance, for `jetfarm status`, readiness and metrics."""

import asyncio
import contextlib

import msgspec

from jetfarm.broker import jetstream, jobs, signals
from jetfarm.broker.connection import Connection
from jetfarm.errors import BrokerUnavailable, InvalidJob
from jetfarm.protocol.fleet import Fleet, Lease, Scale, summary

LEDGER = "ledger"  # the durable consumer that every ledger shares
ROLL_CALL_S = 0.5


class Queue(msgspec.Struct, frozen=True):
    model: str
    priority: str
    tenant: str
    jobs: int  # unfinished: waiting or running
    reason: str  # why they are not moving, if they are not


class Overview(msgspec.Struct, frozen=True):
    dispatchers: list[str]
    workers: list[Lease]
    failures: list[Lease]
    queues: list[Queue]
    results: int
    results_full: bool
    unbilled: int
    dead_letters: int
    aliases: dict[str, str]
    config_error: str
    scaling: list[Scale] = []


async def fleet(connection: Connection) -> Fleet:
    """Ask a dispatcher, or failing that the workers themselves."""
    with contextlib.suppress(BrokerUnavailable):
        seen = page = await signals.ask(connection, connection.names.status, "", Fleet)
        while page.more:
            page = await signals.ask(connection, connection.names.status, page.workers[-1].worker, Fleet)
            seen.workers.extend(page.workers)
        return seen
    leases: dict[str, Lease] = {}
    async with signals.hearing(
        connection, connection.names.leases, Lease, lambda got, _: leases.update({got.worker: summary(got)})
    ):
        await signals.announce(connection, connection.names.roll_call)
        await asyncio.sleep(ROLL_CALL_S)
    return Fleet([], list(leases.values()))


async def unbilled(connection: Connection) -> int:
    stream = connection.names.results_stream
    info = await jetstream.consumer_info(connection, stream, LEDGER)
    if info is None:
        return (await jetstream.stream_info(connection, stream)).state.messages
    return info.num_pending + info.num_ack_pending


async def wait_until_billed(connection: Connection, timeout_s: float) -> bool:
    """Whether the ledger got past every result stored so far within the time."""
    stream = connection.names.results_stream
    last_seq = (await jetstream.stream_info(connection, stream)).state.last_seq
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while last_seq:
                info = await jetstream.consumer_info(connection, stream, LEDGER)
                if info and (info.ack_floor.stream_seq >= last_seq or not info.num_pending + info.num_ack_pending):
                    break
                await asyncio.sleep(0.02)
            return True
    return False


async def overview(connection: Connection) -> Overview:
    names, seen = connection.names, await fleet(connection)
    queues = []
    for subject, stored in sorted((await jobs.subjects_in_use(connection)).items()):
        with contextlib.suppress(InvalidJob):  # a dispatcher is about to bury these
            lane = names.lane(subject)
            info = await jobs.lane_info(connection, lane)
            if count := info.num_pending + info.num_ack_pending if info else stored:
                reason = seen.why_waiting(lane.model, lane.tenant)
                queues.append(Queue(lane.model, lane.priority, lane.tenant, count, reason))
    return Overview(
        dispatchers=seen.dispatchers,
        workers=seen.workers,
        failures=seen.failures,
        queues=queues,
        results=(await jetstream.stream_info(connection, names.results_stream)).state.messages,
        results_full=seen.results_full,
        unbilled=await unbilled(connection),
        dead_letters=(await jetstream.stream_info(connection, names.dead_stream)).state.messages,
        aliases=seen.aliases,
        config_error=seen.config_error,
        scaling=seen.scaling,
    )
