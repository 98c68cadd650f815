import pytest

from jetfarm.protocol import traces
from jetfarm.protocol.traces import Trace

IDS = f"{'ab' * 16}-{'cd' * 8}"
PARENT = f"00-{IDS}-01"


@pytest.mark.parametrize(
    "parent",
    [
        *(None, 7, b"bytes", "", PARENT.upper(), PARENT[:-1], f"{PARENT}-more", f"{PARENT}\n", f"{PARENT},{PARENT}"),
        *(f"ff-{IDS}-01", f"01-{IDS}-01more", f"00-{'0' * 32}-{'cd' * 8}-01", f"00-{'ab' * 16}-{'0' * 16}-01"),
    ],
)
def test_a_malformed_parent_is_dropped_with_its_state(parent):
    assert traces.read(parent, "a=1") is None


def test_a_later_version_is_read_as_far_as_it_is_known():
    assert traces.read(f" cc-{IDS}-ff-what-comes-next\t") == Trace(f"00-{IDS}-03")


@pytest.mark.parametrize(
    "state", [7, "A=1", "a", "a=", "a=1=2", "a=1,a=2", "a=é", "a=1\r\nX: y", ",".join(f"k{n}=1" for n in range(33))]
)
def test_a_malformed_state_is_dropped_alone(state):
    assert traces.read(PARENT, state) == Trace(PARENT)


def test_a_long_state_loses_whole_members_and_the_long_ones_first():
    short = [f"k{n}={'v' * 97}" for n in range(6)]
    assert traces.read(PARENT, ",".join([f"long={'v' * 200}", *short])).state == ",".join(short[:5])


def test_headers_are_in_any_case_and_only_the_state_may_repeat():
    head = f"NATS/1.0\r\nTraceParent: {PARENT}\r\ntracestate: a=1 ,, t@s=x y\r\nTracestate: b=2\r\n\r\n".encode()
    assert traces.of_head(head) == Trace(PARENT, "a=1,t@s=x y,b=2")
    assert traces.of_headers([(b"traceparent", PARENT.encode())] * 2) is None
