"""The drafter that guesses from repeats. Policy only: no tensors, I/O or clock."""

import itertools
from array import array
from bisect import bisect_left, bisect_right, insort
from collections import Counter, OrderedDict, deque
from typing import NamedTuple

import numpy as np

from jetfarm.workers.engines.torch.pages import Tokens
from jetfarm.workers.engines.torch.speculation.guess import Guess, Source

LONGEST_GUESS = 32
INDEXED_TOKENS = 1 << 17  # of one sequence, or of one tenant's answers
HISTORY_TOKENS = 1 << 21  # of all tenants
HISTORY_TENANTS = 256
# A grade is the place of the match's length among these, doubled, plus one if all such matches go on alike.
MATCH_LENGTHS = (1, 2, 3, 4, 6, 9, 14, 24)

_KEY_TOKENS, _TOKEN_BITS, _PLACE_BITS = 4, 11, 20
_TOKEN_MASK, _PLACE_MASK = (1 << _TOKEN_BITS) - 1, (1 << _PLACE_BITS) - 1
_NEIGHBOURS = 8
_LONGEST_MATCH = 48
_LEAD_TOKENS = 4  # of its prompt are kept with an answer, so that its first tokens can be guessed too
_COPYING_MATCH, _LONG_MATCH = 3, 9
_CHANGES = 16
_BREAK = -1  # follows each answer
_GRADES = [2 * (bisect_right(MATCH_LENGTHS, length) - 1) for length in range(_LONGEST_MATCH + LONGEST_GUESS)]


class SuffixIndex:
    """The places in a growing text, sorted by the tokens before them, the nearest first.

    So the places that a context matches best are neighbours. An entry is one number: a few bits of each of four
    tokens, then the place. Nothing is indexed until it is looked for, and then only the newest tokens.
    """

    def __init__(self, text: Tokens) -> None:
        self.text = text
        self._entries = array("Q")
        self._first = 0  # places count from here

    def __len__(self) -> int:
        return len(self._entries)

    def near(self, context: Tokens) -> list[int]:
        """A few places, among them those whose last tokens are most like the context's."""
        self._update()
        key = 0
        for token in context[-_KEY_TOKENS:]:
            key = key >> _TOKEN_BITS | (token & _TOKEN_MASK) << _TOKEN_BITS * (_KEY_TOKENS - 1)
        at = bisect_left(self._entries, key + 1 << _PLACE_BITS)
        entries = self._entries[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS // 2]
        last = key >> _TOKEN_BITS * (_KEY_TOKENS - 1)
        return [self._first + (entry & _PLACE_MASK) for entry in entries if entry >> 64 - _TOKEN_BITS == last]

    def _update(self) -> None:
        stop = len(self.text)
        if stop - self._first > INDEXED_TOKENS:
            self._entries, self._first = array("Q"), stop - INDEXED_TOKENS * 3 // 4
        start = self._first + len(self._entries)
        if start == stop:
            return
        lead = min(start, _KEY_TOKENS - 1)
        bits = np.zeros(stop - start + _KEY_TOKENS - 1, np.uint64)
        bits[_KEY_TOKENS - 1 - lead :] = np.asarray(self.text[start - lead :]) & _TOKEN_MASK
        entries = np.arange(start + 1 - self._first, stop + 1 - self._first, dtype=np.uint64)
        for age in range(_KEY_TOKENS):
            entries |= bits[age : age + stop - start] << np.uint64(_PLACE_BITS + age * _TOKEN_BITS)
        if len(entries) <= LONGEST_GUESS + 1:
            for entry in entries.tolist():
                insort(self._entries, entry)
        else:
            merged = np.concatenate((self._entries, np.sort(entries)))
            self._entries = array("Q", np.sort(merged, kind="stable").tobytes())  # which merges sorted runs


class History:
    """Finished answers, apart for each tenant. The oldest tokens and the longest idle tenants are forgotten."""

    def __init__(self) -> None:
        self.tokens = 0
        self._tenants: OrderedDict[str, SuffixIndex] = OrderedDict()

    def __len__(self) -> int:
        return len(self._tenants)

    def of(self, tenant: str) -> SuffixIndex | None:
        return self._tenants.get(tenant)

    def add(self, tenant: str, tokens: Tokens, prompt_tokens: int) -> None:
        if len(tokens) - prompt_tokens < 2:  # the last token of an answer is never drafted
            return
        index = self._tenants.pop(tenant, None)
        if index is None:
            index = SuffixIndex(array("i"))
        self.tokens -= len(index.text)
        index.text.extend(tokens[max(0, prompt_tokens - _LEAD_TOKENS) :])
        index.text.append(_BREAK)
        if len(index.text) > INDEXED_TOKENS:
            index = SuffixIndex(index.text[-INDEXED_TOKENS * 3 // 4 :])
        self._tenants[tenant] = index
        self.tokens += len(index.text)
        while self.tokens > HISTORY_TOKENS or len(self._tenants) > HISTORY_TENANTS:
            self.tokens -= len(self._tenants.popitem(last=False)[1].text)


class _Match(NamedTuple):
    source: Source
    place: int
    following: Tokens


class SuffixDrafter:
    """Guesses for one sequence: what followed the longest earlier occurrences of its last tokens."""

    def __init__(self, tenant: str, tokens: Tokens, history: History) -> None:
        self._tenant = tenant
        self._own = SuffixIndex(tokens)
        self._history = history
        self._copied = (0, 0)  # the place that a long match last led to in the own text, and the text's length then
        self._last: tuple[int, Guess | None] = (0, None)  # the text's length, and the guess at what would follow
        self._changes = deque[tuple[int, int]](maxlen=_CHANGES)  # pairs of tokens at whose second a long copy broke off

    def guess(self, limit: int) -> Guess | None:
        self._note_change()
        length, matches = self._longest_matches(min(limit, LONGEST_GUESS))
        if not matches:
            return None
        tokens: list[int] = []
        grades: list[int] = []
        first = matches[0]
        while matches := [match for match in matches if len(match.following) > len(tokens)]:
            at = len(tokens)
            if all(match.following == matches[0].following for match in matches):
                tokens += matches[0].following[at:]
                grades += [grade + 1 for grade in _GRADES[length + at : length + len(tokens)]]
            else:
                votes = Counter(match.following[at] for match in matches)
                tokens.append(max(votes, key=votes.__getitem__))
                grades.append(_GRADES[length + at] + (len(votes) == 1))
                matches = [match for match in matches if match.following[at] == tokens[-1]]
            first = matches[0]
        if first.source == Source.OWN and length >= _COPYING_MATCH:
            self._copied = (first.place, len(self._own.text))
        for at, pair in enumerate(itertools.pairwise((self._own.text[-1], *tokens))) if self._changes else ():
            if pair in self._changes:
                grades[at] = 0
        self._last = (len(self._own.text), Guess(first.source, tuple(tokens), tuple(grades)))
        return self._last[1]

    def _note_change(self) -> None:
        """What an answer changes once in the text that it copies, such as a name, it tends to change again."""
        (start, guess), text = self._last, self._own.text
        self._last = (0, None)
        for at, (guessed, grade) in enumerate(zip(guess.tokens, guess.grades, strict=True), start) if guess else ():
            if at == len(text):
                return
            if guessed != text[at]:
                if grade > _GRADES[_LONG_MATCH]:
                    self._changes.append((text[at - 1], guessed))
                return

    def _longest_matches(self, limit: int) -> tuple[int, list[_Match]]:
        """The likeliest first: where a copy that was under way would go on, or else the newest."""
        own, earlier = self._own.text, self._history.of(self._tenant)
        context = own[-_LONGEST_MATCH:]
        copied, then = self._copied
        expected = copied + len(own) - then if copied else len(own)
        places = sorted({*self._own.near(context), expected} - {len(own)}, key=lambda place: abs(place - expected))
        texts = [(Source.OWN, own, places)]
        if earlier is not None:
            texts.append((Source.EARLIER, earlier.text, sorted(earlier.near(context), reverse=True)))
        longest, wanted = 1, int.from_bytes(context, "little")
        matches: list[_Match] = []
        for source, text, places in texts:
            for place in places:
                length = _common_ending(text[max(0, place - len(context)) : place], len(context), wanted)
                if length < longest:
                    continue
                following = text[place : place + limit]
                if source == Source.OWN:
                    following = (following * -(-limit // len(following)))[:limit]  # a short loop goes round again
                elif _BREAK in following:
                    del following[following.index(_BREAK) :]
                if following:
                    if length > longest:
                        longest, matches = length, []
                    matches.append(_Match(source, place, following))
        return longest, matches


def _common_ending(tokens: Tokens, size: int, wanted: int) -> int:
    """How many last tokens equal those of `wanted`: `size` tokens, at least as many, as one little-endian number."""
    bits = 8 * tokens.itemsize
    difference = int.from_bytes(tokens, "little") ^ wanted >> bits * (size - len(tokens))
    return len(tokens) - -(-difference.bit_length() // bits)
