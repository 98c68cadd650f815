"""A mixture-of-experts block on packed layers, in place of transformers' own."""

from typing import Any

import torch
from torch import Tensor, nn

from jetfarm.workers.engines.torch.alarm import Alarm
from jetfarm.workers.engines.torch.packer import Packer


class Experts(nn.Module):
    """Each expert multiplies only the rows sent to it, and a row adds up its experts in the order of their numbers.

    So a row's result owes nothing to the other rows, not even a NaN.
    """

    def __init__(self, block: Any, packer: Packer, alarm: Alarm) -> None:
        super().__init__()
        self._alarm = alarm
        self._top_k: int = block.gate.top_k
        self._normalised: bool = getattr(block.gate, "norm_topk_prob", True)  # Mixtral has no such choice
        self._router = packer.pack([_linear(block.gate.weight)], exact=True)  # a small error picks another expert
        self._experts = [
            (packer.pack([_linear(gate_and_up)], gated=True), packer.pack([_linear(down)]))
            for gate_and_up, down in zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)
        ]
        self._shared = None
        if shared := getattr(block, "shared_expert", None):
            self._shared = (
                packer.pack([block.shared_expert_gate], exact=True),
                packer.pack([shared.gate_proj, shared.up_proj], gated=True),
                packer.pack([shared.down_proj]),
            )

    def forward(self, states: Tensor) -> Tensor:
        total = torch.zeros(states.shape, dtype=torch.float32)
        self.add(states.flatten(0, -2), total.flatten(0, -2))
        return total.to(states.dtype)

    def add(self, rows: Tensor, target: Tensor) -> None:
        """Add the block's output for `rows` to the float32 `target`."""
        logits = torch.empty(len(rows), len(self._experts), dtype=torch.float32)
        self._router.project(rows, logits)
        weights, chosen = logits.softmax(-1).topk(self._top_k)
        if self._normalised:
            weights /= weights.sum(-1, keepdim=True)
        numbers, order = chosen.flatten().sort(stable=True)
        used, counts = (part.tolist() for part in torch.unique_consecutive(numbers, return_counts=True))
        senders, shares = torch.split(order // self._top_k, counts), torch.split(weights.flatten()[order, None], counts)
        for number, places, share in zip(used, senders, shares, strict=True):
            self._alarm.check()
            gate_and_up, down = self._experts[number]
            target.index_add_(0, places, down(gate_and_up(rows.index_select(0, places))) * share)
        if self._shared:
            gate, gate_and_up, down = self._shared
            target.add_(down(gate_and_up(rows)) * gate(rows).float().sigmoid())


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.data, requires_grad=False)
    return layer
