"""The parts of a body that shape an answer: `response_format`, tools, and their JSON schemas.

A schema is held as JSON text: the canonical encoding sorts a map's keys, and a model writes properties in their order.
"""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from jetfarm.protocol import limits

Name = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
CallId = Annotated[str, Meta(min_length=1, max_length=limits.NAME_BYTES)]

NO_PARAMETERS = '{"type":"object","properties":{},"additionalProperties":false}'


class _Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class JsonSchema(_Part, frozen=True):
    name: Name
    schema: str | None = None  # None is any object
    description: str | None = None
    strict: bool | None = None  # false passes over the keywords that no grammar can keep


class ResponseFormat(_Part, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type `json_schema`, and no other, needs a `json_schema`")


class Function(_Part, frozen=True):
    name: Name
    description: str | None = None
    parameters: str | None = None  # None takes no arguments
    strict: bool | None = None  # true refuses the keywords that no grammar can keep


class Tool(_Part, frozen=True):
    type: Literal["function"]
    function: Function

    @property
    def text(self) -> str:
        return f"{self.function.name}({self.function.parameters or ''}): {self.function.description or ''}"


class FunctionName(_Part, frozen=True):
    name: Name


class NamedTool(_Part, frozen=True):
    type: Literal["function"]
    function: FunctionName


class FunctionCall(_Part, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=limits.NAME_BYTES)]
    arguments: str  # JSON, unless the model that wrote it erred


class EarlierCall(_Part, frozen=True):
    """One of the `tool_calls` of an assistant's message."""

    id: CallId
    type: Literal["function"]
    function: FunctionCall


def with_schemas_as_text(fields: dict[str, Any]) -> dict[str, Any]:
    """A body's fields, each schema checked and spelled in one way. Raises ValueError with the schema's path."""
    fields = dict(fields)
    if "response_format" in fields:
        fields["response_format"] = _respelled(fields["response_format"], "response_format", "json_schema", "schema")
    if isinstance(tools := fields.get("tools"), list | tuple) and len(tools) <= limits.TOOLS:
        room, fields["tools"] = limits.TOOLS_CHARS, []
        for index, tool in enumerate(tools):
            tool = _respelled(tool, f"tools[{index}]", "function", "parameters")
            if isinstance(tool, dict) and isinstance(function := tool.get("function"), dict):
                room -= sum(len(each) for each in function.values() if isinstance(each, str))
            if room < 0:
                raise ValueError(f"The tools hold over {limits.TOOLS_CHARS:,} characters in all - at `$.tools`")
            fields["tools"].append(tool)
    return fields


def _respelled(outer: object, path: str, holder: str, name: str) -> object:
    """What is of the wrong shape is left for the decoder to refuse."""
    if not (isinstance(outer, dict) and isinstance(inner := outer.get(holder), dict)) or inner.get(name) is None:
        return outer
    try:
        return outer | {holder: inner | {name: _schema_text(inner[name])}}
    except ValueError as error:
        raise ValueError(f"The schema {error} - at `$.{path}.{holder}.{name}`") from None


def _schema_text(schema: object) -> str:
    too_large = ValueError(f"is over the limit of {limits.SCHEMA_CHARS:,} characters")
    too_deep = ValueError(f"is nested over the limit of {limits.SCHEMA_DEPTH} levels")
    if isinstance(schema, str):
        if len(schema) > limits.TOOLS_CHARS:  # it may yet lose its indentation
            raise too_large
        try:
            schema = json.loads(schema)
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise ValueError(f"is not JSON ({error})") from None
    if not isinstance(schema, dict):
        raise ValueError("must be a JSON object")
    for count, depth in enumerate(_depths(schema)):
        if depth > limits.SCHEMA_DEPTH or count > limits.SCHEMA_CHARS:
            raise too_deep if depth > limits.SCHEMA_DEPTH else too_large
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError):
        raise ValueError("holds what JSON cannot, such as NaN, bytes or broken Unicode") from None
    if len(text) > limits.SCHEMA_CHARS:
        raise too_large
    return text


def _depths(value: object) -> Iterator[int]:
    """Of each object and array."""
    waiting = [(value, 1)]
    while waiting:
        value, depth = waiting.pop()
        yield depth
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        waiting += [(each, depth + 1) for each in members if isinstance(each, dict | list | tuple)]
