"""A pipeline's file: its TOML, and the line on which each key stands."""

import difflib
import functools
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jetfarm.errors import BadInput

MOST_BYTES = 1024 * 1024

Keys = tuple[str, ...]

# All that decides where a statement of valid TOML ends. tomllib itself keeps no positions.
_MARK = re.compile(r'''"""(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|#[^\n]*|[][{}\n]''', re.DOTALL)


class Source:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or "\n" in os.fspath(path) or "\0" in os.fspath(path):
            raise BadInput("--pipeline takes the path of a TOML file.")
        self.path = Path(path)
        try:
            with self.path.open("rb") as file:
                data = file.read(MOST_BYTES + 1)
            if len(data) > MOST_BYTES:
                raise BadInput(f"{self.path} is over the limit of {MOST_BYTES:,} bytes for a pipeline.")
            self._text = data.decode("utf-8-sig").replace("\r\n", "\n")
            self.document = tomllib.loads(self._text)
        except OSError as error:
            raise BadInput(f"Cannot read the pipeline {self.path}: {error.strerror}.") from None
        except UnicodeError:
            raise BadInput(f"{self.path} is not UTF-8. Save it as that.") from None
        except BadInput:
            raise
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{self.path} is not valid TOML: {error}.") from None

    def place(self, *keys: str, near: str = "") -> str:
        """Of the innermost of the keys that the file has; of the text `near`, if that stands in its value."""
        while keys and keys not in self._statements:
            keys = keys[:-1]
        if not keys:
            return str(self.path)
        line, statement = self._statements[keys]
        line += statement.count("\n", 0, max(statement.find(near), 0))
        return f"{self.path}, line {line:,}"

    @functools.cached_property
    def _statements(self) -> dict[Keys, tuple[int, str]]:
        found: dict[Keys, tuple[int, str]] = {}
        table: Keys = ()
        line = 1
        for statement in _split(self._text + "\n"):
            paths = list(_paths(tomllib.loads(statement)))
            if is_header := statement.lstrip().startswith("["):
                table = paths[-1]
            for path in paths:
                found.setdefault(path if is_header else table + path, (line, statement))
            line += statement.count("\n")
        return found


def _split(text: str) -> Iterator[str]:
    start = depth = 0
    for mark in _MARK.finditer(text):
        depth += (mark[0] in ("[", "{")) - (mark[0] in ("]", "}"))
        if mark[0] == "\n" and not depth:
            yield text[start : mark.end()]
            start = mark.end()


def _paths(table: dict[str, Any], above: Keys = ()) -> Iterator[Keys]:
    for key, value in table.items():
        yield (path := (*above, key))
        if isinstance(value, dict) and len(path) < 3:  # a step's keys are the deepest that a message names
            yield from _paths(value, path)


def hint(name: str, known: Iterable[str]) -> str:
    known = list(known)
    near = difflib.get_close_matches(name, known, 1)
    return f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(known[:20])}."
