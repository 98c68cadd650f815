"""One choice of a generation, token by token: its text, where it ends, and the chunks that report it."""

from collections.abc import Collection
from dataclasses import dataclass

from jetfarm.protocol.bodies import ChatBody, Generation
from jetfarm.protocol.results import Choice, Chunk, Error, FinishReason, TokenLogprob
from jetfarm.workers.engines.call_formats import Calls
from jetfarm.workers.engines.call_reader import CallReader
from jetfarm.workers.engines.detokenizer import Detokenizer, Vocabulary

LOGPROB_FLOOR = -9999.0
MISMATCHED_LOG = Error("interrupted", "The text that an earlier worker streamed does not match its tokens.", True)
BROKEN_LOGITS = Error(
    "engine_error", "The model's logits for this job are not numbers (NaN or infinite). Try --dtype float32."
)


@dataclass(frozen=True, slots=True)
class Logprobs:
    chosen: float
    top: list[tuple[int, float]]


class ChoiceWriter:
    def __init__(
        self,
        index: int,
        body: Generation,
        max_tokens: int,
        vocabulary: Vocabulary,
        end_tokens: Collection[int],
        calls: Calls | None = None,
    ) -> None:
        self.generated = 0
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._body = body
        self._max_tokens = max_tokens
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._detokenizer = Detokenizer(vocabulary, body.stop_strings, opening=isinstance(body, ChatBody))
        self._calls = calls
        self._reader = CallReader(index, body, calls) if calls and isinstance(body, ChatBody) else None
        # What has yet to be reported:
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._closed = False

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - self.generated

    def twin(self) -> "ChoiceWriter":
        """One that has had no tokens yet."""
        return ChoiceWriter(self._index, self._body, self._max_tokens, self._vocabulary, self._end_tokens, self._calls)

    def append(self, token: int, logprobs: Logprobs | None = None) -> None:
        self._tokens.append(token)
        self.generated += 1
        if logprobs:
            label = self._vocabulary.label
            top = [TokenLogprob(other, label(other), logprob) for other, logprob in logprobs.top]
            self._logprobs.append(TokenLogprob(token, label(token), logprobs.chosen, top))
        if token in self._end_tokens:
            self.finish("stop")
            return
        if self._reader is None:
            self._texts.append(self._detokenizer.add(token, self.generated > self._body.min_tokens))
        elif token == self._reader.marker_token:
            self._texts.append(self._reader.mark(self._detokenizer.finish()))
        else:  # a stop string would leave a call in pieces
            self._texts.append(self._reader.add(self._detokenizer.add(token, not self._reader.calling)))
        if self._detokenizer.stopped:
            self.finish("stop")
        elif self.generated >= self._max_tokens:
            self.finish("length")

    def extend(self, tokens: list[int]) -> None:
        """`append` each of the tokens, of which only the last may end the choice."""
        if len(tokens) > 1 and not self._body.stop_strings and self._reader is None:
            leading, tokens = tokens[:-1], tokens[-1:]
            self._tokens += leading
            self.generated += len(leading)
            self._texts.append(self._detokenizer.add_all(leading))
        for token in tokens:
            self.append(token)

    def finish(self, reason: FinishReason) -> None:
        text = self._detokenizer.finish()
        if self._reader:
            text = self._reader.add(text) + self._reader.finish()
            reason = "tool_calls" if reason == "stop" and self._reader.has_whole_calls else reason
        self.finish_reason = reason
        self._texts.append(text)

    def replay(self, logged: Choice) -> bool:
        """Reach the state in which another worker left this choice, owing only the text that it had not released.

        Returns whether the log is one that this model and body could have written.
        """
        for token in logged.token_ids:
            if self.finish_reason:
                break
            self.append(token)
        text = "".join(self._texts)
        self._tokens, self._texts = [], [text[len(logged.text) :]]
        same_calls = self._reader.owe(logged.tool_calls) if self._reader else not logged.tool_calls
        # An upstream provider logs text and no tokens, which fails here too.
        return self.generated == len(logged.token_ids) and text.startswith(logged.text) and same_calls

    def take_chunk(self) -> Chunk | None:
        if self._closed or not (self._tokens or self.finish_reason):
            return None
        chunk = Chunk(
            index=self._index,
            offset=self.generated - len(self._tokens),
            token_ids=self._tokens,
            text="".join(self._texts),
            finish_reason=self.finish_reason,
            logprobs=None if self._body.alternatives is None else self._logprobs,
            tool_calls=self._reader.take() if self._reader else [],
        )
        self._tokens, self._texts, self._logprobs = [], [], []
        self._closed = self.finish_reason is not None
        return chunk
