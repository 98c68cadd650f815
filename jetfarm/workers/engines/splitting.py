"""What an engine adds to `Engine` so that one worker computes a prompt and another generates from it.

    the decode worker's engine                      the prefill worker's engine
    submit(Request(split=True))
    Output(missing=…)  ─────────────────────────▶   prefill(PrefillRequest(missing=…))
    await store(id, piece)  ◀───── each piece ────  await next_piece(id)
    proceed(id)  ◀──────────── the end, or any failure

The workers carry the pieces, check them, and set the time limits. An engine that moves its pages by other means gives
one piece with whatever its peer needs to find them, or none.
"""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from jetfarm.errors import JetfarmError
from jetfarm.workers.engines.interface import Engine, Misconfigured, Missing

PIECE_BYTES = 64 << 20  # the most in one piece. Aim for a few MiB: both workers hold several.


class HandOverFailed(JetfarmError):
    """It costs that hand-over alone: the decoder computes the rest of the prompt."""


@dataclass(frozen=True, slots=True)
class PrefillRequest:
    id: int  # from the same series as a `Request`'s
    tenant: str  # caches are parted by it
    priority: int
    missing: Missing


@dataclass(frozen=True, slots=True)
class Piece:
    """The keys and values of the tokens from `start` to `stop`, or the way to them. It follows the last one."""

    start: int
    stop: int
    data: bytes | bytearray | memoryview  # a view must be flat, and of bytes
    busy_s: float = 0.0  # the prompt's share of the prefill engine's busy time so far


@runtime_checkable
class SplittingEngine(Engine, Protocol):
    """Called from the worker's event loop, which no method may block. Its awaits may be cancelled."""

    def kv_layout(self) -> str:
        """Equal for two engines of one model and edition only if each can use the other's pieces."""

    def prefill(self, request: PrefillRequest) -> None:
        """Start on a prompt. It gives no `Output`. The worker always calls `abort` in the end, which frees it."""

    async def next_piece(self, request_id: int) -> Piece | None:
        """Wait for a prefill's next piece; None after the last. Raises HandOverFailed. One call at a time."""

    async def store(self, request_id: int, piece: Piece) -> None:
        """Take a piece for a request that reported `missing`, and return once its memory is free.

        Raises HandOverFailed if it is of no use. One call at a time.
        """

    def proceed(self, request_id: int) -> None:
        """No more pieces come: run the request, computing what it still lacks. An unknown or ended id is ignored."""


def splitting(engine: Engine, role: str) -> SplittingEngine:
    if not isinstance(engine, SplittingEngine) or "completion" not in engine.capacity().kinds:
        raise Misconfigured(
            f"--role {role} needs a model that generates, on the torch or vllm engine: "
            "no other has KV pages to hand over. Leave --role out."
        )
    return engine
