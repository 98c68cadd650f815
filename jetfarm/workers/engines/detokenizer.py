"""Tokens to text, one at a time, releasing nothing that a later token could take back."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
_MOST_PENDING = 16


class Vocabulary:
    """The text of tokens, shared by every answer of one model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space before a text's first word, so later words are decoded behind a dummy.
        self._dummy = tokenizer.encode("a", add_special_tokens=False).ids
        self._dummy_chars = len(tokenizer.decode(self._dummy))
        self._texts: dict[int, str] = {}
        self.whole: dict[int, str] = {}  # of those, the ones that do not end in the middle of a character

    def decode(self, tokens: list[int], opening: bool = False) -> str:
        """The text of the tokens, without special ones. `opening` says that they start a text."""
        if opening:
            return str(self._tokenizer.decode(tokens))
        if len(tokens) == 1 and (known := self._texts.get(tokens[0])) is not None:
            return known
        text: str = self._tokenizer.decode(self._dummy + tokens)[self._dummy_chars :]
        if len(tokens) == 1:
            self._texts[tokens[0]] = text
            if not text.endswith(_INCOMPLETE):
                self.whole[tokens[0]] = text
        return text

    def label(self, token: int) -> str:
        """How a token is shown beside its logprob."""
        return self.decode([token]) or self._tokenizer.decode([token], skip_special_tokens=False)


class Detokenizer:
    """One choice's text. It holds back an incomplete character, and any ending that may begin a stop string."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str] = (), opening: bool = False) -> None:
        self._vocabulary = vocabulary
        self._stops = stops
        self._opening = opening
        self._tokens: list[int] = []  # those since the last whole character
        self._taken_chars = 0  # of their text
        self._held = ""
        self.stopped = False

    def add(self, token: int, may_stop: bool = True) -> str:
        """The text that this token releases. Sets `stopped` if it completes a stop string."""
        text = self._whole_characters(token)
        if not self._stops:
            return text
        old_chars, text = len(self._held), self._held + text
        if may_stop:
            starts = [text.find(stop, max(0, old_chars - len(stop) + 1)) for stop in self._stops]
            if max(starts) >= 0:
                self.stopped, self._held = True, ""
                return text[: min(start for start in starts if start >= 0)]
        cut = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def add_all(self, tokens: list[int]) -> str:
        """The text that these tokens release, where there are no stop strings."""
        known = zip(tokens, map(self._vocabulary.whole.get, tokens), strict=True)
        return "".join(
            [self.add(token) if text is None or self._tokens or self._opening else text for token, text in known]
        )

    def finish(self) -> str:
        """What was held for a stop string that never came. Half a character has no text."""
        held, self._held = self._held, ""
        return held

    def _whole_characters(self, token: int) -> str:
        self._tokens.append(token)
        text = self._vocabulary.decode(self._tokens, self._opening)
        taken = self._taken_chars
        if text.endswith(_INCOMPLETE):
            stop = max(taken, len(text.rstrip(_INCOMPLETE)))
            dropped = self._drop_old_tokens(text)
            stop = max(stop, dropped)
            self._taken_chars = stop - dropped
            return text[taken:stop]
        self._tokens, self._taken_chars, self._opening = [], 0, False
        return text[taken:]

    def _drop_old_tokens(self, text: str) -> int:
        """Only the last three bytes can begin a character, so a run of invalid ones need not be decoded for ever.

        Returns how much of the text the dropped tokens had.
        """
        if len(self._tokens) < _MOST_PENDING:
            return 0
        old = self._vocabulary.decode(self._tokens[:-3], self._opening)
        if old + self._vocabulary.decode(self._tokens[-3:]) != text:  # the cut would fall inside a character
            return 0
        self._tokens, self._opening = self._tokens[-3:], False
        return len(old)


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of the text that begins the stop string starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
