"""Parts one choice's text from its tool calls as it is written. The grammar sees that they are well formed."""

import hashlib
import re
from collections.abc import Sequence

from jetfarm.protocol.bodies import ChatBody
from jetfarm.protocol.results import ToolCall
from jetfarm.protocol.transcript import calls_beyond
from jetfarm.workers.engines.call_formats import Calls
from jetfarm.workers.engines.detokenizer import start_of_partial

_HEAD = re.compile(r'\{"name": "([\w-]+)", "\w+": ')


class CallReader:
    def __init__(self, index: int, body: ChatBody, calls: Calls) -> None:
        form = calls.syntax.format
        self.marker_token = calls.syntax.tokens.get(form.marker)
        self._salt = b"%b %d" % (calls.salt, index)
        # JSON may quote the marker, and a bare call has only its brace: so these count at the very start alone.
        self._anchored = form.bare or body.answer_schema is not None
        self._marker = "{" if form.bare and body.answer_schema is None else form.marker
        self._calling = body.must_call  # the text has ended
        self._watching = True  # for the marker
        self._held = ""
        self._count = 0
        self._pieces: list[ToolCall] = []
        # Within a call's arguments:
        self._open = self._in_string = self._escaped = False
        self._depth = 0

    @property
    def calling(self) -> bool:
        return self._calling

    @property
    def has_whole_calls(self) -> bool:
        return self._count > 0 and not self._open

    def add(self, text: str) -> str:
        """The part of it that is sure to be the answer's text."""
        text, self._held, said = self._held + text, "", ""
        if not self._calling:
            said, text = self._until_marker(text)
        while text:
            if self._open:
                text = self._read_arguments(text)
            elif head := _HEAD.search(text):
                self._begin(head[1])
                text = text[head.end() :]
            else:
                self._held, text = text, ""
        return said

    def mark(self, unreleased: str) -> str:
        """The marker came as a token, which may have no text. Returns the rest of the text before it."""
        said = self.add(unreleased)
        if not self._calling:
            said, self._held, self._calling = said + self._held.rstrip(), "", True
        return said

    def finish(self) -> str:
        """What was held for a marker that never came."""
        held, self._held = self._held, ""
        return "" if self._calling else held

    def take(self) -> list[ToolCall]:
        """At most one piece for each call."""
        pieces, self._pieces = self._pieces, []
        return pieces

    def owe(self, logged: Sequence[ToolCall]) -> bool:
        """After a replay, keep only what another worker had not reported. Returns whether its calls are these."""
        read, self._pieces = self._pieces, calls_beyond(logged, self._pieces)
        return len(read) >= len(logged) and all(
            ours.name == theirs.name and ours.arguments.startswith(theirs.arguments)
            for ours, theirs in zip(read, logged, strict=False)
        )

    def _until_marker(self, text: str) -> tuple[str, str]:
        if self._anchored:
            self._calling = self._watching and text.startswith(self._marker)
            if self._calling:
                return "", text
            self._watching = self._watching and self._marker.startswith(text)
            cut = 0 if self._watching else len(text)
        elif (start := text.find(self._marker)) >= 0:
            self._calling = True
            return text[:start].rstrip(), text[start:]
        else:  # the space before a marker belongs to it
            cut = len(text[: start_of_partial(text, self._marker)].rstrip())
        self._held = text[cut:]
        return text[:cut], ""

    def _begin(self, name: str) -> None:
        unique = hashlib.blake2b(b"%b %d %b" % (self._salt, self._count, name.encode()), digest_size=12)
        self._pieces.append(ToolCall(self._count, f"call_{unique.hexdigest()}", name))
        self._count += 1
        self._open = True

    def _read_arguments(self, text: str) -> str:
        """Returns what lies beyond their end."""
        stop = len(text)
        for at, char in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = char == "\\", char != '"'
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    self._open, stop = False, at + 1
                    break
        last = self._pieces.pop() if self._pieces else ToolCall(self._count - 1)
        self._pieces.append(ToolCall(last.index, last.id, last.name, last.arguments + text[:stop]))
        return text[stop:]
