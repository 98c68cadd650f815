import asyncio
import subprocess
import sys

import nats.errors
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetfarm.broker import wire
from jetfarm.errors import BrokerUnavailable


class Recorder:
    """What the parser calls of the NATS client."""

    def __init__(self):
        self.seen = []
        self.parser = wire.Parser(self)
        self.parser.handlers["1"] = self.seen.append

    async def _process_msg(self, sid, subject, reply, data, headers):
        self.seen.append((sid, data))

    async def _process_ping(self):
        self.seen.append("ping")

    async def _process_err(self, text):
        self.parser.reset()

    async def _error_cb(self, error):
        self.seen.append(type(error))


HEAD = b"NATS/1.0\r\nStatus: 503\r\n\r\n"
DECOY = b"x\r\nMSG a 1 0\r\n\r\n"
STREAM = b"".join(
    [
        b"MSG a 1 %d\r\n%b\r\n" % (len(DECOY), DECOY),
        b"PING\r\n",
        b"HMSG \xff\xc2\xa0b 1 back %d %d\r\n%bhi\r\n" % (len(HEAD), len(HEAD) + 2, HEAD),
        b"MSG theirs 2 4\r\nPING\r\n",
        b"HMSG c 1  16 16\r\nNATS/1.0 404\r\n\r\n\r\n",
    ]
)


@given(st.sets(st.integers(1, len(STREAM) - 1)))
def test_messages_are_the_same_wherever_the_socket_cuts_them(cuts):
    async def read():
        for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), len(STREAM)], strict=True):
            await client.parser.parse(STREAM[start:end])

    client = Recorder()
    asyncio.run(read())
    assert client.seen == [
        wire.Message("a", DECOY, "", b""),
        "ping",
        wire.Message("\ufffd\xa0b", b"hi", "back", HEAD),
        (2, b"PING"),
        wire.Message("c", b"", "", b"NATS/1.0 404\r\n\r\n"),
    ]
    assert (client.seen[2].status, client.seen[2].headers, client.seen[4].status) == ("", {"Status": "503"}, "404")


async def test_nothing_of_an_ended_connection_reaches_the_next():
    client = Recorder()
    await client.parser.parse(b"-ERR 'Stale Connection'\r\nMSG old 1 0\r\n\r\nMSG cut 1 9\r\nab")
    await client.parser.parse(b"MSG new 1 0\r\n\r\n")
    assert client.seen == [wire.Message("new", b"", "", b"")]


async def test_a_failing_handler_costs_its_message_alone():
    client = Recorder()
    client.parser.handlers["3"] = lambda message: int(message.data)
    await client.parser.parse(b"MSG a 3 1\r\nx\r\nMSG b 1 0\r\n\r\n")
    assert client.seen == [ValueError, wire.Message("b", b"", "", b"")]


@pytest.mark.parametrize("line", [b"MSG a 1 many", b"MSG 0", b"HMSG a 1 0", b"HELLO"])
async def test_a_malformed_line_is_a_protocol_error(line):
    with pytest.raises(nats.errors.ProtocolError):
        await Recorder().parser.parse(line + b"\r\n")


async def test_any_text_and_size_make_the_round_trip_or_are_refused(rig):
    connection, heard = await rig.connection(), asyncio.Queue()
    async with connection.listen("echo.*", heard.put_nowait):
        for subject in ("echo.a b", "echo.a\tb", "echo.a\r\nPING", ""):
            with pytest.raises(nats.errors.BadSubjectError):
                await connection.send(subject)
        for value, arrives in (("plain", "plain"), ("é", "é"), ("a\r\nOther: b", "a  Other: b")):
            for data in (b"", bytes(range(256)) * 4000):
                await connection.client.publish("echo.a", data, "back", {"Name": value})
                got = await heard.get()
                assert (got.subject, got.data, got.reply, got.headers) == ("echo.a", data, "back", {"Name": arrives})


async def test_each_unanswered_request_fails_at_its_own_time(rig):
    connection, heard = await rig.connection(), asyncio.Queue()
    async with connection.listen("mute", heard.put_nowait):
        patient = asyncio.ensure_future(connection.request("mute", timeout_s=600))
        hasty = [connection.request("mute", timeout_s=0.01) for _ in range(3)]
        assert [type(each) for each in await asyncio.gather(*hasty, return_exceptions=True)] == [BrokerUnavailable] * 3
        await connection.send((await heard.get()).reply, b"late")
        assert (await patient).data == b"late"


def test_aiohttp_is_imported_only_once_the_websocket_transport_wants_it():
    program = """
import sys, jetfarm.broker.connection, nats.aio.transport
assert "aiohttp" not in sys.modules
assert nats.aio.transport.aiohttp.ClientSession is sys.modules["aiohttp"].ClientSession
"""
    subprocess.run([sys.executable, "-c", program], check=True)
