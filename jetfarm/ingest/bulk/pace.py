"""How many jobs a run may have out. Policy only."""

from typing import NamedTuple

from jetfarm.protocol.about import About
from jetfarm.protocol.bodies import Body, EmbedBody, Generation, ScoreBody, prompt_of
from jetfarm.protocol.money import Price, Usage

AHEAD_JOBS = 20_000
CHUNK_JOBS = 1024  # each chunk costs the journal a wait for the disk
# Until a job has succeeded, only these go: the first ones, and if all of them fail, a sample from all over the table.
FIRST_JOBS = 256
SAMPLE_JOBS = 32
# Allowed for what a chat template and a tokenizer add to a text.
TEMPLATE_TOKENS = 128
MESSAGE_TOKENS = 8


class Room(NamedTuple):
    jobs: int = 0
    spread: bool = False
    hopeless: bool = False


def room(*, sent: int, waiting: int, due: int, any_succeeded: bool, detach: bool) -> Room:
    """`sent` counts this try's jobs."""
    if detach:
        return Room(CHUNK_JOBS)
    if any_succeeded:
        free = AHEAD_JOBS - waiting
        return Room(min(free, CHUNK_JOBS) if free >= min(CHUNK_JOBS, AHEAD_JOBS // 2, due) else 0)
    if sent < FIRST_JOBS:
        return Room(FIRST_JOBS - sent)
    if waiting:
        return Room()
    left = FIRST_JOBS + SAMPLE_JOBS - sent
    return Room(left, spread=True) if left > 0 else Room(hopeless=True)


def most_nanos(body: Body, about: About) -> int | None:
    """The most that the job can cost; None while that depends on a context which no worker has told."""
    costs = []
    for served in about.served:
        price, context = served.price, served.context_tokens
        usage = _most_usage(body, context or max(each.context_tokens for each in about.served))
        if usage is None and price.output:
            return None
        dearest = Price(max(price.input, price.cached_input), 0, price.output)
        costs.append(dearest.cost_nanos(usage or Usage(_most_prompt_tokens(body))))
    return max(costs)


def _most_usage(body: Body, context_tokens: int) -> Usage | None:
    if not isinstance(body, Generation):
        return Usage(_most_prompt_tokens(body))
    answer = (context_tokens or None) if body.token_limit is None else body.token_limit
    return None if answer is None else Usage(_most_prompt_tokens(body), 0, answer * body.n)


def _most_prompt_tokens(body: Body) -> int:
    """A token holds at least one byte."""
    if isinstance(body, EmbedBody):
        return sum(map(_most_tokens, body.inputs))
    prompt = prompt_of(body)
    if isinstance(prompt, tuple):
        tokens = TEMPLATE_TOKENS + sum(_most_tokens(message.text + (message.name or "")) for message in prompt)
    else:
        tokens = _most_tokens(prompt)
    return tokens + (sum(map(_most_tokens, body.choices)) if isinstance(body, ScoreBody) else 0)


def _most_tokens(text: str | list[int]) -> int:
    return len(text.encode()) + MESSAGE_TOKENS if isinstance(text, str) else len(text)
