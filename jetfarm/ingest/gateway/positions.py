"""How far a client has read a stream. Policy only.

A replay may be cut into other chunks than the first reading was, so an event's id counts what came before it.
"""

import re

import msgspec

from jetfarm.protocol.results import Chunk, ToolCall

_ID = re.compile(r"\d{1,10}(?:\.\d{1,10}){3}")


class Position(msgspec.Struct):
    """Of one choice."""

    stage: int = 0  # 1 once it has begun, and 2 once it has finished
    chars: int = 0
    logprobs: int = 0
    call_units: int = 0  # one for each tool call's start, and one for each character of its arguments

    def pass_over(self, chunk: Chunk) -> None:
        self.stage = 2 if chunk.finish_reason else max(self.stage, 1)
        self.chars += _echoed_chars(chunk) + len(chunk.text)
        self.logprobs += len(chunk.logprobs or ())
        self.call_units += sum(bool(call.id) + len(call.arguments) for call in chunk.tool_calls)


def _echoed_chars(chunk: Chunk) -> int:
    return len(chunk.echo.text) if chunk.echo else 0


def event_id(positions: list[Position]) -> str:
    return "-".join(".".join(map(str, msgspec.structs.astuple(each))) for each in positions)


def positions_of(event: str, choices: int) -> list[Position] | None:
    """None if that is no id of a stream with so many choices."""
    found = event.split("-")
    if len(found) != choices or not all(each.isascii() and _ID.fullmatch(each) for each in found):
        return None
    return [Position(*map(int, each.split("."))) for each in found]


def unread(chunk: Chunk, start: Position, read: Position) -> Chunk | None:
    """The part of a chunk, which begins at `start`, that lies beyond `read`."""
    if read.stage == 0:
        return chunk
    text = chunk.text[max(read.chars - start.chars - _echoed_chars(chunk), 0) :]
    logprobs = chunk.logprobs and chunk.logprobs[max(read.logprobs - start.logprobs, 0) :]
    calls, skipped = [], max(read.call_units - start.call_units, 0)
    for call in chunk.tool_calls:
        if not skipped:
            calls.append(call)
        elif rest := call.arguments[skipped - bool(call.id) :]:
            calls.append(ToolCall(call.index, arguments=rest))
        skipped = max(skipped - bool(call.id) - len(call.arguments), 0)
    if read.stage == 2 or not (text or logprobs or calls or chunk.finish_reason):
        return None
    return msgspec.structs.replace(chunk, text=text, logprobs=logprobs, tool_calls=calls, echo=None)
