"""A job's body as a provider's request."""

import hashlib
import json
import math

import msgspec

from jetfarm.protocol import limits
from jetfarm.protocol.bodies import (
    KINDS,
    Body,
    ChatBody,
    CompletionBody,
    EmbedBody,
    Generation,
    Message,
    RerankBody,
    ScoreBody,
    prompt_of,
)
from jetfarm.workers.engines.upstream.dialects import OPENAI, VLLM, Dialect, Profile

PATHS = {"chat": "chat/completions", "completion": "completions", "score": "completions", "embed": "embeddings"}
BYTES_PER_TOKEN = 4
MESSAGE_TOKENS = 4  # a chat template's marks around each message
OPEN_ENDED_TOKENS = 512  # assumed of an answer with no `max_tokens`

_DEFAULTS = Generation()
_SAMPLING = (
    *("n", "seed", "temperature", "top_p", "min_p", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
# A request of each kind that costs next to nothing, and that a working provider answers.
PROBES: dict[str, Body] = {
    "chat": ChatBody(messages=[Message("user", "Hi")], max_tokens=1),
    "completion": CompletionBody(prompt="Hi", max_tokens=1),
    "score": ScoreBody(prompt="Hi", choices=["!"]),
    "embed": EmbedBody(input="Hi"),
}


def kind_of(body: Body) -> str:
    return next(kind for kind, shape in KINDS.items() if type(body) is shape)


def generation(profile: Profile, tenant: str, body: ChatBody | CompletionBody) -> dict[str, object]:
    dialect = profile.dialect
    payload = {"model": profile.model, **dialect.defaults}
    payload |= {name: getattr(body, name) for name in _SAMPLING if getattr(body, name) != getattr(_DEFAULTS, name)}
    if body.top_k > 0:
        payload["top_k"] = body.top_k
    if body.logit_bias:
        payload["logit_bias"] = body.logit_bias
    if stops := sent_stops(dialect, body):
        payload["stop"] = stops
    if body.response_format and body.answer_schema:
        payload["response_format"] = _with_schema(body.response_format, "json_schema", "schema")
    if isinstance(body, ChatBody):
        payload["messages"] = [message_fields(dialect, message) for message in body.messages]
        if body.tools:
            payload["tools"] = [_with_schema(tool, "function", "parameters") for tool in body.tools]
            if body.tool_choice != "auto":
                payload["tool_choice"] = msgspec.to_builtins(body.tool_choice)
            if not body.parallel_tool_calls:
                payload["parallel_tool_calls"] = False
        if body.token_limit:
            payload[dialect.chat_limit] = body.token_limit
        if body.logprobs:
            # vLLM counts the chosen token among the alternatives, however unlikely it was.
            count = body.top_logprobs + (dialect is VLLM and 0 < body.top_logprobs < limits.TOP_LOGPROBS)
            payload |= {"logprobs": True, "top_logprobs": count}
    else:
        payload |= {"prompt": body.prompt, "max_tokens": body.token_limit}
        if body.logprobs is not None:
            payload["logprobs"] = body.logprobs
    if dialect is VLLM:
        if body.top_p == 0:  # which it refuses, and which keeps only the likeliest token
            payload |= {"top_p": 1.0, "top_k": 1}
        if body.seed == -1:  # which it takes for no seed
            payload["seed"] = 2**62  # with room for the choice's index, which it adds
    if isinstance(body, ChatBody) or dialect is not OPENAI:  # OpenAI's completions have no cache key
        payload |= tenancy(dialect, tenant)
    return payload


def _with_schema(part: msgspec.Struct, holder: str, name: str) -> dict[str, object]:
    """A body holds its schemas as text."""
    fields = msgspec.to_builtins(part)
    if name in fields.get(holder, ()):
        fields[holder][name] = json.loads(fields[holder][name])
    return dict(fields)


def needs_recital(body: Body) -> bool:
    """Whether `echo` takes a request of its own. In one answer, nothing tells where the prompt's text ends."""
    if not isinstance(body, CompletionBody) or not body.echo:
        return False
    return body.logprobs is not None or not body.token_limit or not isinstance(body.prompt, str)


def recital(profile: Profile, tenant: str, body: CompletionBody) -> dict[str, object]:
    alone = CompletionBody(prompt=body.prompt, logprobs=body.logprobs, echo=True, max_tokens=0)
    return generation(profile, tenant, alone) | {"echo": True}


def embedding(profile: Profile, tenant: str, body: EmbedBody) -> dict[str, object]:
    payload: dict[str, object] = {"model": profile.model, "input": body.inputs}
    if profile.dialect.base64_vectors:
        payload["encoding_format"] = "base64"
    if body.dimensions:
        payload["dimensions"] = body.dimensions
    return payload | (tenancy(VLLM, tenant) if profile.dialect is VLLM else {})


def tenancy(dialect: Dialect, tenant: str) -> dict[str, object]:
    """Hashed, since a tenant's name is none of the provider's business."""
    name = hashlib.sha256(f"jetfarm tenant {tenant}".encode()).hexdigest()[:32]
    return {dialect.cache_field: name} if dialect.cache_field else {}


def sent_stops(dialect: Dialect, body: Generation) -> list[str]:
    """The stop strings that the provider can look for. The engine looks for the others."""
    return [stop for stop in body.stop_strings if dialect.blank_stops or stop.strip()][: dialect.most_stops]


def message_fields(dialect: Dialect, message: Message) -> dict[str, object]:
    role = "system" if message.role == "developer" and not dialect.developer_role else message.role
    more = {name: given for name in ("name", "tool_calls", "tool_call_id") if (given := getattr(message, name))}
    return {"role": role, "content": None if message.content is None else message.said, **msgspec.to_builtins(more)}


def guess_tokens(text: str | list[int]) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN) if isinstance(text, str) else len(text)


def guess_prompt_tokens(body: Body) -> int:
    if isinstance(body, EmbedBody):
        return sum(map(guess_tokens, body.inputs))
    if isinstance(body, RerankBody):
        return guess_tokens(body.query) * len(body.documents) + sum(map(guess_tokens, body.documents))
    if isinstance(given := prompt_of(body), tuple):
        tokens = sum(guess_tokens(message.text) + MESSAGE_TOKENS for message in given)
    else:
        tokens = max(1, guess_tokens(given))
    if isinstance(body, ScoreBody):  # the server reads the prompt once for each choice
        return len(body.choices) * tokens + sum(map(guess_tokens, body.choices))
    return tokens


def guess_answer_tokens(body: Body) -> int:
    if not isinstance(body, Generation):
        return 0
    return body.n * (OPEN_ENDED_TOKENS if body.token_limit is None else body.token_limit)
