"""A provider's events, turned into a job's chunks and counts."""

import math
from collections.abc import Iterator, Sequence

from jetfarm.protocol import limits
from jetfarm.protocol.bodies import ChatBody, CompletionBody
from jetfarm.protocol.money import Usage
from jetfarm.protocol.results import Chunk, Echo, FinishReason, TokenLogprob
from jetfarm.workers.engines.upstream import payloads, wire
from jetfarm.workers.engines.upstream.dialects import VLLM, Profile
from jetfarm.workers.engines.upstream.endpoint import too_large
from jetfarm.workers.engines.upstream.faults import Blame, Fault, from_event
from jetfarm.workers.engines.upstream.tool_calls import ToolCalls, is_json

NO_TOKEN_ID = -1
_LOGPROB_BYTES = 48
_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "tool_use"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded"), "length"),
}


class _Choice:
    def __init__(self, stops: Sequence[str]) -> None:
        self.finish_reason: FinishReason | None = None
        self.cut = False  # by a stop string that the provider does not know of
        self.closed = False
        self.texts: list[str] = []
        self.logprobs: list[TokenLogprob] = []
        self.calls = ToolCalls()
        self.said: list[str] = []  # all of its text, where that must be JSON
        self.counted = 0  # its tokens so far, from a server that tells
        self._stops = stops
        self._held = ""  # may be the start of a stop string

    def add(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            text, self.finish_reason, self.cut = text[: min(found)[1]], "stop", True
        elif self._stops:
            starts = range(max(0, len(text) - max(map(len, self._stops))), len(text))
            held = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
            text, self._held = text[:held], text[held:]
        self.texts.append(text)

    def finish(self, reason: FinishReason) -> None:
        if self.finish_reason is None:
            self.finish_reason = reason
            self.texts.append(self._held)


class Answer:
    """Of one attempt."""

    def __init__(self, profile: Profile, body: ChatBody | CompletionBody) -> None:
        self.counted = False  # whether the provider has told the usage
        self._profile = profile
        self._body = body
        sent = payloads.sent_stops(profile.dialect, body)
        self._choices = [_Choice([stop for stop in body.stop_strings if stop not in sent]) for _ in range(body.n)]
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0
        self._pieces = self._text_bytes = self._logprobs = 0
        self._refusal = ""
        self._echo: Echo | None = None  # until it has been taken
        self._cached_before: int | None = None

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    @property
    def cut_short(self) -> bool:
        """Whether the provider is writing on past the answer's end."""
        return self.finished and any(choice.cut for choice in self._choices)

    @property
    def usage(self) -> Usage:
        """The provider's counts. Failing those, a token for every four bytes, and at least one for every event."""
        completion = self._completion_tokens or sum(choice.counted for choice in self._choices)
        if not completion:
            completion = max(self._pieces, math.ceil(self._text_bytes / payloads.BYTES_PER_TOKEN))
            completion = min(completion, self._body.n * (self._body.token_limit or completion))
        cached = self._cached_tokens if self._cached_before is None else self._cached_before
        return Usage(self._prompt_tokens, min(cached, self._prompt_tokens), completion)

    def take_echo(self, body: CompletionBody, event: wire.Event | None) -> None:
        """From a request for the prompt alone, if one was needed. Raises Fault."""
        if event is None:
            self._echo = Echo(str(body.prompt))
            return
        told = event.choices[0] if event.choices else wire.Choice()
        logprobs = None
        if body.logprobs is not None:
            if not isinstance(told.logprobs, wire.Logprobs) or not told.logprobs.tokens:
                raise Fault(Blame.JOB, "The provider ignored `echo`. Leave it out", "unsupported_feature")
            logprobs = [TokenLogprob(NO_TOKEN_ID, told.logprobs.tokens[0], 0.0)]
            logprobs += _logprobs(told.logprobs, body.logprobs, first=1)
        self._echo = Echo(body.prompt if isinstance(body.prompt, str) else told.text or "", logprobs)
        self._prompt_tokens = payloads.guess_prompt_tokens(body)
        if event.usage:
            self._count(event.usage, [])
        # vLLM counts a token that it had to sample. And the answer's own request will find this one's cache.
        self._completion_tokens, self._cached_before = 0, self._cached_tokens
        if not body.token_limit:
            for choice in self._choices:
                choice.finish("length")

    def take(self, event: wire.Event) -> None:
        """Raises Fault."""
        if event.x_groq and event.x_groq.error:
            raise from_event(event.x_groq.error)
        self._prompt_tokens = self._prompt_tokens or payloads.guess_prompt_tokens(self._body)
        if usage := event.usage or (event.x_groq and event.x_groq.usage):
            self._count(usage, event.choices or [])
        for choice in event.choices or ():
            if not 0 <= choice.index < len(self._choices):
                raise Fault(Blame.UNKNOWN, f"a choice numbered {choice.index}, of {len(self._choices)}")
            self._add(self._choices[choice.index], choice)
        if self.counted:
            self._check_room()
        if self._text_bytes + self._logprobs * _LOGPROB_BYTES > limits.RESULT_BYTES:
            raise too_large()

    def check_whole(self) -> None:
        """At the end of the events. Raises Fault."""
        if self._refusal:
            raise self._refused()
        if not self.finished:
            done = sum(choice.finish_reason is not None for choice in self._choices)
            raise Fault(Blame.UNKNOWN, f"an answer that ended with {done} of {len(self._choices)} choices finished")

    def cancel(self) -> None:
        for choice in self._choices:
            choice.finish("cancelled")

    def take_chunks(self) -> list[Chunk]:
        """What has not been taken before."""
        chunks = []
        for index, choice in enumerate(self._choices):
            text = "".join(choice.texts)
            calls = choice.calls.take(ended=choice.finish_reason is not None)
            if not choice.closed and (text or calls or choice.logprobs or choice.finish_reason):
                echo, self._echo = (None, self._echo) if index else (self._echo, None)
                logprobs = None if self._body.alternatives is None else choice.logprobs
                chunks.append(Chunk(index, 0, [], text, choice.finish_reason, logprobs, calls, echo))
                choice.texts, choice.logprobs, choice.closed = [], [], choice.finish_reason is not None
        return chunks

    def _count(self, usage: wire.Usage, choices: list[wire.Choice]) -> None:
        if not usage.prompt_tokens:  # some send zeros until the end
            return
        self.counted, self._prompt_tokens = True, usage.prompt_tokens
        if self._profile.reports_cached and usage.prompt_tokens_details:
            self._cached_tokens = min(usage.prompt_tokens_details.cached_tokens or 0, usage.prompt_tokens)
        # Some leave reasoning out of `completion_tokens`, and charge for it all the same.
        completion = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - usage.prompt_tokens)
        if self._profile.dialect is VLLM and len(choices) == 1 and 0 <= choices[0].index < len(self._choices):
            self._choices[choices[0].index].counted = completion
        else:
            self._completion_tokens = completion

    def _check_room(self) -> None:
        """Some servers lower `max_tokens` to fit the context, and do not say so."""
        context, wanted = self._profile.context_tokens, self._body.token_limit
        harmless = all(choice.finish_reason in ("stop", "tool_calls") for choice in self._choices)
        if context and wanted and self._prompt_tokens + wanted > context and not harmless:
            raise Fault(
                Blame.JOB,
                f"The prompt is {self._prompt_tokens:,} tokens and `max_tokens` is {wanted:,}, "
                f"but {self._profile.model} takes {context:,} in all. Shorten them.",
                "context_length_exceeded",
            )

    def _add(self, choice: _Choice, news: wire.Choice) -> None:
        delta = news.delta or news.message or wire.Delta(news.text)
        text = delta.content or ""
        called = "".join(
            f"{each.function.name or ''}{each.function.arguments or ''}" for each in delta.tool_calls or ()
        )
        if paid := text + called + (delta.reasoning or delta.reasoning_content or ""):
            self._pieces += 1
            self._text_bytes += len(paid.encode())
        self._refusal = (self._refusal + (delta.refusal or ""))[: limits.ERROR_CHARS]
        if choice.finish_reason is None:
            if (count := self._body.alternatives) is not None:
                entries = list(_logprobs(news.logprobs, count))
                if text and not (entries or choice.logprobs or self._logprobs):
                    raise Fault(Blame.JOB, "The provider ignored `logprobs`. Leave it out.", "unsupported_feature")
                choice.logprobs += entries
                self._logprobs += len(entries) * (1 + count)
            choice.add(text)
            if self._body.answer_schema:
                choice.said.append(text)
            for piece in delta.tool_calls or ():
                choice.calls.add(piece, whole=news.delta is None)
        if reason := news.finish_reason:
            if self._refusal or reason in ("content_filter", "refusal"):
                raise self._refused()
            if reason not in _REASONS:
                raise Fault(Blame.UNKNOWN, f"an answer that ended for the reason {reason!r}")
            ended = _REASONS[reason] == "stop" and choice.finish_reason is None
            choice.finish(self._ending(choice) if ended else _REASONS[reason])
            choice.cut = False

    def _ending(self, choice: _Choice) -> FinishReason:
        """Of a choice that the model ended. Providers say `stop` for a call that was forced, and ignore parameters."""
        body, ignored = self._body, None
        if choice.calls:
            choice.calls.finish()
            return "tool_calls"
        if isinstance(body, ChatBody) and body.must_call:
            ignored = "tool_choice"
        elif body.answer_schema and not is_json("".join(choice.said)):
            ignored = "response_format"
        if ignored and not body.stop_strings:
            raise Fault(Blame.JOB, f"The provider ignored `{ignored}`. Use another model", "unsupported_feature")
        return "stop"

    def _refused(self) -> Fault:
        cause = f"The model refused: {self._refusal}" if self._refusal else "The provider's filter stopped the answer."
        return Fault(Blame.JOB, cause, "content_filtered")


def _logprobs(told: wire.Logprobs | float | None, count: int, first: int = 0) -> Iterator[TokenLogprob]:
    def entry(token: str, logprob: float, others: list[tuple[str, float]]) -> TokenLogprob:
        top = sorted(others, key=lambda other: -other[1])[:count]
        return TokenLogprob(NO_TOKEN_ID, token, logprob, [TokenLogprob(NO_TOKEN_ID, *other) for other in top])

    if not isinstance(told, wire.Logprobs):
        return
    for each in told.content or ():
        yield entry(each.token, each.logprob, [(other.token, other.logprob) for other in each.top_logprobs or ()])
    tokens = told.tokens or []
    tops = told.top_logprobs or [None] * len(tokens)
    for token, logprob, top in list(zip(tokens, told.token_logprobs or (), tops, strict=False))[first:]:
        if logprob is not None:
            yield entry(token, logprob, list((top or {}).items()))
