"""Puts a batch through the model on a card, by the fastest of the stages that it has been given."""

import contextlib
import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from jetfarm.workers.engines.torch.alarm import DEPTHS
from jetfarm.workers.engines.torch.attention import Attention, ReferenceAttention, Shape
from jetfarm.workers.engines.torch.batch import Batch
from jetfarm.workers.engines.torch.gpu import linear
from jetfarm.workers.engines.torch.gpu.backlog import Backlog
from jetfarm.workers.engines.torch.gpu.linear import Product
from jetfarm.workers.engines.torch.gpu.step import POSITION, TOKEN, Step
from jetfarm.workers.engines.torch.hardware import Hardware
from jetfarm.workers.engines.torch.picking import Picker
from jetfarm.workers.engines.torch.runner import Runner

if TYPE_CHECKING:  # these need Triton
    from jetfarm.workers.engines.torch.gpu.attention import TritonAttention
    from jetfarm.workers.engines.torch.gpu.graphs import Graphs

FUSED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_LOGIT_BYTES = 256 << 20  # each piece reads the whole head, and ends in a wait for its tokens


def on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the calling thread's current card, whichever its arguments lie on."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class GpuRunner(Runner):
    """It starts as the reference. start.py adds the stages that pass their checks, and then sets the cache's size."""

    def __init__(self, model: Any, shape: Shape, hardware: Hardware, pages: int, max_rows: int) -> None:
        device, quantize, self.config = hardware.device, hardware.quantize, model.config
        self.shape, self.device, self.dtype, self.max_rows = shape, device, hardware.dtype, max_rows
        self.decoder = model.base_model
        self.joined: list[tuple[Product, Product]] = []
        if self.config.model_type in FUSED_FAMILIES and self.config.hidden_act == "silu":
            self.joined = [
                (
                    linear.join(layer.self_attn, ("q_proj", "k_proj", "v_proj"), device, quantize),
                    linear.join(layer.mlp, ("gate_proj", "up_proj"), device, quantize),
                )
                for layer in self.decoder.layers
            ]
        self.products = [product for pair in self.joined for product in pair]
        if quantize:
            self.products += linear.quantise_rest(self.decoder, device, quantize)
        super().__init__(model, shape, replace(hardware, quantize=None), pages, max_rows)
        self.weight_bytes += sum(product.weight.nbytes for product in self.products)
        rows = min(max_rows, max(48, _LOGIT_BYTES // (4 * self._head.outputs)))
        self._logits = torch.empty(DEPTHS, rows, self._head.outputs, dtype=torch.float32, device=device)
        self.logit_bytes: int = self._logits[0].nbytes
        self.kernels: TritonAttention | None = None
        self.fused = False
        self.graphs: Graphs | None = None
        self.picker: Picker | None = None
        self._backlog = Backlog(device)

    def forward(self, batch: Batch) -> Tensor:
        """Queues the step on the card. It may wait for earlier steps, but not for this one."""
        hidden = self._queue(batch)
        self._backlog.add(interruptible=self.alarm.armed)
        return hidden

    def _queue(self, batch: Batch) -> Tensor:
        if not self.kernels:
            self._backlog.make_room()
            return super().forward(batch)
        with on(self.device):
            rows = len(batch.tokens)
            step = self.kernels.pack(batch, self.graphs.padded(rows) if self.graphs else rows)
            self._backlog.make_room()  # as late as can be, so that the host's work overlaps the card's
            if self.graphs and self.graphs.serves(step):
                hidden, numbers = self.graphs.replay(step)
            else:
                step = step.uploaded(self.device)
                hidden, numbers = self.run(step), step.numbers
            return hidden.index_select(0, numbers[len(numbers) - len(batch.logit_rows) :])

    def run(self, step: Step) -> Tensor:
        """Every row's hidden state, from a step that is on the card. This is what a graph captures."""
        assert self.kernels
        attention = self.kernels.at(step)
        if not self.fused:
            return self.run_plain(step.column(TOKEN), step.column(POSITION), attention)
        from jetfarm.workers.engines.torch.gpu.layers import run_fused

        return run_fused(self.decoder, self.joined, attention, self.alarm.check)

    def run_plain(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Through transformers' own layers."""
        hidden: Tensor = self.decoder(
            input_ids=tokens.long()[None],
            position_ids=positions.long()[None],
            use_cache=False,
            return_dict=True,
            paged=attention,
        ).last_hidden_state[0]
        return hidden

    def resize(self, pages: int) -> None:
        """Start over with an empty cache. The graphs go, since they hold the old one's address."""
        self.graphs = None
        self.attention = ReferenceAttention(self.shape, pages, self.dtype, self.device)
        self._attentions = [copy.copy(self.attention) for _ in range(DEPTHS)]
        if self.kernels:
            self.kernels.cache = self.attention.cache

    def capture(self) -> "Graphs":
        from jetfarm.workers.engines.torch.gpu.graphs import Graphs

        assert self.kernels
        return Graphs(self.run, self.kernels, self.config.hidden_size, self.max_rows)
