"""The KV cache on the card, and attention over it through the Triton kernels."""

import copy
from typing import Self

import torch
from torch import Tensor

from jetfarm.workers.engines.torch.attention import PlainPages, Shape
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.gpu import tiles
from jetfarm.workers.engines.torch.gpu.kernels.attention import attend
from jetfarm.workers.engines.torch.gpu.kernels.cache import Rotation, store
from jetfarm.workers.engines.torch.gpu.step import Step, pack

_PROGRAMS_A_PROCESSOR = 4
_SPARE_PARTS = 512


class TritonAttention(PlainPages):
    step: Step

    def __init__(self, shape: Shape, cache: Tensor, max_rows: int) -> None:
        """`cache` is laid out as the reference's is."""
        self.shape = shape
        self.cache = cache
        self.group = shape.heads // shape.kv_heads
        device, processors = cache.device, 1  # in Triton's interpreter
        if cache.is_cuda:
            processors = torch.cuda.get_device_properties(device).multi_processor_count
        self.wanted_tiles = -(-_PROGRAMS_A_PROCESSOR * processors // shape.kv_heads)
        # Live only within one layer's attention, where no step is suspended, so all steps share them.
        parts = (tiles.SHARED_LEVELS + 1) * max_rows + _SPARE_PARTS
        self._parts = torch.empty(parts, shape.heads, shape.head_dim, dtype=torch.float32, device=device)
        self._weights = torch.empty(parts, shape.heads, 2, dtype=torch.float32, device=device)

    def pack(self, batch: Batch, rows: int) -> Step:
        return pack(batch, tiles.cut(batch, self.group, self.wanted_tiles, len(self._parts)), rows, self.cache.device)

    def at(self, step: Step) -> Self:
        """A view for one step, so that another may run in the middle of it."""
        view = copy.copy(self)
        view.step = step
        return view

    def begin(self, batch: Batch) -> None:
        self.step = self.pack(batch, len(batch.tokens)).uploaded(self.cache.device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self.attend_joined(layer, torch.cat((query, key, value), dim=1).contiguous(), scale, None)

    def attend_joined(self, layer: int, projected: Tensor, scale: float, rotation: Rotation | None) -> Tensor:
        """From rows of [q | k | v]."""
        cache, window = self.cache[layer], self.shape.windows[layer]
        queries = store(self.step, self.shape, projected, cache, rotation)
        return attend(self.step, self.shape, queries, cache, self._parts, self._weights, scale, window)
