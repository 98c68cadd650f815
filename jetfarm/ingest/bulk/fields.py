"""The top-level fields of a JSON schema, as typed columns."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote

import msgspec

from jetfarm.errors import BadInput
from jetfarm.ingest.tables.rows import Kind, NewColumn
from jetfarm.protocol import limits
from jetfarm.protocol.tools import with_schemas_as_text

MOST_FIELDS = 500
FILE_BYTES = limits.TOOLS_CHARS

_MOST_HOPS = 6  # through references and alternatives; a field that needs more stays JSON
_MOST_VISITS = 1000
_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_KINDS: dict[frozenset[str], Kind] = {
    frozenset({"string"}): "text",
    frozenset({"integer"}): "integer",
    frozenset({"number"}): "number",
    frozenset({"integer", "number"}): "number",
    frozenset({"boolean"}): "boolean",
    frozenset({"array of string"}): "texts",
    frozenset({"array of number"}): "floats",
}
_HELD_AS: dict[Kind, Any] = {
    "text": str | None,
    "integer": int | None,
    "number": float | None,
    "boolean": bool | None,
    "texts": list[str] | None,
    "floats": list[float] | None,
}
_OPENING = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}


@dataclass(frozen=True, slots=True)
class Fields:
    schema: str  # as it is sent
    columns: tuple[NewColumn, ...]  # without any prefix
    required: frozenset[str]

    @classmethod
    def of(cls, given: object) -> Self:
        """From a mapping, its JSON text, a file's path, or a Pydantic model."""
        place = "--schema"
        if hasattr(given, "model_json_schema"):
            given = given.model_json_schema()
        elif isinstance(given, os.PathLike) or (isinstance(given, str) and not given.lstrip().startswith("{")):
            place, given = os.fspath(given), _read(given)
        try:
            return cls._parsed(_checked(dict(given) if isinstance(given, Mapping) else given))
        except ValueError as error:
            raise BadInput(f"{place}: {error}.") from None

    @classmethod
    def _parsed(cls, root: dict[str, Any]) -> Self:
        top = root if "properties" in root else _target(root.get("$ref"), root)
        listed, required = top.get("properties"), top.get("required", [])
        if top.get("type", "object") != "object" or not isinstance(listed, dict) or not listed:
            wrapped = ", and not the `response_format` around it" * bool({"schema", "json_schema"} & root.keys())
            raise ValueError(f"The schema must be of an object, with `properties` to make columns of{wrapped}")
        if len(listed) > MOST_FIELDS:
            raise ValueError(f"The schema has {len(listed):,} fields, and the limit is {MOST_FIELDS}")
        if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
            raise ValueError("The schema's `required` must be a list of names")
        columns = []
        for name, field in listed.items():
            try:
                if not name.strip() or not name.isprintable():
                    raise ValueError("has no name that a column could have")
                types = _Typing(root).types(field) - {"null"}
            except ValueError as error:
                raise ValueError(f"The field {name[:80]!r} {error}") from None
            columns.append(NewColumn(name, _KINDS.get(frozenset(types), "json")))
        top.setdefault("type", "object")
        if not _OPENING & top.keys() and listed.keys() >= set(required):
            top["additionalProperties"] = False  # they would be paid for, and get no column
        return cls(json.dumps(root, ensure_ascii=False, separators=(",", ":")), tuple(columns), frozenset(required))

    def cells(self, text: str) -> list[object]:
        """Raises ValueError with what is wrong with the answer. A provider's need not keep to the schema."""
        try:
            answer = msgspec.json.decode(text, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"The answer cannot be read as a JSON object: {error}.") from None
        if missing := self.required - answer.keys():
            raise ValueError(f"The answer lacks the field {min(missing)[:80]!r}.")
        return [_cell(column, answer.get(column.name)) for column in self.columns]


def _cell(column: NewColumn, value: object) -> object:
    if column.kind == "integer" and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        cell = msgspec.convert(value, _HELD_AS.get(column.kind, Any))
    except msgspec.ValidationError as error:
        raise ValueError(f"The answer's field {column.name[:80]!r} does not fit its column: {error}.") from None
    if column.kind == "integer" and cell is not None and not -(2**63) <= cell < 2**63:
        raise ValueError(f"The answer's field {column.name[:80]!r} is beyond 64 bits. Give it a minimum and a maximum.")
    return cell


def _read(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(FILE_BYTES + 1)
        if len(data) <= FILE_BYTES:
            return data.decode(json.detect_encoding(data))
        cause = f"it is over the limit of {FILE_BYTES:,} bytes"
    except OSError as error:
        cause = str(error.strerror)
    except ValueError:
        cause = "it is not UTF-8"
    raise BadInput(f"Cannot read the schema {os.fspath(path)}: {cause}.")


def _checked(schema: object) -> dict[str, Any]:
    """A copy, if it is within the limits on a job's."""
    try:
        fields = with_schemas_as_text({"response_format": {"json_schema": {"schema": schema}}})
    except ValueError as error:
        raise ValueError(str(error).rpartition(" - at ")[0]) from None
    copy: dict[str, Any] = json.loads(fields["response_format"]["json_schema"]["schema"])
    return copy


def _target(reference: object, root: dict[str, Any]) -> dict[str, Any]:
    """What a reference within the schema points to; or else the schema that allows anything."""
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return {}
    found: object = root
    for step in unquote(reference).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


class _Typing:
    """Finds the types that one field may have. It may name too many, which only leaves the column as JSON."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._visits = 0

    def types(self, schema: object, hops: int = 0) -> set[str]:
        self._visits += 1
        if not isinstance(schema, dict | bool):
            raise ValueError('must be described by a schema, such as {"type": "string"}')
        if isinstance(schema, bool) or hops > _MOST_HOPS or self._visits > _MOST_VISITS:
            return {"any"}
        if "type" in schema:
            named = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
            if unknown := [each for each in named if each not in _TYPES.values()]:
                raise ValueError(f"has the type {str(unknown[0])[:40]!r}, not one of: {', '.join(_TYPES.values())}")
            return {self._array(schema, hops) if each == "array" else each for each in named}
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            return {_TYPES[type(value)] for value in values}
        if "$ref" in schema:
            return self.types(_target(schema["$ref"], self._root), hops + 1)
        if isinstance(parts := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"), list):
            return {each for part in parts for each in self.types(part, hops + 1)}
        return {"any"}

    def _array(self, schema: dict[str, Any], hops: int) -> str:
        if "prefixItems" in schema or not isinstance(schema.get("items"), dict):
            return "array"
        return f"array of {' or '.join(sorted(self.types(schema['items'], hops + 1)))}"
