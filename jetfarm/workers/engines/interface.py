"""The one interface between the worker and any engine. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from jetfarm.errors import JetfarmError
from jetfarm.protocol.bodies import Body
from jetfarm.protocol.features import FEATURES
from jetfarm.protocol.results import Choice, Chunk, Error
from jetfarm.protocol.traces import Trace


class EngineFailed(JetfarmError):
    """The engine cannot start or cannot go on. The message names the cause and the way out."""


class Misconfigured(EngineFailed):
    """A setting, an argument or a key is wrong. No job is to blame, and starting again would not help."""


@dataclass(frozen=True, slots=True)
class EngineOptions:
    model: str  # a hub name or a folder
    dtype: str = "auto"  # auto, float32, bfloat16 or float16
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    speculation: str = "auto"  # auto or off
    kv_cache_bytes: int | None = None  # None lets the engine size it
    slots: int = 256  # the most sequences in one step
    threads: int | None = None  # None takes every core that the process may use
    draft_model: str | None = None
    quantize: str | None = None
    arguments: Mapping[str, object] = field(default_factory=dict)  # the engine's own, passed through
    role: str = "both"  # both, prefill or decode; see splitting.py


@dataclass(frozen=True, slots=True)
class Request:
    """One job for the engine. It holds checked fields, but no tokens yet."""

    id: int  # never reused within a process
    tenant: str  # caches are parted by it
    priority: int  # 0 is the most urgent
    body: Body
    stream: bool = False  # report every step, not only the end
    # What an earlier worker logged, by choice; a choice that is absent starts from nothing. The engine
    # reports only what follows, including any text that those tokens still held back.
    resume: Sequence[Choice] = ()
    job: str = ""  # its id and run, for the log
    run: str = ""
    trace: Trace | None = None
    split: bool = False  # a prefill worker is on offer, so the engine may report `missing` once, before it computes


@dataclass(frozen=True, slots=True)
class Missing:
    """What a decoder asks of a prefill worker. Its request waits for `proceed` or `abort`.

    One with no tokens only says that nothing will be asked, and its request does not wait.
    """

    tokens: Sequence[int]  # from the prompt's start to the last one whose keys and values are wanted
    held: int = 0  # how many of them the decoder has, which are not sent
    parameters: bytes = b""  # the engine's own, for its peer; at most 64 KiB


@dataclass(slots=True)
class Output:
    """News of one request. Its chunks, joined by choice, are the answer. The last one is `done`."""

    request_id: int
    chunks: list[Chunk] = field(default_factory=list)
    done: bool = False
    aborted: bool = False  # ended by `abort`, with whatever it had generated
    returned: bool = False  # ended unfinished because the engine is paused, for another worker to run
    scores: list[float] | None = None
    score_tokens: list[int] | None = None
    embeddings: list[list[float]] | None = None
    error: Error | None = None
    missing: Missing | None = None  # in an output that says nothing else
    # Totals so far. The prompt counts once whatever `n` is, and is 0 for a request aborted before it ran.
    # Tokens that were handed over are not `cached_tokens`: the bill is the same as without a split.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0  # only from an engine whose chunks have no token ids to count
    busy_s: float = 0.0  # the request's share of the engine's busy time


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the engine can hold, and counters that only ever grow."""

    kinds: tuple[str, ...]
    context_tokens: int
    slots: int  # may change while the engine runs
    kv_tokens: int
    features: frozenset[str] = FEATURES
    paused: str = ""  # why it takes no jobs for now, if it does not
    kv_used_tokens: int = 0  # held by unfinished requests; cached prefixes that can be evicted do not count
    steps: int = 0  # the worker takes a busy engine whose count stands still for hung
    busy_s: float = 0.0
    kernel_s: dict[str, float] = field(default_factory=dict)  # of `busy_s`: in native kernels, by kind of work
    prefill_tokens: int = 0  # computed, so cache hits are left out
    decode_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    dtype: str = ""
    weight_bytes: int = 0
    kv_bytes: int = 0


class Engine(Protocol):
    """Called from the worker's event loop, which no method may block: inference runs elsewhere."""

    def submit(self, requests: Sequence[Request]) -> None:
        """Take requests. Each ends in exactly one `done` output; a bad one in an `error`, alone."""

    def abort(self, request_id: int) -> None:
        """End a request at the next step. An unknown or finished id is ignored."""

    def capacity(self) -> Capacity: ...

    async def outputs(self) -> list[Output]:
        """Wait for news, and return all of it, in order. Raises EngineFailed once the engine has died."""

    def close(self) -> None: ...
