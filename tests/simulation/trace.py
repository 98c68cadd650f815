"""A run's story, a line for each event, for whoever replays a failure."""

import logging
import re

import msgspec

# Sent all the time by an idle farm.
ROUTINE = re.compile(
    r"\$JS\.API\.(STREAM\.(INFO|NAMES|MSG\.GET)|CONSUMER\.(MSG|INFO)|DIRECT)|.*\.(dispatchers|leases)$"
)
SHOWN = (
    *("id", "status", "error", "n", "writer", "chunks", "index", "offset", "token_ids", "end", "code", "tickets"),
    *("seq", "alone", "epoch", "accepted", "lease", "worker", "state", "held", "jobs_seq", "until_ns", "duplicate"),
    *("batch", "dispatcher", "err_code"),
)


class Trace(logging.Handler):
    """`detail` is 0 for silence, 1 for what changes the farm's state, and 2 for every message that is sent."""

    def __init__(self, loop, detail):
        super().__init__()
        self._loop, self._detail = loop, detail

    def note(self, who, text):
        if self._detail:
            print(f"{self._loop.now_s:9.4f} {who:13} {text}")

    def emit(self, record):
        self.note(self._loop.process.name, f"logs: {record.getMessage()}")

    def message(self, who, message, fate=None):
        if self._detail > 1 or (self._detail and not ROUTINE.match(message.subject)):
            subject = re.sub(r"[0-9a-f]{16,}(?<=[0-9a-f]{16})", _shortened, message.subject)
            self.note(who, f"{fate.upper() if fate else 'sends'} {subject} {_body(message)}")


def _shortened(match):
    """A key and a job's hash end alike, so one search finds all of a job's lines."""
    return match[0] if match[0].isdigit() else match[0][-6:]


def _body(message):
    if message.subject.startswith("$JS.ACK"):
        return message.data.decode() or "+ACK"
    for codec in (msgspec.json, msgspec.msgpack):
        try:
            return _brief(codec.decode(message.data))
        except msgspec.DecodeError:
            continue
    return message.data[:40] or message.headers or ""


def _brief(value):
    if isinstance(value, dict):
        return "{" + " ".join(f"{name}={_brief(item)}" for name, item in value.items() if name in SHOWN) + "}"
    return "[" + " ".join(map(_brief, value)) + "]" if isinstance(value, list) else str(value)
