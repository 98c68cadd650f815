"""The KV cache and attention over it: a torch reference for any device, and the native kernel for CPUs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from jetfarm.workers.engines.torch.batch import Batch, Ints, ranges
from jetfarm.workers.engines.torch.memory import lazy_zeros
from jetfarm.workers.engines.torch.native import MAX_TASK_QUERIES, TILE_ROWS, Kernels, Kind, Op, OpList, Step
from jetfarm.workers.engines.torch.pages import PAGE_TOKENS

# Bounds the reference's temporaries. Each group gathers its keys anew, so a GPU, which has the room, gets larger ones.
_GROUP_NUMBERS = 1 << 23
_GPU_GROUP_NUMBERS = 1 << 27
_TASK_SCORES = 1 << 16  # so that they stay in L2


@dataclass(frozen=True, slots=True)
class Shape:
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # by layer: how many tokens a query sees, itself included, or 0 for all
    score_cap: float = 0.0  # scaled scores become cap * tanh(score / cap), unless it is 0

    @property
    def padded_dim(self) -> int:
        return -(-self.head_dim // 16) * 16

    def page_bytes(self, dtype: torch.dtype) -> int:
        return len(self.windows) * self.kv_heads * 2 * PAGE_TOKENS * self.padded_dim * dtype.itemsize


class Attention(ABC):
    shape: Shape
    cache: Tensor  # pages are its third axis

    def touch(self, pages: slice) -> None:
        """Have the system supply the memory of these pages now, before they hold anything."""
        self.cache[:, :, pages].zero_()

    @abstractmethod
    def read_pages(self, pages: list[int]) -> memoryview:
        """Whole pages, in the native kernels' layout on every path. Another thread may call it during a step."""

    @abstractmethod
    def write_pages(self, pages: list[int], data: bytes | bytearray | memoryview) -> None:
        """The inverse, likewise, for pages that no step uses."""

    @abstractmethod
    def begin(self, batch: Batch) -> None:
        """Work out what every layer of this step has in common."""

    @abstractmethod
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store the keys and values, make the copies, then attend. Tensors are [row, head, head_dim]."""


def plugged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, paged: Attention, **_: Any
) -> tuple[Tensor, None]:
    """For transformers' attention interface. The whole step arrives as one sequence: [1, head, row, head_dim]."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return paged.attend(module.layer_idx, query, key, value, scaling)[None], None


class PlainPages(Attention):
    """A cache of [layer, (key, value), page, token, kv head, dim]. csrc/cache.h has the native layout."""

    @torch.inference_mode()
    def read_pages(self, pages: list[int]) -> memoryview:
        found = functional.pad(self.cache[:, :, pages], (0, self.shape.padded_dim - self.shape.head_dim))
        packed = found.new_empty(found.numel())
        keys, values = self._unpacked(packed, len(pages))
        keys.copy_(found[:, 0].reshape(keys.shape))
        values.copy_(found[:, 1].reshape(values.shape))
        return packed.cpu().view(torch.uint8).numpy().data

    @torch.inference_mode()
    def write_pages(self, pages: list[int], data: bytes | bytearray | memoryview) -> None:
        numbers = torch.frombuffer(bytearray(data), dtype=self.cache.dtype).to(self.cache.device)
        keys, values = self._unpacked(numbers, len(pages))
        found = torch.stack((keys.flatten(4, 5), values.flatten(2, 3)), dim=1)
        self.cache[:, :, pages] = found[..., : self.shape.head_dim]

    def _unpacked(self, numbers: Tensor, pages: int) -> tuple[Tensor, Tensor]:
        """Views in this cache's order. The keys' dims and the values' tokens are two axes: a word, and its parts."""
        shape, word = self.shape, 4 // numbers.itemsize
        keys, values = numbers.view(len(shape.windows), shape.kv_heads, pages, 2, -1).unbind(3)
        return (
            torch.unflatten(keys, 3, (-1, PAGE_TOKENS, word)).permute(0, 2, 4, 1, 3, 5),
            torch.unflatten(values, 3, (-1, shape.padded_dim, word)).permute(0, 2, 3, 5, 1, 4),
        )


class ReferenceAttention(PlainPages):
    def __init__(self, shape: Shape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = shape
        self._device = device
        size = (len(shape.windows), 2, pages, PAGE_TOKENS, shape.kv_heads, shape.head_dim)
        self.cache = lazy_zeros(size, dtype, device)

    def begin(self, batch: Batch) -> None:
        self._slots = self._tensor(batch.slots)
        self._copies = batch.copies.tolist()
        self._groups = [
            (self._tensor(rows), self._tensor(batch.positions[rows]), self._tensor(tables))
            for rows, tables in self._group(batch)
        ]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache, window = self.cache[layer], self.shape.windows[layer]
        # A masked value is multiplied by 0, which does not hide a NaN. So a broken value poisons its key instead.
        broken = ~value.isfinite().all(-1, keepdim=True)
        cache[0].flatten(0, 1)[self._slots] = key.masked_fill(broken, torch.nan)
        cache[1].flatten(0, 1)[self._slots] = value.masked_fill(broken, 0)
        for source, target, tokens in self._copies:
            cache[:, target, :tokens] = cache[:, source, :tokens]

        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        for rows, positions, tables in self._groups:
            keys, values = cache[:, tables].flatten(2, 3).float()  # [span, token, kv head, dim]
            queries = query[rows].float().reshape(*rows.shape, self.shape.kv_heads, -1, self.shape.head_dim)
            age = positions[:, None, None, :, None] - torch.arange(keys.shape[1], device=self._device)
            hidden = (age < 0) | (age >= window) if window else age < 0
            scores = torch.einsum("srhgd,sthd->shgrt", queries * scale, keys)
            if cap := self.shape.score_cap:
                scores.div_(cap).tanh_().mul_(cap)
            scores.masked_fill_(hidden, -torch.inf)
            output[rows] = torch.einsum("shgrt,sthd->srhgd", scores.softmax(-1), values).flatten(2, 3).to(output.dtype)
        return output

    def _group(self, batch: Batch) -> Iterator[tuple[Ints, Ints]]:
        """Rectangles of rows [span, row] with their pages [span, page]: decodes together, longer spans in slices."""
        shape, most = self.shape, _GROUP_NUMBERS if self._device.type == "cpu" else _GPU_GROUP_NUMBERS
        lengths = (batch.positions[batch.first_rows] + batch.counts - 1) // PAGE_TOKENS + 1
        decodes = np.flatnonzero(batch.counts == 1)
        decodes = decodes[np.argsort(-lengths[decodes])]
        while len(decodes):
            pages = int(lengths[decodes[0]])
            count = max(1, most // (pages * PAGE_TOKENS * shape.kv_heads * shape.head_dim))
            spans, decodes = decodes[:count, None], decodes[count:]
            places = batch.table_starts[spans] + np.minimum(np.arange(pages), lengths[spans] - 1)
            yield batch.first_rows[spans], batch.tables[places]
        for span in np.flatnonzero(batch.counts > 1):
            rows = np.arange(batch.counts[span], dtype=np.int32) + batch.first_rows[span]
            table = batch.tables[batch.table_starts[span] :][: lengths[span]]
            count = max(1, most // (len(table) * PAGE_TOKENS * shape.heads))
            for start in range(0, len(rows), count):
                yield rows[None, start : start + count], table[None]

    def _tensor(self, numbers: Ints) -> Tensor:
        return torch.from_numpy(numbers).to(self._device, torch.int64)


class NativeAttention(Attention):
    def __init__(self, shape: Shape, pages: int, kernels: Kernels) -> None:
        self.shape = shape
        self._kernels = kernels
        self._pages = pages
        size = (len(shape.windows), shape.kv_heads, pages, 2, PAGE_TOKENS * shape.padded_dim)
        self.cache = lazy_zeros(size, kernels.dtype)
        self._bytes = self.cache.view(torch.uint8).numpy()  # torch would give the copying thread a pool of its own

    def read_pages(self, pages: list[int]) -> memoryview:
        return self._bytes.take(pages, axis=2).reshape(-1).data

    def write_pages(self, pages: list[int], data: bytes | bytearray | memoryview) -> None:
        layers, heads, _, *page = self._bytes.shape
        self._bytes[:, :, pages] = np.frombuffer(data, np.uint8).reshape(layers, heads, len(pages), *page)

    def begin(self, batch: Batch) -> None:
        self.batch = batch
        self.step = self.step_for(batch.counts)

    def step_for(self, counts: Ints) -> Step:
        """The batch, with attention for only that many of each span's last rows."""
        batch, shape = self.batch, self.shape
        readers = (ranges(batch.first_rows + batch.counts - counts, counts), np.repeat(batch.table_starts, counts))
        longest = int(batch.positions.max()) + 1
        return Step(
            rows=len(batch.tokens),
            reader_count=len(readers[0]),
            task_queries=self._task_queries(len(readers[0]), longest),
            copy_count=len(batch.copies),
            longest=longest,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            pages=self._pages,
            positions=batch.positions,
            slots=batch.slots,
            tables=batch.tables,
            readers=np.stack(readers, axis=1).astype(np.int32),
            copies=batch.copies,
        )

    def _task_queries(self, rows: int, longest: int) -> int:
        """How many queries read a prefix together: many, but every thread needs tasks, and their scores must fit."""
        spread = rows * self.shape.heads // (4 * self._kernels.threads)
        most = max(TILE_ROWS, min(MAX_TASK_QUERIES, spread, _TASK_SCORES // longest))
        whole = math.lcm(TILE_ROWS, self.shape.heads // self.shape.kv_heads)  # both tiles and rows, where it can
        return most - most % (whole if whole <= most else TILE_ROWS)

    def ops(
        self, layer: int, projected: Tensor, queries: Tensor, output: Tensor, scale: float, **norms: Any
    ) -> list[Op]:
        """From float32 rows of [q | k | v] to the attention's output, by way of the `queries` buffer."""
        cache, window, cap = self.cache[layer], self.shape.windows[layer], self.shape.score_cap
        return [
            Op(kind=Kind.STORE, input=projected, output=queries, cache=cache, **norms),
            Op(kind=Kind.COPY, cache=cache),
            Op(kind=Kind.ATTEND, input=queries, output=output, cache=cache, window=window, scale=scale, cap=cap),
        ]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        projected = torch.cat((query, key, value), dim=1).float().contiguous()
        queries = torch.empty(*query.shape[:2], self.shape.padded_dim, dtype=self._kernels.dtype)
        output = torch.empty(query.shape, dtype=self._kernels.dtype)
        self._kernels.run(OpList(self.ops(layer, projected, queries, output, scale)), self.step)
        return output.to(query.dtype)
