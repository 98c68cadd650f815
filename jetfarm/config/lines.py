"""Finds the line of each key in a TOML text, which tomllib does not keep."""

import contextlib
import itertools
import re
import tomllib
from collections.abc import Iterator

from jetfarm.config.settings import Key

_TOKEN = re.compile(
    r"""
    [ \t\r]+ | \#[^\n]*
    | (?P<token>
        "{3} (?:\\.|[^\\])*? "{3,5} | '{3} .*? '{3,5}
        | "(?!"") (?:\\.|[^"\\\n])* " | '(?!'') [^'\n]* '
        | [^\s"'\#\[\]{},=.]+ | .
    )
    """,
    re.VERBOSE | re.DOTALL,
)


def key_lines(text: str) -> dict[Key, int]:
    """Where each key, table and array item first stands, in the text's order. Broken text is read up to its fault."""
    scanner = _Scanner(text)
    with contextlib.suppress(ValueError, RecursionError):
        scanner.document()
    return scanner.lines


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    line = 1
    for match in _TOKEN.finditer(text):
        if token := match["token"]:
            if token in "\"'":
                return  # a string that never ends
            yield token, line
            line += token.count("\n")


class _Scanner:
    def __init__(self, text: str) -> None:
        self.lines: dict[Key, int] = {}
        self._tokens = _tokens(text)
        self._token, self._line = "\n", 1

    def document(self) -> None:
        table: Key = ()
        while self._skip("\n"):
            if self._token == "[":
                self._take()
                listed = self._token == "["  # [[a.list.of.tables]]
                self._skip("[")
                line, table = self._line, self._key((), "]")
                if listed:
                    table = next(item for index in itertools.count() if (item := (*table, index)) not in self.lines)
                    self.lines[table] = line
                self._skip("]")
            else:
                self._value(self._key(table, "="))

    def _take(self) -> str:
        if not (token := self._token):
            raise ValueError("the text ends")
        self._token, self._line = next(self._tokens, ("", self._line))
        return token

    def _skip(self, *tokens: str) -> str:
        while self._token in tokens:
            self._take()
        return self._token

    def _key(self, table: Key, end: str) -> Key:
        line, parts = self._line, [self._take()]
        while (after := self._take()) == ".":
            parts.append(self._take())
        if after != end:
            raise ValueError("not a key")
        key = table
        for part in parts:
            key = (*key, tomllib.loads(f"name = {part}")["name"] if part[0] in "\"'" else part)
            self.lines.setdefault(key, line)
        return key

    def _value(self, key: Key) -> None:
        opening, index = self._take() if self._token != "\n" else "", 0
        if opening == "{":
            while self._skip(",", "\n") != "}":
                self._value(self._key(key, "="))
            self._take()
        elif opening == "[":
            while self._skip(",", "\n") != "]":
                self.lines.setdefault((*key, index), self._line)
                self._value((*key, index))
                index += 1
            self._take()
        else:
            while self._token not in ("", "\n", ",", "]", "}"):  # a float or a date is several tokens
                self._take()
