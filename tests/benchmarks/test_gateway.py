from benchmarks.gateway import backend, speed, streams
from benchmarks.gateway.clients import Sample, is_right


def test_an_answer_counts_only_if_it_is_whole():
    whole, stream = (each.partition(b"\r\n\r\n")[2] for each in (backend._WHOLE, backend._STREAM))
    assert is_right(whole, stream=False)
    assert is_right(stream, stream=True)
    assert not is_right(whole.replace(b" one", b"", 1), stream=False)
    assert not is_right(stream.removesuffix(b"data: [DONE]\n\n"), stream=True)


def test_each_figure_is_held_against_the_peers_best():
    ours, quick, busy = Sample(1, [0.2] * 10), Sample(1, [0.1] * 5), Sample(1, [0.3] * 10)
    assert speed.misses(ours, [quick, busy]) == ["requests a second", "median latency"]
    assert speed.misses(ours, [Sample(1, [0.2] * 9)]) == []


async def test_open_streams_each_get_events_and_end_when_their_clients_hang_up():
    held = await streams.hold(20, seconds=0, step_s=0.02)
    assert held.peak_mb >= held.idle_mb > 0
    assert held.events_per_s > 0
