"""Carries KV pages between the event loop and the cache, on a thread of its own, so that no step waits for a copy."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from jetfarm.protocol.subjects import short_hash
from jetfarm.workers.engines.interface import Output
from jetfarm.workers.engines.outbox import Outbox
from jetfarm.workers.engines.splitting import HandOverFailed, Piece, PrefillRequest
from jetfarm.workers.engines.torch.exports import Export
from jetfarm.workers.engines.torch.imports import Import
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS
from jetfarm.workers.engines.torch.scheduler import URGENT

if TYPE_CHECKING:
    from jetfarm.workers.engines.torch.assembly import Parts

T = TypeVar("T")

PIECE_BYTES = 2 << 20  # or one page, if that is more
_LAYOUT_VERSION = 1  # raise it when `Attention.read_pages` gives other bytes


@dataclass(slots=True)
class _Outgoing:
    export: Export | None  # None if the request makes no sense
    news: asyncio.Event
    sent: int


class Porter:
    """Its public methods are `SplittingEngine`'s, and for the event loop."""

    def __init__(
        self, parts: "Parts", quantize: str | None, post: Callable[[Callable[[], None], bool], None], outbox: Outbox
    ) -> None:
        """`post` has the stepping thread call a function, in the middle of a step if it is urgent."""
        self._core, self._bounds, self._post = parts.core, parts.bounds, post
        self._attention = attention = parts.core.runner.attention
        self._page_bytes = attention.shape.page_bytes(attention.cache.dtype)
        self._copier = ThreadPoolExecutor(1, "jetfarm-pages")  # its thread starts at the first copy
        self._outgoing: dict[int, _Outgoing] = {}
        self._core.imports.ask = lambda request_id, missing: outbox.put([Output(request_id, missing=missing)])
        form = _LAYOUT_VERSION, PAGE_TOKENS, sys.byteorder, attention.shape, attention.cache.dtype, quantize
        self.layout = f"torch-{parts.capacity.dtype}-{short_hash(repr(form), chars=12)}"

    def prefill(self, request: PrefillRequest) -> None:
        tokens, held = request.missing.tokens, request.missing.held
        outgoing = self._outgoing[request.id] = _Outgoing(None, asyncio.Event(), held)
        if (
            0 <= held < len(tokens) <= self._bounds.context_tokens
            and held % PAGE_TOKENS == len(tokens) % PAGE_TOKENS == 0
            and 0 <= min(tokens) <= max(tokens) < self._bounds.vocabulary_size
        ):
            outgoing.export = Export(request, partial(_wake, asyncio.get_running_loop(), outgoing.news))
            self._post(partial(self._start, outgoing.export), request.priority == URGENT)

    async def next_piece(self, request_id: int) -> Piece | None:
        outgoing = self._outgoing[request_id]
        export, start = outgoing.export, outgoing.sent
        if export is None:
            limit = self._bounds.context_tokens
            raise HandOverFailed(f"The prompt is not whole pages of this model's tokens, or is over {limit:,} of them.")
        if start == len(export.tokens):
            return None
        while export.ready <= start and not export.failure:
            await outgoing.news.wait()
            outgoing.news.clear()
        stop = min(export.ready, start + max(1, PIECE_BYTES // self._page_bytes) * PAGE_TOKENS)
        pages = export.table.pages[start // PAGE_TOKENS : stop // PAGE_TOKENS]
        data = b"" if export.failure else await self._copy(partial(self._attention.read_pages, pages))
        if export.failure:
            raise HandOverFailed(export.failure)
        outgoing.sent = stop
        return Piece(start, stop, data, export.busy_s)

    def drop_export(self, request_id: int) -> bool:
        """Whether the request is a prefill."""
        outgoing = self._outgoing.pop(request_id, None)
        if outgoing and outgoing.export:
            self._post(partial(self._end, outgoing.export), False)
        return outgoing is not None

    async def store(self, request_id: int, piece: Piece) -> None:
        if (waiting := self._core.imports.waiting.get(request_id)) is None:
            raise HandOverFailed("The job no longer waits for its prompt.")
        await self._copy(partial(self._write, waiting, piece))
        self._post(partial(self._core.imports.publish, request_id), False)

    def proceed(self, request_id: int) -> None:
        if waiting := self._core.imports.waiting.get(request_id):
            self._post(partial(self._core.imports.proceed, request_id), waiting.job.priority == URGENT)

    def close(self) -> None:
        self._copier.shutdown(wait=False, cancel_futures=True)

    async def _copy(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._copier.submit(work))
        except (RuntimeError, MemoryError) as error:  # such as a card with no room for the piece
            raise HandOverFailed(f"The pages could not be copied: {error!r}") from error

    def _write(self, waiting: Import, piece: Piece) -> None:
        with waiting.lock:
            if not (waiting.asked and waiting.table.pages):
                raise HandOverFailed("Other jobs needed the room in this worker's KV cache.")
            pages = waiting.table.pages[piece.start // PAGE_TOKENS : piece.stop // PAGE_TOKENS]
            expected = waiting.stored, waiting.stored + len(pages) * PAGE_TOKENS, len(pages) * self._page_bytes
            if not pages or (piece.start, piece.stop, len(piece.data)) != expected:
                raise HandOverFailed("A piece is not the prompt's next whole pages.")
            self._attention.write_pages(pages, piece.data)
            waiting.stored = piece.stop

    def _start(self, export: Export) -> None:
        if self._core.exports.add(export):
            self._core.add(export)

    def _end(self, export: Export) -> None:
        self._core.exports.drop(export)
        self._core.abort(export.id)


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(event.set)
