"""A job's body as tokens, checked against the model. Every refusal is an InvalidJob that names the cause."""

import contextlib
import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jetfarm.errors import InvalidJob
from jetfarm.protocol.bodies import Body, ChatBody, CompletionBody, EmbedBody, Message, RerankBody, ScoreBody, prompt_of
from jetfarm.workers.engines import answer_start
from jetfarm.workers.engines.call_formats import Calls
from jetfarm.workers.engines.chats import ChatTemplate
from jetfarm.workers.engines.counting import answer_room
from jetfarm.workers.engines.encoder import TAIL_CHARS, Encoder
from jetfarm.workers.engines.grammars import grammar_of
from jetfarm.workers.engines.pairs import Pair, PairTemplate

_ANSWER_ROOM = 1024  # left by `truncate` for a chat that sets no `max_tokens`


@dataclass(frozen=True, slots=True)
class Bounds:
    vocabulary_size: int
    context_tokens: int
    holder: str  # what sets `context_tokens`, for messages: the model's name, or the worker's KV cache


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    max_tokens: int
    grammar: str | None = None  # that the answer must keep to, in llguidance's Lark syntax
    calls: Calls | None = None  # for `ChoiceWriter`, if the answer may call tools


@dataclass(frozen=True, slots=True)
class ScorePrompt:
    context: list[int]
    choices: "list[array[int]]"  # compact, since there may be millions of tokens


def size_of(body: Body) -> int:
    """About how many characters there are to tokenise."""
    if isinstance(body, EmbedBody):
        return sum(map(len, body.inputs))
    if isinstance(body, RerankBody):
        return len(body.query) * len(body.documents) + sum(map(len, body.documents))
    given = prompt_of(body)
    size = sum(len(message.text) + 32 for message in given) if isinstance(given, tuple) else len(given)
    return size + (sum(len(choice) + TAIL_CHARS for choice in body.choices) if isinstance(body, ScoreBody) else 0)


class PromptBuilder:
    """Wraps one of transformers' tokenizers. For one thread."""

    def __init__(self, tokenizer: Any, bounds: Bounds) -> None:
        self._tokenizer = tokenizer
        self._encoder = Encoder(tokenizer.backend_tokenizer)
        self._template = ChatTemplate(tokenizer)
        self._bounds = bounds

    def warm_up(self) -> None:
        """Compile the chat template now, and not in the first job's time."""
        with contextlib.suppress(InvalidJob):
            self.render(answer_start.PROBE[:1])

    def generation(self, tenant: str, body: ChatBody | CompletionBody) -> Prompt:
        self.check_tokens([int(token) for token in body.logit_bias or ()], "`logit_bias`")
        context = self._bounds.context_tokens
        answer, limit = answer_room(body), body.token_limit
        wanted = f"the answer needs at least {answer:,}" if limit is None else f"`max_tokens` is {answer:,}"
        if isinstance(body, ChatBody):
            tokens, whole = self._encode(tenant, self._template.render_body(body))
        elif isinstance(body.prompt, str):
            tokens, whole = self._encode(tenant, body.prompt)
            tokens = self._encoder.opening + tokens
        else:
            tokens, whole = body.prompt, True
        tokens = tokens or self._stand_in()
        if len(tokens) + answer > context:
            if not body.truncate or answer >= context:
                raise self._too_long(len(tokens), whole, wanted)
            room = max(answer, min(_ANSWER_ROOM, context // 4)) if limit is None else limit
            tokens = _without_middle(tokens, context - room)
        self.check_tokens(tokens, "The prompt")
        calls = None
        if body.callable_functions:
            calls = Calls(self._template.syntax, hashlib.blake2b(array("i", tokens), digest_size=16).digest())
        grammar = grammar_of(body, calls.syntax if calls else None)
        return Prompt(tokens, context - len(tokens) if limit is None else limit, grammar, calls)

    def scoring(self, tenant: str, body: ScoreBody) -> ScorePrompt:
        """A prompt is split as lm-evaluation-harness does: trailing whitespace joins the choice, which is tokenised
        in place. Messages are split as `answer_start` says.
        """
        if "" in body.choices:
            raise InvalidJob(f"Choice {body.choices.index('')} is empty, so it has no tokens to score.")
        if body.prompt is None:
            text, opening = self.render(body.messages or ()), []  # a template writes its own BOS
            endings = [answer_start.spelled(choice, self._answer_gap) for choice in body.choices]
        else:
            text, opening = body.prompt.rstrip(), self._encoder.opening
            endings = [body.prompt[len(text) :] + choice for choice in body.choices]
        own, whole = self._encode(tenant, text)
        context = opening + own or self._stand_in()
        limit = self._bounds.context_tokens
        if len(context) >= limit and not body.truncate:
            raise self._too_long(len(context), whole, "a choice needs at least 1")
        for index, ending in enumerate(endings):
            _check_unicode(ending, f"Choice {index}")
            if ends := self._encoder.ends(ending, limit):
                raise self._too_long(len(context), whole, f"choice {index} is over {len(ends[0]) + len(ends[1]):,}")
        if not whole:
            text = text[-4096:]
            own = self._encoder.encode(tenant, text)
        choices = []
        encoder = self._encoder
        in_place = encoder.answers(text, endings) if body.messages else encoder.continuations(text, own, endings)
        for index, tokens in enumerate(in_place):
            # `foot` + `ball` may be one token, which leaves none beyond the context.
            choice = tokens or self._encoder.encode(tenant, endings[index])
            if not choice:
                raise InvalidJob(f"Choice {index} has no tokens to score.")
            if len(choice) + (1 if body.truncate else len(context)) > limit:
                raise self._too_long(len(context), whole, f"choice {index} is {len(choice):,}")
            self.check_tokens(choice, f"Choice {index}")
            choices.append(array("i", choice))
        if len(context) > (room := limit - max(map(len, choices))):
            context = _without_middle(context, room)
        self.check_tokens(context, "The prompt")
        return ScorePrompt(context, choices)

    def embedding(self, tenant: str, body: EmbedBody, prefix: str = "") -> list[list[int]]:
        """Each input's tokens. A text goes behind `prefix`, between the special tokens; token ids go as they are."""
        limit, inputs = self._bounds.context_tokens, []
        for index, given in enumerate(body.inputs):
            if isinstance(given, str):
                own, whole = self._encode(tenant, prefix + given, f"Input {index}")
                tokens = self._encoder.opening + own + self._encoder.closing or self._stand_in()
            else:
                tokens, whole = given, True
            if len(tokens) > limit:
                if not body.truncate:
                    raise InvalidJob(
                        f"Input {index} is {'' if whole else 'over '}{len(tokens):,} tokens, but {self._bounds.holder} "
                        f"takes {limit:,}. Shorten it, or set `truncate` (--truncate) to cut it.",
                        "context_length_exceeded",
                    )
                tokens = self._cut_to_embed(tokens, limit)
            self.check_tokens(tokens, f"Input {index}")
            inputs.append(tokens)
        return inputs

    def _cut_to_embed(self, tokens: list[int], limit: int) -> list[int]:
        """As sentence-transformers cuts: on the tokenizer's side, as a rule the end, sparing special tokens."""
        if self._tokenizer.truncation_side == "left":
            opening = self._encoder.opening if tokens[: len(self._encoder.opening)] == self._encoder.opening else []
            return opening + tokens[len(tokens) - limit + len(opening) :]
        closing = self._encoder.closing if tokens[-len(self._encoder.closing) :] == self._encoder.closing else []
        return tokens[: limit - len(closing)] + closing

    def reranking(self, tenant: str, body: RerankBody, prefix: str = "") -> list[Pair]:
        """The query, behind `prefix`, with each document."""
        limit, pairs = self._bounds.context_tokens, []
        query, whole_query = self._encode(tenant, prefix + body.query, "The query")
        self.check_tokens(query, "The query")
        if (tokens := len(query) + self._pairs.added_tokens) > limit and not body.truncate:
            raise InvalidJob(
                f"The query alone is {'' if whole_query else 'over '}{tokens:,} tokens, but {self._bounds.holder} "
                f"takes {limit:,}. Shorten it, or set `truncate` (--truncate) to cut it.",
                "context_length_exceeded",
            )
        for index, text in enumerate(body.documents):
            document, whole = self._encode(tenant, text, f"Document {index}")
            tokens = len(query) + len(document) + self._pairs.added_tokens
            if tokens > limit and not body.truncate:
                raise InvalidJob(
                    f"Document {index} and the query are {'' if whole else 'over '}{tokens:,} tokens "
                    f"together, but {self._bounds.holder} takes {limit:,}. Shorten them, or set `truncate` "
                    "(--truncate) to cut them.",
                    "context_length_exceeded",
                )
            self.check_tokens(document, f"Document {index}")
            pairs.append(self._pairs.join(query, document, limit))
        return pairs

    @cached_property
    def _pairs(self) -> PairTemplate:
        return PairTemplate(self._tokenizer)

    def check_tokens(self, tokens: list[int], place: str) -> None:
        size = self._bounds.vocabulary_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            token = next(token for token in tokens if not 0 <= token < size)
            raise InvalidJob(f"{place} holds the token id {token}, and the model's ids run from 0 to {size - 1}.")

    def _encode(self, tenant: str, text: str, place: str = "The prompt") -> tuple[list[int], bool]:
        """The text's tokens, and whether that is all of them: a text far beyond the context loses its middle."""
        _check_unicode(text, place)
        if ends := self._encoder.ends(text, self._bounds.context_tokens):
            return ends[0] + ends[1], False
        return self._encoder.encode(tenant, text), True

    @cached_property
    def _answer_gap(self) -> str:
        with contextlib.suppress(InvalidJob):
            asked = self.render(answer_start.PROBE[:1])
            return answer_start.gap_of(asked, self.render(answer_start.PROBE, to_answer=False))
        return ""

    def render(self, chat: Sequence[Message], to_answer: bool = True) -> str:
        return self._template.render(chat, to_answer)

    def _stand_in(self) -> list[int]:
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if token is not None:
                return [token]
        raise InvalidJob("The prompt is empty, and the model has no BOS or EOS token to stand in for it.")

    def _too_long(self, tokens: int, whole: bool, rest: str) -> InvalidJob:
        return InvalidJob(
            f"The prompt is {'' if whole else 'over '}{tokens:,} tokens and {rest}, but {self._bounds.holder} takes "
            f"{self._bounds.context_tokens:,} in all. Shorten them, or set `truncate` (--truncate) to cut the prompt.",
            "context_length_exceeded",
        )


def _check_unicode(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidJob(f"{place} is not valid Unicode at character {error.start:,}.") from None


def _without_middle(tokens: list[int], count: int) -> list[int]:
    """The instruction opens a prompt and the question closes it, so the middle is missed least."""
    return tokens[: count // 2] + tokens[len(tokens) - (count - count // 2) :]
