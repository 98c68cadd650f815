"""Text to tokens, without tokenising the same system prompt or context again for every job."""

import re
from collections import OrderedDict
from collections.abc import Iterator

from tokenizers import Tokenizer

from jetfarm.workers.engines.answer_start import beyond

PIECE_CHARS = 64 * 1024  # a tokenizer needs some hundred bytes of memory for each character that it is given
_REMEMBERED_CHARS = 2 * 1024 * 1024
_SHORTEST_REMEMBERED = 64
_SHORTEST_TAIL_CHARS = 48
TAIL_CHARS = 256
_LONGEST_TAIL_CHARS = 4096
_WORD_GAP = re.compile(r".*[A-Za-z]( )[A-Za-z]", re.DOTALL)


class Encoder:
    """Gives the same tokens as the tokenizer. For one thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._remembered: OrderedDict[tuple[str, str], list[int]] = OrderedDict()
        self._remembered_chars = 0
        added = tokenizer.get_added_tokens_decoder().values()
        # A tokenizer cuts the text at these before anything else, so what lies between them is independent.
        self._cuts = {token.content for token in added if not (token.normalized or token.lstrip or token.single_word)}
        longest_first = sorted((token.content for token in added), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        probe = tokenizer.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.opening: list[int] = probe.ids[: own[0]]  # what the tokenizer puts before any text, such as BOS
        self.closing: list[int] = probe.ids[own[-1] + 1 :]  # and after it, such as an embedding model's [SEP]

    def encode(self, tenant: str, text: str) -> list[int]:
        """The tokens of the text alone, with no BOS added."""
        cuts = [match.start() for match in self._added.finditer(text) if match.group() in self._cuts]
        parts = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True) if start < stop]
        known = {part: self._remembered.get((tenant, part)) for part in parts}
        missing = [part for part, tokens in known.items() if tokens is None]
        known.update(zip(missing, self._encode_each(missing), strict=True))
        tokens: list[int] = []
        for part in parts:
            tokens += self._remember(tenant, part, known[part] or [])
        return tokens

    def continuations(self, context: str, context_tokens: list[int], endings: list[str]) -> Iterator[list[int]]:
        """For each ending, the tokens of `context + ending` that lie beyond the count of the context's own."""
        # An ending can change only the last few tokens, so a tail stands in for the context wherever it
        # tokenises as it did in place. Otherwise a thousand choices would cost a thousand contexts.
        tail, own, settled = self._tail(context, context_tokens)
        longer = context[-_LONGEST_TAIL_CHARS:]
        longer_count = len(context_tokens) if longer == context else len(self._encode_each([longer])[0])
        for ending in endings:
            [tokens] = self._encode_each([tail + ending])
            if settled and tokens[:settled] == own[:settled]:
                yield tokens[len(own) :]
            else:
                yield self._encode_each([longer + ending])[0][longer_count:]

    def answers(self, context: str, endings: list[str]) -> Iterator[list[int]]:
        """For each ending, its tokens after a context that stays as it is; none if it would merge with the context."""
        tail = context[-_SHORTEST_TAIL_CHARS:]
        [own] = self._encode_each([tail])
        return (beyond(own, self._encode_each([tail + ending])[0]) for ending in endings)

    def _tail(self, context: str, context_tokens: list[int]) -> tuple[str, list[int], int]:
        """The context's end, its tokens, and how many of them an ending must leave alone; 0 if no end will do."""
        gap = _WORD_GAP.match(context, max(0, len(context) - TAIL_CHARS), max(0, len(context) - _SHORTEST_TAIL_CHARS))
        # Text with no spaces is cut anywhere, which spoils its first tokens. Digits may be grouped in threes.
        starts = [gap.start(1)] if gap else [max(0, len(context) - TAIL_CHARS + shift) for shift in range(3)]
        for start in starts:
            [own] = self._encode_each([context[start:]])
            spoilt = 0 if gap or not start else len(own) // 2
            if own and context_tokens[spoilt - len(own) :] == own[spoilt:]:
                return context[start:], own, spoilt + 1
        return "", [], 0

    def ends(self, text: str, count: int) -> tuple[list[int], list[int]] | None:
        """The first and last tokens of a text that has well over `count`, read only as far as needed; else None."""
        if len(text) <= 2 * PIECE_CHARS:
            return None
        head: list[int] = []
        tail: list[int] = []
        start, stop = 0, len(text)
        while stop - start > 2 * PIECE_CHARS:
            first, last = self._encode_each([text[start : start + PIECE_CHARS], text[stop - PIECE_CHARS : stop]])
            head, tail = head + first, last + tail
            start, stop = start + PIECE_CHARS, stop - PIECE_CHARS
            if min(len(head), len(tail)) > count:
                return head, tail
        return None

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        # Only the batch calls release the GIL, and a batch of one does not wake the tokenizer's own threads.
        return [self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids for text in texts]

    def _remember(self, tenant: str, part: str, tokens: list[int]) -> list[int]:
        if (tenant, part) in self._remembered:
            self._remembered.move_to_end((tenant, part))
        elif _SHORTEST_REMEMBERED <= len(part) <= PIECE_CHARS:
            self._remembered[tenant, part] = tokens
            self._remembered_chars += len(part)
            while self._remembered_chars > _REMEMBERED_CHARS:
                self._remembered_chars -= len(self._remembered.popitem(last=False)[0][1])
        return tokens
