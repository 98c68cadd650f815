import contextlib

import msgspec
import pytest

from jetfarm.broker import custody, jetstream, results, tokens
from jetfarm.broker.connection import Connection
from jetfarm.broker.tokens import Fenced, TokenLog
from jetfarm.protocol.fleet import Ticket
from jetfarm.protocol.results import Chunk
from jetfarm.protocol.subjects import job_key
from jetfarm.protocol.transcript import Ending, Meter

KEY = job_key("default", "", "a")
TICKET = Ticket(
    key=KEY,
    id="a",
    run="",
    tenant="default",
    model="m",
    priority="bulk",
    seq=1,
    queued_ns=1,
    ack_subject="x",
    stream=True,
)


async def append(log, text, end=None):
    offset = sum(len(choice.token_ids) for choice in log.transcript.choices())
    await log.append([Chunk(0, offset, [ord(text[0])], text)], Meter(), end)


async def logged_text(rig):
    return "".join(
        [chunk.text async for record in tokens.follow(rig.operator, "default", KEY) for chunk in record.chunks]
    )


@pytest.mark.parametrize("records", [2, 40])
async def test_taking_over_continues_the_log_and_fences_the_last_writer(rig, records):
    await rig.start(workers=0)
    stale = await custody.take_over(rig.operator, TICKET)
    for _ in range(records):
        await append(stale, "a")
    fresh = await custody.take_over(rig.operator, TICKET)
    with pytest.raises(Fenced):
        await append(stale, "b")
    await append(fresh, "c", Ending("ok"))
    assert await logged_text(rig) == fresh.transcript.choices()[0].text == "a" * records + "c"


async def test_a_holder_that_died_after_the_last_record_is_finished_from_the_log(rig):
    farm = await rig.start(workers=0)
    await append(TokenLog(rig.operator, TICKET), "whole", Ending("ok"))
    assert await custody.take_over(rig.operator, TICKET) is None
    assert (await farm.job("a").result()).text == "whole"


async def test_where_the_server_lets_both_rivals_through_the_first_wins(rig, monkeypatch):
    await rig.start(workers=0)
    monkeypatch.setattr(Connection, "old_cluster", True)
    winner, loser = TokenLog(rig.operator, TICKET), TokenLog(rig.operator, TICKET)
    await append(winner, "a")
    with pytest.raises(Fenced):
        await append(loser, "b")
    await append(winner, "c", Ending("ok"))

    second = await jetstream.next_message(rig.operator, rig.names.tokens_stream, 2)
    assert msgspec.msgpack.decode(second.data)["chunks"][0]["text"] == "b"
    later = TokenLog(rig.operator, TICKET)
    await later.load()
    assert await logged_text(rig) == later.transcript.choices()[0].text == "ac"


async def test_a_reader_whose_first_live_record_is_not_the_logs_first_replays(rig, monkeypatch):
    await rig.start(workers=0)
    await append(log := TokenLog(rig.operator, TICKET), "a")
    peek = jetstream.peek

    async def overtaken(*arguments):
        if not log.ending:
            await append(log, "b")
            await append(log, "c", Ending("ok"))
        return await peek(*arguments)

    monkeypatch.setattr(jetstream, "peek", lambda *given: (overtaken if KEY in given[2] else peek)(*given))
    assert await logged_text(rig) == "abc"


async def test_the_more_readers_wait_the_less_often_each_looks(rig):
    connection = await rig.connection()
    assert results.recheck_s(connection, 1) == 1
    async with contextlib.AsyncExitStack() as stack:
        for number in range(results.RECHECKS_PER_S * 3):
            await stack.enter_async_context(connection.listen(f"quiet.{number}", print))
        assert 3 <= results.recheck_s(connection, 1) <= results.SLOWEST_RECHECK_S
    assert results.recheck_s(connection, 1) == 1
