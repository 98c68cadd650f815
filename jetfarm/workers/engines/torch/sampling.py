"""From logits to tokens.

A token is the argmax of `logit + temperature * noise`, where the noise is Gumbel and a pure function of the seed, the
choice, the position and the token. That samples the softmax exactly, and no batch or draft can change the outcome.
"""

import struct
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jetfarm.protocol.bodies import Generation
from jetfarm.workers.engines.choices import LOGPROB_FLOOR, Logprobs
from jetfarm.workers.engines.torch import picking
from jetfarm.workers.engines.torch.alarm import Alarm
from jetfarm.workers.engines.torch.guide import Guide
from jetfarm.workers.engines.torch.native import Kernels, Kind, Op, Step
from jetfarm.workers.engines.torch.pages import Tokens
from jetfarm.workers.engines.torch.picking import Picker, send

_64_BITS = 2**64 - 1
Key = TypeVar("Key", int, NDArray[np.uint64])

# What the sampler needs of every row, so that only one with penalties, a bias or a grammar is looked at in Python.
_KNOBS = np.dtype(
    [
        ("noise_key", np.uint64),
        ("temperature", np.float32),
        ("filter", np.float32, 3),  # top_k, top_p, min_p
        ("prompt_tokens", np.int32),
        ("min_tokens", np.int32),
        ("penalised", np.bool_),
        ("biased", np.bool_),
        ("reported", np.bool_),
        ("guided", np.bool_),
        ("alternatives", np.int32),
    ]
)
_PACKED_KNOBS = struct.Struct("=Qf3fii????i")


def mix(key: Key, number: Key) -> Key:
    """A new 64-bit noise key from an old one and a number (SplitMix64's output function)."""
    bits: Any = (key + (number + 1) * 0x9E3779B97F4A7C15) & _64_BITS
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _64_BITS
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _64_BITS
    mixed: Key = bits ^ bits >> 31
    return mixed


class Settings:
    """A job's sampling parameters. The end tokens are the model's, and so the same for every job."""

    def __init__(self, body: Generation, prompt_tokens: int, end_tokens: Collection[int]) -> None:
        self.body = body
        self.prompt_tokens = prompt_tokens
        self.end_tokens = end_tokens
        self.alternatives = body.alternatives
        self.bias = {int(token): bias for token, bias in (body.logit_bias or {}).items()}
        self.penalised = bool(body.presence_penalty or body.frequency_penalty or body.repetition_penalty != 1)

    def knobs(self, noise_key: int, guided: bool = False) -> bytes:
        body = self.body
        filters = max(0, body.top_k), body.top_p, body.min_p
        counts = self.prompt_tokens, body.min_tokens
        flags = self.penalised, bool(self.bias), self.alternatives is not None, guided
        return _PACKED_KNOBS.pack(noise_key, body.temperature, *filters, *counts, *flags, self.alternatives or 0)


@dataclass(slots=True)
class Draw:
    """One token to sample, after `tokens` and then `draft`."""

    settings: Settings
    noise_key: int
    tokens: Tokens
    draft: tuple[int, ...] = ()
    guide: Guide | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) + len(self.draft) - self.settings.prompt_tokens


class Draws(Sequence[Draw]):
    """Draws as columns. A `Draw` is made only for a row that is asked for."""

    def __init__(
        self, draw: Callable[[int], Draw], rows: range, knobs: NDArray[np.void], generated: NDArray[np.int32]
    ) -> None:
        self._draw = draw
        self._rows = rows
        self.knobs = knobs
        self.generated = generated

    @classmethod
    def packed(cls, draw: Callable[[int], Draw], knobs: bytes, positions: NDArray[np.int32]) -> Self:
        """`positions` are those of the tokens to be drawn."""
        columns = np.frombuffer(knobs, _KNOBS)
        return cls(draw, range(len(columns)), columns, positions - columns["prompt_tokens"])

    @classmethod
    def of(cls, draws: Sequence[Draw]) -> Self:
        if isinstance(draws, cls):
            return draws
        knobs = b"".join(draw.settings.knobs(draw.noise_key, draw.guide is not None) for draw in draws)
        positions = np.array([len(draw.tokens) + len(draw.draft) for draw in draws], np.int32)
        return cls.packed(draws.__getitem__, knobs, positions)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, rows: int) -> Draw: ...
    @overload
    def __getitem__(self, rows: slice) -> "Draws": ...
    def __getitem__(self, rows: int | slice) -> "Draw | Draws":
        if isinstance(rows, slice):
            return Draws(self._draw, self._rows[rows], self.knobs[rows], self.generated[rows])
        return self._draw(self._rows[rows])

    def flagged(self, flag: str) -> dict[int, Draw]:
        return {row: self._draw(self._rows[row]) for row in self.knobs[flag].nonzero()[0].tolist()}


class Sampler:
    def __init__(self, kernels: Kernels | None, alarm: Alarm | None = None, picker: Picker | None = None) -> None:
        self._kernels = kernels
        self._alarm = alarm or Alarm()
        self._picker = picker or picking.pick  # used without kernels

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], list[Logprobs | None]]:
        """A token for each row, or -1 where the logits are not numbers. Overwrites the logits."""
        draws = Draws.of(draws)
        logprobs: list[Logprobs | None] = [None] * len(draws)
        reported = draws.knobs["reported"].nonzero()[0]
        if not len(reported):
            return self.choose(logits, draws).tolist(), logprobs
        rows, counts = send(reported, logits.device), draws.knobs["alternatives"][reported].tolist()
        raw = logits.index_select(0, rows)
        tokens = self.choose(logits, draws)
        likeliest = raw.topk(min(max(counts), raw.shape[1])).indices
        columns = torch.cat((tokens[rows, None].clamp(min=0), likeliest), 1)
        values = (raw.gather(1, columns) - self._log_totals(raw)[:, None]).clamp(LOGPROB_FLOOR, 0).tolist()
        for row, count, others, (chosen, *top) in zip(reported, counts, likeliest.tolist(), values, strict=True):
            logprobs[row] = Logprobs(chosen, list(zip(others[:count], top, strict=False)))
        return tokens.tolist(), logprobs

    def choose(self, logits: Tensor, draws: Draws) -> Tensor:
        """The tokens of `sample`, left on the device, which it does not wait for."""
        self._adjust(logits, draws)
        knobs = draws.knobs
        temperatures, filters = knobs["temperature"].copy(), knobs["filter"].copy()
        keys = knobs["noise_key"].copy()
        if np.count_nonzero(temperatures):
            keys = mix(keys, draws.generated.astype(np.uint64))
        masks = self.masks(draws, logits.shape[1])
        if not self._kernels:
            if masks is not None:
                picking.keep_only(logits, masks)
            return self._picker(logits, temperatures, filters, keys)
        tokens = torch.empty(len(draws), dtype=torch.int32)
        op = Op(kind=Kind.PICK, input=logits, inputs=logits.shape[1], output=tokens, bias=filters)
        if masks is not None:
            op.set(weight=masks, window=masks.shape[1] // 4)
        self._kernels.run(op, Step(rows=len(draws), temperatures=temperatures, noise_keys=keys))
        return tokens

    def logprobs(self, logits: Tensor, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
        """The logprob of each token in its row; NaN where the logits are not numbers."""
        at = send(np.array([rows, tokens], np.int64), logits.device)
        return (logits[at[0], at[1]] - self._log_totals(logits)[at[0]]).clamp(LOGPROB_FLOOR, 0).tolist()

    def _log_totals(self, logits: Tensor) -> Tensor:
        if not self._kernels:
            totals = logits.logsumexp(-1)
            return totals.masked_fill(totals.isinf(), torch.nan)
        totals = torch.empty(len(logits), dtype=torch.float32)
        op = Op(kind=Kind.LOG_TOTAL, input=logits, inputs=logits.shape[1], output=totals)
        self._kernels.run(op, Step(rows=len(logits)))
        return totals

    def masks(self, draws: Draws, size: int) -> NDArray[np.uint8] | None:
        """The tokens that each row's grammar allows, if any row has one."""
        if not (guided := draws.flagged("guided")):
            return None
        rows = [b"\xff" * (-(-size // 32) * 4)] * len(draws)
        for row, draw in guided.items():
            assert draw.guide
            rows[row] = draw.guide.mask(draw.draft)
            self._alarm.check()
        return np.frombuffer(bytearray().join(rows), np.uint8).reshape(len(draws), -1)

    def _adjust(self, logits: Tensor, draws: Draws) -> None:
        """Penalties, bias, then `min_tokens`, each for all rows at once. A NaN survives, so that the job fails."""
        size = logits.shape[1]
        if penalised := draws.flagged("penalised"):
            _penalise_repeats(logits, penalised)
            self._alarm.check()
            _penalise_answers(logits, penalised)
        if biased := draws.flagged("biased"):
            places = [row * size + token for row, draw in biased.items() for token in draw.settings.bias]
            _add(logits, places, [bias for draw in biased.values() for bias in draw.settings.bias.values()])
        if len(short := (draws.generated < draws.knobs["min_tokens"]).nonzero()[0]):
            ends = np.array(list(draws[0].settings.end_tokens), np.int64)
            _add(logits, (short[:, None] * size + ends).ravel(), -np.inf)


def _penalise_repeats(logits: Tensor, draws: dict[int, Draw]) -> None:
    if draws := {row: draw for row, draw in draws.items() if draw.settings.body.repetition_penalty != 1}:
        places, owners = _history(draws, logits.shape[1], prompts=True)
        penalties = np.array([draw.settings.body.repetition_penalty for draw in draws.values()], np.float32)
        flat, at, factors = logits.view(-1), send(places, logits.device), send(penalties[owners], logits.device)
        seen = flat[at]
        flat[at] = torch.where(seen > 0, seen / factors, seen * factors)


def _penalise_answers(logits: Tensor, draws: dict[int, Draw]) -> None:
    places, counts = np.unique(_history(draws, logits.shape[1], prompts=False)[0], return_counts=True)
    penalties = np.zeros((2, len(logits)), np.float32)
    penalties[0, list(draws)] = [draw.settings.body.presence_penalty for draw in draws.values()]
    penalties[1, list(draws)] = [draw.settings.body.frequency_penalty for draw in draws.values()]
    presence, frequency = penalties[:, places // logits.shape[1]]
    _add(logits, places, -(presence + frequency * counts.astype(np.float32)))


def _history(draws: dict[int, Draw], size: int, prompts: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where the tokens before each draw lie in the flattened logits, and which of the draws each belongs to."""
    parts = [draw.tokens[0 if prompts else draw.settings.prompt_tokens :] for draw in draws.values()]
    for part, draw in zip(parts, draws.values(), strict=True):
        part.extend(draw.draft)
    owners = np.arange(len(parts)).repeat(list(map(len, parts)))
    return np.array(list(draws))[owners] * size + np.frombuffer(b"".join(parts), np.int32), owners


def _add(logits: Tensor, places: Any, amounts: Any) -> None:
    """No place may come twice."""
    at = send(np.asarray(places, np.int64), logits.device)
    logits.view(-1)[at] += send(np.asarray(amounts, np.float32), logits.device)
