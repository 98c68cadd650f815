"""A job's size and prefix, judged from its text: the dispatcher loads no tokenizer."""

from collections import OrderedDict
from dataclasses import dataclass

from jetfarm.protocol.bodies import Body, ChatBody, ScoreBody

CHARS_PER_TOKEN = 4
BLOCK_TOKENS = 32
MOST_BLOCKS = 512
MESSAGE_TOKENS = 4  # a chat template's marks around each message
OPEN_ENDED_TOKENS = 512  # assumed of an answer with no `max_tokens`


@dataclass(frozen=True, slots=True)
class Size:
    blocks: tuple[int, ...]  # each hashes the tenant and all the prompt up to its end
    prompt_tokens: int
    answer_tokens: int
    slots: int


def measure(tenant: str, body: Body) -> Size:
    prompt: str | tuple[int, ...]
    if isinstance(body, ChatBody):
        prompt = "".join("\0" * (MESSAGE_TOKENS * CHARS_PER_TOKEN) + message.text for message in body.messages)
    else:
        prompt = body.prompt if isinstance(body.prompt, str) else tuple(body.prompt)
    per_token = CHARS_PER_TOKEN if isinstance(prompt, str) else 1
    step = BLOCK_TOKENS * per_token
    chain, blocks = hash(tenant), []
    for end in range(step, min(len(prompt), step * MOST_BLOCKS) + 1, step):
        chain = hash((chain, prompt[end - step : end]))
        blocks.append(chain)
    if isinstance(body, ScoreBody):
        answer_tokens, slots = sum(len(choice) // CHARS_PER_TOKEN + 1 for choice in body.choices), 1
    else:
        answer_tokens, slots = (body.token_limit or OPEN_ENDED_TOKENS) * body.n, body.n
    return Size(tuple(blocks), len(prompt) // per_token + 1, answer_tokens, slots)


class PrefixMemory:
    """A guess at what a worker's cache holds: the blocks last sent to it, as many as would fit."""

    def __init__(self, kv_tokens: int) -> None:
        self._most = max(kv_tokens // BLOCK_TOKENS, 1)
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def shared_tokens(self, size: Size) -> int:
        count = 0
        while count < len(size.blocks) and size.blocks[count] in self._blocks:
            count += 1
        return count * BLOCK_TOKENS

    def remember(self, size: Size) -> None:
        for block in reversed(size.blocks):  # a prompt's end is forgotten before its start
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._most:
            self._blocks.popitem(last=False)
