"""From the states of a step's tokens to a vector for each text, in float32."""

from collections.abc import Callable, Sequence

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from jetfarm.workers.engines.interface import Misconfigured
from jetfarm.workers.engines.torch.embedding.recipe import Module, Recipe, activation_named, beyond


class Pooler:
    def __init__(self, name: str, recipe: Recipe, width: int, device: torch.device) -> None:
        self._recipe = recipe
        self._device = device
        self.normalises = bool(recipe.modules) and recipe.modules[-1].kind == "Normalize"
        try:
            self._modules = [_load(name, module, device) for module in recipe.modules]
            self.dimensions: int = self.vectors(torch.ones(1, width, device=device), [1], [0]).shape[1]
        except Misconfigured:
            raise
        except Exception as error:  # each format of weights has its own kinds
            raise Misconfigured(
                f"{name} has a module after its pooling whose weights are broken or do not fit: "
                f"{repr(error).splitlines()[0][:300]}. Download it again."
            ) from error

    def vectors(self, states: Tensor, lengths: Sequence[int], skips: Sequence[int]) -> Tensor:
        """`states` has the texts' rows one after another. So many first rows of each as `skips` says are left out."""
        counts, skipped = (torch.tensor(numbers, device=self._device) for numbers in (lengths, skips))
        places = None
        if any(skips) or "weightedmean" in self._recipe.modes:
            starts = counts.cumsum(0) - counts
            places = torch.arange(len(states), device=self._device) - starts.repeat_interleave(counts)
            kept = places >= skipped.repeat_interleave(counts)
            states, places, counts = states[kept], places[kept], counts - skipped
        states = states.float()
        vectors = torch.cat([_pool(mode, states, counts, places) for mode in self._recipe.modes], dim=1)
        for module in self._modules:
            vectors = module(vectors)
        return vectors[:, : self._recipe.dimensions]

    def shorten(self, vector: Tensor, dimensions: int) -> Tensor:
        return functional.normalize(vector[:dimensions], dim=0) if self.normalises else vector[:dimensions]


def _pool(mode: str, states: Tensor, counts: Tensor, places: Tensor | None) -> Tensor:
    def reduce(rows: Tensor, how: str = "sum") -> Tensor:
        return torch.segment_reduce(rows, how, lengths=counts, unsafe=True)

    match mode:
        case "cls":
            return states[counts.cumsum(0) - counts]
        case "lasttoken":
            return states[counts.cumsum(0) - 1]
        case "max":
            return reduce(states, "max")
        case "weightedmean":
            assert places is not None
            weights = places[:, None] + 1.0
            return reduce(states * weights) / reduce(weights)
    return reduce(states) / (counts if mode == "mean" else counts.sqrt())[:, None]


def _load(name: str, module: Module, device: torch.device) -> Callable[[Tensor], Tensor]:
    if module.weights is None:
        return functional.normalize
    if module.weights.suffix == ".safetensors":
        stored = safetensors.torch.load_file(module.weights)
    else:
        stored = torch.load(module.weights, map_location="cpu", weights_only=True)
    weights = {key: weight.to(device, torch.float32) for key, weight in stored.items()}
    if module.kind == "LayerNorm":
        scale, shift = weights["norm.weight"], weights["norm.bias"]
        return lambda vectors: functional.layer_norm(vectors, scale.shape, scale, shift)
    if not (kind := activation_named(module.activation)):
        raise beyond(name, f"has a Dense module with the activation {module.activation}")
    activation = getattr(nn, kind)()

    def dense(vectors: Tensor) -> Tensor:
        output: Tensor = activation(functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
        if not module.residual:
            return output
        return output + (vectors if output.shape == vectors.shape else vectors @ weights["residual.weight"].T)

    return dense
