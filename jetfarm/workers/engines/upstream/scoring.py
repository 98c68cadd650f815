"""Scores from a vLLM server: its tokenizer finds where each choice starts, and its prompt logprobs give the sums."""

import math
from collections.abc import Sequence

from jetfarm.protocol.bodies import Message, ScoreBody
from jetfarm.workers.engines import answer_start
from jetfarm.workers.engines.upstream import payloads, wire
from jetfarm.workers.engines.upstream.dialects import Profile
from jetfarm.workers.engines.upstream.endpoint import Endpoint
from jetfarm.workers.engines.upstream.faults import Blame, Fault

CHOICES_PER_REQUEST = 4  # an answer holds an entry for every token of every prompt
_TAIL_TOKENS = 16  # of a chat, after which its choices are tokenised


def requests_for(body: ScoreBody) -> int:
    return (3 if body.messages else 1) + len(body.choices) + math.ceil(len(body.choices) / CHOICES_PER_REQUEST)


async def find_opening(endpoint: Endpoint, model: str) -> tuple[int, ...]:
    """The tokens that the server puts before any text, such as BOS."""
    bare = await _tokenize(endpoint, model, "a")
    marked = await _tokenize(endpoint, model, "a", special=True)
    return tuple(marked[: marked.index(bare[0])]) if bare and bare[0] in marked else ()


async def find_answer_gap(endpoint: Endpoint, profile: Profile) -> str:
    asked = await _tokenize_chat(endpoint, profile, answer_start.PROBE[:1])
    answered = await _tokenize_chat(endpoint, profile, answer_start.PROBE, to_answer=False)
    return answer_start.gap_of(*[await _detokenize(endpoint, profile.model, each) for each in (asked, answered)])


async def score(
    endpoint: Endpoint, profile: Profile, tenant: str, body: ScoreBody
) -> tuple[list[float], list[int], int]:
    """The scores, each choice's count of tokens, and the tokens to charge: the context once, and each choice."""
    context, choices = await _split(endpoint, profile, body)
    scores = []
    for start in range(0, len(choices), CHOICES_PER_REQUEST):
        some = choices[start : start + CHOICES_PER_REQUEST]
        payload = {
            "model": profile.model,
            "prompt": [context + choice for choice in some],
            "max_tokens": 1,
            "temperature": 0,
            "prompt_logprobs": 0,
        } | payloads.tenancy(profile.dialect, tenant)
        event = await endpoint.post(payloads.PATHS["score"], payload, wire.Event)
        told = {choice.index: choice.prompt_logprobs or [] for choice in event.choices or ()}
        scores += [_sum(told.get(index, [])[len(context) :], choice) for index, choice in enumerate(some)]
    return scores, [len(choice) for choice in choices], len(context) + sum(map(len, choices))


async def _split(endpoint: Endpoint, profile: Profile, body: ScoreBody) -> tuple[list[int], list[list[int]]]:
    """By the rules of `PromptBuilder.scoring`."""
    if "" in body.choices:
        raise Fault(
            Blame.JOB, f"Choice {body.choices.index('')} is empty, so it has no tokens to score.", "invalid_job"
        )
    if body.prompt is None:
        context = await _tokenize_chat(endpoint, profile, body.messages or ())
        text = await _detokenize(endpoint, profile.model, context[-_TAIL_TOKENS:])
        endings = [answer_start.spelled(choice, profile.answer_gap) for choice in body.choices]
        own = await _tokenize(endpoint, profile.model, text)
    else:
        text = body.prompt.rstrip()
        endings = [body.prompt[len(text) :] + choice for choice in body.choices]
        own = await _tokenize(endpoint, profile.model, text) if text else []
        context = [*profile.opening, *own]
    if not context:
        cause = "The prompt is empty, and the server does not tell which token would stand in for it. Give a prompt."
        raise Fault(Blame.JOB, cause, "unsupported_feature")
    choices = []
    for index, ending in enumerate(endings):
        joined = await _tokenize(endpoint, profile.model, text + ending)
        tokens = answer_start.beyond(own, joined) if body.messages else joined[len(own) :]
        # `foot` + `ball` may be one token, which leaves none beyond the context.
        tokens = tokens or await _tokenize(endpoint, profile.model, ending)
        if not tokens:
            raise Fault(Blame.JOB, f"Choice {index} has no tokens to score.", "invalid_job")
        if profile.context_tokens and len(context) + len(tokens) >= profile.context_tokens:
            cause = (
                f"The prompt is {len(context):,} tokens, choice {index} is {len(tokens):,} and the server adds 1, "
                f"but {profile.model} takes {profile.context_tokens:,} in all. Shorten them."
            )
            raise Fault(Blame.JOB, cause, "context_length_exceeded")
        choices.append(tokens)
    return context, choices


async def _tokenize(endpoint: Endpoint, model: str, text: str, *, special: bool = False) -> list[int]:
    payload = {"model": model, "prompt": text, "add_special_tokens": special}
    return (await endpoint.post("/tokenize", payload, wire.Tokens)).tokens


async def _tokenize_chat(
    endpoint: Endpoint, profile: Profile, chat: Sequence[Message], *, to_answer: bool = True
) -> list[int]:
    messages = [payloads.message_fields(profile.dialect, message) for message in chat]
    payload = {"model": profile.model, "messages": messages, "add_generation_prompt": to_answer}
    return (await endpoint.post("/tokenize", payload | {"add_special_tokens": False}, wire.Tokens)).tokens


async def _detokenize(endpoint: Endpoint, model: str, tokens: list[int]) -> str:
    return (await endpoint.post("/detokenize", {"model": model, "tokens": tokens}, wire.Text)).prompt


def _sum(entries: list[dict[int, wire.Logprob] | None], tokens: list[int]) -> float:
    found = [entry[token].logprob for entry, token in zip(entries, tokens, strict=False) if entry and token in entry]
    if not len(found) == len(entries) == len(tokens):
        raise Fault(Blame.UNKNOWN, "an answer without the logprobs of the prompt")
    return math.fsum(found)
