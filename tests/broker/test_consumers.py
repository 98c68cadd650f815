import asyncio

import pytest

from jetfarm.broker import consumers, jetstream


@pytest.mark.parametrize("lost", [b"0", b"1", b"2"])
async def test_a_reader_gets_every_message_once_though_a_delivery_is_lost(rig, monkeypatch, lost):
    await rig.start(workers=0)
    for data in (b"0", b"1", b"2"):
        await jetstream.append(rig.operator, rig.names.dead("t"), data)
    to_lose, on_message = [lost], consumers.Puller._on_message
    monkeypatch.setattr(
        consumers.Puller,
        "_on_message",
        lambda puller, message: to_lose.clear() if message.data in to_lose else on_message(puller, message),
    )

    seen = []
    async with consumers.reading(rig.operator, rig.names.dead_stream, rig.names.dead("t")) as reader:
        while not reader.caught_up:
            seen += [message.data for message in await reader.read()]
    assert (seen, to_lose) == ([b"0", b"1", b"2"], [])


async def test_a_pull_that_the_server_drops_in_silence_is_followed_by_another_on_the_same_consumer(rig, monkeypatch):
    await rig.start(workers=0)
    async with consumers.reading(rig.operator, rig.names.dead_stream, rig.names.dead("t")) as reader:
        await reader.read()
        with monkeypatch.context() as patch:
            patch.setattr(rig.operator, "send", lambda *_: asyncio.sleep(0))
            puller = reader._puller
            assert (await reader.read(), reader.caught_up) == ([], False)
        await jetstream.append(rig.operator, rig.names.dead("t"), b"0")
        assert [message.data for message in await reader.read()] == [b"0"]
        assert (reader._puller, reader.caught_up) == (puller, True)
