"""Any embedder as transformers runs it, in batches of texts that are about as long."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jetfarm.workers.engines.torch.embedding.backlog import by_length
from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.packer import Packer

# The rows of padding that cost about as much as one more pass through the model.
_CPU_PASS_ROWS, _GPU_PASS_ROWS = 32, 2048


class PaddedEncoder:
    def __init__(self, model: Any, hardware: Hardware) -> None:
        self._device = hardware.device
        self._model = model.to(self._device)
        self._pass_rows = _CPU_PASS_ROWS if self._device.type == "cpu" else _GPU_PASS_ROWS
        self._has_types = hasattr(getattr(model, "embeddings", None), "token_type_embeddings")
        packer = Packer(hardware)
        if self._device.type == "cpu":
            packer.pack_linears(model)
        self.weight_bytes: int = packer.weight_bytes + sum(weight.nbytes for weight in model.parameters())

    def states(self, texts: Sequence[list[int]], lane: int, threads: int, types: Sequence[bytes] = ()) -> Tensor:
        """The texts' rows, one after another. It keeps nothing between calls, and torch chooses the threads."""
        parts: dict[int, Tensor] = {}
        for group in by_length([len(text) for text in texts], self._pass_rows):
            lengths = [len(texts[number]) for number in group]
            inputs = {"input_ids": self._pad([texts[number] for number in group])}
            if types and self._has_types:
                inputs["token_type_ids"] = self._pad([list(types[number]) for number in group])
            mask = None  # without one, attention takes its fastest path
            if lengths[-1] < lengths[0]:
                mask = (torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]).to(self._device, torch.int64)
            states = self._model(**inputs, attention_mask=mask, return_dict=True).last_hidden_state
            parts.update((number, states[row, : lengths[row]]) for row, number in enumerate(group))
        return torch.cat([parts[number] for number in range(len(texts))])

    def _pad(self, longest_first: Sequence[list[int]]) -> Tensor:
        table = np.zeros((len(longest_first), len(longest_first[0])), np.int64)
        for row, numbers in zip(table, longest_first, strict=True):
            row[: len(numbers)] = numbers
        return torch.from_numpy(table).to(self._device)
