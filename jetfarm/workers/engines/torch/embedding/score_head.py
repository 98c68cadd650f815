"""From the states of a step's tokens to a cross-encoder's score for each pair."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jetfarm.workers.engines.torch.embedding.families import ENCODERS


class ScoreHead:
    """Stands in a Pooler's place: a score is a vector of one number.

    A product's last bits depend on a row's place in its batch. So the head runs in float64, and rounding to float32
    drops those bits: otherwise equal documents would not tie.
    """

    def __init__(self, classifier: Any, activation: str, device: torch.device) -> None:
        """Takes over the head of one of transformers' sequence classifiers."""
        dense, between, last = ENCODERS[classifier.config.model_type].head
        layers = classifier.get_submodule(dense), getattr(nn, between)(), classifier.get_submodule(last)
        self._layers = nn.Sequential(*layers, getattr(nn, activation)()).to(device, torch.float64)
        self._device = device

    def vectors(self, states: Tensor, lengths: Sequence[int], skips: Sequence[int]) -> Tensor:
        """Only a pair's first token is read."""
        counts = torch.tensor(lengths, device=self._device)
        scores: Tensor = self._layers(states[counts.cumsum(0) - counts].double())
        return scores.float()
