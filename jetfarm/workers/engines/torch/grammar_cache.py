"""Compiles grammars with llguidance, on threads of its own, and keeps the latest for each tenant's next jobs."""

import importlib.util
import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jetfarm.protocol import limits
from jetfarm.protocol.results import Error
from jetfarm.workers.engines.grammars import explained
from jetfarm.workers.engines.torch.guide import Alphabet, Guide

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

log = logging.getLogger(__name__)

KEPT_GRAMMARS = 128
KEPT_CHARS = 2 << 20
_THREADS = 2
# llguidance recurses along a chain of references, and the longest that fits a schema overflows an ordinary stack.
_STACK_BYTES = 256 << 20
_LEXER_STATES = 50_000  # of 1 to 2 kB each, for each answer
_GRAMMAR_SYMBOLS = 100_000

NewGuide = Callable[[], Guide]
Receiver = Callable[[NewGuide | Error], None]


def lacking_features() -> set[str]:
    return set() if importlib.util.find_spec("llguidance") else {"response_format", "tools"}


@dataclass(slots=True)
class _Turn:
    """The grammars that one tenant waits for."""

    grammars: deque[str] = field(default_factory=deque)
    taken: bool = False  # by a thread


class GrammarCache:
    """Tenants take turns, and each has one thread at most, so that a costly grammar holds up no other tenant's."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, end_tokens: Collection[int]) -> None:
        self.compilations = 0
        self._tokenizer = tokenizer
        own = tokenizer.eos_token_id
        self._alphabet = Alphabet(vocabulary_size, end_tokens, own if own in end_tokens else min(end_tokens, default=0))
        self._trie: LLTokenizer | None = None
        self._trie_lock = threading.Lock()
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[str, str], NewGuide | Error] = OrderedDict()  # the longest unused first
        self._kept_chars = 0
        self._receivers: dict[tuple[str, str], list[Receiver]] = {}
        self._turns: dict[str, _Turn] = {}
        self._threads: set[threading.Thread] = set()

    def fetch(self, tenant: str, grammar: str, urgent: bool, receive: Receiver) -> None:
        """Calls `receive` at once if the grammar is kept, and otherwise later, from another thread."""
        key = tenant, grammar
        with self._lock:
            if (kept := self._kept.get(key)) is None:
                if key not in self._receivers:
                    waiting = self._turns.setdefault(tenant, _Turn()).grammars
                    (waiting.appendleft if urgent else waiting.append)(grammar)
                    if len(self._threads) < _THREADS:
                        self._start_thread()
                self._receivers.setdefault(key, []).append(receive)
                return
            self._kept.move_to_end(key)
        receive(kept)

    def close(self) -> None:
        with self._lock:
            for turn in self._turns.values():
                turn.grammars.clear()
            threads = list(self._threads)
        for thread in threads:
            thread.join(timeout=5)

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run, name="jetfarm-grammars", daemon=True)
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
        self._threads.add(thread)

    def _run(self) -> None:
        while key := self._next():
            compiled = self._compile(key[1])
            with self._lock:
                self._keep(key, compiled)
                receivers = self._receivers.pop(key)
                if waiting := self._turns.pop(key[0]).grammars:
                    self._turns[key[0]] = _Turn(waiting)  # behind the other tenants
            for receive in receivers:
                receive(compiled)

    def _next(self) -> tuple[str, str] | None:
        """None ends the calling thread."""
        with self._lock:
            for tenant, turn in self._turns.items():
                if turn.grammars and not turn.taken:
                    turn.taken = True
                    return tenant, turn.grammars.popleft()
            self._threads.remove(threading.current_thread())
            return None

    def _keep(self, key: tuple[str, str], compiled: NewGuide | Error) -> None:
        self.compilations += 1
        self._kept[key] = compiled
        self._kept_chars += len(key[1])
        while len(self._kept) > KEPT_GRAMMARS or self._kept_chars > KEPT_CHARS:
            self._kept_chars -= len(self._kept.popitem(last=False)[0][1])

    def _compile(self, grammar: str) -> NewGuide | Error:
        if not self._alphabet.end_tokens:
            return Error("invalid_job", "The model has no end token, so it cannot end a structured answer.")
        try:
            matcher = self._matcher(grammar)
        except Exception as error:  # such as for a tokenizer of a kind that llguidance does not know
            log.exception("Cannot compile a grammar")
            return Error("engine_error", f"This worker cannot follow a schema: {error!r}"[: limits.ERROR_CHARS])
        matcher.compute_bitmask()  # some faults show only now, and every copy inherits the work
        if matcher.is_error():
            return Error("invalid_job", explained(matcher.get_error(), grammar))
        lock = threading.Lock()

        def new_guide() -> Guide:
            with lock:
                copy = matcher.deep_copy()
            return Guide(copy, self._alphabet, grammar)

        return new_guide

    def _matcher(self, grammar: str) -> "LLMatcher":
        import llguidance.hf

        with self._trie_lock:
            if self._trie is None:  # a worker that never sees a grammar does not pay for it
                size = max(self._alphabet.size, max(self._tokenizer.get_vocab().values()) + 1)
                ends = sorted(self._alphabet.end_tokens, key=self._alphabet.end_token.__ne__)
                self._trie = llguidance.hf.from_tokenizer(self._tokenizer, size, ends)
        bounds = llguidance.LLParserLimits(
            max_lexer_states=_LEXER_STATES, max_grammar_size=_GRAMMAR_SYMBOLS, verbose_errors=False
        )
        return llguidance.LLMatcher(self._trie, grammar, log_level=0, limits=bounds)
