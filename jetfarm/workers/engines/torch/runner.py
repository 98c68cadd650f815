"""Puts a batch through the model: transformers' definition, with our attention and packed weights swapped in."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from jetfarm.workers.engines.torch.alarm import DEPTHS, Alarm
from jetfarm.workers.engines.torch.attention import Attention, NativeAttention, ReferenceAttention, Shape
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.experts import Experts
from jetfarm.workers.engines.torch.families import WITH_EXPERTS
from jetfarm.workers.engines.torch.fused import FusedDecoder, can_fuse
from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.head import Head
from jetfarm.workers.engines.torch.memory import lazy_zeros
from jetfarm.workers.engines.torch.packer import Packer

_LOGIT_BYTES = 32 << 20


class Runner:
    def __init__(self, model: Any, shape: Shape, hardware: Hardware, pages: int, max_rows: int) -> None:
        """Takes the model apart."""
        kernels, self._device = hardware.kernels, hardware.device
        self.alarm = kernels.alarm if kernels else Alarm()
        self.attention: Attention = (
            NativeAttention(shape, pages, kernels)
            if kernels
            else ReferenceAttention(shape, pages, hardware.dtype, hardware.device)
        )
        self._decoder = model.to(self._device).base_model
        packer = Packer(hardware)
        self._head = Head(model, packer, hardware.dtype)
        if self._device.type == "cpu" and model.config.model_type in WITH_EXPERTS:
            _pack_experts(self._decoder, packer, self.alarm)
        self._fused = None
        if kernels and kernels.dtype == hardware.dtype and can_fuse(model.config):
            assert isinstance(self.attention, NativeAttention)
            self._fused = FusedDecoder(self._decoder, self.attention, kernels, packer, max_rows)
            self._decoder.layers = nn.ModuleList()  # lets the original weights go
        else:
            if self._device.type == "cpu":
                packer.pack_linears(self._decoder)
                _convert_rest(self._decoder, hardware.dtype)
            self._add_safe_points()
        self.weight_bytes = packer.weight_bytes + sum(weight.nbytes for weight in self._decoder.parameters())
        rows = min(max_rows, max(48, _LOGIT_BYTES // (4 * self._head.outputs)))
        self._logits = lazy_zeros((DEPTHS, rows, self._head.outputs), torch.float32, self._device)
        self._logits[0].zero_()
        self._attentions = [self.attention, copy.copy(self.attention)]  # each with its own batch, over one cache

    def forward(self, batch: Batch) -> Tensor:
        """Run the decoder, filling the KV cache. Returns the hidden states of the rows that need logits."""
        attention = self._attentions[self.alarm.depth]
        attention.begin(batch)
        if self._fused:
            assert isinstance(attention, NativeAttention)
            return self._fused.forward(attention)
        hidden: Tensor = self._decoder(
            input_ids=self._tensor(batch.tokens)[None],
            position_ids=self._tensor(batch.positions)[None],
            use_cache=False,
            return_dict=True,
            paged=attention,
        ).last_hidden_state[0]
        return hidden[self._tensor(batch.logit_rows)]

    def logits(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Float32 logits in pieces of bounded size, each with its rows. A piece is overwritten by the next."""
        buffer = self._logits[self.alarm.depth]
        pieces = -(-len(hidden) // len(buffer))
        for piece in range(pieces):
            self.alarm.check()
            rows = slice(len(hidden) * piece // pieces, len(hidden) * (piece + 1) // pieces)
            logits = buffer[: rows.stop - rows.start]
            self._head.project(hidden[rows], logits)
            yield rows, logits

    def _add_safe_points(self) -> None:
        """Before each layer; on a CPU, where one takes long, before each of its parts."""
        for layers in self._decoder.children():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                for module in layer.children() if self._device.type == "cpu" else [layer]:
                    module.register_forward_pre_hook(lambda *_: self.alarm.check())

    def _tensor(self, numbers: Any) -> Tensor:
        return torch.from_numpy(numbers).to(self._device, torch.int64)


def _pack_experts(decoder: Any, packer: Packer, alarm: Alarm) -> None:
    for layer in decoder.layers:
        if hasattr(layer.mlp, "experts"):  # some layers may be dense
            layer.mlp = Experts(layer.mlp, packer, alarm)


def _convert_rest(decoder: Any, dtype: torch.dtype) -> None:
    """Norms and the like, which may have been loaded in their files' dtype. The embedding converts only its rows."""
    large = set(decoder.get_input_embeddings().parameters())
    for weight in set(decoder.parameters()) - large:
        weight.data = weight.data.to(dtype)
