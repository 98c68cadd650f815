"""A completion's prompt, as `echo` gives it back. Unlike an answer's text, it shows its special tokens."""

from collections.abc import Iterable, Sequence

from jetfarm.protocol.bodies import CompletionBody
from jetfarm.protocol.results import Echo, TokenLogprob
from jetfarm.workers.engines.choices import Logprobs
from jetfarm.workers.engines.detokenizer import Detokenizer, Vocabulary


def echo_of(
    body: CompletionBody, tokens: Sequence[int], vocabulary: Vocabulary, scores: Iterable[Logprobs] | None
) -> Echo:
    """`tokens` are those that the model read. `scores` are of all but the first."""
    if scores is None and isinstance(body.prompt, str) and not body.truncate:
        return Echo(body.prompt)
    pieces = _pieces(tokens, vocabulary)
    if isinstance(body.prompt, str):
        _silence_added(pieces, tokens, vocabulary, body.prompt)
    text = "".join(pieces)
    if isinstance(body.prompt, str) and not body.truncate:
        if body.prompt.startswith(text):  # a final U+FFFD looks like half a character
            pieces[-1] += body.prompt[len(text) :]
        text = body.prompt
    if scores is None:
        return Echo(text)
    entries = [TokenLogprob(tokens[0], pieces[0], 0.0)]
    for token, piece, score in zip(tokens[1:], pieces[1:], scores, strict=True):
        top = [
            TokenLogprob(other, piece if other == token else vocabulary.label(other), logprob)
            for other, logprob in score.top
        ]
        entries.append(TokenLogprob(token, piece, score.chosen, top))
    return Echo(text, entries)


def _pieces(tokens: Sequence[int], vocabulary: Vocabulary) -> list[str]:
    """Each token's text. A character of several tokens goes to the last of them."""
    text = Detokenizer(vocabulary, opening=True)
    return [text.add(token) + (vocabulary.label(token) if _is_special(token, vocabulary) else "") for token in tokens]


def _silence_added(pieces: list[str], tokens: Sequence[int], vocabulary: Vocabulary, prompt: str) -> None:
    """The tokenizer may put a BOS before the text, and then also a space, and the prompt has neither."""
    leading = next((at for at, token in enumerate(tokens) if not _is_special(token, vocabulary)), len(tokens))
    added = next(count for count in range(leading + 1) if prompt.startswith("".join(pieces[count:leading])))
    if added:
        pieces[:] = [""] * added + _pieces(tokens[added:], vocabulary)


def _is_special(token: int, vocabulary: Vocabulary) -> bool:
    return not vocabulary.decode([token])
