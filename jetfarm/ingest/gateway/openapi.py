"""`/openapi.json`. FastAPI knows the paths and their parameters; the routes read and write their own bodies."""

import functools
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from jetfarm.ingest.gateway import shapes
from jetfarm.ingest.gateway.operations import OPERATIONS, Operation

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_JSON = "application/json"
_ABOUT = (
    "OpenAI's API on a jetfarm. In a request, a null stands for the default, and a parameter that is not listed is "
    "refused by name. A gateway on loopback asks for no key until one has been created."
)
_RETRY_AFTER = {"Retry-After": {"description": "Seconds, where waiting helps.", "schema": {"type": "integer"}}}
_ERRORS = {
    "400": "The request is malformed or unsupported, or too long for the model.",
    "401": "The key is missing, unknown, revoked or expired.",
    "403": "The key may not use this model or tier.",
    "404": "The tenant has no such thing.",
    "429": "A rate limit or a budget refuses it.",
    "503": "The farm is overloaded, or a part of it is away.",
    "default": "Another refusal or failure.",
}
_ANY_SCHEMA = {"description": "A JSON schema, or its text.", "type": ["object", "string", "null"]}


def describe(app: FastAPI) -> None:
    """Make `app` serve our description in place of FastAPI's own. It is built when it is first asked for."""
    app.openapi = functools.cache(lambda: _description(app))  # type: ignore[method-assign]


def _description(app: FastAPI) -> Schema:
    document = get_openapi(title=app.title, version=metadata.version("jetfarm"), description=_ABOUT, routes=app.routes)
    for path, methods in document["paths"].items():
        for method, found in methods.items():
            found["responses"].pop("422", None)
            if operation := OPERATIONS.get(f"{method.upper()} {path}"):
                found |= _operation(operation, found.get("parameters", []))
    document["components"] = {
        "schemas": _schemas(),
        "responses": {f"Error{status}": _error(status) for status in _ERRORS},
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer", "description": "From `jetfarm keys create`."}},
    }
    return document


def _reference(shape: type) -> Schema:
    return {"$ref": _REFERENCE.format(name=shape.__name__)}


def _error(status: str) -> Schema:
    response = {"description": _ERRORS[status], "content": {_JSON: {"schema": _reference(shapes.ErrorResponse)}}}
    return response | ({"headers": _RETRY_AFTER} if status in ("429", "503") else {})


def _operation(operation: Operation, parameters: list[Schema]) -> Schema:
    content: Schema = {_JSON: {"schema": _reference(operation.response)}} if operation.response else {}
    content |= {kind: {} for kind in operation.other_content}
    about = "Done."
    if operation.events:  # OpenAPI 3.1 has no word for them
        about += " In a stream, each event's data is one of `x-events`. The last is `[DONE]`, or an ErrorResponse."
        content["text/event-stream"] = {"x-events": list(map(_reference, operation.events))}
    responses: Schema = {"200": {"description": about, "content": content}}
    if operation.background:
        job = {_JSON: {"schema": _reference(shapes.Job)}}
        responses["202"] = {"description": "Accepted, with `background`.", "content": job}
    if operation.needs_key:
        responses |= {status: {"$ref": f"#/components/responses/Error{status}"} for status in _ERRORS}
    else:
        responses["default"] = {"description": "Why not.", "content": {"text/plain": {}}}
    for parameter in parameters:  # a query has no way to say null
        if others := [each for each in parameter["schema"].pop("anyOf", ()) if each != {"type": "null"}]:
            parameter["schema"] |= others[0] if len(others) == 1 else {"anyOf": others}
    described = {
        "operationId": operation.name,
        "summary": operation.summary,
        "security": [{"key": []}] if operation.needs_key else [],
        "parameters": [*parameters, *operation.parameters],
        "responses": responses,
    }
    if operation.request:
        body = {_JSON: {"schema": _reference(operation.request)}}
        described["requestBody"] = {"required": True, "content": body}
    return described


def _schemas() -> dict[str, Schema]:
    used = (shape for each in OPERATIONS.values() for shape in (each.request, each.response, *each.events) if shape)
    _, schemas = msgspec.json.schema_components([shapes.ErrorResponse, *dict.fromkeys(used)], ref_template=_REFERENCE)
    for schema in _within(schemas):
        if isinstance(pattern := schema.get("pattern"), str):
            schema["pattern"] = pattern.replace(r"\Z", "$")  # which means the same in JSON Schema's dialect
    # A body holds these as text, once they have been checked.
    schemas["JsonSchema"]["properties"]["schema"] = schemas["Function"]["properties"]["parameters"] = _ANY_SCHEMA
    for operation in OPERATIONS.values():
        if operation.request:
            _allow_nulls(schemas[operation.request.__name__])
    return schemas


def _allow_nulls(request: Schema) -> None:
    for name, field in request["properties"].items():
        if name not in request["required"] and {"type": "null"} not in field.get("anyOf", ()):
            notes = {note: field.pop(note) for note in ("default", "description") if note in field}
            request["properties"][name] = {"anyOf": [*field.get("anyOf", [field]), {"type": "null"}], **notes}


def _within(value: object) -> Iterator[Schema]:
    if isinstance(value, dict):
        yield value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _within(member)
