"""What a body allows its answer to be, as a grammar in llguidance's Lark syntax. Nothing here imports llguidance."""

import json
import re
from functools import lru_cache
from typing import Any

from jetfarm.errors import InvalidJob
from jetfarm.protocol import limits
from jetfarm.protocol.bodies import ChatBody, Generation
from jetfarm.protocol.tools import NO_PARAMETERS, Function
from jetfarm.workers.engines.call_formats import MARKERS, THINKING, CallSyntax

# One line, spaced as models write it. With free whitespace a model can pad for ever, and few tokens would be forced.
# These replace any options that a schema brings, such as `lenient`, which would let invalid answers through.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Passes over the keywords that no grammar can keep: OpenAI, too, takes them in a schema that is not `strict`.
_LENIENT = {"lenient": True, "coerce_one_of": True}
_MARKER = re.compile(f"({'|'.join(map(re.escape, MARKERS))})")
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}
# In JSON text, where no string has a bare quote. Pydantic writes such a pattern for a decimal, and Zod for an address.
_PATTERN = re.compile(r'(?<=[{ ])"pattern": "(?:[^"\\]|\\.)*"')
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
# In llguidance's errors:
_QUOTED_GRAMMAR = re.compile(r"\n *\d+ \| |\n<")
_LINE = re.compile(r"\bat (\d+)\(\d+\): ")
_COSTLY = ("too many", "too large", "too big", "too complex", "toocomplex", "fuel", "max is", "stack level")


def grammar_of(body: Generation, syntax: CallSyntax | None = None) -> str | None:
    """`syntax` is needed if the body has functions to call."""
    wanted = body.response_format and body.response_format.json_schema
    answer = body.answer_schema and _answer(body.answer_schema, strict=not wanted or wanted.strict is not False)
    if not body.callable_functions:
        return answer and f"%llguidance {{}}\nstart: {answer}\n"
    assert isinstance(body, ChatBody)
    assert syntax
    form = syntax.format
    marker = _literal(form.marker, syntax)
    if body.must_call:
        starts, rules = [f"{marker}{'?' * form.bare} calls"], []
    elif answer:  # which may open with a brace itself
        starts, rules = [f"{marker} calls", "answer"], [f"answer: {answer}"]
    elif form.bare:
        starts, rules = [f"{marker}? calls", "TEXT"], ["TEXT: /[^{](?s:.*)/"]
    else:
        starts, rules = _text_or_calls(syntax)
    more = ""
    if form.between and body.may_call_several:  # no more than can be sent back in one message
        more = f"({_literal(form.between, syntax)} call){{0,{limits.TOOLS - 1}}}"
    rules.append(f"calls: {_literal(form.lead, syntax)} call {more} {_literal(form.close, syntax)}")
    functions = body.callable_functions
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        rules.append(f'call_{index}: {json.dumps(form.head(function.name))} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_json(_arguments_schema(function), bool(function.strict))}")
    return "\n".join(["%llguidance {}", "start: " + " | ".join(starts), *rules, ""])


@lru_cache(maxsize=16)  # a run's jobs share one
def _answer(schema: str, strict: bool) -> str:
    return _json(json.loads(schema), strict)


def _text_or_calls(syntax: CallSyntax) -> tuple[list[str], list[str]]:
    """Free text runs until the marker, be that spelled out or a token of its own. No regex matches such a token."""
    marker = syntax.format.marker
    thinking = " | ".join(f"<[{syntax.tokens[each]}]>" for each in THINKING if each in syntax.tokens)
    thoughts = f"(TEXT? ({thinking}))* " if thinking else ""
    starts = [f"{thoughts}TEXT?", f"{thoughts}marked calls"]
    if marker in syntax.tokens:
        starts.append(f"{thoughts}TEXT? <[{syntax.tokens[marker]}]> calls")
    return starts, ["TEXT: /(?s:.+)/", f"marked[lazy]: /(?s:.*)/ {json.dumps(marker)}"]


def _literal(text: str, syntax: CallSyntax) -> str:
    pieces = filter(None, _MARKER.split(text))
    return " ".join(f"<[{syntax.tokens[each]}]>" if each in syntax.tokens else json.dumps(each) for each in pieces)


def _json(schema: dict[str, Any], strict: bool) -> str:
    text = json.dumps(schema | {"x-guidance": _OPTIONS if strict else _OPTIONS | _LENIENT})
    if not strict:  # however lenient, llguidance refuses look-around
        text = _PATTERN.sub(lambda found: '"$comment": ""' if _LOOK_AROUND.search(found[0]) else found[0], text)
    return f"%json {text}"


def _arguments_schema(function: Function) -> dict[str, Any]:
    """An object, with no arguments beyond those that it lists unless it says so: a caller would not expect them."""
    schema: dict[str, Any] = json.loads(function.parameters or NO_PARAMETERS)
    if schema.setdefault("type", "object") != "object":
        raise InvalidJob(f"In `tools`, the `parameters` of {function.name} must have the type `object`.")
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = isinstance(listed, dict) and isinstance(required, list) and not _OPENING_KEYWORDS & schema.keys()
    if plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        schema["additionalProperties"] = False
    return schema


def explained(failure: str, grammar: str) -> str:
    """One of llguidance's errors, in the terms of the body that the grammar came from."""
    lines = _QUOTED_GRAMMAR.split(failure)[0].splitlines()
    cause = " ".join(line.strip()[:200] for line in lines if line.strip(" ^"))
    place = _LINE.search(cause)
    schema = _schema_at(grammar, int(place[1]) if place else 0)
    cause = cause.partition("failed to compile JSON schema: ")[2] or cause
    cause = cause.replace("Unimplemented keys", "Unsupported keywords")[: limits.ERROR_CHARS // 2].rstrip(".")
    if any(sign in cause.lower() for sign in _COSTLY):
        return f"{schema} is too costly to follow: {cause}. Simplify it."
    if cause.startswith("NoExtension"):
        cause = "no answer can meet it"
    return f"{schema} cannot be followed: {cause}."


def _schema_at(grammar: str, line: int) -> str:
    """Lines count from 1, and 0 is for a fault that has none."""
    rules = dict(enumerate(grammar.split("\n"), 1))
    if rules.get(line, "").startswith("arguments_"):
        name = rules[line - 1].split('\\"')[3]  # from the call's head, in the rule before
        return f"The schema of {name} in `tools`"
    if "\ncalls: " not in grammar or rules.get(line, "").startswith("answer: "):
        return "The schema in `response_format`"
    return "A schema in `tools` or `response_format`" if "\nanswer: " in grammar else "A schema in `tools`"
