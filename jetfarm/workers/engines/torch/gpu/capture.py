"""Records work as a CUDA graph."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

Work = Callable[[], None]


class Recorder:
    """Its graphs share their temporaries, so they must be replayed on one stream and keep nothing there.

    They must also be dropped together: a graph that goes frees the cuBLAS workspace of the stream that it was captured
    on, which every graph of that stream uses. So no two recorders share a stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Work) -> Work:
        """Run the work, and return what replays it."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                work()  # compiles the kernels, and gives cuBLAS its workspace for this stream
                # A capture that fails can leave torch's allocator in a bad state, so the usual cause is found first.
                with refusing_to_wait():
                    work()
                torch.cuda.synchronize(self._device)
                self._capture(graph, work)
        finally:
            torch.cuda.synchronize(self._device)
        return graph.replay

    def _capture(self, graph: Any, work: Work) -> None:
        """Not `torch.cuda.graph`, which stays on its own stream if the capture fails."""
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")  # other threads may use the card
        try:
            work()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                with contextlib.suppress(RuntimeError, AttributeError):  # some releases have done it already
                    torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
                raise


@contextlib.contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Torch raises an error at anything that would make the host wait for the card."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the feature is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
