"""Results in the shape of OpenAI's responses."""

import base64
import itertools
from array import array
from collections.abc import Sequence

from jetfarm.protocol.money import Usage
from jetfarm.protocol.results import Choice, Chunk, Echo, TokenLogprob, ToolCall
from jetfarm.protocol.subjects import short_hash

ID_PREFIXES = {"chat": "chatcmpl-", "completion": "cmpl-", "embed": "embd-", "rerank": "rerank-"}

Json = dict[str, object]


def response_id(kind: str, name: str) -> str:
    """`name` is unique to the job."""
    return ID_PREFIXES[kind] + short_hash(name)


def response_body(kind: str, id: str, model: str, created_s: int, choices: Sequence[Choice], usage: Usage) -> Json:
    chat = kind == "chat"
    return {
        "id": id,
        "object": "chat.completion" if chat else "text_completion",
        "created": created_s,
        "model": model,
        "choices": [_chat_choice(each) if chat else completion_choice(each, each.index) for each in choices],
        "usage": usage_body(usage),
    }


def usage_body(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def embeddings_body(model: str, vectors: Sequence[Sequence[float]], usage: Usage, *, as_base64: bool = False) -> Json:
    spelled = (base64.b64encode(array("f", each)).decode() if as_base64 else each for each in vectors)
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(spelled)],
        "model": model,
        "usage": {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens},
    }


def rerank_body(
    id: str, model: str, scores: Sequence[float], usage: Usage, top_n: int, documents: Sequence[str]
) -> Json:
    """OpenAI has no such response, so this is the one that Cohere, Jina and vLLM share. Ties keep their order.

    A `top_n` of 0 keeps all. Without `documents`, the results have no texts.
    """
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]
    results: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best_first]
    if documents:
        results = [each | {"document": {"text": documents[at]}} for at, each in zip(best_first, results, strict=True)]
    return {
        "id": id,
        "model": model,
        "results": results,
        "usage": {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens},
    }


def _chat_choice(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.tool_calls:
        message |= {"content": choice.text or None, "tool_calls": [_tool_call(each) for each in choice.tool_calls]}
    logprobs = _chat_logprobs(choice.logprobs)
    return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason}


def chat_delta(chunk: Chunk, index: int, *, opens: bool) -> Json:
    delta: Json = {"role": "assistant", "content": chunk.text} if opens else {}
    if chunk.text:
        delta["content"] = chunk.text
    if chunk.tool_calls:
        delta["tool_calls"] = [{"index": each.index, **_tool_call(each)} for each in chunk.tool_calls]
    logprobs = _chat_logprobs(chunk.logprobs)
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": chunk.finish_reason}


def _tool_call(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _chat_logprobs(tokens: Sequence[TokenLogprob] | None) -> Json | None:
    if tokens is None:
        return None
    content = [_token(token) | {"top_logprobs": [_token(other) for other in token.top]} for token in tokens]
    return {"content": content, "refusal": None}


def _token(token: TokenLogprob) -> Json:
    # A token that is part of a character has no text of its own, and so no bytes to give.
    spelling = None if "\ufffd" in token.token else list(token.token.encode())
    return {"token": token.token, "logprob": token.logprob, "bytes": spelling}


def completion_choice(choice: Choice | Chunk, index: int, text_offset: int = 0) -> Json:
    echo, logprobs = choice.echo or Echo(""), None
    if choice.logprobs is not None or echo.logprobs is not None:
        tokens = [*(echo.logprobs or ()), *(choice.logprobs or ())]
        scores: list[float | None] = [token.logprob for token in tokens]
        tops: list[Json | None] = [_likeliest(token) for token in tokens]
        if echo.logprobs:  # nothing comes before a prompt's first token
            scores[0] = tops[0] = None
        offsets = itertools.accumulate((len(token.token) for token in tokens), initial=text_offset)
        logprobs = {
            "tokens": [token.token for token in tokens],
            "token_logprobs": scores,
            "top_logprobs": tops,
            "text_offset": list(offsets)[:-1],
        }
    text = echo.text + choice.text
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish_reason}


def _likeliest(token: TokenLogprob) -> Json:
    """Two tokens may read the same, and then the likelier stands."""
    found: Json = {}
    for each in (*token.top, token):
        found.setdefault(each.token, each.logprob)
    return found
