"""The model's shape, the jobs, and the least work that they take. It imports only the standard library."""

import random
from dataclasses import dataclass

SLOTS = 256
CONTEXT_TOKENS = 8192


@dataclass(frozen=True)
class Llama:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def layer_weights(self) -> int:
        """Of all the layers' matrices."""
        return self.layers * self.hidden * (2 * self.hidden + 2 * self.kv_width + 3 * self.intermediate)

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden


@dataclass(frozen=True)
class Case:
    name: str
    jobs: int
    shared_tokens: int  # at the start of every prompt
    own_tokens: int
    output_tokens: int
    temperature: float = 0.0

    @property
    def prompt_tokens(self) -> int:
        return self.shared_tokens + self.own_tokens

    def prompts(self, vocabulary: int) -> list[list[int]]:
        rng, tokens = random.Random(self.name), range(vocabulary)
        shared = rng.choices(tokens, k=self.shared_tokens)
        return [shared + rng.choices(tokens, k=self.own_tokens) for _ in range(self.jobs)]

    def least_operations(self, model: Llama) -> int:
        """With the shared tokens computed once, and logits only where a token is sampled."""
        shared, length = self.shared_tokens, self.prompt_tokens + self.output_tokens - 1
        rows = shared + self.jobs * (length - shared)
        pairs = _triangle(shared) + self.jobs * (_triangle(length) - _triangle(shared))  # of a query and a key
        head = self.jobs * self.output_tokens * model.head_weights
        return 2 * (rows * model.layer_weights + head) + 4 * pairs * model.hidden * model.layers

    def least_bytes(self, model: Llama, weight_bytes: float, number_bytes: int) -> float:
        """Each step of a full batch reads the weights, the shared keys and values, and each job's own."""
        waves, decodes = -(-self.jobs // SLOTS), self.output_tokens - 1
        weights = model.layer_weights * weight_bytes + model.head_weights * number_bytes
        tokens = decodes * waves * self.shared_tokens + self.jobs * (decodes * self.own_tokens + _triangle(decodes))
        return waves * self.output_tokens * weights + tokens * 2 * model.layers * model.kv_width * number_bytes


def _triangle(count: int) -> int:
    return count * (count + 1) // 2


LLAMA_8B = Llama(layers=32, hidden=4096, intermediate=14336, heads=32, kv_heads=8, vocabulary=128256)
CASES = (
    Case("prefill", jobs=128, shared_tokens=0, own_tokens=2048, output_tokens=4),
    Case("decode", jobs=256, shared_tokens=0, own_tokens=128, output_tokens=512, temperature=1.0),
    Case("shared prefix", jobs=512, shared_tokens=4096, own_tokens=32, output_tokens=64),
    Case("one job", jobs=1, shared_tokens=0, own_tokens=128, output_tokens=256),
)
WARM_UP = Case("warm-up", jobs=8, shared_tokens=160, own_tokens=300, output_tokens=4, temperature=1.0)

TINY_LLAMA = Llama(layers=2, hidden=64, intermediate=96, heads=4, kv_heads=2, vocabulary=512)
TINY_CASES = (
    Case("prefill", jobs=4, shared_tokens=0, own_tokens=64, output_tokens=2),
    Case("decode", jobs=4, shared_tokens=0, own_tokens=4, output_tokens=12, temperature=1.0),
    Case("shared prefix", jobs=6, shared_tokens=48, own_tokens=3, output_tokens=3),
    Case("one job", jobs=1, shared_tokens=0, own_tokens=4, output_tokens=8),
)
