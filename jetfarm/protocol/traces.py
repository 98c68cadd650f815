"""A job's place in its producer's trace, read as W3C Trace Context says. A malformed one is dropped, never refused."""

import re
from collections.abc import Iterable

import msgspec

STATE_CHARS = 512  # as much as the W3C asks everyone to pass on
_STATE_MEMBERS = 32
_LONG_MEMBER_CHARS = 128
_READ_CHARS = 32 * 1024
_KNOWN_FLAGS = 0b11  # sampled, and random

_PARENT = re.compile(r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-[^,]*)?")
_MEMBER = re.compile(r"[a-z0-9][a-z0-9_*/@-]{0,255}=[ -+\--<>-~]{1,256}")


class Trace(msgspec.Struct, frozen=True, array_like=True):
    """Always well formed: `read` makes it."""

    parent: str
    state: str = ""

    @property
    def trace_id(self) -> str:
        return self.parent[3:35]

    @property
    def headers(self) -> dict[str, str]:
        return {"traceparent": self.parent} | ({"tracestate": self.state} if self.state else {})


def read(parent: object, state: object = None) -> Trace | None:
    """A bad `traceparent` loses both, and a bad `tracestate` only itself."""
    found = _PARENT.fullmatch(parent[:_READ_CHARS].strip(" \t")) if isinstance(parent, str) else None
    if not found or (found[1] == "00" and found[5]):  # only a later version may have more fields
        return None
    return Trace(f"00-{found[2]}-{found[3]}-{int(found[4], 16) & _KNOWN_FLAGS:02x}", _state(state))


def of_headers(headers: Iterable[tuple[bytes, bytes]]) -> Trace | None:
    """Names are in any case. Several `tracestate`s are one list, and several `traceparent`s are none."""
    parents, states = [], []
    for name, value in headers:
        if (name := name.lower()) == b"traceparent":
            parents.append(value)
        elif name == b"tracestate":
            states.append(value)
    return read(parents[0].decode("latin-1"), b",".join(states).decode("latin-1")) if len(parents) == 1 else None


def of_head(head: bytes) -> Trace | None:
    """From a NATS message's headers, where a client's own instrumentation puts it."""
    if b"traceparent" not in head.lower():
        return None
    return of_headers(line.partition(b":")[::2] for line in head.split(b"\r\n"))


def _state(text: object) -> str:
    if not isinstance(text, str) or len(text) > _READ_CHARS:
        return ""
    members = [member for each in text.split(",") if (member := each.strip(" \t"))]
    keys = {member.partition("=")[0] for member in members}
    if not (len(keys) == len(members) <= _STATE_MEMBERS and all(map(_MEMBER.fullmatch, members))):
        return ""
    while len(",".join(members)) > STATE_CHARS:  # long members go first, and then the last
        long = [member for member in members if len(member) > _LONG_MEMBER_CHARS]
        members.remove((long or members)[-1])
    return ",".join(members)
