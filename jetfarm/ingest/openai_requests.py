"""An OpenAI request as the farm's jobs. A parameter is honoured or refused by name, never ignored."""

import re
from typing import Any, NamedTuple

from jetfarm.errors import InvalidJob
from jetfarm.protocol import jobs, limits
from jetfarm.protocol.bodies import Body, Generation, RerankBody, sort_of
from jetfarm.protocol.subjects import check_name, short_hash

KINDS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completion",
    "/v1/embeddings": "embed",
    "/v1/rerank": "rerank",
}
PRIORITY_OF_TIER = {
    "auto": None,
    "priority": "interactive",
    "fast": "interactive",
    "default": "standard",
    "flex": "bulk",
}
MOST_PROMPTS = 1024

# Values that a body would refuse, though they ask for nothing.
_IDLE: dict[str, dict[str, tuple[object, ...]]] = {
    "chat": {
        "store": (False,),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "prompt_cache_retention": ("in_memory",),
        "tools": ([],),
        "functions": ([],),
        "stop": ("",),
    },
    "completion": {"suffix": ("",), "stop": ("",)},
    "embed": {"stream": (False,)},
    "rerank": {"stream": (False,)},
}
# How Cohere, Jina and vLLM are told to cut a rerank's documents.
_CUTS = ("max_chunks_per_doc", "max_tokens_per_doc", "truncate_prompt_tokens", "truncation")
_FIELD = re.compile(r"Unsupported parameter `([^`]+)`|missing required field `([^`]+)`")
_PATH = re.compile(r"at `(?:key` in `)?body\.([^`]+)`")


class BadRequest(InvalidJob):
    def __init__(self, param: str | None, message: str, code: str = "invalid_job") -> None:
        super().__init__(message, code)
        self.param = param and param.encode(errors="backslashreplace").decode()[:200]


class Part(NamedTuple):
    """One job. A completion has one for each of its prompts."""

    body: Body
    encoded: bytes


class Listing(NamedTuple):
    """What a rerank's response shows of its job's scores."""

    top_n: int = 0  # 0 shows all
    return_documents: bool = False


class Asked(NamedTuple):
    model: str
    kind: str
    parts: list[Part]
    priority: str | None  # None leaves it to the farm
    stream: bool
    include_usage: bool
    base64: bool
    background: bool
    session: str
    listing: Listing = Listing()

    @property
    def choices(self) -> int:
        """Of each part."""
        body = self.parts[0].body
        return body.n if isinstance(body, Generation) else 1

    @property
    def returned_documents(self) -> list[str]:
        body = self.parts[0].body
        return body.documents if isinstance(body, RerankBody) and self.listing.return_documents else []


def translate(kind: str, request: object) -> Asked:
    """Raises BadRequest."""
    if not isinstance(request, dict):
        raise BadRequest(None, "The body must be a JSON object.")
    fields: dict[str, Any] = {name: value for name, value in request.items() if value is not None}
    model = _name(fields, "model", limits.MODEL_BYTES)
    tier = _one_of(fields, "service_tier", tuple(PRIORITY_OF_TIER))
    background = _flag(fields, "background")
    generates = sort_of(kind) == "generate"
    stream = generates and _flag(fields, "stream")
    include_usage = generates and _includes_usage(fields.pop("stream_options", None), stream=stream)
    base64 = kind == "embed" and _one_of(fields, "encoding_format", ("float", "base64")) == "base64"
    if not isinstance(cache_key := fields.pop("prompt_cache_key", ""), str):
        raise BadRequest("prompt_cache_key", "`prompt_cache_key` must be text.")
    session = cache_key and short_hash(ascii(cache_key))
    if "safety_identifier" in fields:
        fields.setdefault("user", fields.pop("safety_identifier"))
    for name, values in _IDLE[kind].items():
        if any(type(fields.get(name)) is type(value) and fields[name] == value for value in values):
            del fields[name]
    if kind == "completion" and type(fields.get("best_of")) is int and fields["best_of"] == fields.get("n", 1):
        del fields["best_of"]
    if kind == "chat" and isinstance(fields.get("messages"), list):
        fields["messages"] = [_as_sent(message) for message in fields["messages"]]
    if fields.get("stream") is not None:
        what = "embeddings" if kind == "embed" else "scores"
        raise BadRequest("stream", f"Unsupported parameter `stream`: {what} come at once.")
    listing = take_listing(fields) if kind == "rerank" else Listing()
    if background and listing.return_documents:
        message = "`return_documents` cannot be kept with `background`, since a finished job has only its scores."
        raise BadRequest("return_documents", f"{message} Look each document up by its result's index.")
    parts, priority = _parts(kind, fields), PRIORITY_OF_TIER[tier]
    return Asked(model, kind, parts, priority, stream, include_usage, base64, background, session, listing)


def take_listing(fields: dict[str, Any]) -> Listing:
    """Makes a rerank request's fields, which hold no null, those of its job. Raises BadRequest."""
    if name := next((name for name in _CUTS if name in fields), None):
        raise BadRequest(name, f"Unsupported parameter `{name}`. Set `truncate` to cut pairs to the model's length.")
    if fields.get("rank_fields") == ["text"]:
        del fields["rank_fields"]
    if type(top_n := fields.pop("top_n", 0)) is not int or top_n < 0:
        raise BadRequest("top_n", "`top_n` must be a whole number, and not negative.")
    if isinstance(documents := fields.get("documents"), list) and len(documents) <= limits.RERANK_DOCUMENTS:
        fields["documents"] = [_text_of(each, f"documents[{index}]") for index, each in enumerate(documents)]
    return Listing(min(top_n, limits.RERANK_DOCUMENTS), _flag(fields, "return_documents"))


def _text_of(document: object, place: str) -> str:
    if isinstance(document, dict):
        for name, value in document.items():
            if name != "text" and value is not None:
                path = f"{place}.{name[:80]}"
                raise BadRequest(path, f"Unsupported parameter `{path}`: the model reads only a document's `text`.")
        document = document.get("text")
    if not isinstance(document, str):
        raise BadRequest(place, f"`{place}` must be text, or an object with `text`.")
    return document


def _name(fields: dict[str, Any], name: str, most_bytes: int) -> str:
    if name not in fields:
        raise BadRequest(name, f"`{name}` is required.")
    try:
        return check_name(f"`{name}`", fields.pop(name), most_bytes)
    except InvalidJob as error:
        raise BadRequest(name, str(error)) from None


def _flag(fields: dict[str, Any], name: str) -> bool:
    if not isinstance(value := fields.pop(name, False), bool):
        raise BadRequest(name, f"`{name}` must be true or false.")
    return value


def _one_of(fields: dict[str, Any], name: str, values: tuple[str, ...]) -> str:
    """The first is the default."""
    if (value := fields.pop(name, values[0])) not in values:
        raise BadRequest(name, f"`{name}` must be one of: {', '.join(values)}.")
    return str(value)


def _includes_usage(options: object, *, stream: bool) -> bool:
    if options is None:
        return False
    if not stream or not isinstance(options, dict):
        raise BadRequest("stream_options", "`stream_options` must be an object, and needs `stream` to be true.")
    for name, value in options.items():
        if not (value is None or (name, value) == ("include_obfuscation", False) or name == "include_usage"):
            raise BadRequest(f"stream_options.{name}", f"Unsupported parameter `stream_options.{name[:80]}`.")
    if not isinstance(wanted := options.get("include_usage"), bool | None):
        raise BadRequest("stream_options.include_usage", "`stream_options.include_usage` must be true or false.")
    return bool(wanted)


def _as_sent(message: object) -> object:
    """Clients spell out a message's nulls, and send an answer back with its empty lists and what they parsed."""
    if not isinstance(message, dict):
        return message
    kept = {name: value for name, value in message.items() if value is not None}
    if kept.get("role") != "assistant":
        return kept
    kept = {name: value for name, value in kept.items() if value != [] and name != "parsed"}
    if isinstance(calls := kept.get("tool_calls"), list):
        kept["tool_calls"] = [_call_as_sent(call) if isinstance(call, dict) else call for call in calls]
    return kept


def _call_as_sent(call: dict[str, object]) -> dict[str, object]:
    kept = {name: value for name, value in call.items() if name != "index"}
    if isinstance(function := kept.get("function"), dict):
        kept["function"] = {name: value for name, value in function.items() if name != "parsed_arguments"}
    return kept


def _parts(kind: str, fields: dict[str, Any]) -> list[Part]:
    prompts = fields.get("prompt") if kind == "completion" else None
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        return [_part(kind, fields)]
    if len(prompts) > MOST_PROMPTS:
        raise BadRequest("prompt", f"`prompt` has {len(prompts):,} entries, and the limit is {MOST_PROMPTS:,}.")
    parts, size = [], 0
    for index, prompt in enumerate(prompts):
        parts.append(_part(kind, fields | {"prompt": prompt}, f"prompt[{index}]"))
        if (size := size + len(parts[-1].encoded)) > 2 * limits.BODY_BYTES:  # each repeats the other parameters
            raise BadRequest("prompt", f"The prompts make over {2 * limits.BODY_BYTES:,} bytes of jobs.", "too_large")
    return parts


def _part(kind: str, fields: dict[str, Any], prompt: str = "prompt") -> Part:
    try:
        return Part(*jobs.checked_body("", kind, fields))
    except InvalidJob as error:
        message = str(error).removeprefix(f"Invalid {kind} job: ").replace("`body.prompt", f"`body.{prompt}")
        raise BadRequest(param_of(message), message.replace("`body.", "`"), error.code) from None


def param_of(message: str) -> str | None:
    """The field that one of the farm's errors is about."""
    field, path = _FIELD.search(message), _PATH.search(message)
    if field or path:
        return ".".join(filter(None, (path and path[1], field and (field[1] or field[2]))))
    named = re.search(r"`([a-z_.\[\]0-9]+)`", message)
    return named[1] if named else None
