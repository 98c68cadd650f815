"""Makes vLLM's guidance backend keep our promises. It runs in the engine-core process.

Left alone, the backend starts every grammar afresh, knows only the tokenizer's end token, and ends an answer as if it
were complete when its matcher gives up.
"""

from typing import Any

import llguidance
import llguidance.hf
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

from jetfarm.workers.engines.vllm.jobs import ANSWERED_TOKENS


class _StrictGrammar(GuidanceGrammar):  # type: ignore[misc]
    def check_error(self) -> None:
        """vLLM would log the error, which quotes the answer."""

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """False fails the request."""
        return bool(super().accept_tokens(request_id, tokens)) and not self.ll_matcher.is_error()


class Grammars:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._tokenizers: dict[frozenset[int], Any] = {}

    def create(self, request: Any) -> Any:
        """On one of vLLM's threads for compiling, where an exception fails that request alone."""
        parameters = request.sampling_params
        tokenizer = self._tokenizer(frozenset(parameters.stop_token_ids))
        matcher = llguidance.LLMatcher(tokenizer, parameters.structured_outputs.grammar, log_level=0)
        if answered := parameters.extra_args[ANSWERED_TOKENS]:
            matcher.consume_tokens(request.prompt_token_ids[-answered:])
        if matcher.is_error():  # its own message would put the answer in the log
            raise ValueError("The grammar does not compile, or does not allow the tokens that were streamed.")
        return _StrictGrammar(matcher, tokenizer, self._manager.backend.vocab_size)

    def _tokenizer(self, ends: frozenset[int]) -> Any:
        backend = self._manager.backend
        if ends == {backend.ll_tokenizer.eos_token}:
            return backend.ll_tokenizer
        if ends not in self._tokenizers:
            size = backend.ll_tokenizer.vocab_size
            self._tokenizers[ends] = llguidance.hf.from_tokenizer(backend.tokenizer, size, sorted(ends))
        return self._tokenizers[ends]
