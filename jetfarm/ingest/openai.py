"""A result in the shape of OpenAI's response to the same request."""

import itertools
from collections.abc import Sequence

from jetfarm.protocol.money import Usage
from jetfarm.protocol.results import Choice, TokenLogprob
from jetfarm.protocol.subjects import short_hash


def response_body(
    kind: str, name: str, model: str, created_s: int, choices: Sequence[Choice], usage: Usage
) -> dict[str, object]:
    """`name` is unique to the job."""
    chat = kind == "chat"
    return {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{short_hash(name)}",
        "object": "chat.completion" if chat else "text_completion",
        "created": created_s,
        "model": model,
        "choices": [(_chat_choice if chat else _completion_choice)(choice) for choice in choices],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
    }


def embeddings_body(model: str, vectors: Sequence[Sequence[float]], usage: Usage) -> dict[str, object]:
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)],
        "model": model,
        "usage": {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens},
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
