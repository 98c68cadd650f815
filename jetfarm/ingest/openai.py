"""A result in the shape of OpenAI's response to the same request."""

import itertools

from jetfarm.protocol.results import Choice, Result, TokenLogprob
from jetfarm.protocol.subjects import job_key


def response_body(result: Result) -> dict[str, object]:
    chat, usage = result.kind == "chat", result.usage
    return {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{job_key(result.tenant, result.run, result.id)}",
        "object": "chat.completion" if chat else "text_completion",
        "created": result.finished_ns // 10**9,
        "model": result.model,
        "choices": [(_chat_choice if chat else _completion_choice)(choice) for choice in result.choices],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
    }


def _chat_choice(choice: Choice) -> dict[str, object]:
    logprobs = None
    if choice.logprobs is not None:
        content = [
            _token(token) | {"top_logprobs": [_token(other) for other in token.top]} for token in choice.logprobs
        ]
        logprobs = {"content": content, "refusal": None}
    message = {"role": "assistant", "content": choice.text, "refusal": None}
    return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason}


def _token(token: TokenLogprob) -> dict[str, object]:
    # A token that is part of a character has no text of its own, and so no bytes to give.
    spelling = None if "\ufffd" in token.token else list(token.token.encode())
    return {"token": token.token, "logprob": token.logprob, "bytes": spelling}


def _completion_choice(choice: Choice) -> dict[str, object]:
    logprobs = None
    if (tokens := choice.logprobs) is not None:
        logprobs = {
            "tokens": [token.token for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{other.token: other.logprob for other in (*token.top, token)} for token in tokens],
            "text_offset": list(itertools.accumulate((len(token.token) for token in tokens), initial=0))[:-1],
        }
    return {"index": choice.index, "text": choice.text, "logprobs": logprobs, "finish_reason": choice.finish_reason}
