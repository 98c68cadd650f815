"""The arithmetic floor: how long a workload's unavoidable matrix products take at this machine's best speed."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import Workload

BATCH_ROWS = (256, 1024, 4096)
TRIAL_S = 0.2


@dataclass(frozen=True)
class Floor:
    prompt_tokens: int
    distinct_tokens: int
    logit_rows: int
    seconds: float


class Arithmetic:
    """A model's matrices."""

    def __init__(self, model: Path) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer  # slow, and a saved record needs none

        self._tokenizer: Any = AutoTokenizer.from_pretrained(model)
        with torch.device("meta"):
            network: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))  # type: ignore[no-untyped-call]
        body = [module.weight for module in network.base_model.modules() if isinstance(module, torch.nn.Linear)]
        head = network.get_output_embeddings().weight
        self._body_flops = 2 * sum(weight.numel() for weight in body)
        self._head_flops = 2 * head.numel()
        self._shapes = {(weight.shape[0], weight.shape[1]) for weight in body}
        self.parameters: int = sum(weight.numel() for weight in network.parameters())

    def best_flops_per_s(self, dtype: str) -> float:
        # Besides the model's own shapes, a large one: fused projections can come close to its speed.
        return max(_speeds(self._shapes | {(2048, 2048)}, getattr(torch, dtype)))

    def floor(self, workload: Workload, output_tokens: int, flops_per_s: float) -> Floor:
        """Each distinct token passes the layers once. Only rows whose logits are needed pass the head."""
        encode = self._tokenizer.encode
        if workload.is_scoring:
            pairs = [
                (encode(row["prompt"]), encode(choice, add_special_tokens=False))
                for row in workload.rows
                for choice in row["choices"]
            ]
            prompts = [context + choice for context, choice in pairs]
            logit_rows = len({(*context, *choice[:end]) for context, choice in pairs for end in range(len(choice))})
        else:
            render = partial(self._tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
            prompts = [encode(render(row["body"]["messages"]), add_special_tokens=False) for row in workload.rows]
            logit_rows = output_tokens
        distinct = distinct_tokens(prompts)
        flops = (distinct + output_tokens) * self._body_flops + logit_rows * self._head_flops
        return Floor(sum(map(len, prompts)), distinct, logit_rows, flops / flops_per_s)


def distinct_tokens(prompts: Iterable[Sequence[int]]) -> int:
    """The size of the prompts' prefix tree."""
    nodes: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        node = 0
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)


def _speeds(shapes: Iterable[tuple[int, int]], dtype: torch.dtype) -> Iterator[float]:
    for outputs, inputs in shapes:
        weight = torch.randn(outputs, inputs).to(dtype)
        for rows in BATCH_ROWS:
            for product in _products(torch.randn(rows, inputs).to(dtype), weight):
                yield 2 * rows * inputs * outputs / _fastest_s(product)


def _products(batch: torch.Tensor, weight: torch.Tensor) -> Iterator[Callable[[], object]]:
    yield partial(torch.nn.functional.linear, batch, weight)
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(batch))
    except (AttributeError, RuntimeError):
        return  # this build or this CPU has no oneDNN kernel for the dtype
    yield partial(torch.ops.mkldnn._linear_pointwise, batch, packed, None, "none", [], "")


def _fastest_s(product: Callable[[], object]) -> float:
    product()
    times: list[float] = []
    while sum(times) < TRIAL_S:
        started = time.perf_counter()
        product()
        times.append(time.perf_counter() - started)
    return min(times)
