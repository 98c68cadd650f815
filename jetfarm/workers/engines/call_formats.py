"""The ways in which models spell tool calls. Each call is `{"name": "NAME", "KEY": ARGUMENTS}`, in some wrapping."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

MARKERS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
THINKING = ("<think>", "</think>")


@dataclass(frozen=True, slots=True)
class CallFormat:
    marker: str  # ends the text, and opens the calls
    lead: str
    between: str | None  # None if a turn has one call at most
    close: str
    key: str = "arguments"
    bare: bool = False  # an answer that opens with a brace is a call too, with no marker
    id_chars: int | None = None  # how long its template wants a call's id

    def head(self, name: str) -> str:
        return f'{{"name": "{name}", "{self.key}": '

    def spelled(self, calls: Sequence[tuple[str, str]]) -> str:
        """Of names and arguments."""
        listed = (self.between or "").join(f"{self.head(name)}{arguments}}}" for name, arguments in calls)
        return ("" if self.bare else self.marker) + self.lead + listed + self.close


HERMES = CallFormat("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
MISTRAL = CallFormat("[TOOL_CALLS]", "[", ", ", "]", id_chars=9)
SPACED_MISTRAL = CallFormat("[TOOL_CALLS]", " [", ", ", "]", id_chars=9)
LLAMA = CallFormat("<|python_tag|>", "", None, "", key="parameters", bare=True)
NATIVE = (HERMES, MISTRAL, SPACED_MISTRAL, LLAMA)
# For a template that has none of those. Its tags and its JSON are what most models have seen.
OWN = CallFormat("<tool_call>", "[", ", ", "]</tool_call>")


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """A format in one model's vocabulary."""

    format: CallFormat
    tokens: Mapping[str, int] = field(default_factory=dict)  # those of MARKERS and THINKING that are added tokens


@dataclass(frozen=True, slots=True)
class Calls:
    """What it takes to read the calls in one job's answers."""

    syntax: CallSyntax
    salt: bytes  # of the prompt, so that any worker gives a call the same id, and each turn's calls get new ones
