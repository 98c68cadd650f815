"""The most that a job can cost, judged from its text with no tokenizer."""

from collections.abc import Sequence
from typing import NamedTuple

from jetfarm.protocol.about import Served
from jetfarm.protocol.bodies import Body, EmbedBody, Generation, RerankBody, ScoreBody, prompt_of
from jetfarm.protocol.money import Price, Usage

# Allowed for what a chat template and a tokenizer add to a text.
TEMPLATE_TOKENS = 128
MESSAGE_TOKENS = 8


class Extent(NamedTuple):
    """The most tokens that a job can be charged for."""

    prompt_tokens: int
    answer_tokens: int | None = 0  # of each choice; None runs to the end of the context
    choices: int = 1

    def most_nanos(self, models: Sequence[Served]) -> int | None:
        """On the dearest of the models. None while that depends on a context which no worker has told."""
        costs = []
        for served in models:
            price, answer = served.price, self.answer_tokens
            if answer is None:
                answer = served.context_tokens or max(each.context_tokens for each in models)
                if price.output and not answer:
                    return None
            dearest = Price(max(price.input, price.cached_input), 0, price.output)
            costs.append(dearest.cost_nanos(Usage(self.prompt_tokens, 0, answer * self.choices)))
        return max(costs)


def extent_of(body: Body) -> Extent:
    prompt_tokens = _most_prompt_tokens(body)
    return Extent(prompt_tokens, body.token_limit, body.n) if isinstance(body, Generation) else Extent(prompt_tokens)


def _most_prompt_tokens(body: Body) -> int:
    """A token holds at least one byte."""
    if isinstance(body, EmbedBody):
        return sum(map(_most_tokens, body.inputs))
    if isinstance(body, RerankBody):  # the model reads the query again with each document
        return _most_tokens(body.query) * len(body.documents) + sum(map(_most_tokens, body.documents))
    prompt = prompt_of(body)
    if isinstance(prompt, tuple):
        tokens = TEMPLATE_TOKENS + sum(_most_tokens(message.text + (message.name or "")) for message in prompt)
    else:
        tokens = _most_tokens(prompt)
    return tokens + (sum(map(_most_tokens, body.choices)) if isinstance(body, ScoreBody) else 0)


def _most_tokens(text: str | list[int]) -> int:
    return len(text.encode()) + MESSAGE_TOKENS if isinstance(text, str) else len(text)
