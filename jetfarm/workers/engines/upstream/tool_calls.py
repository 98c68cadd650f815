"""One choice's tool calls, gathered from a provider's pieces and reported one after another."""

import json
import secrets
from dataclasses import dataclass, field

from jetfarm.protocol import limits
from jetfarm.protocol.results import ToolCall
from jetfarm.workers.engines.upstream import wire
from jetfarm.workers.engines.upstream.faults import Blame, Fault

_NAMELESS = "a tool call with no name"


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    reported: int | None = None  # of those pieces; None until its name has gone out


class ToolCalls:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._current = 0  # those before it have been reported whole

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, piece: wire.ToolCall, whole: bool) -> None:
        """Some providers give no index, or every call the same one: a new id starts a call too. Raises Fault."""
        call = None if whole else self._by_index.get(piece.index)
        name, arguments = piece.function.name or "", piece.function.arguments or ""
        if call is None or (name and piece.id and call.id and piece.id != call.id):
            if len(self._calls) == limits.TOOLS:
                raise Fault(Blame.JOB, f"The model made over {limits.TOOLS} tool calls in one answer", "too_large")
            call = self._by_index[piece.index] = _Call()
            self._calls.append(call)
        call.id = call.id or piece.id or ""
        if not call.arguments and name != call.name:  # it may come in pieces, or be repeated
            call.name += name
        if arguments:
            if not call.name:
                raise Fault(Blame.UNKNOWN, _NAMELESS)
            call.arguments.append(arguments)

    def finish(self) -> None:
        """A function that takes nothing may be called with no arguments at all. Raises Fault."""
        for call in self._calls:
            if not call.name:
                raise Fault(Blame.UNKNOWN, _NAMELESS)
            call.arguments = call.arguments or ["{}"]

    def take(self, ended: bool) -> list[ToolCall]:
        """Calls may come interleaved, and readers count on their order: so each waits until the last one is whole."""
        pieces = []
        for index, call in enumerate(self._calls[self._current :], self._current):
            self._current = index
            rest = "".join(call.arguments[call.reported :])
            if call.reported is not None:
                pieces += [ToolCall(index, arguments=rest)] if rest else []
            elif rest or (ended and call.name):
                pieces.append(ToolCall(index, call.id or f"call_{secrets.token_hex(12)}", call.name, rest))
            else:
                break
            call.reported = len(call.arguments)
            if not (ended or (call is not self._calls[-1] and is_json("".join(call.arguments)))):
                break
        return pieces


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
