"""A job's size and prefix, judged from its text: the dispatcher loads no tokenizer."""

from bisect import bisect_right
from dataclasses import dataclass

from jetfarm.protocol.bodies import Body, EmbedBody, RerankBody, ScoreBody, prompt_of

CHARS_PER_TOKEN = 4
MESSAGE_TOKENS = 4  # a chat template's marks around each message
OPEN_ENDED_TOKENS = 512  # assumed of an answer with no `max_tokens`
PROMPT_TOKENS_A_STEP = 8  # in a full batch, about this many prompt tokens take the time of one generated token


def _block_ends() -> tuple[int, ...]:
    """Blocks of 32 tokens at first, then up to an eighth of the way come, so that a long prompt has few."""
    ends = [0]
    while ends[-1] < 2**20:
        ends.append(ends[-1] + max(32, 1 << max(ends[-1].bit_length() - 4, 0)))
    return tuple(ends)


BLOCK_ENDS = _block_ends()  # the tokens in a prompt's first 0, 1, 2... blocks


@dataclass(frozen=True, slots=True)
class Size:
    blocks: tuple[int, ...]  # each hashes the tenant and all the prompt up to its end
    prompt_tokens: int
    answer_tokens: int
    slots: int
    # The context that it needs, guessed low: a worker returns a job that proves too long, but not one too short.
    context_tokens: int = 0

    @property
    def work(self) -> float:
        """In proportion to the time that the job takes."""
        return self.prompt_tokens / PROMPT_TOKENS_A_STEP + self.answer_tokens / self.slots


def measure(tenant: str, body: Body) -> Size:
    if isinstance(body, EmbedBody):
        lengths = [len(each) // (CHARS_PER_TOKEN if isinstance(each, str) else 1) + 1 for each in body.inputs]
        return Size((), sum(lengths), 0, 1, max(lengths) * 3 // 4)
    if isinstance(body, RerankBody):
        lengths = [(len(body.query) + len(each)) // CHARS_PER_TOKEN + 1 for each in body.documents]
        return Size((), sum(lengths), 0, 1, max(lengths) * 3 // 4)
    prompt: str | tuple[int, ...]
    if isinstance(given := prompt_of(body), tuple):
        prompt = "".join("\0" * (MESSAGE_TOKENS * CHARS_PER_TOKEN) + message.text for message in given)
    else:
        prompt = given if isinstance(given, str) else tuple(given)
    per_token = CHARS_PER_TOKEN if isinstance(prompt, str) else 1
    tokens = len(prompt) // per_token
    chain, start, blocks = hash(tenant), 0, []
    for end in BLOCK_ENDS[1 : bisect_right(BLOCK_ENDS, tokens)]:
        chain = hash((chain, prompt[start : (start := end * per_token)]))
        blocks.append(chain)
    context = tokens * 3 // 4 if isinstance(prompt, str) else tokens
    if isinstance(body, ScoreBody):
        answer_tokens = sum(len(choice) // CHARS_PER_TOKEN + 1 for choice in body.choices)
        return Size(tuple(blocks), tokens + 1, answer_tokens, 1, context + 1)
    answer_tokens = (OPEN_ENDED_TOKENS if body.token_limit is None else body.token_limit) * body.n
    context += 1 if body.token_limit is None else body.token_limit
    return Size(tuple(blocks), tokens + 1, answer_tokens, body.n, context)
