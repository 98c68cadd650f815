"""Bounds the steps that are queued on a card. One without logits reads nothing back, so nothing else would."""

from collections import deque
from typing import Any

import torch


class Backlog:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ends: deque[Any] = deque()
        self._interruptible = False

    def make_room(self) -> None:
        """Before a step. The last one may go on, to keep the card busy, unless urgent work must not wait behind it."""
        while len(self._ends) > (0 if self._interruptible else 1):
            self._ends.popleft().synchronize()

    def add(self, interruptible: bool) -> None:
        """After a step has been queued."""
        if end := _mark(self._device):
            self._ends.append(end)
        self._interruptible = interruptible


def _mark(device: torch.device) -> Any:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
