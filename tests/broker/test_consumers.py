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
