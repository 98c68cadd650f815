"""What a body asks for beyond the basics. A job goes only to a worker whose lease lists all of its features."""

from collections.abc import Iterator

from jetfarm.protocol.bodies import Body, ChatBody, CompletionBody, EmbedBody, Generation, ScoreBody

# Each is named after the parameter that asks for it by leaving its default.
_PARAMETERS = {
    "n": 1,
    "seed": None,
    "min_tokens": 0,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}
FEATURES = frozenset(
    {*_PARAMETERS, "top_k", "logit_bias", "logprobs", "high_temperature", "token_ids", "truncate", "dimensions"}
    | {"message_names", "late_system", "chat_scores", "response_format", "tools", "echo"}
)
FORWARDABLE = FEATURES - {"truncate"}  # which cuts tokens from the middle of a prompt, as no provider does


def features_of(body: Body) -> frozenset[str]:
    return frozenset(_features(body))


def _features(body: Body) -> Iterator[str]:
    if body.truncate:
        yield "truncate"
    if isinstance(body, EmbedBody):
        if body.dimensions:
            yield "dimensions"
        if not isinstance(body.inputs[0], str):
            yield "token_ids"
    if isinstance(body, CompletionBody) and not isinstance(body.prompt, str):
        yield "token_ids"
    if isinstance(body, CompletionBody) and body.echo:
        yield "echo"
    if _uses_tools(body):
        yield "tools"
    if isinstance(body, ScoreBody) and body.messages:
        yield "chat_scores"
    if isinstance(body, ChatBody | ScoreBody) and body.messages:
        if any(message.name for message in body.messages):
            yield "message_names"
        instructs = [message.role in ("system", "developer") for message in body.messages]
        if any(instructs[instructs.count(True) :]):  # one follows another role's, and some providers would move it
            yield "late_system"
    if isinstance(body, Generation):
        yield from (name for name, default in _PARAMETERS.items() if getattr(body, name) != default)
        if body.top_k > 0:
            yield "top_k"
        if body.logit_bias:
            yield "logit_bias"
        if body.alternatives is not None:
            yield "logprobs"
        if body.temperature > 1:
            yield "high_temperature"
        if body.answer_schema is not None:
            yield "response_format"


def _uses_tools(body: Body) -> bool:
    if isinstance(body, ChatBody) and body.tools:
        return True
    messages = body.messages if isinstance(body, ChatBody | ScoreBody) else None
    return any(message.tool_calls or message.role == "tool" for message in messages or ())
